"""Calls a daemon's API.

The calls are plain HTTP in the first release's form. An SDK would come to need routes that a release lacks.
"""

import base64
import json
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import httpx

from support import TIMEOUT, Json

# Before each message of a Connect stream: its flags and its length.
ENVELOPE = struct.Struct(">BI")


@dataclass(frozen=True)
class Sandbox:
    id: str
    token: str

    @staticmethod
    def from_answer(answer: Json) -> "Sandbox":
        return Sandbox(answer["sandboxID"], answer["envdAccessToken"])


class Client:
    """Calls a daemon with one API key."""

    def __init__(self, url: str, key: str) -> None:
        self.url = url
        self.key = key

    def request(self, method: str, path: str, body: Json = None) -> httpx.Response:
        headers = {"X-API-Key": self.key}
        return httpx.request(method, self.url + path, json=body, headers=headers, timeout=TIMEOUT, trust_env=False)

    def call(self, method: str, path: str, body: Json = None) -> Json:
        """Returns the JSON of an answer, which must be a success."""
        response = self.request(method, path, body)
        assert response.is_success, f"{method} {path}: {response.status_code} {response.text}"
        return response.json() if response.content else None

    def run(self, sandbox: Sandbox, script: str) -> str:
        """Returns the output of a script, which must succeed."""
        output = {"stdout": b"", "stderr": b""}
        exit_code = None
        with self._start(sandbox, script, stdin=False) as events:
            for event in events:
                for stream, data in event.get("data", {}).items():
                    output[stream] += base64.b64decode(data)
                if "end" in event:
                    exit_code = event["end"].get("exitCode", 0)
        assert exit_code == 0, f"{script}: {output}"
        return output["stdout"].decode().strip()

    def spawn(self, sandbox: Sandbox, script: str) -> int:
        """Leaves a script running, and returns its pid."""
        with self._start(sandbox, script, stdin=True) as events:
            return int(next(events)["start"]["pid"])

    def send_line(self, sandbox: Sandbox, pid: int) -> None:
        message = {"process": {"pid": pid}, "input": {"stdin": base64.b64encode(b"\n").decode()}}
        self.ask_guest(sandbox, "process.Process/SendInput", message)

    def ask_guest(self, sandbox: Sandbox, method: str, message: Json) -> Json:
        with self._call_guest(sandbox, method, "application/json", json.dumps(message).encode()) as response:
            return json.loads(response.read())

    @contextmanager
    def _start(self, sandbox: Sandbox, script: str, stdin: bool) -> Iterator[Iterator[Json]]:
        message = json.dumps({"process": {"cmd": "/bin/bash", "args": ["-ec", script]}, "stdin": stdin}).encode()
        body = ENVELOPE.pack(0, len(message)) + message
        with self._call_guest(sandbox, "process.Process/Start", "application/connect+json", body) as response:
            yield read_events(response)

    @contextmanager
    def _call_guest(self, sandbox: Sandbox, method: str, content_type: str, body: bytes) -> Iterator[httpx.Response]:
        url = f"{self.url}/{method}"
        headers = {"E2b-Sandbox-Id": sandbox.id, "X-Access-Token": sandbox.token, "Content-Type": content_type}
        with httpx.stream("POST", url, content=body, headers=headers, timeout=TIMEOUT, trust_env=False) as response:
            assert response.is_success, f"{method}: {response.status_code} {response.read()!r}"
            yield response


def read_events(response: httpx.Response) -> Iterator[Json]:
    unread = b""
    for chunk in response.iter_bytes():
        unread += chunk
        while len(unread) >= ENVELOPE.size:
            _flags, length = ENVELOPE.unpack_from(unread)
            end = ENVELOPE.size + length
            if len(unread) < end:
                break
            message = json.loads(unread[ENVELOPE.size : end])
            unread = unread[end:]
            assert "error" not in message, message
            if "event" in message:
                yield message["event"]
