"""The E2B sandbox extension of OpenAI's Agents SDK."""

import json

import pytest
from e2b import Sandbox

from frameworks.isolation import PROGRAMS, program_of

pytestmark = pytest.mark.full


def work_and_resume(isolated, **options):
    """Checks what the tools told the model, and returns the program's report."""
    report = isolated.report(program_of("openai-agents"), PROGRAMS / "openai_agent.py", json.dumps(options))
    assert "user /workspace hello draft" in report["read"]
    assert "exited with code 3" in report["failure"]
    assert "broken" in report["failure"]
    assert "twice is 42" in report["typed"]
    assert "final" in report["resumed"]
    return report


def test_an_agents_workspace_moves_to_a_new_sandbox_as_an_archive(isolated, left_behind):
    report = work_and_resume(isolated)
    assert report["second_id"] != report["first_id"]
    assert "outside" not in report["resumed"]
    assert not left_behind()


def test_an_agents_whole_disk_moves_to_a_new_sandbox_as_a_snapshot(isolated, left_behind):
    report = work_and_resume(isolated, workspace_persistence="snapshot")
    assert report["second_id"] != report["first_id"]
    assert "outside" in report["resumed"]
    assert not left_behind()


def test_an_agent_goes_on_in_the_sandbox_that_it_paused(isolated, left_behind):
    report = work_and_resume(isolated, pause_on_exit=True)
    assert left_behind() == {report["first_id"]} == {report["second_id"]}
    assert "outside" in report["resumed"]
    assert Sandbox.get_info(report["first_id"]).state == "paused"
