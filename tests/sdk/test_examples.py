"""The programs in examples/."""

import os
import subprocess
import sys

import pytest

from harness import MOCK_NAME, TESTS


def run(name, *arguments, **variables):
    command = [sys.executable, TESTS.parents[1] / "examples" / name, *arguments]
    return subprocess.check_output(command, env={**os.environ, **variables}, text=True)


def test_the_coding_agent_keeps_the_fix_that_passes():
    said = run("coding_agent.py")
    assert (said.count(": fails"), said.count(": passes")) == (3, 1)
    assert "+    return sum(values) / (len(values))" in said


@pytest.mark.full
def test_the_data_analysis_gives_totals_and_a_chart(interpreter, tmp_path):
    assert "'units': [41, 37]" in run("data_analysis.py", tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_the_api_gets_the_token(server):
    echoed = run("secret_api_call.py", f"https://{MOCK_NAME}:{server.mock_port}/", API_TOKEN="only-the-api-sees-this")
    assert b"Bearer only-the-api-sees-this" in bytes.fromhex(echoed)
