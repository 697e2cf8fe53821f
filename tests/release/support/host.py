"""One KVM host, on which a release's daemon and then today's serve the same data folder."""

import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from support import TARGET, TIMEOUT, TODAYS_PROGRAMS
from support.client import Client
from support.mock import NAME as MOCK_NAME
from support.mock import Mock

GUEST_MEMORY_MIB = 128
HOST_MEMORY_MIB = 4096
# Both daemons write here, one after the other.
LOG = TARGET / "releases/daemon.log"


class Host:
    """Our end of inside.py."""

    def __init__(self, process: subprocess.Popen[bytes], port: int) -> None:
        assert process.stdin
        assert process.stdout
        self._process = process
        self._requests = process.stdin
        self._answers = process.stdout
        self._url = f"http://127.0.0.1:{port}"

    @contextmanager
    def serving(self, programs: Path) -> Iterator[Client]:
        """Yields an administrator's client of one build's daemon, and then stops the daemon with SIGTERM."""
        self._requests.write(bytes(programs / "sandboxd") + b"\n")
        yield Client(self._url, self._await_line("serving"))
        self._process.terminate()
        assert self._await_line("exited") == "0", "the daemon failed to stop cleanly"

    def _await_line(self, first_word: str) -> str:
        """Returns the rest of the next line."""
        readable, _, _ = select.select([self._answers], [], [], TIMEOUT)
        assert readable, f"waited {TIMEOUT} s for the line {first_word!r}"
        line = self._answers.readline().decode().strip()
        assert line.startswith(first_word), f"expected {first_word!r}, got {line or 'the end of the host'}"
        return line.removeprefix(first_word).strip()


@contextmanager
def running(mock: Mock) -> Iterator[Host]:
    port = free_port()
    with tempfile.TemporaryDirectory() as folder, LOG.open("a") as log:
        variables = {**os.environ, "TMPDIR": folder}
        # The release is to make its own first key.
        variables.pop("SANDBOXD_API_KEY", None)
        process = subprocess.Popen(
            command(port, mock),
            env=variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            # `select` cannot see a line that is in a buffer of ours.
            bufsize=0,
            start_new_session=True,
        )
        with process:
            try:
                yield Host(process, port)
            finally:
                # After a failure on hardware KVM, the group still holds a daemon.
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def command(port: int, mock: Mock) -> list[str | Path]:
    return [
        *(TODAYS_PROGRAMS / "emulated-host", "--memory", str(HOST_MEMORY_MIB)),
        *("--forward", f"{port}:{port}", "--reach", str(mock.port), "--"),
        # Without its virtual environment, Python reads fewer shared files as it starts.
        *(os.path.realpath(sys.executable), "-I", "-S", Path(__file__).with_name("inside.py")),
        *("--accel", "kvm", "--listen", f"127.0.0.1:{port}", "--default-memory", str(GUEST_MEMORY_MIB)),
        *("--allow-private", "127.0.0.1/32", "--resolve", f"{MOCK_NAME}=127.0.0.1", "--upstream-ca", mock.authority),
    ]


def free_port() -> int:
    """A port below those that Linux hands out, which no other socket gets before the daemons listen on it."""
    for port in range(18000 + os.getpid() % 500, 19000):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port from 18000 to 19000 is free")
