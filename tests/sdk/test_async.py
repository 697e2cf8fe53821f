"""The asynchronous Python SDK: each streaming call, and the rest briefly."""

import asyncio
import random

import pytest
from e2b import (
    ALL_TRAFFIC,
    AsyncSandbox,
    AsyncSecret,
    CommandExitException,
    FileNotFoundException,
    FilesystemEventType,
    PtySize,
    SandboxQuery,
    SandboxState,
    TimeoutException,
)

from harness import TIMEOUT

pytestmark = pytest.mark.anyio

DATA = random.Random(0).randbytes(300_000)


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def shared(sandbox):
    return await AsyncSandbox.connect(sandbox.sandbox_id, request_timeout=300)


@pytest.fixture
async def own(unique):
    async with await AsyncSandbox.create(timeout=3600, metadata={"test": unique}, request_timeout=300) as sandbox:
        yield sandbox


class Inbox:
    """A callback that keeps what it is given."""

    def __init__(self):
        self.items = []
        self._changed = asyncio.Event()

    def __call__(self, item):
        self.items.append(item)
        self._changed.set()

    async def until(self, condition):
        async with asyncio.timeout(TIMEOUT):
            while not condition(self.items):
                await self._changed.wait()
                self._changed.clear()

    async def shows(self, text):
        await self.until(lambda chunks: text in b"".join(chunks))


async def test_a_sandbox_is_found_timed_and_killed(own, unique):
    [listed] = await AsyncSandbox.list(SandboxQuery({"test": unique})).next_items()
    assert listed.sandbox_id == own.sandbox_id
    await own.set_timeout(900)
    await own.update_network({"deny_out": [ALL_TRAFFIC]})
    info = await own.get_info()
    assert info.end_at < listed.end_at
    assert info.network["deny_out"] == [ALL_TRAFFIC]
    assert await own.kill()
    assert not await own.is_running()


async def test_a_process_goes_on_after_a_pause(own):
    started = await own.commands.run("exec cat", background=True, stdin=True, timeout=0)
    await started.disconnect()
    assert await own.pause()
    assert (await own.get_info()).state == SandboxState.PAUSED
    await own.connect()
    handle = await own.commands.connect(started.pid)
    await handle.send_stdin("after")
    await handle.close_stdin()
    assert (await handle.wait()).stdout == "after"


async def test_forks_and_snapshots_copy_files(own):
    await own.files.write("note", "hello")
    [fork] = await own.fork(timeout=600)
    async with fork:
        assert await fork.files.read("note") == "hello"
    snapshot = await own.create_snapshot()
    assert [entry.snapshot_id for entry in await own.list_snapshots().next_items()] == [snapshot.snapshot_id]
    async with await AsyncSandbox.create(snapshot.snapshot_id) as copy:
        assert await copy.files.read("note") == "hello"
    assert await AsyncSandbox.delete_snapshot(snapshot.snapshot_id)


async def test_a_secret_is_made_updated_and_destroyed(unique):
    await AsyncSecret.create(unique, "first")
    assert (await AsyncSecret.update(unique, "second")).version == 2
    assert await AsyncSecret.destroy(unique)
    assert not await AsyncSecret.exists(unique)


async def test_output_is_streamed_while_the_command_runs(shared):
    stdout = Inbox()
    stderr = Inbox()
    script = "echo out; echo err >&2; read -r code; exit $code"
    handle = await shared.commands.run(script, background=True, stdin=True, on_stdout=stdout, on_stderr=stderr)
    await stdout.until(lambda chunks: "".join(chunks) == "out\n")
    await stderr.until(lambda chunks: "".join(chunks) == "err\n")
    await handle.send_stdin("7\n")
    with pytest.raises(CommandExitException) as failure:
        await handle.wait()
    assert failure.value.exit_code == 7


async def test_concurrent_commands_keep_their_own_output(shared):
    results = await asyncio.gather(*(shared.commands.run(f"echo {number}") for number in range(8)))
    assert [int(result.stdout) for result in results] == list(range(8))


async def test_streamed_input_arrives_before_its_stream_ends(shared):
    stdout = Inbox()
    handle = await shared.commands.run("exec cat", background=True, stdin=True, on_stdout=stdout)
    async with shared.commands.stream_input(handle.pid) as stream:
        await stream.send("one ")
        await stdout.until(bool)
        await stream.send(b"two")
    await handle.close_stdin()
    assert (await handle.wait()).stdout == "one two"


async def test_a_command_is_listed_and_killed(shared):
    handle = await shared.commands.run("exec sleep 600", background=True)
    assert handle.pid in [process.pid for process in await shared.commands.list()]
    assert await handle.kill()
    with pytest.raises(CommandExitException):
        await handle.wait()


async def test_a_command_times_out(shared):
    with pytest.raises(TimeoutException):
        await shared.commands.run("exec sleep 600", timeout=1)


async def test_a_terminal_is_used_resized_rejoined_and_killed(shared):
    before = Inbox()
    after = Inbox()
    first = await shared.pty.create(PtySize(rows=24, cols=80), before, timeout=300)
    await shared.pty.send_stdin(first.pid, b"stty size\n")
    await before.shows(b"24 80")
    await first.disconnect()
    second = await shared.pty.connect(first.pid, after, timeout=300)
    await shared.pty.resize(first.pid, PtySize(rows=50, cols=132))
    async with shared.pty.stream_input(first.pid) as stream:
        await stream.send(b"stty size\n")
    await after.shows(b"50 132")
    assert await shared.pty.kill(first.pid)
    with pytest.raises(CommandExitException):
        await second.wait()


@pytest.mark.parametrize("gzip", [False, True], ids=["plain", "gzip"])
async def test_a_file_is_streamed_in_and_out(shared, folder, gzip):
    async def chunks():
        for start in range(0, len(DATA), 70_000):
            yield DATA[start : start + 70_000]

    await shared.files.write(f"{folder}/data", chunks(), gzip=gzip)
    stream = await shared.files.read(f"{folder}/data", format="stream", gzip=gzip)
    assert b"".join([chunk async for chunk in stream]) == DATA


async def test_files_are_arranged(shared, folder):
    await shared.files.write_files([{"path": f"{folder}/{name}", "data": name} for name in "ab"])
    await shared.files.rename(f"{folder}/a", f"{folder}/c")
    await shared.files.remove(f"{folder}/b")
    assert await shared.files.make_dir(f"{folder}/d")
    assert {entry.name for entry in await shared.files.list(folder)} == {"c", "d"}
    assert (await shared.files.get_info(f"{folder}/c")).size == 1


@pytest.mark.parametrize(("recursive", "name"), [(False, "note"), (True, "inner/note")])
async def test_a_watch_streams_events(shared, folder, recursive, name):
    await shared.files.make_dir(f"{folder}/inner")
    inbox = Inbox()
    watch = await shared.files.watch_dir(folder, inbox, recursive=recursive, include_entry=True, timeout=0)
    await shared.files.write(f"{folder}/{name}", "hello")
    await inbox.until(lambda events: FilesystemEventType.WRITE in [event.type for event in events])
    await watch.stop()
    first = inbox.items[0]
    assert (first.name, first.type, first.entry.path) == (name, FilesystemEventType.CREATE, f"{folder}/{name}")


async def test_a_missing_folder_cannot_be_watched(shared, folder):
    with pytest.raises(FileNotFoundException):
        await shared.files.watch_dir(f"{folder}/missing", Inbox())


async def test_a_streamed_watch_outlasts_a_pause(own):
    inbox = Inbox()
    watch = await own.files.watch_dir("/tmp", inbox, timeout=0)
    await own.pause()
    await own.connect(timeout=600)
    await own.files.make_dir("/tmp/after")
    await inbox.until(bool)
    await watch.stop()
    assert inbox.items[0].name == "after"


async def test_a_watch_ends_with_its_sandbox(own):
    exits = Inbox()
    await own.files.watch_dir("/tmp", Inbox(), on_exit=exits, timeout=0)
    await own.kill()
    await exits.until(bool)
    assert isinstance(exits.items[0], TimeoutException)
