"""Any node takes any request."""

import socket

import pytest
from e2b import Sandbox, Template
from websockets.sync.client import connect

from harness import TIMEOUT
from harness.guest import SITE_PORT, output, start_site
from harness.nodes import LONG_TIMEOUT
from harness.server import MEMORY_MIB
from harness.waiting import eventually


def test_calls_streams_and_ports_reach_the_owner_and_a_create_writes_nothing_to_kubernetes(cluster):
    owner, other = cluster.nodes(2)
    entries = cluster.kubernetes.run("kubectl", "get", "configmaps", "--output=name")
    sandbox = other.connect(cluster.create_on(owner))
    assert cluster.kubernetes.run("kubectl", "get", "configmaps", "--output=name") == entries
    assert other.info(sandbox)["node"] == owner.name

    sandbox.files.write("/tmp/large", bytes(range(256)) * 8192)
    assert sandbox.files.read("/tmp/large", format="bytes") == bytes(range(256)) * 8192
    assert len(other.request("GET", sandbox.download_url("/tmp/large")).content) == 2 << 20
    assert other.request("GET", sandbox.download_url("/tmp/large").replace("large", "other")).status_code == 401
    assert other.cli("exec", sandbox.sandbox_id, "--", "cat", input="tunnelled").stdout == "tunnelled"

    start_site(sandbox)
    host = sandbox.get_host(SITE_PORT)
    forged = {"Sandboxd-Hops": "9"}
    page = other.request("GET", "/news", headers={"Host": host, **forged})
    assert page.text.startswith("GET /news ")
    with connect(
        f"ws://{host}/", sock=socket.create_connection(("127.0.0.1", other.port)), open_timeout=TIMEOUT
    ) as websocket:
        websocket.send("echo")
        assert websocket.recv(TIMEOUT) == "echo"
    sandbox.kill()
    assert owner.info(sandbox) == {}


def test_creates_are_spread_and_lists_repeats_and_quotas_span_the_nodes(cluster, unique):
    one, two = cluster.nodes(2)
    key = {"X-API-Key": one.cli("key", "create", "--tenant", unique, "--quota", "sandboxes=5").stdout.strip()}
    repeats = [node.api("POST", "/sandboxes", {**key, "Idempotency-Key": "same"}).json() for node in (two, one)]
    assert repeats[0] == repeats[1]
    made = [repeats[0]["sandboxID"], *(two.api("POST", "/sandboxes", key).json()["sandboxID"] for _ in range(4))]

    listed = []
    token = ""
    while token is not None:
        page = one.api("GET", "/v2/sandboxes", key, params={"limit": 2, "order": "asc", "nextToken": token})
        listed += page.json()
        token = page.headers.get("X-Next-Token")
    assert [it["sandboxID"] for it in listed] == made
    assert {it["node"] for it in listed} == {one.name, two.name}
    assert two.api("GET", "/v2/sandboxes").json() == []
    assert {node.api("DELETE", f"/sandboxes/{made[0]}").status_code for node in (one, two)} == {404}

    for node in (one, two):
        eventually(
            lambda node=node: sum(it["sandboxes"] for it in node.api("GET", "/nodes").json()) == 5,
            "the loads to be announced",
        )
    assert one.api("POST", "/sandboxes", key).status_code == 429
    assert [two.api("DELETE", f"/sandboxes/{it}", key).status_code for it in made] == [204] * 5
    [key_id] = [it["keyID"] for it in two.api("GET", "/keys").json() if it["tenant"] == unique]
    two.api("DELETE", f"/keys/{key_id}").raise_for_status()
    assert one.api("GET", "/v2/sandboxes", key).status_code == 401


def test_a_secret_is_known_everywhere_at_once_and_kubernetes_cannot_read_it(cluster):
    one, two = cluster.nodes(2)
    secret = {"name": "token", "value": "the-value-51c7"}
    assert [node.api("POST", "/secrets", json=secret).status_code for node in (one, two)] == [201, 409]
    assert two.api("POST", "/secrets/token", json={"value": "the-value-9b20"}).json()["currentVersion"] == 2
    assert one.api("GET", "/secrets/token").json()["currentVersion"] == 2
    logs = [path.read_bytes() for path in cluster.kubernetes.folder.glob("etcd/member/wal/*.wal")]
    assert any(b"test.secret-" in log for log in logs)
    assert not any(b"the-value-" in log for log in logs)
    one.api("DELETE", "/secrets/token").raise_for_status()
    assert two.api("GET", "/secrets").json() == []


def test_a_snapshot_serves_as_a_template_on_another_node(cluster):
    one, two = cluster.nodes(2)
    source = cluster.create_on(one)
    source.files.write("/tmp/note", "stored")
    snapshot = source.create_snapshot(request_timeout=LONG_TIMEOUT).snapshot_id
    assert cluster.create_on(two, template=snapshot).files.read("/tmp/note") == "stored"
    rollback = two.api("POST", f"/sandboxes/{source.sandbox_id}/rollback", json={"snapshotID": snapshot})
    assert rollback.headers["Sandboxd-Stored"] in ("true", "false")
    two.await_stored(source)


@pytest.mark.full
@pytest.mark.timeout(3 * LONG_TIMEOUT, func_only=True)
def test_templates_and_snapshots_serve_on_every_node_and_their_layers_go_with_them(cluster, tmp_path):
    one, two = cluster.nodes(2)
    (tmp_path / "page").write_text("built")
    one.select()
    Template.build(Template(tmp_path).from_base_image().copy("page", "/page"), "shared", memory_mb=MEMORY_MIB)
    assert [it["memoryMB"] for it in two.api("GET", "/v2/templates").json()] == [MEMORY_MIB]
    first, second = (cluster.create_on(node, template="shared") for node in (one, two))
    assert [output(it, "cat /page") for it in (first, second)] == ["built"] * 2

    first.files.write("/tmp/note", "stored")
    snapshot = first.create_snapshot(request_timeout=LONG_TIMEOUT).snapshot_id
    before = cluster.store.layers(cluster.PREFIX)
    later = first.create_snapshot(request_timeout=LONG_TIMEOUT).snapshot_id
    # Its manifest, and what has changed in its memory and on its disk.
    assert 2 <= len(cluster.store.layers(cluster.PREFIX) - before) <= 3
    Sandbox.delete_snapshot(later)
    assert one.api("POST", "/gc").json()["strayLayers"] >= 2
    assert cluster.store.layers(cluster.PREFIX) <= before
    assert cluster.create_on(two, template=snapshot).files.read("/tmp/note") == "stored"

    two.api("DELETE", "/templates/shared").raise_for_status()
    assert one.api("POST", "/sandboxes", json={"templateID": "shared"}).status_code == 404
    assert output(first, "cat /page") == "built"


def test_with_no_shared_claim_volumes_are_refused_by_name(cluster):
    node, _ = cluster.nodes(2)
    mount = {"mounts": [{"source": "data", "path": "/data"}]}
    for path, body in [("/volumes", {"name": "data"}), ("/sandboxes", mount)]:
        answer = node.api("POST", path, json=body)
        assert (answer.status_code, "volumes.claim" in answer.text) == (501, True)
