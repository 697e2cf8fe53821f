"""Pausing and resuming, by call and by timeout."""

from datetime import UTC, datetime

import pytest
from e2b import Sandbox, SandboxException, SandboxNotRunningException, SandboxState

from harness.guest import SITE_PORT, next_count, output, start_counter, start_site
from harness.waiting import eventually


def state(sandbox):
    return sandbox.get_info().state


def expire(sandbox):
    sandbox.set_timeout(1)
    eventually(lambda: state(sandbox) == SandboxState.PAUSED, "the sandbox to pause")


class TestAPausedSandbox:
    @pytest.fixture(scope="class")
    @staticmethod
    def paused(create_for_module):
        sandbox = create_for_module()
        assert sandbox.pause()
        return sandbox

    def test_says_so(self, paused):
        assert state(paused) == SandboxState.PAUSED

    def test_is_not_running(self, paused):
        assert not paused.is_running()

    def test_cannot_be_paused_again(self, paused):
        assert not paused.pause()

    def test_is_not_woken_by_a_command(self, paused):
        with pytest.raises(SandboxNotRunningException):
            paused.commands.run("true")
        assert state(paused) == SandboxState.PAUSED

    def test_is_kept_until_a_retention_is_set(self, paused):
        assert paused.get_info().paused_expires_at is None
        paused.set_paused_retention(7200)
        left = paused.get_info().paused_expires_at - datetime.now(UTC)
        assert left.total_seconds() == pytest.approx(7200, abs=600)
        paused.set_paused_retention(None)
        assert paused.get_info().paused_expires_at is None

    def test_cannot_be_resumed_with_other_sizes(self, paused):
        with pytest.raises(SandboxException, match=r"^501: .*other sizes"):
            paused.connect(on_resume={"action": "restore", "memory_mb": 1024})
        assert state(paused) == SandboxState.PAUSED

    def test_can_be_killed(self, create):
        sandbox = create()
        sandbox.pause()
        assert sandbox.kill()
        assert not sandbox.kill()


class TestAResumedSandbox:
    @pytest.fixture(scope="class")
    @staticmethod
    def original(create_for_module):
        return create_for_module(envs={"KEPT": "yes"}, metadata={"kept": "yes"})

    @pytest.fixture(scope="class", autouse=True)
    @staticmethod
    def counter(original):
        original.files.write("note", "before")
        pid = start_counter(original)
        original.pause()
        Sandbox.connect(original.sandbox_id, timeout=3600, request_timeout=300)
        return pid

    def test_is_running(self, original):
        assert state(original) == SandboxState.RUNNING
        assert original.is_running()

    def test_keeps_its_files(self, original):
        assert original.files.read("note") == "before"

    def test_keeps_its_variables_and_metadata(self, original):
        assert output(original, "echo $KEPT") == "yes"
        assert original.get_info().metadata == {"kept": "yes"}

    def test_has_a_process_that_goes_on_reading_its_stdin(self, original, counter):
        assert next_count(Sandbox.connect(original.sandbox_id), counter) == 2

    def test_keeps_what_was_written_since_through_another_pause(self, original):
        original.files.write("later", "after")
        original.pause()
        assert original.connect(timeout=3600).files.read("later") == "after"


def test_an_expired_sandbox_pauses_if_asked_to(create):
    sandbox = create(lifecycle={"on_timeout": "pause"})
    counter = start_counter(sandbox)
    expire(sandbox)
    assert not sandbox.is_running()
    assert next_count(sandbox.connect(), counter) == 2


class TestAutoResume:
    @pytest.fixture(scope="class")
    @staticmethod
    def sleeper(create_for_module):
        sandbox = create_for_module(lifecycle={"on_timeout": "pause", "auto_resume": True, "paused_retention": 7200})
        start_site(sandbox)
        return sandbox

    def test_shows_in_the_info(self, sleeper):
        assert sleeper.get_info().lifecycle == {"on_timeout": "pause", "auto_resume": True, "paused_retention": 7200}

    def test_a_command_wakes_the_sandbox_for_five_minutes(self, sleeper):
        expire(sleeper)
        assert output(sleeper, "echo awake") == "awake"
        info = sleeper.get_info()
        assert info.state == SandboxState.RUNNING
        assert (info.end_at - datetime.now(UTC)).total_seconds() > 180

    def test_a_request_to_a_port_wakes_the_sandbox(self, server, sleeper):
        expire(sleeper)
        assert server.request("GET", "/", headers={"Host": sleeper.get_host(SITE_PORT)}).status_code == 200
        assert state(sleeper) == SandboxState.RUNNING
