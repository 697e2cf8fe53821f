"""A client of the console's terminal."""

import json
from contextlib import contextmanager

from websockets.sync.client import connect

from harness import TIMEOUT

PROTOCOL = "sandboxd.terminal.v1"


def sign_in(server, key):
    """Returns the token of a session that a page of the server has opened."""
    headers = {"X-API-Key": key, "Origin": server.url}
    return server.request("POST", "/console/sessions", headers=headers).raise_for_status().json()["token"]


class Terminal:
    def __init__(self, websocket):
        self.websocket = websocket
        self.rows = {}

    def send(self, kind, **fields):
        self.websocket.send(json.dumps({"type": kind, **fields}))

    def run(self, line):
        self.send("text", text=line)
        self.send("key", key="Enter")

    def receive(self):
        message = json.loads(self.websocket.recv(TIMEOUT))
        self.rows.update({line["row"]: line["spans"] for line in message.get("lines", [])})
        return message

    def await_row(self, text):
        """Returns the spans of a row that ends with this text."""
        while True:
            for spans in self.rows.values():
                if "".join(span["text"] for span in spans).endswith(text):
                    return spans
            message = self.receive()
            assert message["type"] == "screen", (message, self.rows)

    def last_message(self):
        while (message := self.receive())["type"] == "screen":
            pass
        return message


@contextmanager
def open_terminal(server, sandbox_id, credential, query="", origin=None):
    url = f"ws://127.0.0.1:{server.port}/sandboxes/{sandbox_id}/terminal?{query}"
    options = {"subprotocols": [PROTOCOL, f"sandboxd.bearer.{credential}"], "origin": origin or server.url}
    with connect(url, proxy=None, open_timeout=TIMEOUT, ping_interval=None, max_queue=None, **options) as websocket:
        assert websocket.subprotocol == PROTOCOL
        yield Terminal(websocket)
