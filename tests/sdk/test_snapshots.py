"""Snapshots, which serve as templates."""

import pytest
from e2b import Sandbox, SandboxException

from harness.guest import next_count, start_counter


@pytest.fixture(scope="module")
def source(create_for_module):
    return create_for_module()


@pytest.fixture(scope="module")
def counter(source):
    return start_counter(source)


@pytest.fixture(scope="module")
def snapshots(source, counter):
    """One named `first` and one with no name. Each has its own text in `note`."""
    source.files.write("note", "first")
    first = source.create_snapshot("first")
    source.files.write("note", "second")
    second = source.create_snapshot()
    yield first, second
    for snapshot in (first, second):
        Sandbox.delete_snapshot(snapshot.snapshot_id)


def ids(snapshots):
    return sorted(snapshot.snapshot_id for snapshot in snapshots)


def test_a_snapshot_bears_its_name(snapshots):
    assert any("first" in name for name in snapshots[0].names)


def test_the_source_goes_on(source, counter, snapshots):
    assert next_count(source, counter) == 2


def test_a_sandbox_starts_with_the_snapshots_files_and_processes(create, counter, snapshots):
    copy = create(snapshots[1].snapshot_id)
    assert copy.files.read("note") == "second"
    assert next_count(copy, counter) == 2


def test_a_snapshots_name_serves_as_a_template(create, snapshots):
    assert create("first").files.read("note") == "first"


def test_all_snapshots_are_listed(snapshots):
    assert set(ids(snapshots)) <= set(ids(Sandbox.list_snapshots().next_items()))


def test_snapshots_are_listed_by_source(sandbox, source, snapshots):
    assert ids(source.list_snapshots().next_items()) == ids(snapshots)
    assert sandbox.list_snapshots().next_items() == []


def test_snapshots_are_listed_by_name(snapshots):
    assert ids(Sandbox.list_snapshots(name="first").next_items()) == [snapshots[0].snapshot_id]


def test_snapshots_are_listed_in_pages(source, snapshots):
    pages = source.list_snapshots(limit=1)
    [one] = pages.next_items()
    [other] = pages.next_items()
    assert ids([one, other]) == ids(snapshots)
    assert not pages.has_next


def test_a_snapshot_outlives_its_source_and_a_copy_outlives_the_snapshot(create, unique):
    source = create()
    source.files.write("note", "kept")
    snapshot = source.create_snapshot(unique)
    source.kill()
    copy = create(snapshot.snapshot_id)
    assert Sandbox.delete_snapshot(snapshot.snapshot_id)
    assert copy.files.read("note") == "kept"


def test_a_deleted_snapshot_is_gone(create):
    snapshot_id = create().create_snapshot().snapshot_id
    assert Sandbox.delete_snapshot(snapshot_id)
    assert not Sandbox.delete_snapshot(snapshot_id)
    assert snapshot_id not in ids(Sandbox.list_snapshots().next_items())
    with pytest.raises(SandboxException, match=r"^404: "):
        create(snapshot_id)
