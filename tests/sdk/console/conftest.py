"""One daemon and one browser for the whole run. Each test has tenants and browser profiles of its own."""

import os
import tempfile
from unittest.mock import patch

import pytest

from console.browser import Console, chromium
from console.daemon import ConsoleServer, Tenant


@pytest.fixture(scope="package", autouse=True)
def server():
    server = ConsoleServer()
    kept = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    with (
        patch.dict(os.environ, {**kept, **server.variables()}, clear=True),
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        server.running(folder),
    ):
        yield server


@pytest.fixture(scope="package")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def tenant(server):
    tenant = Tenant(server)
    yield tenant
    tenant.kill_all()


@pytest.fixture
def admin(server):
    admin = Tenant(server, admin=True)
    yield admin
    admin.kill_all()


@pytest.fixture
def open_console(server, browser):
    """Opens the console, signed in with a key if one is given.

    The test fails if the console threw an error, broke its content security policy, or asked another host for anything.
    """
    opened = []

    def open_console(key=None, **options):
        console = Console(browser, server.url, **options)
        opened.append(console)
        if key:
            console.sign_in(key)
        return console

    yield open_console
    for console in opened:
        console.context.close()
    assert [fault for console in opened for fault in console.faults] == []


@pytest.fixture
def console(open_console, tenant):
    return open_console(tenant.key)
