"""The manual's examples. A block that opens with ```sh tested is run as it stands, against the server."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from harness import TESTS
from harness.caches import add_small_base, copy_kernels
from harness.server import unreachable_variables

ROOT = TESTS.parents[1]
PAGES = [ROOT / "README.md", ROOT / "SECURITY.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, kind):
    return re.findall(rf"^```{kind}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def pages_with(kind, long_pages=()):
    cases = []
    for page in PAGES:
        if blocks(page, kind):
            marks = [pytest.mark.full] if page.name in long_pages else []
            cases.append(pytest.param(page, id=page.name, marks=marks))
    return pytest.mark.parametrize("page", cases)


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """So that no example replaces a template of ours."""
    cache = tmp_path_factory.mktemp("cache")
    copy_kernels(cache)
    add_small_base(cache)
    return cache


@pytest.mark.timeout(1200, func_only=True)
@pages_with("sh tested", long_pages=["cli.md", "emulated-host.md"])
def test_the_examples_of_a_page_succeed(server, cache, page, tmp_path):
    variables = {**os.environ, "SANDBOXD_URL": server.url, "SANDBOXD_API_KEY": server.key}
    # An example that uses an SDK must set these itself.
    variables |= unreachable_variables()
    variables["SANDBOXD_CACHE_DIR"] = str(cache)
    variables["PATH"] = f"{Path(sys.executable).parent}:{variables['PATH']}"
    (tmp_path / "policy.toml").write_text("".join(blocks(page, "toml")))
    before = server.api("GET", "/v2/sandboxes").json()
    for script in blocks(page, "sh tested"):
        bash = ["bash", "-eu", "-o", "pipefail", "-c", script]
        done = subprocess.run(bash, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, f"{script}\n{done.stderr}"
        for expected in re.findall(r"# prints (.*)", script):
            assert expected in done.stdout
    assert {it["sandboxID"] for it in server.api("GET", "/v2/sandboxes").json()} <= {it["sandboxID"] for it in before}


def test_the_examples_that_need_the_outside_world_use_real_commands_and_options():
    scripts = "".join(script for page in PAGES for script in blocks(page, "sh")).replace("\\\n", " ")
    # Brackets mark a synopsis.
    lines = re.findall(r"^(?:\w+=\S+ )?(sandboxd [^[\n]*)$", scripts, re.MULTILINE)
    assert len(lines) > 10
    for line in lines:
        words = shlex.split(line.split(" -- ")[0].removesuffix(" &"), comments=True)
        done = subprocess.run([*words, "--help"], capture_output=True, text=True)
        assert (done.returncode, "Usage:" in done.stdout) == (0, True), f"{line}\n{done.stderr}"


@pages_with("rust")
def test_rust_examples_are_lines_of_programs_that_tests_run(page):
    sources = [*ROOT.glob("examples/*/src/main.rs"), ROOT / "tests/guest/embedding.rs", ROOT / "tests/outside/main.rs"]
    programs = "".join(source.read_text() for source in sources)
    for line in "".join(blocks(page, "rust")).splitlines():
        assert line.split("//")[0].strip() in programs


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    links = re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text())
    for name, anchor in links:
        target = page.parent / name if name else page
        headings = re.findall(r"^#+ (.*)", target.read_text() if anchor else "", re.MULTILINE)
        assert target.exists(), name
        assert anchor in ["", *(re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings)], name
