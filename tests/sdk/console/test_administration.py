"""The administrator's screens. cluster/test_console.py has a cluster's nodes."""

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.full


def test_a_key_is_shown_once_works_and_is_revoked(open_console, server, admin, unique):
    console = open_console(admin.key)
    console.link("Keys").click()
    console.button("New key").click()
    console.submit("Create", tenant=unique)
    key = console.dialog.locator(".new-key code").inner_text()
    console.confirm("Done")
    assert key not in console.page.content()
    holder = server.request("GET", "/whoami", headers={"X-API-Key": key}).json()
    assert (holder["tenant"], holder["admin"]) == (unique, False)

    console.row(unique).get_by_role("button", name="Revoke").click()
    console.confirm("Revoke")
    expect(console.row(unique)).to_have_count(0)
    assert server.request("GET", "/whoami", headers={"X-API-Key": key}).status_code == 401


def test_a_tenants_usage_is_shown_and_a_new_quota_holds(open_console, admin, tenant):
    tenant.create("only")
    console = open_console(admin.key)
    console.link("Tenants").click()
    console.button(f"Quotas of {tenant.name}").click()
    console.confirm("Save", sandboxes=1)
    expect(console.row(tenant.name).locator("[data-label=Sandboxes]")).to_have_text("1 of 1")
    expect(console.row(tenant.name).locator("[data-label=Memory]")).to_contain_text("128 MiB of")
    assert tenant.api("POST", "/sandboxes", json={}).status_code == 429


def test_an_administrator_sees_uses_and_kills_a_tenants_sandbox(open_console, admin, tenant):
    tenant.create("theirs")
    tenant.call("POST", "/secrets", {"name": "their-secret", "value": "v"})
    console = open_console(admin.key)
    expect(console.heading("No sandboxes")).to_be_visible()
    picker = console.page.get_by_label("Tenant", exact=True)
    picker.select_option("All tenants")
    console.row(tenant.name).get_by_role("link", name="theirs").click()
    console.link("Terminal").click()
    console.terminal()
    console.button("Kill").click()
    console.confirm("Kill")
    assert tenant.sandboxes() == []
    expect(console.heading("This sandbox has ended")).to_be_visible()

    picker.select_option(tenant.name)
    console.link("Secrets").click()
    expect(console.row("their-secret")).to_be_visible()


def test_a_daemon_with_no_cluster_says_so(open_console, admin):
    console = open_console(admin.key)
    console.link("Nodes").click()
    expect(console.heading("This daemon runs alone")).to_be_visible()
