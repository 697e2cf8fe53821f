"""Waiting for something to happen, never for a fixed time."""

import time

from harness import TIMEOUT


def eventually(probe, what, seconds=TIMEOUT):
    """Returns the first true value of `probe()`."""
    deadline = time.monotonic() + seconds
    while not (value := probe()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.25)
    return value


def read_until(handle, text):
    """Reads a command's or a PTY's output as far as `text`, and returns what it read."""
    seen = ""
    for stdout, stderr, pty in handle:
        seen += stdout or stderr or pty.decode(errors="replace")
        if text in seen:
            return seen
    raise AssertionError(f"the output ended without {text!r}: {seen!r}")
