"""Chromium, which can reach only loopback, and a tab of the console in it."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from harness import TIMEOUT

DESKTOP = {"width": 1280, "height": 800}
PHONE = {"width": 390, "height": 800}
FLAGS = [
    # The rule covers bare addresses too.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost, EXCLUDE *.localhost",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]
REPORT_VIOLATIONS = """
    addEventListener("securitypolicyviolation", (event) => reportViolation(event.violatedDirective));
"""


@contextmanager
def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "put chromium on PATH; `./dev test` installs Debian's"
    expect.set_options(timeout=TIMEOUT * 1000)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=FLAGS) as browser:
        yield browser


class Console:
    """A tab in a browser profile of its own. It notes all that the console must never do."""

    def __init__(self, browser, url, **options):
        self.url = url
        self.faults = []
        self.context = browser.new_context(**{"viewport": DESKTOP, "locale": "en-US", **options})
        self.context.set_default_timeout(TIMEOUT * 1000)
        self.page = self.context.new_page()
        self.page.expose_function("reportViolation", lambda directive: self.faults.append(f"violated {directive}"))
        self.page.add_init_script(REPORT_VIOLATIONS)
        self.page.on("pageerror", lambda error: self.faults.append(f"threw {error}"))
        self.page.on("request", lambda request: self._check_address(request.url))
        self.page.on("websocket", lambda socket: self._check_address(socket.url.replace("ws", "http", 1)))
        self.main = self.page.get_by_role("main")
        self.dialog = self.page.get_by_role("dialog")
        self.toasts = self.page.locator("#toasts")

    def _check_address(self, url):
        if not url.removeprefix("blob:").startswith(f"{self.url}/"):
            self.faults.append(f"asked for {url}")

    def sign_in(self, key):
        self.page.goto(f"{self.url}/console")
        self.page.get_by_label("API key").fill(key)
        self.page.keyboard.press("Enter")
        expect(self.heading("Sandboxes")).to_be_visible()

    def go(self, place):
        """Follows a link such as `sandboxes/ID/files`."""
        self.page.goto(f"{self.url}/console#/{place}")

    def open(self, sandbox, tab=""):
        self.go(f"sandboxes/{sandbox.sandbox_id}/{tab}")

    def heading(self, name):
        return self.page.get_by_role("heading", name=name, exact=True)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def link(self, name):
        return self.page.get_by_role("link", name=name, exact=True)

    def row(self, text):
        return self.main.get_by_role("row").filter(has_text=text)

    def entry(self, text):
        """Of a history or a tree."""
        return self.main.locator(".timeline > li, .tree-node").filter(has_text=text)

    def submit(self, button, **fields):
        """Fills the open dialog's fields, by their names, and presses its button."""
        for name, value in fields.items():
            self.dialog.locator(f"[name={name}]").fill(str(value))
        self.dialog.get_by_role("button", name=button, exact=True).click()

    def confirm(self, button, **fields):
        """Submits a dialog that must then close."""
        self.submit(button, **fields)
        expect(self.dialog).to_have_count(0)

    def type_in_terminal(self, line):
        self.page.get_by_label("Terminal input").focus()
        self.page.keyboard.insert_text(line)
        self.page.keyboard.press("Enter")

    def terminal(self):
        """The terminal's text, once the shell has shown its prompt."""
        lines = self.main.locator(".terminal-lines")
        expect(lines).to_contain_text("$")
        return lines

    def token(self):
        return self.page.evaluate("sessionStorage.getItem('sandboxd.token')")
