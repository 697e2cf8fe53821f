"""Plain `run`, with or without KVM, against an HTTPS server and a real proxy on the real machine's loopback."""

import functools
import http.server
import ssl
import subprocess
import tempfile
import threading
from pathlib import Path

import pytest

from harness import MOCK_NAME
from harness.caches import copy_base
from harness.certificates import make_certificates
from harness.cli import Cli
from harness.ports import free_ports
from harness.waiting import eventually

REPOSITORY = """
git init -q work; echo cloned >work/note; git -C work add note
git -C work -c user.name=test -c user.email=test@example.com commit -qm first
git clone -q --bare work site/repo.git; git -C site/repo.git update-server-info
"""


@pytest.fixture(scope="module", autouse=True)
def server():
    """These tests need no daemon."""


@pytest.fixture(scope="module")
def cli():
    with tempfile.TemporaryDirectory() as home:
        copy_base(Path(home, "cache"))
        make_certificates(home)
        yield Cli(Path(home), "example.com")


@pytest.fixture(scope="module")
def site_port(cli):
    cli.shell(REPOSITORY)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(cli.home / "mock.pem", cli.home / "mock.key")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=cli.home / "site")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        site.socket = context.wrap_socket(site.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=site.serve_forever).start()
        yield site.server_port
        site.shutdown()


@pytest.fixture
def proxy(tmp_path):
    """The URL of a tinyproxy that wants a login, and its log."""
    [port] = free_ports(1)
    log = tmp_path / "log"
    log.touch()
    (tmp_path / "config").write_text(f'Listen 127.0.0.1\nPort {port}\nBasicAuth me hunter2\nLogFile "{log}"\n')
    with subprocess.Popen(["tinyproxy", "-d", "-c", tmp_path / "config"]) as process:
        try:
            eventually(lambda: "Accepting connections" in log.read_text(), "the proxy to listen")
            yield f"http://me:hunter2@127.0.0.1:{port}", log
        finally:
            process.kill()


def test_a_clone_works_directly_and_then_by_the_suggested_policy_through_a_proxy(cli, site_port, proxy):
    proxy_url, proxy_log = proxy
    run = ["run", "--memory", "128", "--allow-private", "127.0.0.1", "--upstream-ca", "authority.pem"]
    run += ["--resolve", f"{MOCK_NAME}=127.0.0.1", "--resolve", "private.test=127.0.0.2"]
    site = f"{MOCK_NAME}:{site_port}"
    clone = f"git clone -q https://{site}/repo.git; cat repo/note"

    first = [*run, "--allow", f"*:{site_port}", "--audit-log", "audit.log", "--", "sh", "-ec"]
    stdout, _ = cli(*first, f"{clone}; curl -s http://private.test:{site_port}", HTTPS_PROXY=proxy_url)
    assert stdout.startswith("cloned\n")
    assert "127.0.0.2 is private" in stdout
    assert "CONNECT" not in proxy_log.read_text()

    policy, _ = cli("policy", "suggest", "audit.log")
    assert policy == f'version = 1\nallow = [\n    "GET {site}/repo.git",\n]\n'
    (cli.home / "policy.toml").write_text(policy)
    second = [*run, "--policy", "policy.toml", "--upstream-proxy", "env", "--", "sh", "-ec"]
    others = f"curl -so /dev/null -w '%{{http_code}}' https://{site}/"
    others += "; getent hosts other.test || env | grep hunter2 || :"
    assert cli(*second, f"{clone}; {others}", HTTPS_PROXY=proxy_url)[0] == "cloned\n403"
    assert f"CONNECT 127.0.0.1:{site_port}" in proxy_log.read_text()
