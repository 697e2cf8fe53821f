"""The real services, and one cluster for the whole run. Each test asks it for the nodes that it needs."""

import os
from contextlib import ExitStack
from unittest.mock import patch

import pytest

from harness import ENVIRONMENTS
from harness.caches import add_small_base, copy_kernels
from harness.nodes import Cluster
from harness.server import log_tail, unreachable_variables
from harness.services import Kubernetes, Store


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        report.sections.extend((f"End of {log.name}", log_tail(log)) for log in sorted(ENVIRONMENTS.glob("node-*.log")))
    return report


@pytest.fixture(scope="package", autouse=True)
def server(tmp_path_factory):
    """There is no one server. Until a test selects a node, the SDK is pointed at a closed port of our own."""
    kept = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    for log in ENVIRONMENTS.glob("node-*.log"):
        log.unlink()
    cache = tmp_path_factory.mktemp("cache")
    copy_kernels(cache)
    add_small_base(cache)
    kept["SANDBOXD_CACHE_DIR"] = str(cache)
    with patch.dict(os.environ, {**kept, **unreachable_variables()}, clear=True):
        yield


@pytest.fixture(scope="package")
def kubernetes(tmp_path_factory):
    kubernetes = Kubernetes(tmp_path_factory.mktemp("kubernetes"))
    with ExitStack() as stack:
        stack.callback(kubernetes.etcd.stop)
        kubernetes.start_etcd()
        stack.callback(kubernetes.server.stop)
        kubernetes.start_server()
        yield kubernetes


@pytest.fixture(scope="package")
def store(tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("store"))
    with ExitStack() as stack:
        stack.callback(store.server.stop)
        store.start()
        yield store


@pytest.fixture(scope="package")
def cluster(kubernetes, store, tmp_path_factory):
    cluster = Cluster(kubernetes, store, tmp_path_factory.mktemp("nodes"))
    yield cluster
    for node in cluster.all:
        node.kill()
