"""Runs `sandboxd serve` on a KVM host, for SDKs that run natively outside it."""

import os
import sys
from pathlib import Path

TESTS = Path(__file__).resolve().parent.parent
# Where scripts/sdk-tools.sh installs the SDKs, this interpreter's among them.
ENVIRONMENTS = Path(sys.prefix).parent
# The stage of `./dev test` that is running, if any.
STAGE = os.environ.get("SANDBOXD_TEST_STAGE")
IS_FULL_RUN = bool(os.environ.get("SANDBOXD_TEST_FULL"))
MOCK_NAME = "mock.example.com"
# Seconds. An emulated host under load is slow, and a passing test never waits this long.
TIMEOUT = 120
