"""The tabs of one sandbox. test_safety.py has the ports and the diff."""

import base64
import re

import pytest
from playwright.sync_api import expect

from console.guest import http_status
from harness import MOCK_NAME
from harness.guest import output
from harness.waiting import eventually

pytestmark = pytest.mark.full

# A GIF of one pixel: the header, a palette of two colours, and one image.
PIXEL = b"GIF89a\1\0\1\0\x80\0\0" + bytes(6) + b",\0\0\0\0\1\0\1\0\0\2\2D\1\0;"


def test_the_history_shows_commands_and_denials_as_they_happen_and_outlasts_the_sandbox(console, tenant):
    sandbox = tenant.create("busy")
    console.open(sandbox)
    handle = sandbox.commands.run("read -r line; exit 3", background=True, stdin=True)
    expect(console.entry("read -r line")).to_contain_text("Started")
    handle.send_stdin("\n")
    expect(console.entry("read -r line")).to_contain_text("Exit 3")

    sandbox.commands.run("getent hosts denied.example.com || true")
    console.button("Network").click()
    expect(console.entry("read -r line")).to_have_count(0)
    expect(console.entry("denied.example.com").first).to_contain_text("Denied")

    console.button("Commands").click()
    expect(console.entry("denied.example.com").filter(has_text="Denied")).to_have_count(0)
    console.button("State").click()
    expect(console.entry("read -r line")).to_have_count(0)
    # The SDK has connected, which resumed nothing.
    expect(console.entry("")).to_have_text([re.compile("created", re.IGNORECASE)])

    sandbox.set_timeout(1)
    expect(console.main.locator(".page-header")).to_contain_text("timeout")
    console.page.reload()
    expect(console.entry("").first).to_contain_text("timeout")
    expect(console.entry("read -r line")).to_contain_text("Exit 3")
    console.link("Files").click()
    expect(console.heading("This sandbox has ended")).to_be_visible()
    console.link("Tree").click()
    expect(console.main.locator(".tree-node")).to_contain_text("Ended")

    console.link("Activity").click()
    console.entry("read -r line").get_by_role("link", name="busy").click()
    expect(console.heading("busy")).to_be_visible()


def test_the_heading_sets_the_timeout_and_a_tab_offers_to_resume(console, tenant):
    sandbox = tenant.create("resting")
    console.open(sandbox, "files?path=/")
    console.button("Timeout").click()
    console.confirm("Set", minutes=330)
    expect(console.main.locator(".page-header")).to_contain_text("in 5 h")
    console.button("Suspend").click()
    expect(console.heading("This sandbox is suspended")).to_be_visible()
    console.link("Changes").click()
    expect(console.heading("This sandbox is suspended")).to_be_visible()
    console.page.go_back()
    console.button("Resume resting").click()
    expect(console.link("etc")).to_be_visible()


def test_the_charts_show_what_the_guest_uses(console, tenant):
    sandbox = tenant.create("working")
    console.open(sandbox, "usage")
    sandbox.commands.run("dd if=/dev/urandom of=big bs=1M count=8 conv=fsync")
    sandbox.commands.run("while :; do :; done", background=True, timeout=0).disconnect()

    def reading(title):
        return console.page.get_by_role("region", name=title).locator("strong").first

    expect(reading("CPU")).to_have_text(re.compile(r"^[1-9]\d+(\.\d)?%$"))
    expect(reading("Memory")).to_have_text(re.compile(r"^[1-9][\d.]* MiB$"))
    expect(reading("Disk")).to_have_text(re.compile(r"^([89]|\d\d)(\.\d)? MiB$"))
    expect(reading("Network")).to_have_text(re.compile(r"B/s$"))
    cpu = console.page.get_by_role("region", name="CPU")
    expect(cpu.locator("path.line")).to_have_attribute("d", re.compile("L"))
    cpu.locator(".chart-plot").hover()
    expect(cpu.locator(".chart-readout")).to_contain_text(re.compile(r"\d\d:\d\d:\d\d"))


def test_the_terminal_takes_keys_shows_colours_resizes_and_survives_another_tab(console, tenant):
    console.open(tenant.create("shell"), "terminal")
    terminal = console.terminal()
    keyboard = console.page.keyboard
    keyboard.type("kept=$((6*8")
    keyboard.press("Backspace")
    keyboard.type("7)); printf '\\e[31m%s\\e[0m\\n' é$kept\n")
    expect(terminal.get_by_text("é42", exact=True)).to_have_css("color", "rgb(242, 119, 122)")

    console.type_in_terminal("echo sleep$kept; sleep 1000")
    expect(terminal).to_contain_text("sleep42")
    keyboard.press("Control+c")
    expect(terminal).to_contain_text("^C")

    console.link("History").click()
    console.link("Terminal").click()
    console.page.set_viewport_size({"width": 900, "height": 600})
    rows = terminal.locator("> div")
    expect(rows).to_have_count(17)
    console.type_in_terminal("seq -f 'line-%g-' 100; echo $kept has $(stty size)")
    expect(terminal).to_contain_text("42 has 17 ")
    terminal.hover()
    console.page.mouse.wheel(0, -18 * 50)
    expect(terminal).to_contain_text("line-40-")

    console.type_in_terminal("exit 7")
    expect(console.main.get_by_role("status")).to_contain_text("exit status 7")
    console.page.get_by_label("As root").check()
    expect(terminal).to_contain_text("root@")


def test_files_are_browsed_viewed_uploaded_downloaded_and_deleted(console, tenant):
    sandbox = tenant.create("files")
    sandbox.commands.run("mkdir 'a b#?'; seq 100000 >'a b#?/long.txt'")
    console.open(sandbox, "files")
    console.link("a b#?").click()
    console.link("long.txt").click()
    expect(console.main.get_by_role("note")).to_contain_text("the first 256 KiB")
    with console.page.expect_download() as download:
        console.button("Download").click()
    assert download.value.suggested_filename == "long.txt"
    assert download.value.path().read_text().split() == [str(number) for number in range(1, 100_001)]

    def upload(name, data):
        with console.page.expect_file_chooser() as chooser:
            console.button("Upload").click()
        chooser.value.set_files({"name": name, "mimeType": "image/gif", "buffer": data})

    console.page.go_back()
    upload("dot.gif", PIXEL)
    console.link("dot.gif").click()
    expect(console.main.get_by_alt_text("dot.gif")).to_have_js_property("naturalWidth", 1)
    assert output(sandbox, "base64 a*/dot.gif") == base64.b64encode(PIXEL).decode()

    console.page.go_back()
    upload("long.txt", b"short")
    expect(console.dialog).to_contain_text("already has long.txt")
    console.confirm("Replace")
    assert output(sandbox, "cat a*/long.txt") == "short"
    console.button("New directory").click()
    console.confirm("Create", name="made")
    console.button("Delete dot.gif").click()
    console.confirm("Delete")
    expect(console.main.get_by_role("table").get_by_role("link")).to_have_text(["made", "long.txt"])
    assert output(sandbox, "ls a*").split() == ["long.txt", "made"]

    console.page.get_by_label("As root").check()
    console.button("New directory").click()
    console.confirm("Create", name="roots")
    assert output(sandbox, "stat -c %U a*/made a*/roots").split() == ["user", "root"]


def test_a_denied_host_is_allowed_from_its_row_within_the_ceiling(console, tenant, server):
    sandbox = tenant.create("online", allow=[MOCK_NAME])
    console.open(sandbox, "network")
    expect(console.heading("No decisions")).to_be_visible()
    assert http_status(sandbox, f"https://{server.mock}/v1") == "000"
    console.row(server.mock).get_by_role("button", name="Allow").click()
    console.confirm("Allow")
    allowed = console.page.get_by_role("list", name="Allowed", exact=True).get_by_role("listitem")
    expect(allowed).to_have_text([MOCK_NAME, server.mock])
    assert http_status(sandbox, f"https://{server.mock}/v1") == "200"
    expect(console.row(f"GET {server.mock}/v1")).to_contain_text("Allowed")

    sandbox.commands.run("getent hosts beyond.example.org || true")
    console.button("Allow beyond.example.org").first.click()
    console.submit("Allow")
    expect(console.dialog.get_by_role("alert")).to_contain_text("ceiling")
    console.confirm("Cancel")

    console.button("Add a rule").click()
    console.dialog.get_by_label("Effect").select_option("Deny")
    console.confirm("Add", rule=f"{server.mock}/v1")
    assert http_status(sandbox, f"https://{server.mock}/v1") == "403"
    console.button(f"Remove {MOCK_NAME}").click()
    console.confirm("Remove")
    policy = tenant.info(sandbox)["network"]["policy"]
    assert (policy["allow"], policy["deny"]) == ([server.mock], [f"{server.mock}/v1"])


def test_another_protocol_is_allowed_from_its_row_and_a_datagram_cannot_be(console, tenant):
    sandbox = tenant.create("database", allow=["db.example.com"])
    console.open(sandbox, "network")
    sandbox.commands.run("echo >/dev/udp/db.example.com/9; echo >/dev/tcp/db.example.com/5432 || true")
    expect(console.row("only TCP")).to_contain_text("Denied")
    expect(console.row("only TCP").get_by_role("button")).to_have_count(0)
    console.row("db.example.com:5432").get_by_role("button", name="Allow").click()
    console.dialog.get_by_label("Protocol").select_option("tcp")
    console.confirm("Allow")
    assert "tcp://db.example.com:5432" in tenant.info(sandbox)["network"]["policy"]["allow"]


def test_the_tree_rolls_back_to_a_snapshot_and_starts_a_sandbox_from_a_checkpoint(console, tenant):
    sandbox = tenant.create("trunk", keepCheckpoints=2)
    console.open(sandbox, "tree")
    sandbox.files.write("step", "snapshot")
    console.button("Take a snapshot").click()
    console.confirm("Take", name="before")
    for number in range(1, 6):
        sandbox.files.write("step", f"checkpoint {number}")
        console.button("Checkpoint").click()
        expect(console.button(f"Roll back to Checkpoint {number}")).to_be_visible()
        expect(console.button("Checkpoint")).not_to_have_attribute("aria-busy", "true")
    markers = console.entry("not kept")
    expect(markers).to_have_text(re.compile(r"^\d checkpoints, not kept"))
    expect(markers.get_by_role("button")).to_have_count(0)

    console.button("Fork").click()
    console.confirm("Fork")
    branches = console.main.locator(".tree-branch")
    expect(branches).to_have_text([re.compile("ForkRunning")])

    console.button("Start from Checkpoint 4").click()
    console.confirm("Create", name="sprout")
    expect(console.heading("sprout")).to_be_visible()
    [sprout] = [it["sandboxID"] for it in tenant.sandboxes() if it["name"] == "sprout"]
    assert tenant.connect(sprout).files.read("step") == "checkpoint 4"

    console.link("Tree").click()
    console.link("trunk").click()
    expect(console.heading("trunk")).to_be_visible()
    console.button("Roll back to before").click()
    assert sandbox.files.read("step") == "checkpoint 5"
    console.confirm("Roll back")
    assert sandbox.files.read("step") == "snapshot"
    # What was undone now branches off.
    expect(branches.first).to_contain_text("sprout")
    expect(console.main.locator(".tree > ol > li > .tree-node").last).to_contain_text("Now")

    console.link("Snapshots").click()
    console.button("Remove before").click()
    console.confirm("Remove")
    eventually(lambda: tenant.call("GET", "/snapshots") == [], "the snapshot to go")
    expect(console.heading("No snapshots")).to_be_visible()
