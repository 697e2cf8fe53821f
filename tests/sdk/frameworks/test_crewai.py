"""CrewAI's three E2B tools."""

import json

import pytest

from frameworks.isolation import PROGRAMS, program_of

pytestmark = pytest.mark.full


def run_crew(isolated, sandbox, *calls):
    """Returns the text that the model was given for each call."""
    return isolated.report(program_of("crewai"), PROGRAMS / "crewai_crew.py", sandbox.sandbox_id, json.dumps(calls))


def test_a_crew_runs_a_command_and_works_with_files(isolated, left_behind, create):
    sandbox = create()
    path = "/home/user/notes/plan.txt"
    command, _, read, listed = run_crew(
        isolated,
        sandbox,
        ("exec", {"command": "echo $GREETING $(id -un) $PWD", "cwd": "/tmp"}),
        ("files", {"action": "write", "path": path, "content": "one two"}),
        ("files", {"action": "read", "path": path}),
        ("files", {"action": "list", "path": "/home/user/notes"}),
    )
    assert "hello user /tmp" in command
    assert "one two" in read
    assert f"'path': '{path}'" in listed
    assert sandbox.files.read(path) == "one two"
    assert left_behind() == {sandbox.sandbox_id}


def test_a_crew_runs_cells_that_share_their_variables(isolated, server, interpreter, left_behind, create):
    # CrewAI pins an interpreter SDK that always dials https://PORT-ID.DOMAIN, so it must trust the daemon's authority.
    isolated.variables |= server.sdk_variables_from_cli(isolated.folder)
    sandbox = create()
    printed, value, error = run_crew(
        isolated,
        sandbox,
        ("python", {"code": "number = 1234; print('half is', number // 2)"}),
        ("python", {"code": "number * 1001"}),
        ("python", {"code": "number / 0"}),
    )
    assert "half is 617" in printed
    assert "1235234" in value
    assert "ZeroDivisionError" in error
    assert left_behind() == {sandbox.sandbox_id}
