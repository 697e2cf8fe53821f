"""Templates, volumes and secrets."""

import pytest
from playwright.sync_api import expect

from harness.guest import output

pytestmark = pytest.mark.full


def test_a_template_is_built_with_a_live_log_used_and_removed(console, tenant):
    console.link("Templates").click()
    console.button("Build a template").click()
    console.confirm("Build", name="tools", commands="echo $((6*7)) | tee /etc/answer")
    expect(console.page.get_by_role("log").get_by_text("42", exact=True)).to_be_visible()
    expect(console.row("default")).to_contain_text("Ready", timeout=600_000)

    console.go("templates")
    console.button("Start from tools").click()
    console.confirm("Create", name="built")
    [built] = tenant.sandboxes()
    assert output(tenant.connect(built["sandboxID"]), "cat /etc/answer") == "42"

    console.go("templates")
    console.button("Remove tools").click()
    console.confirm("Remove")
    expect(console.heading("No templates of your own")).to_be_visible()


def test_a_volume_is_made_filled_and_removed_once_no_sandbox_has_it(console, tenant):
    console.link("Volumes").click()
    console.button("New volume").click()
    console.confirm("Create", name="data")
    console.link("data").click()
    expect(console.heading("This directory is empty")).to_be_visible()
    console.main.locator("[type=file]").set_input_files({"name": "in.txt", "mimeType": "text/plain", "buffer": b"abc"})
    expect(console.row("in.txt")).to_contain_text("3 B")

    sandbox = tenant.create("user", mounts=[{"source": "data", "path": "/data"}])
    sandbox.commands.run("tr a-z A-Z </data/in.txt >/data/out.txt; sync")
    console.button("Refresh").click()
    console.link("out.txt").click()
    expect(console.page.get_by_role("region", name="Contents")).to_have_text("ABC")

    console.go("volumes")
    console.button("Remove data").click()
    console.submit("Remove")
    expect(console.dialog.get_by_role("alert")).to_contain_text("is in use")
    sandbox.kill()
    console.confirm("Remove")
    expect(console.heading("No volumes")).to_be_visible()


def test_a_secret_is_set_replaced_and_removed_and_never_shown(console, tenant):
    console.link("Secrets").click()
    console.button("New secret").click()
    console.confirm("Store", name="token", value="first-s3cret")
    console.button("Replace token").click()
    expect(console.dialog.get_by_label("Value", exact=True)).to_have_value("")
    console.confirm("Replace", value="second-s3cret")
    expect(console.row("token").get_by_role("cell", name="2", exact=True)).to_be_visible()
    assert "s3cret" not in console.page.content()

    console.button("Remove token").click()
    console.confirm("Remove")
    expect(console.heading("No secrets")).to_be_visible()
    assert tenant.call("GET", "/secrets") == []
