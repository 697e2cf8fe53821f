"""What a release's daemon is made to store, and how to tell that a sandbox still holds it."""

import uuid
from dataclasses import dataclass, replace

from support import Json, wait_until
from support.client import Client, Sandbox
from support.host import GUEST_MEMORY_MIB
from support.mock import NAME as MOCK_NAME
from support.mock import Mock

TENANT = "team-a"
SECRET_VALUE = "the-value-that-the-release-stored"
TEMPLATE = "built"
SNAPSHOT = "saved"
LIFETIME_SECONDS = 86400
# The count is only in the process's memory, so it tells a process that went on from one that was started again.
COUNTER = "exec 3<>/tmp/count; while read -r; do echo $((++count)) >&3; done"


@dataclass(frozen=True)
class Contents:
    """What a guest holds: a file on its disk, a counting process, and the placeholder of the secret."""

    note: str
    counter_pid: int
    count: int
    placeholder: str


@dataclass
class Filled:
    """A sandbox, and what it must hold."""

    sandbox: Sandbox
    contents: Contents


@dataclass(frozen=True)
class Stored:
    admin_key: str
    tenant_key: str
    snapshot_id: str
    snapshot_contents: Contents
    # By the status that each had when the release was stopped.
    sandboxes: dict[str, Filled]
    openapi: Json


def store_everything(admin: Client, mock: Mock) -> Stored:
    key = admin.call("POST", "/keys", {"tenant": TENANT, "quotas": {"secrets": 1}})["key"]
    tenant = Client(admin.url, key)
    tenant.call("POST", "/secrets", {"name": "token", "value": SECRET_VALUE, "metadata": {"team": "red"}})
    build_template(tenant)

    running = fill(tenant, create(tenant, "base", mock), "snapshot")
    # After this request the snapshot also holds the address that the gateway gave the mock's name.
    assert_secret_reaches_mock(tenant, running.sandbox, running.contents.placeholder, mock)
    snapshot = tenant.call("POST", f"/sandboxes/{running.sandbox.id}/snapshots", {"name": SNAPSHOT})
    snapshot_contents = running.contents
    write_note(tenant, running, "running")
    assert_goes_on(tenant, running)

    paused = fill(tenant, create(tenant, "base", mock), "paused")
    tenant.call("POST", f"/sandboxes/{paused.sandbox.id}/pause-in-memory")

    suspended = fill(tenant, create(tenant, TEMPLATE, mock), "suspended")
    tenant.call("POST", f"/sandboxes/{suspended.sandbox.id}/pause")

    return Stored(
        admin_key=admin.key,
        tenant_key=tenant.key,
        snapshot_id=snapshot["snapshotID"],
        snapshot_contents=snapshot_contents,
        sandboxes={"running": running, "paused": paused, "suspended": suspended},
        openapi=admin.call("GET", "/openapi.json"),
    )


def build_template(client: Client) -> None:
    build = client.call("POST", "/v3/templates", {"name": TEMPLATE, "memoryMB": GUEST_MEMORY_MIB})["buildID"]
    recipe = {
        "fromTemplate": "base",
        "steps": [
            {"type": "ENV", "args": ["MODE", "from-the-build"]},
            {"type": "RUN", "args": ["echo from-a-step >/built", "root"]},
        ],
        "startCmd": "echo $$ >/tmp/new; mv /tmp/new /tmp/server; exec sleep infinity",
        "readyCmd": "test -e /tmp/server",
    }
    client.call("POST", f"/v2/templates/{TEMPLATE}/builds/{build}", recipe)

    def is_ready() -> bool:
        progress = client.call("GET", f"/templates/{TEMPLATE}/builds/{build}/status")
        assert progress["status"] != "error", progress
        return bool(progress["status"] == "ready")

    wait_until(is_ready, "the template's build")


def create(client: Client, template: str, mock: Mock) -> Sandbox:
    """The sandbox may reach the mock, and gets the secret both by a placeholder and by a header rule."""
    network = {
        "policy": {"allow": [f"{MOCK_NAME}:{mock.port}"]},
        "secrets": [{"name": "TOKEN", "hosts": [MOCK_NAME]}],
        "rules": {MOCK_NAME: [{"transform": {"headers": {"X-Key": "${e2b.secrets.token}"}}}]},
    }
    request = {"templateID": template, "timeout": LIFETIME_SECONDS, "metadata": {"team": "red"}, "network": network}
    return Sandbox.from_answer(client.call("POST", "/sandboxes", request))


def fill(client: Client, sandbox: Sandbox, note: str) -> Filled:
    placeholder = client.run(sandbox, "mkfifo /tmp/count; echo $TOKEN")
    assert placeholder not in {"", SECRET_VALUE}
    counter_pid = client.spawn(sandbox, COUNTER)
    filled = Filled(sandbox, Contents(note, counter_pid, count=0, placeholder=placeholder))
    write_note(client, filled, note)
    assert_goes_on(client, filled)
    return filled


def write_note(client: Client, filled: Filled, note: str) -> None:
    client.run(filled.sandbox, f"echo {note} >~/note; sync ~/note")
    filled.contents = replace(filled.contents, note=note)


def assert_goes_on(client: Client, filled: Filled) -> None:
    """The note is on the sandbox's disk, and its counter counts one further."""
    filled.contents = replace(filled.contents, count=filled.contents.count + 1)
    client.send_line(filled.sandbox, filled.contents.counter_pid)
    # A direct read comes from the disk, and not from the guest's page cache.
    script = "dd if=$HOME/note iflag=direct bs=4096 count=1 status=none; read -r count </tmp/count; echo $count"
    assert client.run(filled.sandbox, script).split() == [filled.contents.note, str(filled.contents.count)]


def assert_secret_reaches_mock(client: Client, sandbox: Sandbox, placeholder: str, mock: Mock) -> None:
    """curl verifies the gateway's certificate, so the guest must also still trust the gateway's authority."""
    path = f"/{uuid.uuid4()}"
    url = f"https://{MOCK_NAME}:{mock.port}{path}"
    client.run(sandbox, f"curl --fail --silent --show-error --header 'Authorization: Bearer {placeholder}' {url}")
    headers = mock.headers_by_path[path]
    assert headers["Authorization"] == f"Bearer {SECRET_VALUE}"
    assert headers["X-Key"] == SECRET_VALUE
