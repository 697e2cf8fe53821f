"""Things that several tests of the console do in a sandbox."""

from harness import TESTS
from harness.waiting import read_until

PAGE_PORT = 8000


def serve_page(sandbox, html):
    files = {"/tmp/one_page.py": (TESTS / "programs/one_page.py").read_text(), "/tmp/page.html": html}
    sandbox.files.write_files([{"path": path, "data": data} for path, data in files.items()])
    command = f"exec python3 -IS /tmp/one_page.py {PAGE_PORT} /tmp/page.html"
    handle = sandbox.commands.run(command, background=True, timeout=0)
    read_until(handle, "listening")
    handle.disconnect()


def http_status(sandbox, url):
    """The status that the guest gets for a URL, or 000 if it cannot connect."""
    return sandbox.commands.run(f"curl -s -o /dev/null -w '%{{http_code}}' '{url}' || true").stdout
