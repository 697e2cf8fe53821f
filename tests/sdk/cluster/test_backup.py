"""One host, with a store and no Kubernetes. The short forms are in sandboxd/src/daemon/tests/backup.rs."""

import secrets
import signal

import pytest

from harness.nodes import LONG_TIMEOUT, Node
from harness.ports import free_ports
from harness.server import new_key
from harness.waiting import eventually

COUNTER = "mkfifo /in /out; (n=0; while :; do cat /in; n=$((n + 1)); echo $n >/out; done) >/dev/null 2>&1 &"
COUNT = ": >/in; cat /out"


@pytest.mark.full
@pytest.mark.timeout(3 * LONG_TIMEOUT, func_only=True)
def test_a_new_host_goes_on_from_the_backup_of_one_that_is_gone(store, tmp_path, request):
    key = new_key()
    shared = secrets.token_hex(32)

    def start(name, shared):
        (tmp_path / name).mkdir()
        node = Node(name, *free_ports(1), key)
        request.addfinalizer(node.kill)
        arguments = ["serve", f"--store=s3://{store.BUCKET}/backup", f"--store-endpoint={store.url}"]
        variables = {**store.variables, "SANDBOXD_SHARED_KEY": shared, "TMPDIR": str(tmp_path / name)}
        node.start(arguments, variables, outward=[store.port])
        return node

    old = start("old", shared)
    old.await_health()
    tenant = {"X-API-Key": old.cli("key", "create", "--tenant", "team").stdout.strip()}
    old.api("POST", "/secrets", tenant, json={"name": "token", "value": "a value to keep"}).raise_for_status()
    sandbox, removed = (old.cli("create", "-u", "root").stdout.strip() for _ in range(2))
    assert old.cli("exec", sandbox, "--", "sh", "-c", f"{COUNTER} {COUNT}").stdout == "1\n"
    snapshot = old.cli("snapshot", sandbox).stdout.strip()
    assert old.cli("exec", sandbox, "--", "sh", "-c", COUNT).stdout == "2\n"
    old.cli("suspend", removed)
    revoked = old.api("POST", "/keys", json={}).json()
    eventually(lambda: old.metric("unstored_changes") == 0, "the backup to have the key")
    store.server.process.send_signal(signal.SIGSTOP)
    try:
        old.cli("rm", removed)
        old.cli("key", "rm", revoked["keyID"])
        assert old.metric("unstored_changes") == 2
    finally:
        store.server.process.send_signal(signal.SIGCONT)
    old.process.terminate()
    assert old.process.wait() == 0

    stranger = start("stranger", secrets.token_hex(32))
    new = start("new", shared)
    assert stranger.process.wait() == 125
    assert "another shared key" in stranger.log.read_text()
    new.await_health()
    assert new.api("GET", "/secrets", {"X-API-Key": revoked["key"]}).status_code == 401
    assert [it["name"] for it in new.api("GET", "/secrets", tenant).json()] == ["token"]
    assert [it["sandboxID"] for it in new.api("GET", "/v2/sandboxes").json()] == [sandbox]
    assert new.cli("exec", sandbox, "--", "sh", "-c", COUNT).stdout == "3\n"
    new.cli("rollback", sandbox, snapshot)
    assert new.cli("exec", sandbox, "--", "sh", "-c", COUNT).stdout == "2\n"
