"""For each release, its daemon fills a data folder and stops. Today's daemon then serves that folder to every test."""

import subprocess
import tempfile
from pathlib import Path

import pytest

import support.host
import support.mock
from support import TODAYS_PROGRAMS, releases
from support.client import Client
from support.host import LOG
from support.stored import store_everything


def pytest_sessionstart():
    LOG.parent.mkdir(parents=True, exist_ok=True)
    LOG.write_text("")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        lines = LOG.read_text(errors="replace").splitlines()
        report.sections.append((f"End of {LOG}", "\n".join(lines[-30:])))
    return report


@pytest.fixture(scope="session", params=releases.RELEASES)
def release(request):
    return releases.provide(request.param)


@pytest.fixture(scope="session")
def mock():
    with tempfile.TemporaryDirectory() as folder, support.mock.serving(Path(folder)) as mock:
        yield mock


@pytest.fixture(scope="session")
def host(release, mock):
    """A KVM host with an empty data folder."""
    # The emulated host has no network, so each build's kernel and template are made before it starts.
    for programs in [release.programs, TODAYS_PROGRAMS]:
        subprocess.run([programs / "sandboxd", "prepare", "base"], stdin=subprocess.DEVNULL, check=True)
    with support.host.running(mock) as host:
        yield host


@pytest.fixture(scope="session")
def stored(release, host, mock):
    with host.serving(release.programs) as admin:
        return store_everything(admin, mock)


@pytest.fixture(scope="session")
def admin(stored, host):
    """A client of today's daemon, with the key that is in the data folder."""
    with host.serving(TODAYS_PROGRAMS) as admin:
        yield admin


@pytest.fixture(scope="session")
def tenant(stored, admin):
    """A client of today's daemon, with the tenant's key that the release made."""
    client = Client(admin.url, stored.tenant_key)
    yield client
    # Otherwise the daemon would take the time to suspend them.
    for sandbox in client.call("GET", "/v2/sandboxes"):
        client.call("DELETE", f"/sandboxes/{sandbox['sandboxID']}")
