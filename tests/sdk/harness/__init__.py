"""Runs `sandboxd serve` on a KVM host, for SDKs that run natively outside it."""

import sys
from pathlib import Path

TESTS = Path(__file__).resolve().parent.parent
# Where scripts/test-sdk.sh installs the SDKs, this interpreter's among them.
ENVIRONMENTS = Path(sys.prefix).parent
MOCK_NAME = "mock.example.com"
# Seconds. An emulated host under load is slow, and a passing test never waits this long.
PATIENCE = 120
