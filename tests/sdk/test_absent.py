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


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mcp", {"mcp": {"time": {}}}),
        ("iam", {"iam": {"tokens": {"cloud": {"audience": "mock.example.com", "token_type": "JWT-SVID"}}}}),
    ],
    ids=["mcp", "iam"],
)
def test_a_create_is_refused_and_leaves_nothing(create, unique, name, options):
    with refused(name):
        create(metadata={"test": unique}, **options)
    assert Sandbox.list(SandboxQuery({"test": unique})).next_items() == []


def test_a_cloud_registrys_login_is_refused():
    template = Template().from_aws_registry("registry.example.com/app", "id", "secret", "region")
    with refused("aws", BuildException):
        Template.build(template, "built")
