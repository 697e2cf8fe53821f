"""What becomes of a connection when the daemon answers before it has read the request's body."""

from contextlib import closing
from http.client import HTTPConnection

import pytest

from harness import TIMEOUT

GONE = {"E2b-Sandbox-Id": "x" * 20, "Content-Type": "application/connect+json"}


@pytest.fixture
def connection(server):
    with closing(HTTPConnection("127.0.0.1", server.port, timeout=TIMEOUT)) as connection:
        yield connection


def send_head(connection, headers):
    connection.putrequest("POST", "/process.Process/Start")
    for name, value in {**GONE, **headers}.items():
        connection.putheader(name, value)
    connection.endheaders()


@pytest.mark.parametrize(
    ("headers", "body"),
    [({"Transfer-Encoding": "chunked"}, b"2\r\n{}\r\n0\r\n\r\n"), ({"Content-Length": "500000"}, bytes(500_000))],
    ids=["chunked", "with a length"],
)
def test_the_connection_serves_another_request(connection, headers, body):
    send_head(connection, headers)
    refusal = connection.getresponse()
    assert (refusal.status, b"was not found" in refusal.read()) == (502, True)
    first_socket = connection.sock
    connection.send(body)
    connection.request("GET", "/health")
    assert (connection.getresponse().status, connection.sock) == (200, first_socket)


def test_a_client_that_waits_to_send_its_body_is_told_that_the_connection_closes(connection):
    send_head(connection, {"Content-Length": "500000", "Expect": "100-continue"})
    refusal = connection.getresponse()
    assert (refusal.status, refusal.headers["Connection"]) == (502, "close")
