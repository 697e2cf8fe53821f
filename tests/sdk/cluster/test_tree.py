"""Checkpoints, trees and stats, asked of a node that does not own the sandbox."""

import json

import pytest


@pytest.mark.full
def test_any_node_starts_a_sandbox_from_a_checkpoint_and_answers_for_its_tree_and_stats(cluster):
    owner, other = cluster.nodes(2)
    sandbox = cluster.create_on(owner)
    checkpoint = other.cli("checkpoint", sandbox.sandbox_id).stdout.strip()
    started = other.create(checkpoint)
    assert other.info(started)["node"] == owner.name

    nodes = json.loads(other.cli("tree", started.sandbox_id, "--json").stdout)["nodes"]
    assert [node["id"] for node in nodes] == [sandbox.sandbox_id, checkpoint, started.sandbox_id]
    usage = {stats["sandboxID"]: stats["usage"] for stats in json.loads(other.cli("stats", "--json").stdout)}
    assert usage[started.sandbox_id]["memoryBytes"] > 0
    started.kill()
    sandbox.kill()
