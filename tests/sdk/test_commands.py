"""Commands: their surroundings, their streams and their ends."""

import os
import select
import subprocess

import pytest
from e2b import (
    AuthenticationException,
    CommandExitException,
    InvalidArgumentException,
    NotFoundException,
    TimeoutException,
)

from harness.guest import next_count, output, pids, start_counter
from harness.waiting import eventually, read_until

NO_SUCH_PID = 4_000_000


@pytest.fixture
def cat(sandbox):
    handle = sandbox.commands.run("exec cat", background=True, stdin=True, envs={"MARK": "cat"}, cwd="/tmp")
    yield handle
    handle.kill()


def test_stdout_and_stderr_are_kept_apart(sandbox):
    result = sandbox.commands.run("echo out é; echo err >&2")
    assert (result.stdout, result.stderr, result.exit_code) == ("out é\n", "err\n", 0)


def test_a_failure_carries_its_code_and_output(sandbox):
    with pytest.raises(CommandExitException) as failure:
        sandbox.commands.run("echo out; echo err >&2; exit 7")
    assert (failure.value.exit_code, failure.value.stdout, failure.value.stderr) == (7, "out\n", "err\n")


def test_large_output_on_both_streams_arrives_whole(sandbox):
    result = sandbox.commands.run("seq 200000 >&2 & seq 200000; wait", timeout=300)
    expected = [str(number) for number in range(1, 200_001)]
    assert result.stdout.splitlines() == expected
    assert result.stderr.splitlines() == expected


def test_the_end_waits_for_the_output_of_children(sandbox):
    assert output(sandbox, "(while kill -0 $$ 2>/dev/null; do sleep 0.1; done; echo late) &") == "late"


def test_a_commands_variables_override_the_sandboxs_for_that_command(sandbox):
    command = "echo $FROM_CREATE $EXTRA"
    assert output(sandbox, command, envs={"FROM_CREATE": "command", "EXTRA": "a=b"}) == "command a=b"
    assert output(sandbox, command) == "sandbox"


def test_the_default_is_user_at_home(sandbox):
    assert output(sandbox, "echo $(id -un) $USER $LOGNAME $HOME $PWD") == "user user user /home/user /home/user"


def test_a_command_can_run_as_root(sandbox):
    assert output(sandbox, "echo $(id -u) $HOME $PWD", user="root") == "0 /root /root"


def test_an_unknown_user_is_refused(sandbox):
    with pytest.raises(AuthenticationException):
        sandbox.commands.run("true", user="stranger")


@pytest.mark.parametrize(("cwd", "expected"), [("/etc", "/etc"), ("..", "/home"), ("~/", "/home/user")])
def test_cwd_is_resolved_from_home(sandbox, cwd, expected):
    assert output(sandbox, "pwd -P", cwd=cwd) == expected


def test_a_missing_cwd_is_refused(sandbox):
    with pytest.raises(InvalidArgumentException):
        sandbox.commands.run("true", cwd="/no/such/folder")


def test_another_shell_can_be_chosen(sandbox):
    assert output(sandbox, "echo $0", shell=["/bin/sh", "-c"]) == "/bin/sh"


def test_callbacks_get_output_while_the_command_runs(sandbox, folder):
    stdout = []
    stderr = []

    def release(text):
        stdout.append(text)
        sandbox.files.write(f"{folder}/go", "")

    script = "echo waiting; until [[ -e go ]]; do sleep 0.1; done; echo released >&2"
    sandbox.commands.run(script, cwd=folder, on_stdout=release, on_stderr=stderr.append)
    assert ("".join(stdout), "".join(stderr)) == ("waiting\n", "released\n")


def test_background_commands_run_side_by_side(sandbox):
    handles = [sandbox.commands.run(f"read -r x; echo {n}$x", background=True, stdin=True) for n in range(3)]
    for handle in reversed(handles):
        handle.send_stdin("!\n")
    assert [handle.wait().stdout for handle in handles] == ["0!\n", "1!\n", "2!\n"]


def test_stdin_is_empty_unless_asked_for(sandbox):
    assert output(sandbox, "wc -c") == "0"


def test_input_reaches_a_running_command(sandbox, cat):
    sandbox.commands.send_stdin(cat.pid, "hello\n")
    assert read_until(cat, "\n") == "hello\n"


def test_closing_stdin_ends_the_input(sandbox, cat):
    cat.send_stdin(b"last words")
    sandbox.commands.close_stdin(cat.pid)
    assert cat.wait().stdout == "last words"


def test_streamed_input_keeps_its_order_and_leaves_stdin_open(sandbox, cat):
    lines = [f"{number}\n" for number in range(50)]
    sandbox.commands.stream_input(cat.pid, iter(lines))
    cat.send_stdin("end")
    cat.close_stdin()
    assert cat.wait().stdout == "".join(lines) + "end"


def test_a_running_command_is_listed(sandbox, cat):
    [process] = [process for process in sandbox.commands.list() if process.pid == cat.pid]
    assert (process.cmd, process.args, process.cwd) == ("/bin/bash", ["-l", "-c", "exec cat"], "/tmp")
    assert process.envs["MARK"] == "cat"


def test_a_finished_command_is_not_listed(sandbox, cat):
    cat.close_stdin()
    cat.wait()
    eventually(lambda: cat.pid not in pids(sandbox), "the command to leave the list")


def test_the_pid_is_the_guests_own(sandbox):
    handle = sandbox.commands.run("echo $$", background=True)
    assert int(handle.wait().stdout) == handle.pid


def test_a_command_outlives_its_connection(sandbox):
    pid = start_counter(sandbox)
    assert [next_count(sandbox, pid) for _ in range(2)] == [2, 3]
    assert sandbox.commands.kill(pid)


def test_every_connection_gets_the_output_and_the_end(sandbox, cat):
    second = sandbox.commands.connect(cat.pid)
    cat.send_stdin("both")
    cat.close_stdin()
    assert (cat.wait().stdout, second.wait().stdout) == ("both", "both")


def test_a_killed_command_ends_with_minus_one(sandbox, cat):
    assert sandbox.commands.kill(cat.pid)
    with pytest.raises(CommandExitException) as failure:
        cat.wait()
    assert failure.value.exit_code == -1


def test_an_unknown_pid_is_not_found(sandbox):
    assert not sandbox.commands.kill(NO_SUCH_PID)
    with pytest.raises(NotFoundException):
        sandbox.commands.connect(NO_SUCH_PID)
    with pytest.raises(NotFoundException):
        sandbox.commands.send_stdin(NO_SUCH_PID, "hello")


def test_a_timeout_kills_the_command(sandbox, unique):
    with pytest.raises(TimeoutException):
        sandbox.commands.run(f"exec sleep 600 # {unique}", timeout=3)
    eventually(lambda: unique not in str(sandbox.commands.list()), "the command to be killed")


def test_a_timeout_kills_a_command_that_nobody_watches(sandbox):
    handle = sandbox.commands.run("exec sleep 600", background=True, timeout=8)
    handle.disconnect()
    eventually(lambda: handle.pid not in pids(sandbox), "the command to be killed")


def test_a_timeout_of_connect_spares_the_command(sandbox, cat):
    with pytest.raises(TimeoutException):
        sandbox.commands.connect(cat.pid, timeout=1).wait()
    cat.send_stdin("alive\n")
    assert read_until(cat, "\n") == "alive\n"


@pytest.mark.parametrize("end", ["kill", "timeout"])
def test_a_kill_or_a_timeout_ends_every_descendant(sandbox, unique, end):
    nap = f"/tmp/{unique}"
    script = f"cp /bin/sleep {nap}; {nap} 999 & timeout 999 {nap} 999 & setsid -w {nap} 999 & "
    script += f"until [ $(pgrep -c {unique}) = 3 ]; do sleep 0.1; done; echo all up; wait"
    handle = sandbox.commands.run(script, background=True, timeout=12 if end == "timeout" else 0)
    read_until(handle, "all up")
    handle.disconnect()
    if end == "kill":
        assert sandbox.commands.kill(handle.pid)
    eventually(lambda: output(sandbox, f"pgrep -c {unique} || true") == "0", "every descendant to end")


def test_a_normal_exit_leaves_the_descendants_and_their_cgroup_is_reused_or_removed_after_them(sandbox):
    pid = output(sandbox, "sleep 999 >/dev/null 2>&1 & echo $!")
    cgroup = output(sandbox, f"echo /sys/fs/cgroup$(cut -d: -f3 /proc/{pid}/cgroup); kill {pid}")
    assert "/workload/command-" in cgroup
    probe = f"if test ! -d {cgroup} || grep -qx $$ {cgroup}/cgroup.procs; then echo yes; fi"
    eventually(lambda: output(sandbox, probe), "the cgroup to be reused or removed")


def test_the_timeout_of_a_command_that_has_exited_spares_what_it_detached(sandbox, unique):
    script = f"cp /bin/sleep /tmp/{unique}; setsid -f /tmp/{unique} 999 >/dev/null 2>&1; sleep 999 & echo started"
    handle = sandbox.commands.run(script, background=True, timeout=6)
    read_until(handle, "started")
    handle.disconnect()
    eventually(lambda: handle.pid not in pids(sandbox), "the timeout")
    assert output(sandbox, f"pkill -c {unique}") == "1"


def start_cli(server, *arguments):
    variables = {**os.environ, "SANDBOXD_URL": server.url, "SANDBOXD_API_KEY": server.key}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(["sandboxd", *arguments], env=variables, text=True, **pipes)


def test_a_command_of_the_cli_can_be_listed_fed_heard_and_killed(server, sandbox):
    script = "echo $$; cat; echo closed; sleep 999"
    with start_cli(server, "exec", sandbox.sandbox_id, "--", "sh", "-c", script) as cli:
        pid = int(cli.stdout.readline())
        (listed,) = (process for process in sandbox.commands.list() if process.pid == pid)
        assert (listed.cmd, listed.args) == ("sh", ["-c", script])
        handle = sandbox.commands.connect(pid)
        sandbox.commands.send_stdin(pid, "from the SDK\n")
        sandbox.commands.close_stdin(pid)
        assert read_until(handle, "closed\n") == "from the SDK\nclosed\n"
        assert sandbox.commands.kill(pid)
        assert (cli.stdout.read(), cli.wait()) == ("from the SDK\nclosed\n", 137)


def test_the_cli_attaches_to_a_command_of_an_sdk(server, sandbox):
    pid = start_counter(sandbox)
    with start_cli(server, "attach", sandbox.sandbox_id, str(pid), "--no-stdin") as listener:
        listener.stdin.close()
        # A listener that closed the input would end the counter, and fail this.
        eventually(lambda: next_count(sandbox, pid) and select.select([listener.stdout], [], [], 0)[0], "output")
        with start_cli(server, "attach", sandbox.sandbox_id, str(pid)) as cli:
            assert cli.communicate("last\n")[0].endswith(" last\n")
        assert (cli.returncode, listener.wait()) == (0, 0)
