"""Things that several tests do in a sandbox."""

from harness import TESTS
from harness.waiting import read_until

SITE_PORT = 8000


def output(sandbox, command, **options):
    return sandbox.commands.run(command, **options).stdout.strip()


def pids(sandbox):
    return [process.pid for process in sandbox.commands.list()]


def start_counter(sandbox, script='while read -r line; do echo "$((++count)) $line"; done'):
    """Starts a process that numbers its lines of input, has it count to 1, and returns its pid.

    The count is only in its memory, so it tells a process that went on from one that was started again.
    """
    handle = sandbox.commands.run(script, background=True, stdin=True, timeout=0)
    handle.send_stdin("line\n")
    read_until(handle, "1 line\n")
    handle.disconnect()
    return handle.pid


def next_count(sandbox, pid):
    handle = sandbox.commands.connect(pid)
    handle.send_stdin("line\n")
    answer = read_until(handle, " line\n")
    handle.disconnect()
    return int(answer.split()[0])


def start_site(sandbox):
    """Starts programs/echo_site.py on the guest's loopback."""
    sandbox.files.write("/tmp/echo_site.py", (TESTS / "programs/echo_site.py").read_text())
    handle = sandbox.commands.run(f"exec python3 -IS /tmp/echo_site.py {SITE_PORT}", background=True, timeout=0)
    read_until(handle, "listening")
    handle.disconnect()
