"""The SDKs that need a process of their own."""

import shutil
import subprocess

import pytest

from harness import ENVIRONMENTS, TESTS


def run(*command):
    """Its output is shown if the test fails."""
    return subprocess.run(command, stdin=subprocess.DEVNULL, timeout=540, check=False).returncode


def test_python_sdk_2_21():
    assert run(ENVIRONMENTS / "python-2.21/bin/python", TESTS / "programs/old_sdk.py") == 0


def run_javascript(name, folder):
    # Node looks for a module's imports only in the folders above it.
    (folder / "node_modules").symlink_to(ENVIRONMENTS / "javascript/node_modules")
    tests = shutil.copy(TESTS / "javascript" / name, folder)
    return run("node", "--test", "--test-reporter=spec", "--test-force-exit", tests)


def test_javascript_sdk(tmp_path):
    assert run_javascript("sdk.test.mjs", tmp_path) == 0


@pytest.mark.full
def test_javascript_interpreter_and_builds(tmp_path, interpreter):
    assert run_javascript("interpreter.test.mjs", tmp_path) == 0


@pytest.mark.full
def test_an_old_interpreter_sdk_by_https(server, interpreter, monkeypatch, tmp_path):
    for name, value in server.sdk_variables_from_cli(tmp_path).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("E2B_SANDBOX_URL")
    assert run(ENVIRONMENTS / "python-2.21/bin/python", TESTS / "programs/old_interpreter.py") == 0
