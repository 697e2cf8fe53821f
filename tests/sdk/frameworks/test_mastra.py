"""Mastra's `@mastra/e2b`."""

import shutil

import pytest

from frameworks.isolation import NODE_MODULES, PROGRAMS

pytestmark = pytest.mark.full


def test_an_agent_finds_its_paused_sandbox_again_and_replaces_a_killed_one(isolated, left_behind):
    # Node looks for a module's imports only in the folders above it.
    (isolated.folder / "node_modules").symlink_to(NODE_MODULES)
    report = isolated.report("node", shutil.copy(PROGRAMS / "mastra_agent.mjs", isolated.folder))
    assert "hello user draft" in report["first"]["output"]
    assert "broken" in report["failure"]["output"]
    assert "Exit code: 3" in report["failure"]["output"]
    assert report["stateWhenStopped"] == "paused"
    assert report["reopened"] == report["first"]
    assert report["afterPause"] == report["first"]
    assert "hello again" in report["afterKill"]["output"]
    assert report["afterKill"]["id"] != report["first"]["id"]
    assert not left_behind()
