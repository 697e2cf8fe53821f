"""Today's daemon uses all that a release's daemon stored."""

import os
import subprocess

import pytest

from support.client import Sandbox
from support.stored import (
    LIFETIME_SECONDS,
    SNAPSHOT,
    TEMPLATE,
    TENANT,
    Filled,
    assert_goes_on,
    assert_secret_reaches_mock,
    create,
    write_note,
)


def status_of(client, sandbox):
    return client.call("GET", f"/sandboxes/{sandbox.id}")["status"]


def resume(client, sandbox):
    client.call("POST", f"/sandboxes/{sandbox.id}/connect", {"timeout": LIFETIME_SECONDS})


def fork(client, sandbox):
    [child] = client.call("POST", f"/sandboxes/{sandbox.id}/fork", {"timeout": LIFETIME_SECONDS})
    assert "sandbox" in child, child
    return Sandbox.from_answer(child["sandbox"])


def test_a_key_stands_for_its_tenant(stored, tenant, admin):
    listed = {sandbox["sandboxID"]: sandbox["metadata"] for sandbox in tenant.call("GET", "/v2/sandboxes")}
    for filled in stored.sandboxes.values():
        assert listed[filled.sandbox.id] == {"team": "red"}
    assert admin.call("GET", "/v2/sandboxes") == []
    assert tenant.request("GET", "/keys").status_code == 403
    assert {key["tenant"]: key["admin"] for key in admin.call("GET", "/keys")} == {"default": True, TENANT: False}


def test_a_tenant_keeps_its_quota(tenant):
    assert tenant.request("POST", "/secrets", {"name": "second", "value": "beyond-the-quota"}).status_code == 429


def test_the_data_folder_keeps_the_administrators_key(stored, admin):
    assert admin.key == stored.admin_key


def test_the_releases_cli_lists_sandboxes_of_todays_daemon(release, stored, tenant):
    variables = {**os.environ, "SANDBOXD_URL": tenant.url, "SANDBOXD_API_KEY": tenant.key}
    command = [release.programs / "sandboxd", "ls"]
    listing = subprocess.run(command, env=variables, stdout=subprocess.PIPE, text=True, check=True).stdout
    for filled in stored.sandboxes.values():
        assert filled.sandbox.id in listing


def test_a_secret_reaches_its_host_from_a_new_sandbox(tenant, mock):
    assert tenant.call("GET", "/secrets/token")["metadata"] == {"team": "red"}
    sandbox = create(tenant, "base", mock)
    assert_secret_reaches_mock(tenant, sandbox, tenant.run(sandbox, "echo $TOKEN"), mock)


def test_a_built_template_gives_its_files_its_variables_and_its_server(tenant, mock):
    assert [template["templateID"] for template in tenant.call("GET", "/v2/templates")] == [TEMPLATE]
    sandbox = create(tenant, TEMPLATE, mock)
    report = tenant.run(sandbox, "echo $MODE; cat /built /proc/$(</tmp/server)/comm")
    assert report.split() == ["from-the-build", "from-a-step", "sleep"]


def test_a_snapshot_gives_its_files_and_its_process(stored, tenant, mock):
    assert [snapshot["snapshotID"] for snapshot in tenant.call("GET", "/snapshots")] == [stored.snapshot_id]
    restored = Filled(create(tenant, SNAPSHOT, mock), stored.snapshot_contents)
    assert_goes_on(tenant, restored)
    assert_secret_reaches_mock(tenant, restored.sandbox, restored.contents.placeholder, mock)


@pytest.mark.parametrize("status", ["running", "paused", "suspended"])
def test_a_sandbox_goes_on_and_can_be_forked_suspended_and_rolled_back(stored, tenant, mock, status):
    filled = stored.sandboxes[status]
    sandbox = filled.sandbox
    assert status_of(tenant, sandbox) == status

    child = Filled(fork(tenant, sandbox), filled.contents)
    assert_goes_on(tenant, child)
    write_note(tenant, child, "forked")

    if status != "running":
        resume(tenant, sandbox)
    assert_goes_on(tenant, filled)
    assert_secret_reaches_mock(tenant, sandbox, filled.contents.placeholder, mock)

    # This puts a layer of today's on top of the release's.
    write_note(tenant, filled, "today")
    tenant.call("POST", f"/sandboxes/{sandbox.id}/pause")
    assert status_of(tenant, sandbox) == "suspended"
    resume(tenant, sandbox)
    assert_goes_on(tenant, filled)

    tenant.call("POST", f"/sandboxes/{sandbox.id}/rollback", {"snapshotID": stored.snapshot_id})
    assert_goes_on(tenant, Filled(sandbox, stored.snapshot_contents))


def test_the_releases_guest_can_be_watched_and_rebooted_but_saves_no_disk_alone(stored, tenant, mock):
    sandbox = create(tenant, SNAPSHOT, mock)
    watcher = tenant.ask_guest(sandbox, "filesystem.Filesystem/CreateWatcher", {"path": "/tmp"})
    tenant.run(sandbox, "echo unsynced >/tmp/new")
    assert tenant.ask_guest(sandbox, "filesystem.Filesystem/GetWatcherEvents", watcher)["events"][0]["name"] == "new"

    refused = tenant.request("POST", f"/sandboxes/{sandbox.id}/pause", {"memory": False})
    assert (refused.status_code, "pause it whole" in refused.text) == (400, True)
    tenant.call("POST", f"/sandboxes/{sandbox.id}/pause")
    tenant.call("POST", f"/sandboxes/{sandbox.id}/connect", {"timeout": LIFETIME_SECONDS, "memory": False})
    assert tenant.run(sandbox, "cat ~/note /tmp/new").split() == [stored.snapshot_contents.note, "unsynced"]
