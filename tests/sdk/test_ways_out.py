"""Plain `run`, with or without KVM, against an HTTPS server and a real proxy on the real machine's loopback."""

import subprocess

import pytest

from harness.cli import own_cli
from harness.ports import free_ports
from harness.site import GATEWAY, serving
from harness.waiting import eventually

REPOSITORY = """
git init -q work; echo cloned >work/note; git -C work add note
git -C work -c user.name=test -c user.email=test@example.com commit -qm first
git clone -q --bare work site/repo.git; git -C site/repo.git update-server-info
"""
PACKAGES = r"""
mkdir -p site/simple/tiny tiny-1.0 package deb/DEBIAN deb/usr/share
cat >tiny-1.0/tiny.c <<END
#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "tiny", "compiled"};
PyMODINIT_FUNC PyInit_tiny(void) { return PyModule_Create(&definition); }
END
cat >tiny-1.0/setup.py <<END
from setuptools import Extension, setup
setup(name="tiny", version="1.0", ext_modules=[Extension("tiny", ["tiny.c"])])
END
tar -czf site/simple/tiny/tiny-1.0.tar.gz tiny-1.0

manifest='"name": "tiny", "version": "1.0.0"'
echo "{$manifest}" >package/package.json; echo from npm >package/note; tar -czf site/tiny.tgz package
cat >site/tiny <<END
{"name": "tiny", "versions": {"1.0.0": {$manifest, "dist": {"tarball": "https://$SITE/tiny.tgz"}}}}
END

printf '%s: %s\n' Package tiny Version 1 Architecture all Maintainer test Description tiny >deb/DEBIAN/control
echo from apt >deb/usr/share/note; dpkg-deb --root-owner-group --build deb site/tiny.deb
checksum=$(sha256sum <site/tiny.deb | cut -c -64)
printf '%s: %s\n' Filename tiny.deb Size "$(stat -c %s site/tiny.deb)" SHA256 "$checksum" |
    cat deb/DEBIAN/control - >site/Packages
"""
INSTALL = """
pip install --quiet --disable-pip-version-check --no-build-isolation --index-url https://$SITE/simple tiny
python -c 'import tiny; print(tiny.__doc__)'
npm install --silent --no-audit --no-update-notifier --registry https://$SITE tiny; cat node_modules/tiny/note
echo "deb [trusted=yes] https://$SITE/ ./" | sudo tee /etc/apt/sources.list >&2; sudo rm -rf /etc/apt/sources.list.d/*
sudo apt-get update >&2; sudo apt-get install --yes tiny >&2; cat /usr/share/note
git clone -q https://$SITE/repo.git; cat repo/note
getent hosts other.test >/dev/null || echo refused
"""


@pytest.fixture(scope="module", autouse=True)
def server():
    """These tests need no daemon."""


@pytest.fixture(scope="module")
def cli():
    with own_cli("base") as cli:
        yield cli


@pytest.fixture(scope="module")
def site(cli):
    cli.shell(REPOSITORY)
    with serving(cli.home) as site:
        yield site


@pytest.fixture
def proxy(tmp_path):
    """The URL of a tinyproxy that wants a login, and its log."""
    [port] = free_ports(1)
    log = tmp_path / "log"
    log.touch()
    (tmp_path / "config").write_text(f'Listen 127.0.0.1\nPort {port}\nBasicAuth me hunter2\nLogFile "{log}"\n')
    with subprocess.Popen(["tinyproxy", "-d", "-c", tmp_path / "config"]) as process:
        try:
            eventually(lambda: "Accepting connections" in log.read_text(), "the proxy to listen")
            yield f"http://me:hunter2@127.0.0.1:{port}", log
        finally:
            process.kill()


def test_a_clone_works_directly_and_then_by_the_suggested_policy_through_a_proxy(cli, site, proxy):
    proxy_url, proxy_log = proxy
    site_port = site.split(":")[1]
    run = ["run", "--memory", "128", *GATEWAY, "--resolve", "private.test=127.0.0.2"]
    clone = f"git clone -q https://{site}/repo.git; cat repo/note"

    first = [*run, "--allow", f"*:{site_port}", "--audit-log", "audit.log", "--", "sh", "-ec"]
    stdout, _ = cli(*first, f"{clone}; curl -s http://private.test:{site_port}", HTTPS_PROXY=proxy_url)
    assert stdout.startswith("cloned\n")
    assert "127.0.0.2 is private" in stdout
    assert "CONNECT" not in proxy_log.read_text()

    policy, _ = cli("policy", "suggest", "audit.log")
    assert policy == f'version = 1\nallow = [\n    "GET {site}/repo.git",\n]\n'
    (cli.home / "policy.toml").write_text(policy)
    second = [*run, "--policy", "policy.toml", "--upstream-proxy", "env", "--", "sh", "-ec"]
    others = f"curl -so /dev/null -w '%{{http_code}}' https://{site}/"
    others += "; getent hosts other.test || env | grep hunter2 || :"
    assert cli(*second, f"{clone}; {others}", HTTPS_PROXY=proxy_url)[0] == "cloned\n403"
    assert f"CONNECT 127.0.0.1:{site_port}" in proxy_log.read_text()


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_pip_npm_and_apt_install_directly_and_then_by_the_suggested_policy_through_a_proxy(cli, site, proxy):
    proxy_url, proxy_log = proxy
    cli.shell(f"SITE={site}{PACKAGES}")

    def install(*flags):
        return cli("run", *GATEWAY, "-e", f"SITE={site}", *flags, "--", "sh", "-ec", INSTALL)[0].splitlines()

    installed = ["compiled", "from npm", "from apt", "cloned"]
    assert install("--allow", f"*:{site.split(':')[1]}", "--audit-log", "installs.log") == installed
    (cli.home / "installs.toml").write_text(cli("policy", "suggest", "installs.log")[0])
    assert install("--policy", "installs.toml", "--upstream-proxy", proxy_url) == [*installed, "refused"]
    assert proxy_log.read_text().count("CONNECT 127.0.0.1") >= 4
