"""The README's first lines, on a git repository of the real machine, by a user who is not root."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness.caches import add_template
from harness.cli import Cli
from harness.images import busybox_layer, write_layout
from harness.ports import free_ports
from harness.waiting import eventually

REPOSITORY = r"""
git config --global user.name test; git config --global user.email test@example.com
git init -q library; git -C library commit -q --allow-empty -m first
git init -q repo; cd repo; git -c protocol.file.allow=always submodule -q add ../library vendor/library
echo old >note; echo old >gone; ln -s note link
printf '#!/bin/sh -e\necho "$1" >>note; rm gone; ln -s /etc out; touch .git/hooks/post-checkout\n' >agent.sh
chmod +x agent.sh; git add .; git commit -q -m first
"""
# Each file, with all that a change would alter.
STATE = r"find . -printf '%p %m %s %T@ %l\n' | sort"


@pytest.fixture(scope="module", autouse=True)
def server():
    """These tests run a daemon of their own."""


@pytest.fixture(scope="module")
def cli():
    with tempfile.TemporaryDirectory() as home:
        cli = Cli(Path(home), "example.com")
        add_template(cli.cache, "base")
        cli.shell(REPOSITORY)
        cli.dir = cli.home / "repo"
        yield cli


@pytest.fixture(scope="module")
def daemon(cli):
    with cli.daemon("--allow-mount", "."):
        yield


def test_run_works_in_the_folder_and_sees_the_real_machines_edits_within_a_second(cli):
    assert "start one with `sandboxd serve" in cli("run", "-v", "data:/data", "true", code=125)[1]
    script = """git status --short; git -C vendor/library log --format=%s; cat note; echo made >built; rm /scratch/note
        until test -e edited; do sleep 0.1; done; sleep 1; cat note; test ! -e built"""
    mounts = ["-v", ".:/work", "-v", ".:/scratch:cow"]
    with cli.start("run", "--memory", "128m", *mounts, "-w", "/work", "--", "sh", "-ec", script) as process:
        has_written = "cat built 2>/dev/null || :"
        eventually(lambda: cli.shell(has_written) or process.poll() is not None, "the command", seconds=1800)
        assert (cli.dir / "built").stat().st_uid == cli.home.stat().st_uid
        cli.shell("rm built; echo new >note; touch edited")
        stdout, stderr = process.communicate()
    assert (stdout, process.returncode) == ("first\nold\nnew\n", 0), stderr
    assert cli.shell("rm edited; git checkout -q note; git status --short") == ""


def test_forks_try_different_changes_and_apply_writes_one_of_them(cli, daemon):
    before = cli.shell(STATE)
    cli("create", "--name", "fix", "-v", ".:/work:cow", "-w", "/work")
    assert cli("exec", "fix", "--", "git", "status", "--short")[0] == ""
    fork = cli("fork", "fix")[0].strip()
    cli("exec", "fix", "--", "./agent.sh", "one")
    cli("exec", fork, "--", "./agent.sh", "two")
    assert "\n old\n+two\n" in cli("diff", fork)[0]
    stat = " gone | +0 -1\n note | +1 -0\n out  | +1 -0\n 3 files changed, 2 insertions(+), 1 deletion(-)\n"
    assert cli("diff", "fix", "--stat")[0] == stat
    assert cli.shell("sandboxd diff fix | git apply --check --numstat") == "0\t1\tgone\n1\t0\tnote\n1\t0\tout\n"
    assert cli.shell(STATE) == before

    assert "left out the changes in .git" in cli("apply", "fix")[1]
    assert cli.shell("git status --short; cat note") == " D gone\n M note\n?? out\nold\none\n"
    assert not (cli.dir / ".git/hooks/post-checkout").exists()
    assert cli("diff", "fix")[0] == ""
    applied = cli.shell(STATE)
    assert cli("apply", fork, code=125)[1].endswith("have changed on the host too: note\n")
    assert cli.shell(STATE) == applied
    cli("rm", "fix", fork)


def test_an_image_with_no_user_gets_a_mount_and_a_port_of_the_real_machine(cli, daemon):
    config = {"Cmd": ["httpd", "-f", "-h", "/site"], "Env": ["PATH=/bin"]}
    image = write_layout(cli.home / "layout", [busybox_layer()], config)
    subprocess.run(["chmod", "-R", "a+rX", cli.home / "layout"], check=True)
    [port] = free_ports(1)
    relative = image.replace(str(cli.home), os.pardir)
    mounts = ["-v", ".:/site:ro", "-v", "./note:/etc/hosts:ro"]
    cli("run", "-d", "--name", "site", "--image", relative, *mounts, "-p", f"{port}:80")
    fetch = f"curl --noproxy '*' -s http://127.0.0.1:{port}/agent.sh || :"
    eventually(lambda: cli.shell(fetch).startswith("#!/bin/sh"), "the port to answer")
    cli("rm", "-f", "site", cli("fork", "site")[0].strip())
