"""Harbor's E2B environment, through `harbor run`. Its agent `oracle` runs a task's own solution, and needs no model."""

import json

import pytest
from e2b import Template

from frameworks.isolation import program_of
from harness.server import MEMORY_MIB

pytestmark = pytest.mark.full

TASK = {
    "task/instruction.md": "Double the number in number.txt.",
    "task/task.toml": f"""
schema_version = "1.4"

[environment]
cpus = 1
memory_mb = {MEMORY_MIB}
network_mode = "no-network"

[verifier.env]
PATH = "/opt/verifier:/usr/bin:/bin"
""",
    "task/environment/Dockerfile": """
FROM e2bdev/base
ENV PATH=/opt/image:/usr/sbin:/usr/bin:/bin
WORKDIR /app
COPY number.txt .
""",
    "task/environment/number.txt": "21",
    "task/solution/solve.sh": """#!/bin/bash
echo $(($(cat number.txt) * 2)) >answer.txt
echo "$(id -un) $PWD ${PATH%%:*}"
""",
    "task/tests/test.sh": """#!/bin/bash
echo "${PATH%%:*}"
cat /app/answer.txt | grep -cx 42 >/logs/verifier/reward.txt
""",
}


def run_job(isolated, name, agent):
    """Returns the folder of the job's one trial."""
    options = ["--path", "task", "--env", "e2b", "--agent", agent, "--jobs-dir", "jobs", "--job-name", name, "--yes"]
    print(isolated.run(program_of("harbor", "harbor"), "run", *options))
    [trial] = (isolated.folder / "jobs" / name).glob("task__*")
    return trial


def reward(trial):
    result = json.loads((trial / "result.json").read_text())
    assert result["exception_info"] is None, result["exception_info"]["exception_traceback"]
    return result["verifier_result"]["rewards"]["reward"]


def test_a_task_is_built_once_and_only_its_solution_is_rewarded(isolated, server, left_behind):
    isolated.write(TASK)
    solved = run_job(isolated, "solved", "oracle")
    assert reward(solved) == 1
    assert (solved / "agent/oracle.txt").read_text() == "root /app /opt/image\n"
    assert (solved / "verifier/test-stdout.txt").read_text() == "/opt/verifier\n"
    templates = server.api("GET", "/v2/templates").json()
    [name] = [template["templateID"] for template in templates if template["templateID"].startswith("harbor-")]
    tags = Template.get_tags(name)

    assert reward(run_job(isolated, "untouched", "nop")) == 0
    assert Template.get_tags(name) == tags
    assert not left_behind()
