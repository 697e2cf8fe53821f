"""The manual's examples. A block that opens with ```sh tested is run as it stands, against the server."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from harness import TESTS

ROOT = TESTS.parents[1]
PAGES = [ROOT / "README.md", ROOT / "SECURITY.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, kind):
    return re.findall(rf"^```{kind}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh tested")], ids=lambda page: page.name)
def test_the_examples_of_a_page_succeed(server, page, tmp_path):
    variables = {**os.environ, "SANDBOXD_URL": server.url, "SANDBOXD_API_KEY": server.key}
    variables["PATH"] = f"{Path(sys.executable).parent}:{variables['PATH']}"
    (tmp_path / "policy.toml").write_text("".join(blocks(page, "toml")))
    before = server.api("GET", "/v2/sandboxes").json()
    for script in blocks(page, "sh tested"):
        done = subprocess.run(["bash", "-euc", script], cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, f"{script}\n{done.stderr}"
        for expected in re.findall(r"# prints (.*)", script):
            assert expected in done.stdout
    assert {it["sandboxID"] for it in server.api("GET", "/v2/sandboxes").json()} <= {it["sandboxID"] for it in before}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    links = re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text())
    for name, anchor in links:
        target = page.parent / name if name else page
        headings = re.findall(r"^#+ (.*)", target.read_text() if anchor else "", re.MULTILINE)
        assert target.exists(), name
        assert anchor in ["", *(re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings)], name
