"""Pauses and snapshots of the disk alone, and resumes that boot."""

from contextlib import suppress
from threading import Thread

import pytest
from e2b import SandboxException, SandboxNotRunningException, SandboxState, ServiceBusyException

from harness.guest import next_count, output, pids, start_counter
from harness.waiting import eventually

BOOT_ID = "cat /proc/sys/kernel/random/boot_id"
# Nothing syncs these files, so at first they are only in the guest's memory.
WORK = "mkdir -p work/deep; for n in $(seq 20); do echo $n >work/deep/$n; done; head -c 3M /dev/urandom >work/large"
SUM = "cat work/deep/* work/large | cksum"
SLOW = {"timeout": 3600, "request_timeout": 300}


def work_in(sandbox):
    """Leaves files and a process, and returns a check that a sandbox has only the files."""
    boot, files = output(sandbox, f"{WORK}; {BOOT_ID}; {SUM}").splitlines()
    counter = start_counter(sandbox)

    def check(rebooted):
        assert pids(rebooted) == []
        new_boot, new_files = output(rebooted, f"{BOOT_ID}; {SUM}").splitlines()
        assert (new_boot != boot, new_files) == (True, files)

    check.counter = counter
    return check


def test_a_filesystem_pause_keeps_files_and_settings_and_no_process(server, create):
    sandbox = create(envs={"KEPT": "yes"}, lifecycle={"on_timeout": "pause", "auto_resume": True})
    settings = "echo $KEPT $E2B_SANDBOX_ID $(hostname) $(id -un) $PWD $SSL_CERT_FILE; ip -o route"
    before = output(sandbox, settings)
    check = work_in(sandbox)
    assert sandbox.pause(mode="filesystem")
    assert server.api("GET", f"/sandboxes/{sandbox.sandbox_id}").json()["pauseMode"] == "filesystem"
    with pytest.raises(SandboxNotRunningException):
        sandbox.commands.run("true")

    check(sandbox.connect(**SLOW))
    assert output(sandbox, settings) == before

    # The next pause has the memory again.
    counter = start_counter(sandbox)
    assert sandbox.pause(strict=True)
    assert server.api("GET", f"/sandboxes/{sandbox.sandbox_id}").json()["pauseMode"] == "full"
    assert next_count(sandbox, counter) == 2


def test_a_full_pause_can_be_resumed_by_a_reboot(create):
    sandbox = create()
    check = work_in(sandbox)
    assert pids(sandbox.connect(on_resume="reboot", **SLOW)) == [check.counter]
    sandbox.pause()
    check(sandbox.connect(on_resume="reboot", **SLOW))


def test_a_filesystem_snapshot_boots_and_leaves_its_source_running(create):
    source = create()
    check = work_in(source)
    snapshot = source.create_snapshot(mode="filesystem")
    copy = create(snapshot.snapshot_id)
    check(copy)
    assert output(copy, "echo $E2B_SANDBOX_ID $(hostname)").split() == [copy.sandbox_id] * 2
    source.pause()
    assert next_count(source.connect(**SLOW), check.counter) == 2


@pytest.mark.full
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_timeout_can_pause_the_disk_alone_and_a_fork_of_that_boots(create):
    sandbox = create(lifecycle={"on_timeout": {"action": "pause", "keep_memory": False}})
    check = work_in(sandbox)
    sandbox.set_timeout(1)
    eventually(lambda: sandbox.get_info().state == SandboxState.PAUSED, "the sandbox to pause")
    [fork] = sandbox.fork(**SLOW)
    with fork:
        check(fork)
    check(sandbox.connect(**SLOW))


def test_traffic_cannot_be_set_to_resume_a_disk(server):
    request = {"autoPause": True, "autoPauseMemory": False, "autoResume": {"enabled": True}}
    reply = server.api("POST", "/v2/sandboxes", json=request)
    assert (reply.status_code, "without its memory" in reply.text) == (400, True)


@pytest.mark.full
def test_a_guest_that_does_not_answer_fails_only_a_pause_that_needs_it(create):
    sandbox = create()
    # The agent may join the cgroup that it freezes, and then never answers a freeze.
    output(sandbox, "echo 1 >/sys/fs/cgroup/workload/cgroup.procs", user="root")
    for options in [{"strict": True}, {"mode": "filesystem"}]:
        with pytest.raises(ServiceBusyException, match="does not answer"):
            sandbox.pause(request_timeout=400, retries=0, **options)
        assert sandbox.get_info().state == SandboxState.RUNNING
    assert sandbox.pause(request_timeout=400)


def test_a_paused_sandbox_gives_no_snapshot_of_its_disk_alone(create):
    sandbox = create()
    sandbox.pause()
    with pytest.raises(SandboxException, match=r"^409: resume the sandbox first"):
        sandbox.create_snapshot(mode="filesystem")


@pytest.mark.full
def test_uploads_that_a_filesystem_pause_cuts_off_leave_a_sound_disk(create):
    sandbox = create()

    def upload():
        with suppress(Exception):
            sandbox.files.write_files([{"path": f"many/{n // 10}/{n}", "data": "whole"} for n in range(3000)])

    thread = Thread(target=upload)
    thread.start()
    eventually(lambda: sandbox.files.exists("many/3"), "the upload to begin")
    sandbox.pause(mode="filesystem")
    thread.join()
    # Reading an entry whose inode did not reach the disk fails, and so does reusing a block that is not marked.
    script = "find many -type f ! -empty -exec grep -L whole {} +; cp -R many copy; diff -r many copy; ls many | wc -l"
    assert int(output(sandbox.connect(**SLOW), f"set -e; {script}")) > 3
