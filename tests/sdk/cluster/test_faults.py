"""Nodes that die, drain or freeze, and services that are down."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.guest import next_count, output, start_counter
from harness.nodes import LONG_TIMEOUT
from harness.waiting import eventually

pytestmark = pytest.mark.timeout(3 * LONG_TIMEOUT, func_only=True)

PYTHON = """exec python3 -ISuc '
import sys
for count, line in enumerate(sys.stdin, 1):
    print(count, line, end="")'"""


def is_running_on(node, sandbox, asking):
    info = asking.info(sandbox)
    return info.get("node") == node.name and info.get("status") == "running"


def test_what_could_never_be_stored_is_refused_at_once(cluster):
    node, _ = cluster.nodes(2)
    sandbox = node.create(metadata={"large": "x" * 200_000})
    rules = {"example.com": [{"transform": {"headers": {f"X-{it}": "x" * 4000 for it in range(20)}}}]}
    for reply in [
        node.api("PUT", f"/sandboxes/{sandbox.sandbox_id}/network", json={"rules": rules}),
        node.api("POST", "/secrets", json={"name": "large", "value": "x", "metadata": {"large": "x" * 300_000}}),
    ]:
        assert (reply.status_code, "240 KiB" in reply.text) == (400, True), reply.text


def test_one_sandbox_outlasts_a_drain_and_a_frozen_owner(cluster):
    """The short form of the tests below. The daemon's unit tests have the outages."""
    first, second = cluster.nodes(2)
    sandbox = cluster.create_on(first)
    pid = start_counter(sandbox)

    second.cli("node", "drain", first.name)
    eventually(lambda: is_running_on(second, sandbox, asking=first), "the sandbox to move", LONG_TIMEOUT)
    assert next_count(first.connect(sandbox), pid) == 2
    second.cli("node", "open", first.name)
    eventually(lambda: not any(it["draining"] for it in first.api("GET", "/nodes").json()), "the node to open")

    second.post(sandbox, "checkpoint").raise_for_status()
    second.await_stored(sandbox)
    second.signal_all(signal.SIGSTOP)
    try:
        eventually(lambda: is_running_on(first, sandbox, asking=first), "the other node to take over", LONG_TIMEOUT)
        assert next_count(first.connect(sandbox), pid) == 3
    finally:
        second.signal_all(signal.SIGCONT)
    eventually(lambda: second.running() == 0, "the stale copy to end")
    eventually(lambda: is_running_on(first, sandbox, asking=second), "the woken node to learn of the new owner")


@pytest.mark.full
def test_a_dead_nodes_sandboxes_go_on_elsewhere_and_racing_resumes_leave_one_owner(cluster):
    doomed, *others = cluster.nodes(3)
    suspended, checkpointed, unstored, killed = (cluster.create_on(doomed) for _ in range(4))
    pids = [start_counter(suspended, PYTHON), start_counter(checkpointed)]
    suspended.pause()
    killed.pause()
    doomed.post(checkpointed, "checkpoint").raise_for_status()
    for sandbox in (suspended, checkpointed, killed):
        doomed.await_stored(sandbox)
    assert next_count(checkpointed, pids[1]) == 2
    killed.kill()
    doomed.kill()

    def resume(node):
        """Asks without a pause, so that both nodes are at it when the lease expires."""
        while (reply := node.post(suspended, "connect")).status_code in (502, 503):
            pass
        return reply.status_code

    with ThreadPoolExecutor(4) as threads:
        assert sorted(threads.map(resume, others * 2)) == [200, 200, 200, 201]
    assert len({node.info(suspended)["node"] for node in others}) == 1
    assert next_count(others[0].connect(suspended), pids[0]) == 2

    eventually(
        lambda: others[1].info(checkpointed).get("status") == "running",
        "the checkpointed sandbox to resume",
        LONG_TIMEOUT,
    )
    assert "its node died" in others[0].info(checkpointed)["mishap"]
    assert next_count(others[1].connect(checkpointed), pids[1]) == 2
    assert [others[0].post(it, "connect").status_code for it in (unstored, killed)] == [404, 404]
    assert sum(node.running() for node in others) == 2


@pytest.mark.full
def test_a_drain_loses_nothing_and_nor_does_a_stop(cluster):
    first, second = cluster.nodes(2)
    sandboxes = [cluster.create_on(first) for _ in range(3)]
    running, paused, suspended = sandboxes
    pids = [start_counter(it) for it in sandboxes]
    output(running, "echo unsynced > ~/file")
    first.post(paused, "pause-in-memory").raise_for_status()
    suspended.pause()

    def places(node):
        return [(node.info(it)["node"], node.info(it)["status"]) for it in sandboxes]

    second.cli("node", "drain", first.name.upper())
    # Still through the first node, and with no call to resume it.
    assert output(running, "cat ~/file") == "unsynced"
    expected = [(second.name, state) for state in ("running", "paused", "suspended")]
    eventually(lambda: places(first) == expected, "each sandbox to move in its state")
    assert first.info(first.create())["node"] == second.name
    assert first.running() == 0
    assert next_count(running, pids[0]) == 2

    second.cli("node", "open", first.name)
    eventually(lambda: not any(it["draining"] for it in second.api("GET", "/nodes").json()), "the node to open")
    second.process.terminate()
    assert second.process.wait() == 0
    assert [next_count(first.connect(it), pid) for it, pid in zip(sandboxes, pids, strict=True)] == [3, 2, 2]
    assert first.cli("node", "ls").stdout.splitlines()[1].split()[0] == first.name
    assert len(first.api("GET", "/nodes").json()) == 1


@pytest.mark.full
def test_a_frozen_node_that_wakes_is_fenced(cluster):
    frozen, other = cluster.nodes(2)
    busy, ended = (cluster.create_on(frozen) for _ in range(2))
    pid = start_counter(busy)
    frozen.post(busy, "checkpoint").raise_for_status()
    frozen.post(ended, "checkpoint").raise_for_status()
    for sandbox in (busy, ended):
        frozen.await_stored(sandbox)
    busy.files.write("/tmp/stale", "")
    frozen.signal_all(signal.SIGSTOP)
    try:
        for sandbox in (busy, ended):
            eventually(
                lambda it=sandbox: other.info(it).get("node") == other.name, "the other node to take over", LONG_TIMEOUT
            )
        other.connect(ended).kill()
        assert next_count(other.connect(busy), pid) == 2
        other.post(busy, "pause").raise_for_status()
        other.await_stored(busy)
        stored = cluster.store.layers(cluster.PREFIX)
        with ThreadPoolExecutor() as threads:
            # These wait in the frozen node's socket, and race with its discovery that it is fenced.
            late = [threads.submit(frozen.post, it, "checkpoint") for it in (busy, ended)]
            frozen.signal_all(signal.SIGCONT)
            assert all(it.result().status_code != 500 for it in late)
    finally:
        frozen.signal_all(signal.SIGCONT)

    eventually(lambda: frozen.running() == 0 and frozen.info(busy).get("node") == other.name, "the stale copies to end")
    assert cluster.store.layers(cluster.PREFIX) == stored
    assert frozen.info(ended) == other.info(ended) == {}
    eventually(lambda: len(other.api("GET", "/nodes").json()) == 2, "the woken node to join again")
    # Killing the new owner shows that the store holds its state, and not the stale copy's.
    other.kill()
    eventually(lambda: frozen.info(busy).get("node") == frozen.name, "the woken node to take over", LONG_TIMEOUT)
    busy = frozen.connect(busy)
    assert (next_count(busy, pid), busy.files.exists("/tmp/stale")) == (3, False)


@pytest.mark.full
@pytest.mark.parametrize("service", ["store", "Kubernetes"])
def test_with_a_service_down_sandboxes_go_on_and_a_suspend_says_that_it_is_not_stored(cluster, service):
    owner, other = cluster.nodes(2)
    running, suspended = (other.connect(cluster.create_on(owner)) for _ in range(2))
    pids = [start_counter(running), start_counter(suspended)]
    stored = cluster.create_on(owner)
    for sandbox, route in [(running, "checkpoint"), (stored, "pause")]:
        owner.post(sandbox, route).raise_for_status()
        owner.await_stored(sandbox)
    if service == "store":
        cluster.store.server.process.send_signal(signal.SIGSTOP)
    else:
        cluster.kubernetes.server.stop()
    try:
        assert other.post(suspended, "pause").headers["Sandboxd-Stored"] == "false"
        assert next_count(other.connect(suspended), pids[1]) == 2
        assert "suspended on its host, but not yet stored" in other.cli("suspend", suspended.sandbox_id).stderr
        assert (owner.info(suspended)["stored"], owner.metric("unstored_sandboxes")) == (False, 1)
        assert output(other.create(), "echo new") == "new"
        if service == "Kubernetes":
            assert "Kubernetes" in owner.info(suspended)["storeError"]
            assert owner.api("POST", f"/nodes/{owner.name}/drain").status_code == 503
            eventually(lambda: "cannot renew its lease" in other.post(stored, "connect").text, "the leases to run out")
            assert [other.api("DELETE", f"/sandboxes/{stored.sandbox_id}").status_code for _ in range(2)] == [503] * 2
        else:
            assert other.post(stored, "connect").status_code == 201
        assert next_count(running, pids[0]) == 2
    finally:
        if service == "store":
            cluster.store.server.process.send_signal(signal.SIGCONT)
        else:
            cluster.kubernetes.start_server()
    other.await_stored(suspended)
    assert next_count(other.connect(suspended), pids[1]) == 3
    assert (next_count(running, pids[0]), other.info(running)["node"]) == (3, owner.name)
    # A drain that failed has still closed the node.
    is_draining = {it["name"]: it["draining"] for it in owner.api("GET", "/nodes").json()}
    assert is_draining[owner.name] == (service == "Kubernetes")
    owner.cli("node", "open", owner.name)
