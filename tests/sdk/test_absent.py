"""What sandboxd does not offer gets a 501 that names it, and is never ignored."""

import pytest
from e2b import (
    BuildException,
    Sandbox,
    SandboxException,
    SandboxQuery,
    Template,
)


def refused(name, kind=SandboxException):
    return pytest.raises(kind, match=f"(?is)^501: .*{name}")


@pytest.fixture
def egress_options(server):
    """Were either ignored or obeyed, it would still lead only to the mock's host."""
    return {
        "proxy": {"egress_proxy": {"address": f"127.0.0.1:{server.mock_port}"}},
        "dns": {"dns_servers": ["127.0.0.1"]},
    }


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mcp", {"mcp": {"time": {}}}),
        ("iam", {"iam": {"tokens": {"cloud": {"audience": "mock.example.com", "token_type": "JWT-SVID"}}}}),
        ("https", {"network": {"https_ports": [8443]}}),
        ("memory", {"lifecycle": {"on_timeout": {"action": "pause", "mode": "filesystem"}}}),
    ],
    ids=["mcp", "iam", "https_ports", "auto-pause without memory"],
)
def test_a_create_is_refused_and_leaves_nothing(create, unique, name, options):
    with refused(name):
        create(metadata={"test": unique}, **options)
    assert Sandbox.list(SandboxQuery({"test": unique})).next_items() == []


@pytest.mark.parametrize("name", ["proxy", "dns"])
def test_an_egress_option_is_refused_at_create(create, egress_options, name):
    with refused(name):
        create(network=egress_options[name])


@pytest.mark.parametrize("name", ["proxy", "dns"])
def test_an_egress_option_is_refused_in_an_update(sandbox, egress_options, name):
    with refused(name):
        sandbox.update_network(egress_options[name])


@pytest.mark.parametrize("call", ["pause", "create_snapshot"])
def test_saving_without_memory_is_refused(create, call):
    sandbox = create()
    with refused("memory"):
        getattr(sandbox, call)(mode="filesystem")
    assert sandbox.is_running()


def test_a_cloud_registrys_login_is_refused():
    template = Template().from_aws_registry("registry.example.com/app", "id", "secret", "region")
    with refused("aws", BuildException):
        Template.build(template, "built")
