"""The SDKs that need a process of their own."""

import shutil
import subprocess

from harness import ENVIRONMENTS, TESTS


def run(*command):
    """Its output is shown if the test fails."""
    return subprocess.run(command, stdin=subprocess.DEVNULL, timeout=540, check=False).returncode


def test_python_sdk_2_21():
    assert run(ENVIRONMENTS / "python-2.21/bin/python", TESTS / "programs/old_sdk.py") == 0


def test_javascript_sdk(tmp_path):
    # Node looks for a module's imports only in the folders above it.
    (tmp_path / "node_modules").symlink_to(ENVIRONMENTS / "javascript/node_modules")
    tests = shutil.copy(TESTS / "javascript/sdk.test.mjs", tmp_path)
    assert run("node", "--test", "--test-reporter=spec", "--test-force-exit", tests) == 0
