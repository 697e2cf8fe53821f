"""Runs under e2b 2.21, which uses the routes without /v2 and another Connect client."""

from importlib.metadata import version
from unittest import TestCase

from e2b import CommandExitException, Sandbox, SandboxQuery, SandboxState

assert version("e2b").startswith("2.21.")

with Sandbox.create(timeout=600, metadata={"sdk": "2.21"}, envs={"KEPT": "yes"}, request_timeout=300) as sandbox:
    assert sandbox.is_running()
    assert sandbox.commands.run("echo $KEPT").stdout == "yes\n"
    with TestCase().assertRaisesRegex(CommandExitException, "code 7"):
        sandbox.commands.run("exit 7")

    sandbox.files.write("folder/note", "hello")
    assert [entry.name for entry in sandbox.files.list("folder")] == ["note"]
    assert not sandbox.files.exists("missing")

    listed = Sandbox.list(SandboxQuery(metadata={"sdk": "2.21"})).next_items()
    assert [info.sandbox_id for info in listed] == [sandbox.sandbox_id]
    sandbox.set_timeout(900)

    started = sandbox.commands.run("read -r line; echo got $line", background=True, stdin=True, timeout=0)
    started.disconnect()
    sandbox.pause()
    assert sandbox.get_info().state == SandboxState.PAUSED

    # From here on the SDK sends the access token alone, with no header that names the sandbox.
    resumed = Sandbox.connect(sandbox.sandbox_id, request_timeout=300)
    assert resumed.files.read("folder/note") == "hello"
    handle = resumed.commands.connect(started.pid)
    resumed.commands.send_stdin(started.pid, "it\n")
    assert handle.wait().stdout == "got it\n"

    assert resumed.kill()
    assert not sandbox.is_running()
    assert not resumed.is_running()
