"""Secrets can be written but never read. test_network.py puts them to use."""

import pytest
from e2b import Secret, SecretException, SecretNotFoundException

VALUE = "never-to-be-shown"


@pytest.fixture
def secret(unique):
    yield Secret.create(unique, VALUE, {"team": "red"})
    Secret.destroy(unique)


def test_a_new_secret_is_at_version_one(secret, unique):
    assert (secret.name, secret.version, secret.metadata) == (unique, 1, {"team": "red"})
    assert secret.created_at <= secret.updated_at


@pytest.mark.parametrize("key", ["secret_id", "name"])
def test_a_secret_is_found_by(secret, key):
    found = Secret.get_info(getattr(secret, key))
    assert (found.secret_id, found.name) == (secret.secret_id, secret.name)


def test_a_secrets_info_yields_its_placeholder(secret):
    assert Secret.fill(secret) == Secret.fill(secret.name)


def test_names_are_stored_in_lower_case(unique):
    secret = Secret.create(unique.upper(), VALUE)
    Secret.destroy(secret.secret_id)
    assert secret.name == unique


def test_a_name_cannot_be_taken_twice(secret):
    with pytest.raises(SecretException, match=r"^409: "):
        Secret.create(secret.name, "another")


def test_an_update_makes_a_version_and_keeps_the_metadata(secret):
    updated = Secret.update(secret.secret_id, "another")
    assert (updated.secret_id, updated.version, updated.metadata) == (secret.secret_id, 2, {"team": "red"})


def test_an_update_can_replace_the_metadata(secret):
    Secret.update(secret.name, "another", {"stage": "test"})
    assert Secret.get_info(secret.name).metadata == {"stage": "test"}


def test_secrets_are_listed_in_pages(secret, unique):
    other = Secret.create(f"{unique}-other", VALUE)
    pages = Secret.list(limit=1)
    names = []
    while pages.has_next:
        [entry] = pages.next_items()
        names.append(entry.name)
    Secret.destroy(other.name)
    assert (names.count(secret.name), names.count(other.name)) == (1, 1)


def test_a_destroyed_secret_is_gone(secret):
    assert Secret.exists(secret.name)
    assert Secret.destroy(secret.secret_id)
    assert not Secret.exists(secret.name)
    assert not Secret.destroy(secret.secret_id)
    with pytest.raises(SecretNotFoundException):
        Secret.update(secret.name, "another")


def test_no_reply_holds_the_value(server, unique):
    replies = [
        server.api("POST", "/secrets", json={"name": unique, "value": VALUE}),
        server.api("POST", f"/secrets/{unique}", json={"value": VALUE}),
        server.api("GET", f"/secrets/{unique}"),
        server.api("GET", "/secrets"),
        server.api("DELETE", f"/secrets/{unique}"),
    ]
    assert [reply.status_code for reply in replies] == [201, 200, 200, 200, 204]
    assert [reply.text for reply in replies if VALUE in reply.text] == []
