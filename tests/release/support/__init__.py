"""What the tests of earlier releases share."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

REPOSITORY = Path(__file__).resolve().parents[3]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", REPOSITORY / "target")).resolve()
TODAYS_PROGRAMS = TARGET / "release"
# In seconds. An emulated host under load is slow, and a passing test never waits this long.
TIMEOUT = 900

Json = Any


def wait_until(condition: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, f"waited {TIMEOUT} s for {what}"
        time.sleep(0.25)
