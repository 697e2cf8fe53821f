"""The E2B provider of `inspect-sandboxes`."""

import pytest

from frameworks.isolation import PROGRAMS, program_of
from harness.server import MEMORY_MIB

pytestmark = pytest.mark.full

COMPOSE = f"""
services:
  default:
    image: e2bdev/base
    environment: [GREETING=hello]
x-e2b:
  cpu_count: 1
  memory_mb: {MEMORY_MIB}
"""


def test_a_sample_is_solved_and_scored_in_a_template_built_from_its_image(isolated, left_behind):
    isolated.write({"compose.yaml": COMPOSE})
    report = isolated.report(program_of("inspect"), PROGRAMS / "inspect_task.py")
    assert [output.strip() for output in report["outputs"]] == ["root /root hello ready", "broken", ""]
    assert report["score"] == "C"
    assert report["details"] == {
        "piped": "PIPED",
        "missing": "FileNotFoundError",
        "directory": "IsADirectoryError",
        "slow": "SandboxTimeoutError",
    }
    assert not left_behind()
