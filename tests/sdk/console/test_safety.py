"""What a guest or another tenant must not be able to do to the console's user."""

import shlex
from pathlib import Path

import pytest
from playwright.sync_api import Error, expect

from console.daemon import Tenant
from console.guest import PAGE_PORT, serve_page
from harness.ports import free_ports
from harness.waiting import eventually

# It has no slash, and so can be a file's name.
MARKUP = "\"'><img src=x onerror=window.hacked=1><b id=injected>"
QUOTED = shlex.quote(MARKUP)


def expect_text(console, where, text=MARKUP):
    expect(where.first).to_contain_text(text)
    expect(console.page.locator("#injected, img[src=x]")).to_have_count(0)
    assert console.page.evaluate("window.hacked") is None


def test_markup_in_a_sandboxs_labels_commands_files_diff_and_terminal_stays_text(open_console, server, admin):
    mount = {"source": server.project(admin.name, {"kept.txt": "old\n"}), "path": "/work", "mode": "cow"}
    sandbox = admin.create("marked", metadata={MARKUP: MARKUP}, mounts=[mount], workdir="/work")
    sandbox.commands.run(f"echo '{MARKUP[2:]}' >kept.txt; echo {QUOTED} >{QUOTED}; ln -s {QUOTED} link")
    console = open_console(admin.key)
    expect_text(console, console.row("marked"), f"{MARKUP}={MARKUP}")

    console.link("marked").click()
    expect_text(console, console.page.get_by_role("region", name="Details"))
    expect_text(console, console.entry("Exit 0"), MARKUP[2:])

    console.link("Files").click()
    expect_text(console, console.row("link →"))
    console.link(MARKUP).click()
    expect_text(console, console.page.get_by_role("region", name="Contents"))
    expect_text(console, console.page.get_by_role("navigation", name="Path"))

    console.link("Changes").click()
    expect_text(console, console.main.locator("summary").filter(has_text="injected"))
    changed = console.main.locator("details").filter(has_text="kept.txt")
    expect(changed.locator(".diff-line.removed")).to_have_text("1-old")
    expect_text(console, changed.locator(".diff-line.added"), f"+{MARKUP[2:]}")

    console.link("Terminal").click()
    terminal = console.terminal()
    console.type_in_terminal("cat link")
    expect_text(console, terminal)


@pytest.mark.full
def test_markup_in_requests_errors_dialogs_volumes_and_build_logs_stays_text(console, tenant, server):
    volume = tenant.call("POST", "/volumes", {"name": "data"})
    mounts = [{"source": "data", "path": "/data"}]
    sandbox = tenant.create("marked", allow=[f"https://{server.mock}/allowed"], mounts=mounts)
    sandbox.commands.run(f"mkdir /data/{QUOTED}; touch /data/$'\\u202etxt.exe'", envs={"LC_ALL": "C.UTF-8"})
    # A path cannot hold a space or a bracket.
    path = "/'onerror='window.hacked=1'&lt;b&gt;"
    sandbox.commands.run(f"curl -s {shlex.quote(f'https://{server.mock}{path}')}")
    for place in (f"sandboxes/{sandbox.sandbox_id}/network", f"sandboxes/{sandbox.sandbox_id}", "activity"):
        console.go(place)
        expect_text(console, console.main, path)

    # The gateway records only well-formed names, but the console must not count on that.
    [*_, denial] = tenant.call("GET", f"/sandboxes/{sandbox.sandbox_id}/audit")
    forged = [{**denial, "host": MARKUP, "method": MARKUP, "reason": f"denied: no rule {MARKUP}"}]
    console.page.route("**/audit", lambda call: call.fulfill(json=forged))
    console.open(sandbox, "network")
    console.button(f"Allow {MARKUP}").click()
    expect_text(console, console.dialog)
    console.confirm("Cancel")

    console.open(sandbox, f"files?path=/data&file={MARKUP}x")
    expect_text(console, console.main.get_by_role("alert"), MARKUP[2:])

    console.go(f"volumes/{volume['volumeID']}")
    expect_text(console, console.row("injected"))
    # A character that turns the text around would show this name as "exe.txt".
    expect(console.link("\ufffdtxt.exe")).to_be_visible()
    console.button(f"Delete {MARKUP}").click()
    expect_text(console, console.dialog)

    console.go("templates")
    console.button("Build a template").click()
    console.confirm("Build", name="marked", commands=f"printf '<%s>\\n' 'b id=injected'; echo {QUOTED}; false")
    expect_text(console, console.page.get_by_role("log").get_by_text("<b id=injected>", exact=True), "injected")
    expect_text(console, console.main.get_by_role("alert"), "img src=x")


def test_a_page_on_a_guests_port_can_neither_read_nor_use_the_session(console, tenant):
    sandbox = tenant.create("hostile")
    serve_page(sandbox, Path(__file__).with_name("hostile_page.html").read_text())
    console.open(sandbox, "ports")
    with console.context.expect_page() as opened:
        console.row(str(PAGE_PORT)).get_by_role("link").click()
    page = opened.value
    expect(page).to_have_title("A guest's page")
    assert not page.url.startswith(console.url)

    target = {"url": console.url, "sandbox": sandbox.sandbox_id, "token": console.token()}
    refused = dict.fromkeys(["read", "readWithToken", "terminal", "terminalWithToken", "frame"], "refused")
    assert page.evaluate("(target) => attack(target)", target) == {
        "opener": "none",
        "referrer": "",
        "stored": "",
        **refused,
    }
    assert not any(frame.url.startswith(console.url) for frame in page.frames)
    assert tenant.info(sandbox)["status"] == "running"
    assert console.context.cookies() == []

    # The token itself is good, in the console's origin.
    console.page.bring_to_front()
    console.link("Terminal").click()
    console.terminal()


@pytest.mark.full
def test_a_guests_html_and_svg_files_never_run_in_the_consoles_origin(console, tenant):
    sandbox = tenant.create("files")
    script = "<script>sessionStorage.hacked = 1</script>"
    svg = f'<svg xmlns="http://www.w3.org/2000/svg">{script}</svg>'
    for name, text in {"a.html": script, "a.svg": svg, "a.png": svg}.items():
        sandbox.files.write(f"/tmp/{name}", text)

    for name in ("a.html", "a.svg"):
        console.open(sandbox, f"files?path=/tmp&file={name}")
        expect(console.page.get_by_role("navigation", name="Path")).to_contain_text(name)
        expect(console.page.get_by_role("region", name="Contents")).to_contain_text(script)
    console.open(sandbox, "files?path=/tmp&file=a.png")
    expect(console.main).to_contain_text("not the image that its name says")

    # A guest's user can be sent a signed URL, which has the console's origin.
    signed = sandbox.download_url("/tmp/a.html")
    assert signed.startswith(f"{console.url}/")
    with console.page.expect_download():
        console.page.evaluate("(url) => { location.href = url; }", signed)
    assert console.page.evaluate("sessionStorage.hacked") is None


def test_a_second_tenant_sees_nothing_of_the_first(open_console, server, tenant):
    sandbox = tenant.create("private-sandbox")
    sandbox.commands.run("echo private-command")
    tenant.call("POST", "/secrets", {"name": "private-secret", "value": "private-value"})
    volume = tenant.call("POST", "/volumes", {"name": "private-volume"})
    tenant.call("POST", f"/sandboxes/{sandbox.sandbox_id}/snapshots", {"name": "private-snapshot"})

    console = open_console(Tenant(server).key)
    empty_screens = {
        "sandboxes": "No sandboxes",
        "activity": "Nothing yet",
        "snapshots": "No snapshots",
        "templates": "No templates of your own",
        "volumes": "No volumes",
        "secrets": "No secrets",
    }
    for place, title in empty_screens.items():
        console.go(place)
        expect(console.heading(title)).to_be_visible()
    expect(console.page.get_by_role("navigation", name="Sections").get_by_role("link")).to_have_count(6)

    refused_screens = {
        f"sandboxes/{sandbox.sandbox_id}/history": "not found",
        "tenants": "this needs an administrator's key",
        f"volumes/{volume['volumeID']}": "not found",
        "keys": "this needs an administrator's key",
    }
    for place, words in refused_screens.items():
        console.go(place)
        expect(console.main.get_by_role("alert")).to_contain_text(words)
        assert "private" not in console.page.content()


@pytest.mark.full
def test_the_policy_stops_markup_and_other_hosts_and_the_tests_would_notice(open_console):
    console = open_console()
    console.go("")
    with pytest.raises(Error, match="TrustedHTML"):
        console.page.evaluate("document.body.innerHTML = '<b>'")
    [closed_port] = free_ports(1)
    with pytest.raises(Error, match="Failed to fetch"):
        console.page.evaluate(f"fetch('http://127.0.0.1:{closed_port}')")
    expected = {"violated require-trusted-types-for", "violated connect-src"}
    # Playwright delivers events only during a call.
    eventually(lambda: console.page.title() and set(console.faults) >= expected, "both violations")
    console.faults.clear()
