"""Reaching a guest's ports by host name."""

import os
import socket
import ssl

import pytest
from websockets.sync.client import connect

from harness import TIMEOUT
from harness.certificates import make_certificates
from harness.guest import SITE_PORT, output, start_site
from harness.waiting import read_until


@pytest.fixture(scope="module")
def host(sandbox):
    start_site(sandbox)
    return sandbox.get_host(SITE_PORT)


@pytest.fixture(scope="module")
def private(create_for_module):
    sandbox = create_for_module(network={"allow_public_traffic": False})
    start_site(sandbox)
    return sandbox


def test_a_host_name_holds_the_port_and_the_id(server, sandbox):
    assert sandbox.get_host(8000) == f"8000-{sandbox.sandbox_id}.localhost:{server.port}"


@pytest.mark.parametrize("path", ["/a%20b/c?d=e&f", "/health", "/files?path=x", "/v2/sandboxes"])
def test_any_path_reaches_the_guest_unchanged(server, host, path):
    reply = server.request("GET", path, headers={"Host": host})
    assert (reply.status_code, reply.text) == (200, f"GET {path} HTTP/1.1\r\n")


def test_a_large_body_goes_both_ways(server, host):
    body = os.urandom(1 << 20)
    reply = server.request("POST", "/", headers={"Host": host}, content=body)
    assert reply.content == b"POST / HTTP/1.1\r\n" + body


def test_a_port_can_be_named_by_headers(server, sandbox, host):
    reply = server.request("GET", "/", headers={"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "8000"})
    assert reply.text == "GET / HTTP/1.1\r\n"


def test_a_websocket_carries_messages_both_ways(server, host):
    connection = socket.create_connection(("127.0.0.1", server.port))
    with connect(f"ws://{host}/", sock=connection, open_timeout=TIMEOUT, ping_interval=None) as websocket:
        for message in ("text", b"\x00\xff"):
            websocket.send(message)
            assert websocket.recv(TIMEOUT) == message


@pytest.mark.parametrize(
    ("name", "scheme"), [("Authorization", "Bearer "), ("X-Access-Token", ""), ("X-API-Key", "")], ids=str
)
def test_a_server_gets_its_own_credentials_and_never_ours(server, sandbox, private, host, name, scheme):
    infos = [server.api("GET", f"/sandboxes/{it.sandbox_id}").json() for it in (sandbox, private)]
    for ours in [server.key, *(info["envdAccessToken"] for info in infos)]:
        headers = [("Host", host), (name, f"{scheme}the-apps-own"), (name, scheme + ours)]
        assert server.request("GET", "/", headers=headers).text == f"GET / HTTP/1.1\r\n{scheme}the-apps-own"


def test_a_closed_port_says_so(server, sandbox):
    reply = server.request("GET", "/", headers={"Host": sandbox.get_host(8001)})
    assert reply.status_code == 502
    assert (reply.json()["message"], reply.json()["port"]) == ("The sandbox is running but port is not open", 8001)


def test_an_unknown_sandbox_says_so(server):
    reply = server.request("GET", "/", headers={"Host": f"8000-{'x' * 20}.localhost:{server.port}"})
    assert reply.status_code == 502
    assert "was not found" in reply.json()["message"]


def test_the_guest_api_answers_by_host_name(server, sandbox, folder):
    sandbox.files.write(f"{folder}/note", "hello")
    reply = server.request("GET", sandbox.download_url(f"{folder}/note"), headers={"Host": sandbox.get_host(49983)})
    assert reply.text == "hello"


def test_the_guest_api_is_not_public(server, sandbox):
    reply = server.request("GET", "/files?path=/etc/passwd", headers={"Host": sandbox.get_host(49983)})
    assert reply.status_code == 401


@pytest.mark.parametrize("headers", [{}, {"E2B-Traffic-Access-Token": "wrong"}], ids=["no token", "a wrong token"])
def test_a_private_port_refuses(server, private, headers):
    assert server.request("GET", "/", headers={"Host": private.get_host(SITE_PORT), **headers}).status_code == 403


def test_a_private_port_accepts_its_token(server, private):
    headers = {"Host": private.get_host(SITE_PORT), "E2B-Traffic-Access-Token": private.traffic_access_token}
    assert server.request("GET", "/", headers=headers).status_code == 200


def test_commands_need_no_traffic_token(private):
    assert output(private, "echo hello") == "hello"


def test_a_sandbox_can_hide_its_loopback_and_have_a_port_that_speaks_https(server, create, tmp_path):
    network = {"expose_localhost_ports": False, "https_ports": [8443]}
    sandbox = create(network=network)
    assert network.items() <= sandbox.get_info().network.items()
    make_certificates(tmp_path)
    sandbox.files.write("both.pem", (tmp_path / "mock.pem").read_text() + (tmp_path / "mock.key").read_text())
    for address in ["0.0.0.0:8443", "127.0.0.1:8000"]:
        handle = sandbox.commands.run(f"openssl s_server -www -cert both.pem -accept {address}", background=True)
        read_until(handle, "ACCEPT")
        handle.disconnect()
    sandbox.pause()
    sandbox.connect(timeout=600)

    assert "s_server -www" in server.request("GET", "/", headers={"Host": sandbox.get_host(8443)}).text
    assert "port is not open" in server.request("GET", "/", headers={"Host": sandbox.get_host(8000)}).text


def test_a_host_name_works_by_https_with_what_env_prints(server, host, tmp_path):
    variables = server.sdk_variables_from_cli(tmp_path)
    assert variables["E2B_DOMAIN"] == f"localhost:{server.port}"
    context = ssl.create_default_context(cafile=variables["SSL_CERT_FILE"])

    def connect_to(name):
        return context.wrap_socket(socket.create_connection(("127.0.0.1", server.port), TIMEOUT), server_hostname=name)

    with connect_to(host.split(":")[0]) as stream:
        stream.sendall(f"GET /secure HTTP/1.0\r\nHost: {host}\r\n\r\n".encode())
        assert stream.makefile("rb").readline().split()[1] == b"200"
    with pytest.raises(ssl.SSLError):
        connect_to("example.com")
