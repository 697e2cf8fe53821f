"""The server's process, and plain HTTP to it."""

import json
import os
import secrets
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx

from harness import ENVIRONMENTS, MOCK_NAME, STAGE, TESTS
from harness.certificates import make_certificates
from harness.images import HTPASSWD
from harness.loopback import client
from harness.ports import free_ports
from harness.waiting import eventually

LOG = ENVIRONMENTS / (f"server-{STAGE}.log" if STAGE else "server.log")
MEMORY_MIB = 128


def log_tail(log=LOG):
    return "\n".join(log.read_text(errors="replace").splitlines()[-30:]) if log.exists() else ""


def new_key():
    return f"e2b_{secrets.token_hex(20)}"


class Endpoint:
    """A daemon's API, on our loopback."""

    def __init__(self, port, key):
        self.port = port
        self.key = key
        self.url = f"http://127.0.0.1:{port}"

    def variables(self):
        """Every address that an SDK would otherwise take to be E2B's cloud."""
        return {
            "E2B_API_URL": self.url,
            "E2B_SANDBOX_URL": self.url,
            "E2B_VOLUME_API_URL": self.url,
            "E2B_DOMAIN": f"localhost:{self.port}",
            "E2B_API_KEY": self.key,
        }

    def sdk_variables_from_cli(self, cache):
        own = {"SANDBOXD_URL": self.url, "SANDBOXD_API_KEY": self.key, "SANDBOXD_CACHE_DIR": str(cache)}
        return json.loads(subprocess.check_output(["sandboxd", "env", "--json"], env={**os.environ, **own}))

    def request(self, method, target, **options):
        """Sends a request with no credentials, to a path or to a URL on this server."""
        url = httpx.URL(self.url).join(target)
        assert (url.host, url.port) == ("127.0.0.1", self.port), f"{url} is not on the server"
        return client.request(method, url, **options)

    def api(self, method, path, headers=None, **options):
        return self.request(method, path, headers={"X-API-Key": self.key, **(headers or {})}, **options)


def unreachable_variables():
    """Points an SDK at a closed port of our own."""
    [port] = free_ports(1)
    return Endpoint(port, "e2b_0").variables()


class Server(Endpoint):
    def __init__(self, cached_template, has_registry):
        """The server starts with the cache's snapshot of `cached_template`, in place of taking its own."""
        self.cached_template = cached_template
        port, self.mock_port, self.registry_port = free_ports(3)
        super().__init__(port, new_key())
        self.registry = f"127.0.0.1:{self.registry_port}" if has_registry else ""

    @contextmanager
    def running(self, folder):
        make_certificates(folder)
        self.mock_authority = Path(folder, "authority.pem").read_text()
        Path(folder, "htpasswd").write_text(HTPASSWD)
        with LOG.open("wb") as log:
            process = subprocess.Popen(
                self._command(folder),
                env={**os.environ, "SANDBOXD_API_KEY": self.key, "TMPDIR": folder},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            eventually(lambda: self._is_healthy(process), "the server to answer /health", seconds=1800)
            yield self
        finally:
            process.kill()
            process.wait()

    def _command(self, folder):
        # Not `python3`, which may be a version manager's script that takes seconds under emulation.
        python = [os.path.realpath(sys.executable), "-I", "-S"]
        return [
            *("emulated-host", "--memory", "6144", "--forward", f"{self.port}:{self.port}"),
            *("--forward", f"{self.registry_port}:{self.registry_port}", "--"),
            *(*python, TESTS / "harness/inside.py", folder, str(self.mock_port), self.registry, self.cached_template),
            *("--accel", "kvm", "--listen", f"127.0.0.1:{self.port}"),
            *("--default-egress", "public", "--default-memory", str(MEMORY_MIB)),
            *("--allow-private", "127.0.0.1/32", "--resolve", f"{MOCK_NAME}=127.0.0.1"),
            *("--upstream-ca", f"{folder}/authority.pem", "--auto-tls", "localhost"),
        ]

    def _is_healthy(self, process):
        assert process.poll() is None, f"the server exited with {process.returncode}"
        try:
            if self.registry:
                client.get(f"http://{self.registry}/v2/")
            return self.request("GET", "/health").status_code == 200
        except httpx.TransportError:
            return False
