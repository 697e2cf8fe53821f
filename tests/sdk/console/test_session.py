"""Signing in and out, the themes, the keyboard and a phone's width."""

import os
import subprocess

import pytest
from playwright.sync_api import expect

from console.browser import PHONE
from console.daemon import Tenant

pytestmark = pytest.mark.full

SECTIONS = ["sandboxes", "activity", "snapshots", "templates", "volumes", "secrets", "tenants", "keys", "nodes"]
TABS = ["history", "usage", "terminal", "files", "network", "ports", "changes", "tree"]


def test_a_wrong_key_is_refused_in_the_apis_words_and_a_right_key_is_never_stored(open_console, server, tenant):
    console = open_console()
    console.go("")
    console.page.get_by_label("API key").fill("e2b_wrong")
    console.button("Sign in").click()
    problem = server.request("POST", "/console/sessions", headers={"X-API-Key": "e2b_wrong"}).json()
    expect(console.page.get_by_role("alert")).to_have_text(problem.get("detail", problem["message"]))

    console.sign_in(tenant.key)
    expect(console.page.get_by_role("complementary")).to_contain_text(tenant.name)
    assert tenant.key not in console.page.evaluate("JSON.stringify([sessionStorage, localStorage, location.href])")
    console.page.reload()
    expect(console.heading("No sandboxes")).to_be_visible()

    token = console.token()
    console.button("Sign out").click()
    expect(console.heading("Sign in to sandboxd")).to_be_visible()
    assert console.token() is None
    assert server.request("GET", "/whoami", headers={"X-API-Key": token}).status_code == 401


def test_the_link_of_sandboxd_console_signs_in_once(open_console, server, tenant):
    variables = {**os.environ, "SANDBOXD_URL": server.url, "SANDBOXD_API_KEY": tenant.key}
    link = subprocess.check_output(["sandboxd", "console", "--no-browser"], env=variables, text=True).strip()
    first = open_console()
    first.page.goto(link)
    expect(first.heading("No sandboxes")).to_be_visible()
    expect(first.toasts).to_contain_text(f"signed you in to the tenant {tenant.name}")
    assert "ticket" not in first.page.url

    second = open_console()
    second.page.goto(link)
    expect(second.heading("Sign in to sandboxd")).to_be_visible()
    expect(second.page.get_by_role("alert")).to_contain_text("ticket")


def test_revoking_its_key_signs_the_console_out(open_console, server):
    tenant = Tenant(server)
    console = open_console(tenant.key)
    server.api("DELETE", f"/keys/{tenant.key_id}").raise_for_status()
    console.go("secrets")
    expect(console.heading("Sign in to sandboxd")).to_be_visible()
    expect(console.page.get_by_role("alert")).to_be_visible()


def test_a_guest_cannot_sign_the_console_out(console, tenant):
    sandbox = tenant.create("nobody", user="user")
    sandbox.commands.run("sed -i /^user:/d /etc/passwd", user="root")
    assert tenant.api("GET", f"/sandboxes/{sandbox.sandbox_id}/ports").status_code == 200
    # What a guest's agent can make of any call that reaches it.
    console.page.route("**/ports", lambda call: call.fulfill(status=401, json={"message": "type your key"}))
    console.open(sandbox, "ports")
    expect(console.main.get_by_role("alert")).to_contain_text("type your key")
    assert console.token()


def test_the_theme_follows_the_system_until_the_user_chooses(open_console, tenant):
    dark = "rgb(14, 16, 21)"
    light = "rgb(247, 248, 250)"
    console = open_console(tenant.key, color_scheme="dark")
    body = console.page.locator("body")
    expect(body).to_have_css("background-color", dark)
    console.button("Switch theme").click()
    expect(body).to_have_css("background-color", light)
    console.page.reload()
    expect(console.heading("Sandboxes")).to_be_visible()
    expect(body).to_have_css("background-color", light)


def test_a_sandbox_is_created_found_and_killed_by_keyboard_alone(console, tenant):
    keyboard = console.page.keyboard

    def tab_to(control):
        for _ in range(40):
            if control.evaluate("(control) => control === document.activeElement"):
                return
            keyboard.press("Tab")
        raise AssertionError(f"the Tab key does not reach {control}")

    tab_to(console.button("New sandbox"))
    keyboard.press("Enter")
    keyboard.type("typed")
    keyboard.press("Enter")
    tab_to(console.link("Terminal"))
    keyboard.press("Enter")
    console.terminal()
    expect(console.page.get_by_label("Terminal input")).to_be_focused()
    keyboard.press("Shift+Tab")
    expect(console.button("New shell")).to_be_focused()

    console.go("sandboxes")
    expect(console.row("typed")).to_be_visible()
    keyboard.type("/typ")
    keyboard.press("ArrowDown")
    expect(console.link("typed")).to_be_focused()
    tab_to(console.button("Kill typed"))
    keyboard.press("Enter")
    expect(console.button("Cancel")).to_be_focused()
    keyboard.press("Escape")
    expect(console.button("Kill typed")).to_be_focused()
    assert len(tenant.sandboxes()) == 1
    for key in ("Enter", "Tab", "Enter"):
        keyboard.press(key)
    expect(console.heading("No sandbox matches")).to_be_visible()
    assert tenant.sandboxes() == []


def test_no_screen_is_wider_than_a_phone(open_console, admin):
    long = "w" * 60
    sandbox = admin.create(long, metadata={long: long * 3}, workdir="/tmp")
    sandbox.commands.run(f"touch /tmp/{long * 3}; getent hosts {long}.{long}.example.com || true")
    admin.call("POST", f"/sandboxes/{sandbox.sandbox_id}/snapshots", {"name": long})
    admin.call("POST", "/secrets", {"name": long, "value": "v"})
    admin.call("POST", "/volumes", {"name": long})
    console = open_console(admin.key, viewport=PHONE)
    for place in [*SECTIONS, *(f"sandboxes/{sandbox.sandbox_id}/{tab}" for tab in TABS)]:
        console.go(place)
        expect(console.page.locator(f"a[aria-current][href='#/{place}']")).to_be_in_viewport()
        expect(console.main.locator(".loading")).to_have_count(0)
        expect(console.main.get_by_role("alert")).to_have_count(0)
        assert console.page.evaluate("document.documentElement.scrollWidth") == PHONE["width"], place
