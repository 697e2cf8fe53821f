"""The daemon behind the console, and its tenants."""

import json
import uuid
from pathlib import Path

from e2b import Sandbox

from harness import MOCK_NAME
from harness.server import Endpoint, Server


class ConsoleServer(Server):
    """Has a ceiling, and a directory that administrators may mount."""

    def __init__(self):
        super().__init__(cached_template="", has_registry=False)
        self.mock = f"{MOCK_NAME}:{self.mock_port}"

    def _command(self, folder):
        self.mountable = Path(folder, "projects")
        self.mountable.mkdir()
        ceiling = Path(folder, "ceiling.toml")
        ceiling.write_text(f"allow = {json.dumps(['*.example.com', 'tcp://db.example.com:5432', self.mock])}")
        return [*super()._command(folder), "--ceiling", ceiling, "--allow-mount", self.mountable]

    def project(self, name, files):
        """Makes a directory that can be mounted, and returns its path."""
        root = self.mountable / name
        root.mkdir()
        for path, text in files.items():
            (root / path).write_text(text)
        return str(root)


class Tenant(Endpoint):
    """A new tenant, which starts with nothing."""

    def __init__(self, server, name=None, admin=False):
        self.name = name or f"t{uuid.uuid4().hex[:12]}"
        made = server.api("POST", "/keys", json={"tenant": self.name, "admin": admin}).raise_for_status().json()
        super().__init__(server.port, made["key"])
        self.key_id = made["keyID"]

    def call(self, method, path, body=None):
        """Returns the JSON of an answer that must be a success."""
        answer = self.api(method, path, json=body, timeout=600)
        assert answer.is_success, answer.text
        return answer.json() if answer.content else None

    def create(self, name, allow=(), **fields):
        """Returns E2B's handle on a new sandbox, which may reach only `allow`."""
        request = {"name": name, "timeout": 3600, "network": {"policy": {"allow": list(allow)}}, **fields}
        return self.connect(self.call("POST", "/sandboxes", request)["sandboxID"])

    def connect(self, sandbox_id):
        return Sandbox.connect(sandbox_id, api_key=self.key, request_timeout=300)

    def info(self, sandbox):
        return self.call("GET", f"/sandboxes/{sandbox.sandbox_id}")

    def sandboxes(self):
        return self.call("GET", "/v2/sandboxes?state=running,paused,lost")

    def kill_all(self):
        for sandbox in self.sandboxes():
            self.api("DELETE", f"/sandboxes/{sandbox['sandboxID']}")
