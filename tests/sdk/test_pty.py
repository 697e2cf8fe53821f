"""Terminals. A terminal echoes what is typed, so each test waits for text that only the shell can make."""

import pytest
from e2b import CommandExitException, PtySize

from harness import TIMEOUT
from harness.waiting import read_until


@pytest.fixture
def terminal(sandbox):
    handle = sandbox.pty.create(PtySize(rows=24, cols=80), cwd="/tmp", envs={"MARK": "pty"}, timeout=TIMEOUT)
    yield handle
    handle.kill()


def shown(sandbox, handle, words):
    """What the shell makes of `words`."""
    sandbox.pty.send_stdin(handle.pid, f'echo "<$((6 * 7))|{words}|$((6 * 7))>"\n'.encode())
    return read_until(handle, "|42>").split("<42|")[1].split("|42>")[0]


def test_the_shell_has_its_user_folder_and_variables(sandbox, terminal):
    assert shown(sandbox, terminal, "$USER $PWD $MARK $TERM") == "user /tmp pty xterm-256color"


def test_a_terminal_has_the_size_asked_for(sandbox, terminal):
    assert shown(sandbox, terminal, "$(stty size)") == "24 80"


def test_a_terminal_can_be_resized(sandbox, terminal):
    # bash writes back the size that it read while it starts.
    assert shown(sandbox, terminal, "ready") == "ready"
    sandbox.pty.resize(terminal.pid, PtySize(rows=50, cols=132))
    assert shown(sandbox, terminal, "$(stty size)") == "50 132"


def test_control_c_interrupts_the_foreground_job(sandbox, terminal):
    sandbox.pty.send_stdin(terminal.pid, b"PS1='[$?]'; sh -c 'echo $((6 * 7))!; exec sleep 600'\n")
    read_until(terminal, "42!")
    sandbox.pty.send_stdin(terminal.pid, b"\x03")
    assert read_until(terminal, "[130]")


def test_input_can_be_streamed(sandbox, terminal):
    sandbox.pty.stream_input(terminal.pid, [b"echo $((6 ", b"* 7))!", b"\n"])
    assert read_until(terminal, "42!")


def test_the_shells_exit_code_is_reported(sandbox, terminal):
    sandbox.pty.send_stdin(terminal.pid, b"exit 3\n")
    with pytest.raises(CommandExitException) as failure:
        terminal.wait()
    assert failure.value.exit_code == 3


def test_a_terminal_outlives_its_connection(sandbox, terminal):
    assert shown(sandbox, terminal, "${KEPT:=yes}") == "yes"
    terminal.disconnect()
    assert shown(sandbox, sandbox.pty.connect(terminal.pid), "$KEPT") == "yes"


def test_a_terminal_can_be_killed(sandbox, terminal):
    assert sandbox.pty.kill(terminal.pid)
    with pytest.raises(CommandExitException) as failure:
        terminal.wait()
    assert failure.value.exit_code == -1
