"""An HTTPS server on loopback that records the headers of each request."""

import ssl
import subprocess
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

NAME = "mock.example.com"


class Recorder(BaseHTTPRequestHandler):
    server: "Mock"

    def do_GET(self) -> None:
        self.server.headers_by_path[self.path] = self.headers
        self.send_response(204)
        self.end_headers()


class Mock(ThreadingHTTPServer):
    def __init__(self, folder: Path) -> None:
        super().__init__(("127.0.0.1", 0), Recorder)
        make_certificates(folder)
        self.authority = folder / "authority.pem"
        self.port = self.server_address[1]
        self.headers_by_path: dict[str, Message] = {}
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(folder / "mock.pem", folder / "mock.key")
        self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)


@contextmanager
def serving(folder: Path) -> Iterator[Mock]:
    with Mock(folder) as mock:
        threading.Thread(target=mock.serve_forever, daemon=True).start()
        try:
            yield mock
        finally:
            mock.shutdown()


def make_certificates(folder: Path) -> None:
    """Writes authority.pem and mock.pem, each with its .key."""

    def issue(name: str, subject: str, extensions: list[str], signer: Sequence[str] = ()) -> None:
        command = ["openssl", "req", "-x509", "-config", "/dev/null", "-days", "2", "-subj", f"/CN={subject}"]
        command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
        command += ["-keyout", f"{name}.key", "-out", f"{name}.pem", *signer]
        for extension in extensions:
            command += ["-addext", extension]
        subprocess.run(command, cwd=folder, check=True)

    issue("authority", "Release tests", ["basicConstraints=critical,CA:TRUE", "keyUsage=critical,keyCertSign"])
    issue(
        "mock",
        NAME,
        ["basicConstraints=CA:FALSE", "extendedKeyUsage=serverAuth", f"subjectAltName=DNS:{NAME}"],
        signer=["-CA", "authority.pem", "-CAkey", "authority.key"],
    )
