"""Each node stores its own part of the history, and any node reads all parts."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

pytestmark = pytest.mark.full


def test_any_node_reads_and_follows_the_history_of_another_nodes_sandbox(cluster, unique):
    owner, other = cluster.nodes(2)
    cursor = other.api("GET", "/events?limit=0").json()["cursor"]
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(other.api, "GET", f"/events?kinds=state&wait=30&after={cursor}")
        sandbox = other.connect(cluster.create_on(owner))
        assert waiting.result().json()["entries"][0]["cause"] == "created"
    sandbox.commands.run("true")
    sandbox.kill()

    logs = other.cli("logs", sandbox.sandbox_id, "--follow").stdout
    assert "exited with 0" in logs
    assert logs.endswith("ended, as it was killed\n")
    described = json.loads(other.cli("inspect", "--all-tenants", sandbox.sandbox_id).stdout)
    assert (described["endCause"], described["node"]) == ("killed", owner.name)

    as_stranger = {"Sandboxd-Tenant": unique}
    assert other.api("GET", f"/sandboxes/{sandbox.sandbox_id}/history", as_stranger).status_code == 404
    assert other.api("GET", "/events", as_stranger).json()["entries"] == []
