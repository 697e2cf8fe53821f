"""Filters, order and pages of `Sandbox.list`."""

import pytest
from e2b import Sandbox, SandboxQuery, SandboxState

GROUP = {"group": "listing"}
# The SDKs encode a metadata filter three times over.
AWKWARD = {"a key&=": "50%25 + é/?&x=y"}


@pytest.fixture(scope="module")
def ids(create_for_module):
    """Three sandboxes, oldest first. The last is paused."""
    made = [create_for_module(metadata=GROUP | extra) for extra in ({"place": "first"}, AWKWARD, {})]
    made[-1].pause()
    return [sandbox.sandbox_id for sandbox in made]


def listed(metadata=GROUP, order="asc", **filters):
    return [info.sandbox_id for info in Sandbox.list(SandboxQuery(metadata, **filters), order=order).next_items()]


def test_running_and_paused_sandboxes_are_listed_by_default(ids):
    states = {info.sandbox_id: info.state for info in Sandbox.list().next_items()}
    assert [states[id] for id in ids] == [SandboxState.RUNNING, SandboxState.RUNNING, SandboxState.PAUSED]


def test_an_entry_carries_its_metadata(ids):
    metadata = {info.sandbox_id: info.metadata for info in Sandbox.list().next_items()}
    assert metadata[ids[1]] == GROUP | AWKWARD


def test_every_pair_of_a_metadata_filter_must_match(ids):
    assert listed(GROUP | {"place": "first"}) == ids[:1]
    assert listed({"group": "another", "place": "first"}) == []


def test_a_metadata_filter_may_hold_any_character(ids):
    assert listed(AWKWARD) == [ids[1]]


def test_filter_by_state(ids):
    assert listed(state=[SandboxState.RUNNING]) == ids[:2]
    assert listed(state=[SandboxState.PAUSED]) == ids[2:]
    assert listed(state=[SandboxState.RUNNING, SandboxState.PAUSED]) == ids


def test_filter_by_template(ids):
    assert listed(template="base") == ids
    assert listed(template="another") == []


def test_filter_by_start_time(ids):
    first, second = (Sandbox.get_info(id).started_at for id in ids[:2])
    assert listed(started_after=first + (second - first) / 2) == ids[1:]


def test_descending_order_puts_the_newest_first(ids):
    assert listed(order="desc") == ids[::-1]


@pytest.mark.parametrize("order", ["asc", "desc"])
def test_pages_hold_each_sandbox_once(ids, order):
    expected = ids if order == "asc" else ids[::-1]
    pages = Sandbox.list(SandboxQuery(GROUP), limit=2, order=order)
    assert [info.sandbox_id for info in pages.next_items()] == expected[:2]
    assert pages.has_next
    assert [info.sandbox_id for info in pages.next_items()] == expected[2:]
    assert not pages.has_next
