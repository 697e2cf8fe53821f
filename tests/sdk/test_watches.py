"""Watches, which the synchronous SDK polls. test_async.py has the streamed ones."""

import pytest
from e2b import FilesystemEventType as Change

from harness.waiting import eventually


def events_until(watch, name, change):
    """The events up to the poll that holds this one."""
    events = []

    def arrived():
        events.extend(watch.get_new_events())
        return (name, change) in [(event.name, event.type) for event in events]

    eventually(arrived, f"{change} of {name}", seconds=60)
    watch.stop()
    return events


@pytest.mark.parametrize(
    ("command", "name", "change"),
    [
        (": >new", "new", Change.CREATE),
        ("echo more >>old", "old", Change.WRITE),
        ("chmod 600 old", "old", Change.CHMOD),
        ("mv old new", "old", Change.RENAME),
        ("rm old", "old", Change.REMOVE),
    ],
)
def test_each_kind_of_change_is_reported(sandbox, folder, command, name, change):
    sandbox.files.write(f"{folder}/old", "hello")
    watch = sandbox.files.watch_dir(folder)
    sandbox.commands.run(command, cwd=folder)
    first = events_until(watch, name, change)[0]
    assert (first.name, first.type) == (name, change)


def test_an_event_is_reported_once(sandbox, folder):
    watch = sandbox.files.watch_dir(folder)
    sandbox.files.make_dir(f"{folder}/first")
    eventually(watch.get_new_events, "an event")
    sandbox.files.make_dir(f"{folder}/second")
    created = [event.name for event in events_until(watch, "second", Change.CREATE) if event.type == Change.CREATE]
    assert created == ["second"]


@pytest.mark.parametrize("recursive", [False, True])
def test_only_a_recursive_watch_sees_into_folders(sandbox, folder, recursive):
    sandbox.files.make_dir(f"{folder}/a/b")
    watch = sandbox.files.watch_dir(folder, recursive=recursive)
    sandbox.commands.run(": >a/b/deep; : >last", cwd=folder)
    names = {event.name for event in events_until(watch, "last", Change.CREATE)}
    assert names == ({"a/b/deep", "last"} if recursive else {"last"})


def test_a_recursive_watch_follows_new_folders(sandbox, folder):
    watch = sandbox.files.watch_dir(folder, recursive=True)
    sandbox.files.make_dir(f"{folder}/new")
    eventually(watch.get_new_events, "the folder's event")
    sandbox.files.write(f"{folder}/new/note", "hello")
    assert events_until(watch, "new/note", Change.CREATE)


def test_an_event_can_carry_its_entry(sandbox, folder):
    watch = sandbox.files.watch_dir(folder, include_entry=True)
    sandbox.files.make_dir(f"{folder}/new")
    assert events_until(watch, "new", Change.CREATE)[0].entry.path == f"{folder}/new"


@pytest.mark.parametrize("name", ["old", "new"])
def test_an_upload_is_reported_as_a_write_and_under_no_other_name(sandbox, folder, name):
    sandbox.files.write(f"{folder}/old", "hello")
    watch = sandbox.files.watch_dir(folder)
    sandbox.files.write(f"{folder}/{name}", "changed")
    assert {event.name for event in events_until(watch, name, Change.WRITE)} == {name}


def test_a_watch_outlasts_a_pause_and_misses_nothing(create):
    sandbox = create()
    watch = sandbox.files.watch_dir("/tmp")
    # More than the sockets between the guest and the daemon hold.
    before = [str(number) for number in range(1000)]
    sandbox.commands.run("cd /tmp; seq 0 999 | xargs mkdir")
    sandbox.pause()
    sandbox.connect(timeout=600).commands.run("mkdir /tmp/after")
    assert [event.name for event in events_until(watch, "after", Change.CREATE)] == [*before, "after"]


def test_a_stopped_watch_leaves_nothing_in_the_guest(create):
    sandbox = create()

    def count():
        return int(sandbox.commands.run("ls -l /proc/1/fd | grep -c inotify || :", user="root").stdout)

    watch = sandbox.files.watch_dir("/tmp")
    assert count() > 0
    watch.stop()
    eventually(lambda: count() == 0, "the watch to end")
