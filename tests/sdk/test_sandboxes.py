"""Creating, finding, timing and killing sandboxes."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from e2b import (
    AuthenticationException,
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
    SandboxNotRunningException,
    SandboxQuery,
    SandboxState,
)

from harness.guest import output
from harness.server import MEMORY_MIB
from harness.waiting import eventually


def seconds_left(sandbox):
    return (sandbox.get_info().end_at - datetime.now(UTC)).total_seconds()


def test_an_id_can_be_part_of_a_host_name(sandbox):
    assert re.fullmatch("[a-z0-9]+", sandbox.sandbox_id)


def test_a_new_sandbox_is_running(sandbox):
    assert sandbox.is_running()


def test_info_describes_the_sandbox(sandbox):
    info = sandbox.get_info()
    assert info.sandbox_id == sandbox.sandbox_id
    assert info.state == SandboxState.RUNNING
    assert info.metadata == {"purpose": "shared"}
    assert "base" in (info.template_id, info.name)
    assert info.memory_mb == MEMORY_MIB
    assert info.cpu_count >= 1
    assert info.started_at < info.end_at
    assert info.paused_expires_at is None


def test_variables_given_at_create_reach_commands(sandbox):
    assert output(sandbox, "echo $FROM_CREATE") == "sandbox"


def test_a_sandbox_knows_its_id(sandbox):
    assert output(sandbox, "echo $E2B_SANDBOX $E2B_SANDBOX_ID") == f"true {sandbox.sandbox_id}"


def test_connecting_by_id_reaches_the_same_sandbox(sandbox, folder):
    Sandbox.connect(sandbox.sandbox_id).files.write(f"{folder}/note", "hello")
    assert sandbox.files.read(f"{folder}/note") == "hello"


def test_a_wrong_key_is_refused():
    with pytest.raises(AuthenticationException):
        Sandbox.create(api_key="e2b_" + "0" * 40)


def test_an_unknown_template_is_named(unique):
    with pytest.raises(SandboxException, match=f"^404: .*{unique}"):
        Sandbox.create(unique)


def test_a_repeated_idempotency_key_makes_one_sandbox(server, unique):
    body = {"templateID": "base", "metadata": {"test": unique}}
    replies = [server.api("POST", "/v2/sandboxes", {"Idempotency-Key": unique}, json=body) for _ in range(2)]
    made = [info.sandbox_id for info in Sandbox.list(SandboxQuery(metadata={"test": unique})).next_items()]
    for sandbox_id in made:
        Sandbox.kill(sandbox_id)
    assert [reply.status_code for reply in replies] == [201, 201]
    assert len(made) == 1
    assert replies[0].json()["sandboxID"] == made[0]
    assert replies[1].json() == replies[0].json()


def test_metrics_describe_the_guest(sandbox):
    latest = eventually(sandbox.get_metrics, "a sample")[-1]
    assert latest.cpu_count >= 1
    assert 0 <= latest.cpu_used_pct <= 100
    assert 0 < latest.mem_used <= latest.mem_total
    assert MEMORY_MIB << 19 < latest.mem_total <= MEMORY_MIB << 20
    assert 0 <= latest.disk_used < latest.disk_total
    assert abs(latest.timestamp - datetime.now(UTC)) < timedelta(minutes=5)


def test_metrics_keep_to_the_period_asked_for(sandbox):
    eventually(sandbox.get_metrics, "a sample")
    yesterday = datetime.now(UTC) - timedelta(days=1)
    assert sandbox.get_metrics(start=yesterday - timedelta(hours=1), end=yesterday) == []
    assert sandbox.get_metrics(start=yesterday)


class TestTimeouts:
    @pytest.fixture(scope="class")
    @staticmethod
    def timed(create_for_module):
        return create_for_module()

    def test_the_default_is_five_minutes(self, create):
        info = create(timeout=None).get_info()
        assert (info.end_at - info.started_at).total_seconds() == pytest.approx(300, abs=60)

    @pytest.mark.parametrize("seconds", [7200, 900])
    def test_set_timeout_lengthens_and_shortens(self, timed, seconds):
        timed.set_timeout(3600)
        timed.set_timeout(seconds)
        assert seconds_left(timed) == pytest.approx(seconds, abs=120)

    @pytest.mark.parametrize(("asked", "expected"), [(7200, 7200), (900, 3600)])
    def test_connect_only_lengthens(self, timed, asked, expected):
        timed.set_timeout(3600)
        timed.connect(timeout=asked)
        assert seconds_left(timed) == pytest.approx(expected, abs=120)

    def test_an_expired_sandbox_is_killed(self, server, create):
        sandbox = create()
        sandbox.set_timeout(1)
        eventually(
            lambda: server.api("GET", f"/sandboxes/{sandbox.sandbox_id}").status_code == 404, "the sandbox to go"
        )
        assert not sandbox.is_running()


class TestAKilledSandbox:
    @pytest.fixture(scope="class")
    @staticmethod
    def killed(create_for_module):
        sandbox = create_for_module()
        assert sandbox.kill()
        return sandbox

    def test_is_not_running(self, killed):
        assert not killed.is_running()

    def test_cannot_be_killed_again(self, killed):
        assert not killed.kill()

    def test_is_not_listed(self, killed):
        assert killed.sandbox_id not in [info.sandbox_id for info in Sandbox.list().next_items()]

    @pytest.mark.parametrize("call", ["get_info", "connect", "pause", "fork", "create_snapshot", "get_metrics"])
    def test_is_not_found(self, killed, call):
        with pytest.raises(SandboxNotFoundException):
            getattr(killed, call)()

    def test_takes_no_timeout(self, killed):
        with pytest.raises(SandboxNotFoundException):
            killed.set_timeout(60)

    def test_runs_no_command(self, killed):
        with pytest.raises(SandboxNotRunningException):
            killed.commands.run("true")

    def test_has_no_files(self, killed):
        with pytest.raises(SandboxNotRunningException):
            killed.files.read("/etc/passwd")


def test_killing_a_sandbox_ends_the_wait_for_its_command(create):
    sandbox = create()
    handle = sandbox.commands.run("exec sleep 600", background=True, timeout=300)
    sandbox.kill()
    with pytest.raises(SandboxNotRunningException):
        handle.wait()


@pytest.mark.parametrize("body", [[1], 1, "1"], ids=str)
def test_a_body_that_is_no_json_object_is_refused(server, sandbox, body):
    before = sandbox.get_info().end_at
    reply = server.api("POST", f"/sandboxes/{sandbox.sandbox_id}/timeout", json=body)
    assert (reply.status_code, "must be an object" in reply.text) == (400, True)
    assert sandbox.get_info().end_at == before


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"user": "stranger"}, 'no user "stranger"'),
        ({"workdir": "/etc/passwd/below"}, "/etc/passwd/below"),
        ({"envVars": {"LARGE": "x" * 200_000}}, "LARGE is too long"),
    ],
    ids=["user", "workdir", "variable"],
)
def test_a_create_whose_commands_could_never_run_is_refused(server, unique, fields, cause):
    reply = server.api("POST", "/sandboxes", json={"metadata": {"test": unique}, **fields})
    assert (reply.status_code, cause in reply.json()["message"]) == (400, True), reply.text
    assert unique not in server.api("GET", "/v2/sandboxes?state=running,paused,lost").text


def test_a_missing_working_directory_is_made_for_the_user_and_the_longest_variable_arrives(server):
    fields = {"workdir": "/srv/new/app", "envVars": {"A": "x" * ((128 << 10) - 3)}, "timeout": 600}
    with Sandbox.connect(server.api("POST", "/sandboxes", json=fields).json()["sandboxID"]) as sandbox:
        assert sandbox.commands.run("echo $PWD $(stat -c %U .) ${#A}").stdout == "/srv/new/app user 131069\n"


def test_a_refresh_only_extends_the_timeout(server, create):
    sandbox = create(timeout=600)
    ends = sandbox.get_info().end_at
    for seconds, is_later in [(1, False), (3000, True)]:
        reply = server.api("POST", f"/sandboxes/{sandbox.sandbox_id}/refreshes", json={"duration": seconds})
        assert (reply.status_code, sandbox.get_info().end_at > ends) == (204, is_later)
