"""One server and one sandbox for the whole run. A test that changes a sandbox as a whole makes its own."""

import os
import tempfile
import uuid
from contextlib import ExitStack, contextmanager

import pytest
from e2b import Sandbox

from harness import IS_FULL_RUN
from harness.server import Server, log_tail

INTERPRETER = "code-interpreter-v1"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        report.sections.append(("End of the server's log", log_tail()))
    return report


@pytest.fixture(scope="session", autouse=True)
def server(request):
    fixtures = {name for test in request.session.items for name in test.fixturenames}
    # The interpreter's snapshot takes minutes under emulation, so only a full run has the server take its own.
    cached_template = INTERPRETER if "interpreter" in fixtures and not IS_FULL_RUN else ""
    server = Server(cached_template, has_registry="registry" in fixtures)
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for name in list(os.environ):
            if name.startswith("E2B_") or name.lower().endswith("_proxy"):
                patch.delenv(name)
        for name, value in server.variables().items():
            patch.setenv(name, value)
        with server.running(folder):
            yield server


@pytest.fixture(scope="session")
def registry(server):
    """The address of an OCI registry on the server's host. It runs only if a selected test asks for it."""
    return server.registry


@contextmanager
def sandboxes():
    """Yields a `Sandbox.create` with long timeouts, and kills what it made."""
    with ExitStack() as stack:

        def create(template=None, timeout=3600, **options):
            return stack.enter_context(Sandbox.create(template, timeout=timeout, request_timeout=300, **options))

        yield create


@pytest.fixture
def create():
    with sandboxes() as create:
        yield create


@pytest.fixture(scope="module")
def create_for_module():
    with sandboxes() as create:
        yield create


@pytest.fixture(scope="session")
def sandbox():
    with sandboxes() as create:
        yield create(metadata={"purpose": "shared"}, envs={"FROM_CREATE": "sandbox"})


@pytest.fixture(scope="session")
def interpreter():
    """Has the server open the code interpreter's snapshot, or take it, which outlasts the SDK's default timeout."""
    Sandbox.create(INTERPRETER, request_timeout=1800).kill()


@pytest.fixture
def unique():
    """A name that no other test uses."""
    return f"t{uuid.uuid4().hex[:12]}"


@pytest.fixture
def folder(sandbox, unique):
    """An empty folder in the shared sandbox."""
    path = f"/home/user/{unique}"
    sandbox.files.make_dir(path)
    return path
