"""What may leave a sandbox. Every request, allowed or not, is for the harness's own mock."""

import pytest
from e2b import ALL_TRAFFIC, CommandExitException, SandboxException, Secret

from harness import MOCK_NAME
from harness.guest import output

# curl's codes for no such host, refused, reset in the TLS handshake and reset later; 22 is an HTTP error.
DENIALS = {6, 7, 35, 56, 22}


@pytest.fixture(scope="module")
def mock(server):
    """A name alone allows ports 80 and 443, on which only root could run the mock."""
    return f"{MOCK_NAME}:{server.mock_port}"


@pytest.fixture(scope="module")
def changeable(create_for_module):
    """Each test that uses it first replaces its rules."""
    return create_for_module()


@pytest.fixture
def secret(unique):
    yield Secret.create(unique, "first-value")
    Secret.destroy(unique)


def headers_received(sandbox, mock, options=""):
    echo = output(sandbox, f"curl --fail --silent --show-error {options} https://{mock}/")
    lines = bytes.fromhex(echo).decode().splitlines()[1:]
    return {name.lower(): value for name, value in (line.split(": ", 1) for line in lines)}


def reaches(sandbox, mock):
    try:
        return headers_received(sandbox, mock, options="--insecure")["host"] == mock
    except CommandExitException as error:
        if error.exit_code not in DENIALS:
            raise
        return False


def setting(headers, host=MOCK_NAME):
    return {host: [{"transform": {"headers": headers}}]}


def test_with_no_rules_the_operators_default_applies(sandbox, mock):
    assert reaches(sandbox, mock)


def test_internet_access_can_be_turned_off(create, mock):
    sandbox = create(allow_internet_access=False)
    assert not reaches(sandbox, mock)
    assert sandbox.get_info().allow_internet_access is False


def test_a_sandbox_made_with_no_access_can_be_given_some(create, mock):
    sandbox = create(network={"deny_out": [ALL_TRAFFIC]})
    assert not reaches(sandbox, mock)
    sandbox.update_network({"allow_out": [mock], "deny_out": [ALL_TRAFFIC]})
    assert reaches(sandbox, mock)


def test_rules_given_at_create_apply_and_show_in_the_info(create, mock):
    network = {"allow_out": [mock], "deny_out": [ALL_TRAFFIC], "rules": setting({"X-Added": "yes"})}
    sandbox = create(network=network)
    assert headers_received(sandbox, mock)["x-added"] == "yes"
    shown = sandbox.get_info().network
    assert {key: shown[key] for key in network} == network


def test_a_name_that_is_not_allowed_is_denied(changeable, mock):
    changeable.update_network({"allow_out": ["other.example.com"], "deny_out": [ALL_TRAFFIC]})
    assert not reaches(changeable, mock)


def test_a_wildcard_allows_the_names_below_it(server, changeable, mock):
    changeable.update_network({"allow_out": [f"*.example.com:{server.mock_port}"], "deny_out": [ALL_TRAFFIC]})
    assert reaches(changeable, mock)


@pytest.mark.parametrize(("denied", "reached"), [("127.0.0.0/8", False), ("192.0.2.0/24", True)])
def test_a_denied_range_covers_only_the_names_that_resolve_into_it(changeable, mock, denied, reached):
    changeable.update_network({"deny_out": [denied]})
    assert reaches(changeable, mock) == reached


def test_an_update_clears_what_it_omits(changeable, mock):
    changeable.update_network({"allow_internet_access": False})
    assert not reaches(changeable, mock)
    changeable.update_network({})
    assert reaches(changeable, mock)


def test_a_malformed_rule_is_refused(changeable):
    with pytest.raises(SandboxException, match=r"^400: "):
        changeable.update_network({"deny_out": ["192.0.2.0/99"]})


def test_allowing_names_without_denying_the_rest_is_refused(create):
    with pytest.raises(SandboxException, match=r"^400: "):
        create(network={"allow_out": [MOCK_NAME]})


def test_a_header_rule_overwrites_the_guests_header(changeable, mock):
    changeable.update_network({"rules": setting({"X-Who": "rule"})})
    received = headers_received(changeable, mock, "-H 'X-Who: guest' -H 'X-Other: kept'")
    assert (received["x-who"], received["x-other"]) == ("rule", "kept")


def test_a_header_rule_keeps_to_its_host(changeable, mock):
    changeable.update_network({"rules": setting({"X-Who": "rule"}, "other.example.com")})
    assert "x-who" not in headers_received(changeable, mock, "--insecure")


def test_a_header_rule_grants_no_access(changeable, mock):
    changeable.update_network({"deny_out": [ALL_TRAFFIC], "rules": setting({"X-Who": "rule"})})
    assert not reaches(changeable, mock)


def test_a_secret_is_filled_in_on_the_way_out(server, changeable, mock, secret):
    changeable.update_network({"rules": setting({"Authorization": f"Bearer {Secret.fill(secret.name)}"})})
    assert headers_received(changeable, mock)["authorization"] == "Bearer first-value"
    info = server.api("GET", f"/sandboxes/{changeable.sandbox_id}").text
    assert Secret.fill(secret.name) in info
    assert "first-value" not in info


def test_a_running_sandbox_gets_a_secrets_new_value(changeable, mock, secret):
    changeable.update_network({"rules": setting({"X-Key": Secret.fill(secret.name)})})
    Secret.update(secret.name, "second-value")
    assert headers_received(changeable, mock)["x-key"] == "second-value"


def test_rules_and_secrets_outlast_a_pause(changeable, mock, secret):
    rules = setting({"X-Key": Secret.fill(secret.name)})
    changeable.update_network({"allow_out": [mock], "deny_out": [ALL_TRAFFIC], "rules": rules})
    changeable.pause()
    assert headers_received(changeable.connect(timeout=3600), mock)["x-key"] == "first-value"


def test_a_fork_has_no_more_access_than_its_source(changeable, mock):
    changeable.update_network({"deny_out": [ALL_TRAFFIC]})
    [fork] = changeable.fork(timeout=600)
    with fork:
        assert not reaches(fork, mock)


def test_a_randomized_placeholder_alone_stands_for_its_secret(changeable, mock, unique):
    secret = Secret.create(unique, "first-value", randomized_placeholder=True)
    assert Secret.fill(secret).startswith("${e2b.secrets.v2.")
    changeable.update_network({"rules": setting({"X-Key": Secret.fill(secret)})})
    Secret.update(unique, "second-value")
    assert Secret.fill(Secret.get_info(unique)) == Secret.fill(secret)
    assert headers_received(changeable, mock)["x-key"] == "second-value"
    for name in [secret.name, secret.secret_id]:
        with pytest.raises(SandboxException, match=r"^400: .*only through its randomized placeholder"):
            changeable.update_network({"rules": setting({"X-Key": f"${{e2b.secrets.{name}}}"})})
    Secret.destroy(unique)


def test_a_chosen_dns_server_answers_and_opens_nothing(create, mock):
    sandbox = create(network={"allow_out": [mock], "deny_out": [ALL_TRAFFIC], "dns_servers": ["192.0.2.53"]})
    output(sandbox, "echo nameserver 192.0.2.53 >/etc/resolv.conf", user="root")
    assert reaches(sandbox, mock)
    assert not reaches(sandbox, "192.0.2.53:53")
    assert sandbox.get_info().network["dns_servers"] == ["192.0.2.53"]
    with pytest.raises(SandboxException, match=r"^400: .*up to 10"):
        sandbox.update_network({"dns_servers": ["192.0.2.53"] * 11})


class TestAnEgressProxy:
    # Nothing listens there, so only the mock's proxy leads anywhere.
    BEHIND = f"{MOCK_NAME}:9"

    @pytest.fixture
    def proxy(self, mock):
        return {"address": mock, "username": "tenant", "password": "s3cret"}

    def test_carries_inspected_connections_from_the_create_on(self, server, create, proxy):
        sandbox = create(network={"egress_proxy": proxy, "rules": setting({"X-Added": "yes"})})
        assert headers_received(sandbox, self.BEHIND)["x-added"] == "yes"
        assert sandbox.get_info().network["egress_proxy"] == {"address": proxy["address"], "username": "tenant"}
        assert "s3cret" not in server.api("GET", f"/sandboxes/{sandbox.sandbox_id}").text
        # As `sandboxd network` changes the rules.
        server.api("PUT", f"/sandboxes/{sandbox.sandbox_id}/network", json={"policy": {"allow": ["public"]}})
        assert reaches(sandbox, self.BEHIND)
        sandbox.update_network({})
        assert not reaches(sandbox, self.BEHIND)

    def test_is_reached_by_tls_only_under_its_own_name(self, server, changeable, proxy):
        for tls, works in [
            (True, True),
            ({"ca_cert": server.mock_authority}, True),
            ({"server_name": "a.test"}, False),
        ]:
            changeable.update_network({"egress_proxy": {**proxy, "tls": tls}})
            assert reaches(changeable, self.BEHIND) == works

    def test_that_fails_is_not_passed_by(self, changeable, mock, proxy):
        changeable.update_network({"egress_proxy": {**proxy, "password": "wrong"}})
        assert not reaches(changeable, mock)

    def test_leads_nowhere_that_the_rules_or_the_guard_deny(self, server, changeable, proxy):
        changeable.update_network({"egress_proxy": proxy, "deny_out": [ALL_TRAFFIC]})
        assert not reaches(changeable, self.BEHIND)
        changeable.update_network({"egress_proxy": proxy})
        assert not reaches(changeable, f"{MOCK_NAME}:{server.port}")

    def test_has_no_private_address(self, server, create, changeable):
        for address, cause in [("127.0.0.2:1080", "private"), (f"127.0.0.1:{server.port}", "the daemon's own")]:
            network = {"egress_proxy": {"address": address}}
            with pytest.raises(SandboxException, match=f"^400: .*{cause}"):
                create(network=network)
            with pytest.raises(SandboxException, match=f"^400: .*{cause}"):
                changeable.update_network(network)
