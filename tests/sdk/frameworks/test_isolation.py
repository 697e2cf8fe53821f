"""The network namespace that every framework runs in."""

import json

import pytest

from harness.ports import free_ports, listen

pytestmark = pytest.mark.full


def test_the_namespace_has_only_loopback(isolated):
    links = json.loads(isolated.run("ip", "-json", "link"))
    assert [link["ifname"] for link in links] == ["lo"]


def test_of_our_loopback_only_the_server_can_be_reached(isolated, server):
    isolated.run("curl", "--silent", "--fail", f"{server.url}/health")
    [port] = free_ports(1)
    with listen(port):
        refusal = isolated.run("bash", "-c", f"! (: </dev/tcp/127.0.0.1/{port}) 2>&1")
    assert "Connection refused" in refusal
