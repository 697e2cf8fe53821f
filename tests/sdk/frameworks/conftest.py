import pytest
from e2b import Sandbox

from frameworks.isolation import Isolated


def sandbox_ids():
    """Of running and paused sandboxes."""
    return {info.sandbox_id for info in Sandbox.list().next_items()}


@pytest.fixture(scope="session")
def base():
    """Has the server take the snapshot of `base`, which may outlast a framework's timeouts."""
    Sandbox.create(request_timeout=600).kill()


@pytest.fixture
def isolated(server, base, tmp_path):
    return Isolated(server, tmp_path)


@pytest.fixture
def left_behind(base):
    """Returns the ids of the sandboxes that have come since the test began, and are still there."""
    before = sandbox_ids()
    yield lambda: sandbox_ids() - before
    for sandbox_id in sandbox_ids() - before:
        Sandbox.kill(sandbox_id)
