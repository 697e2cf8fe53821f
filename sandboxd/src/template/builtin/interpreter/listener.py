"""A small HTTP server, with one request to a connection.

A sandbox's first call pays for each page that it writes to. `http.server` would start a thread for the call, and parse
its headers as an email's.
"""

import contextlib
import json
import socket
import threading
import traceback
from collections.abc import Callable
from typing import Any, BinaryIO

MAX_HEAD = 128 << 10
MAX_BODY = 64 << 20
# One takes the next request, and one is there for a request that comes meanwhile.
IDLE_THREADS = 2


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Exchange:
    """A request and its answer, both in JSON."""

    def __init__(self, connection: socket.socket, reader: BinaryIO) -> None:
        self.connection = connection
        self._reader = reader
        self._head_left = MAX_HEAD
        words = self._read_head_line().split()
        if len(words) != 3:
            raise Refusal(400, "the request must start with a method, a path and a version")
        self.method, self.path, _ = words
        self._headers: dict[str, str] = {}
        while line := self._read_head_line():
            name, _, value = line.partition(":")
            self._headers[name.lower()] = value.strip().lower()
        if self._headers.get("expect") == "100-continue":
            connection.sendall(b"HTTP/1.1 100 \r\n\r\n")
        self.body = self._read_body()

    def _read_head_line(self) -> str:
        line = self._reader.readline(self._head_left)
        self._head_left -= len(line)
        if not self._head_left:
            raise Refusal(431, "a request's headers may hold at most 128 KiB")
        return line.decode("latin-1").strip()

    def _read_body(self) -> dict[str, Any]:
        text = bytearray()
        try:
            if "chunked" in self._headers.get("transfer-encoding", ""):
                while size := int(self._reader.readline(100), 16):
                    text += self._read(size + 2, len(text))[:-2]
                self._reader.readline(100)
            body = json.loads(text or self._read(int(self._headers.get("content-length", 0)), 0) or b"{}")
        except (ValueError, RecursionError) as error:
            raise Refusal(400, f"cannot read the request's JSON: {error}") from error
        if not isinstance(body, dict):
            raise Refusal(400, "the request must be a JSON object")
        return body

    def _read(self, size: int, so_far: int) -> bytes:
        if not 0 <= size <= MAX_BODY - so_far:
            raise Refusal(413, "a request may hold at most 64 MiB")
        return self._reader.read(size)

    def answer(self, value: object) -> None:
        send_whole(self.connection, 200, value)

    def begin_stream(self) -> None:
        self.connection.sendall(head(200, "Transfer-Encoding: chunked"))

    def stream(self, value: object, last: bool = False) -> None:
        """Sends one line. It does not fail if the client has hung up, since the code's output must still be drained."""
        line = json.dumps(value).encode() + b"\n"
        with contextlib.suppress(OSError):
            self.connection.sendall(b"%x\r\n%s\r\n%s" % (len(line), line, b"0\r\n\r\n" if last else b""))


def head(status: int, framing: str) -> bytes:
    return f"HTTP/1.1 {status} \r\nContent-Type: application/json\r\nConnection: close\r\n{framing}\r\n\r\n".encode()


def send_whole(connection: socket.socket, status: int, value: object) -> None:
    text = json.dumps(value).encode()
    connection.sendall(head(status, f"Content-Length: {len(text)}") + text)


class Listener:
    """Serves each request on a thread that was already waiting. With no polling, an idle sandbox stays asleep."""

    def __init__(self, port: int, handle: Callable[[Exchange], None]) -> None:
        self._socket = socket.create_server(("127.0.0.1", port))
        # Each connection inherits this.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._handle = handle
        self._lock = threading.Lock()
        self._idle = 0
        with self._lock:
            for _ in range(IDLE_THREADS):
                self._add_thread()

    def _add_thread(self) -> None:
        threading.Thread(target=self._accept, daemon=True).start()
        self._idle += 1

    def _accept(self) -> None:
        while True:
            try:
                connection, _ = self._socket.accept()
            except OSError:
                continue
            with self._lock:
                self._idle -= 1
                if not self._idle:
                    # If the guest has no room for a thread, later requests wait for this one.
                    with contextlib.suppress(RuntimeError):
                        self._add_thread()
            try:
                self._serve(connection)
            except Exception:
                traceback.print_exc()
            with self._lock:
                if self._idle >= IDLE_THREADS:
                    return
                self._idle += 1

    def _serve(self, connection: socket.socket) -> None:
        with connection, connection.makefile("rb") as reader:
            try:
                self._handle(Exchange(connection, reader))
            except Refusal as refusal:
                send_whole(connection, refusal.status, {"code": refusal.status, "message": str(refusal)})
