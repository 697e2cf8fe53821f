"""E2B's own command line, `@e2b/cli`."""

import json
import os
import re
import select
import termios
from contextlib import contextmanager, suppress

import pytest
from e2b import Template

from frameworks.isolation import NODE_MODULES
from harness import TIMEOUT
from harness.guest import output
from harness.server import MEMORY_MIB
from harness.waiting import eventually

pytestmark = pytest.mark.full

E2B = ("node", NODE_MODULES / "@e2b/cli/dist/index.js")
PROMPT = r"user@\S+\$ "


class Terminal:
    """Our end of the terminal that a command runs in."""

    def __init__(self, descriptor):
        self.descriptor = descriptor
        self.seen = ""

    def expect(self, pattern):
        while not (match := re.search(pattern, self.seen)):
            readable, _, _ = select.select([self.descriptor], [], [], TIMEOUT)
            data = b""
            # Linux reports the end of a terminal's output as an error.
            with suppress(OSError):
                data = os.read(self.descriptor, 4096) if readable else b""
            assert data, f"the output stopped without {pattern!r}: {self.seen!r}"
            self.seen += data.decode(errors="replace")
        return match

    def type(self, line):
        os.write(self.descriptor, f"{line}\r".encode())


@contextmanager
def in_terminal(isolated, *arguments):
    """Runs the command line in a terminal of 30 rows and 100 columns. It must end well."""
    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (30, 100))
    process = isolated.start(*E2B, *arguments, stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)
    try:
        terminal = Terminal(ours)
        yield terminal
        terminal.expect("Closing terminal connection")
        assert process.wait(TIMEOUT) == 0, terminal.seen
    finally:
        process.kill()
        process.wait()
        os.close(ours)


def test_a_sandbox_is_created_listed_measured_and_killed(isolated, left_behind):
    sandbox_id = isolated.run(*E2B, "sandbox", "create", "--detach").strip()
    assert left_behind() == {sandbox_id}
    assert re.search(rf"{sandbox_id} +base .* Running +1 +{MEMORY_MIB} ", isolated.run(*E2B, "sandbox", "list"))

    metrics = isolated.run(*E2B, "sandbox", "metrics", sandbox_id)
    used, total = re.search(r"CPU: +[\d.]+% / +1 Core.*Memory: +(\d+) / (\d+) +MiB", metrics).groups()
    assert 0 < int(used) < int(total) <= MEMORY_MIB

    assert "has been killed" in isolated.run(*E2B, "sandbox", "kill", sandbox_id)
    assert not left_behind()


def test_logs_show_a_sandboxs_commands_and_its_end(isolated, create):
    sandbox = create()
    sandbox.commands.run("echo \x1b[2J")
    sandbox.kill()
    logs = isolated.run(*E2B, "sandbox", "logs", sandbox.sandbox_id, "--follow")
    assert re.search(r"created from base.*exited with 0.*it was killed.*closed", logs, re.DOTALL)
    assert "\x1b[2J" not in logs

    lines = isolated.run(*E2B, "sandbox", "logs", sandbox.sandbox_id, "--format", "json", "--loggers", "state")
    assert [json.loads(line)["message"] for line in lines.split("\n") if line] == [
        "created from base",
        "ended, as it was killed",
    ]


def test_create_opens_a_shell_whose_end_is_the_sandboxs_end(isolated, left_behind):
    with in_terminal(isolated, "sandbox", "create") as terminal:
        terminal.expect(PROMPT)
        terminal.type("echo size $(stty size) in $E2B_SANDBOX_ID.")
        sandbox_id = terminal.expect(r"size 30 100 in (\w+)\.")[1]
        assert left_behind() == {sandbox_id}
        terminal.type("exit")
    eventually(lambda: not left_behind(), "the sandbox to time out")


def test_connect_resumes_a_sandbox_and_ends_quietly_when_its_shell_is_killed(isolated, create):
    sandbox = create()
    sandbox.pause()
    with in_terminal(isolated, "sandbox", "connect", sandbox.sandbox_id, "--env", "WORD=typed") as terminal:
        terminal.expect(PROMPT)
        terminal.type("echo $WORD >note; kill -KILL $$")
    assert sandbox.files.read("note") == "typed\n"


def test_a_template_is_created_listed_and_deleted(isolated, create, unique):
    isolated.write(
        {"Dockerfile": "FROM e2bdev/base\nCOPY note /srv/note\nRUN echo built >>/srv/note\n", "note": "sent\n"}
    )
    isolated.run(*E2B, "template", "create", unique, "--cpu-count", "1", "--memory-mb", str(MEMORY_MIB))
    assert output(create(unique), "cat /srv/note") == "sent\nbuilt"

    assert re.search(rf"Private +{unique} +{unique} +1 +{MEMORY_MIB} ", isolated.run(*E2B, "template", "list"))
    isolated.run(*E2B, "template", "delete", "--yes", unique)
    assert not Template.exists(unique)
