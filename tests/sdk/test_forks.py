"""Forks copy a sandbox's memory and disk, and then go their own way."""

import pytest
from e2b import Sandbox

from harness.guest import next_count, output, start_counter


@pytest.fixture(scope="module")
def source(create_for_module):
    sandbox = create_for_module(envs={"KEPT": "yes"})
    sandbox.files.write("note", "before")
    return sandbox


@pytest.fixture(scope="module")
def counter(source):
    return start_counter(source)


@pytest.fixture(scope="module")
def expiry(source):
    return source.get_info().end_at


@pytest.fixture(scope="module")
def forks(source, counter, expiry):
    forks = source.fork(count=2, timeout=1800)
    assert [type(fork) for fork in forks] == [Sandbox, Sandbox], forks
    yield forks
    for fork in forks:
        fork.kill()


def test_each_fork_has_its_own_id(source, forks):
    assert len({sandbox.sandbox_id for sandbox in (source, *forks)}) == 3


def test_a_fork_knows_its_own_id(forks):
    assert output(forks[0], "echo $E2B_SANDBOX_ID") == forks[0].sandbox_id


def test_a_fork_has_the_files_and_variables(forks):
    assert [output(fork, "echo $(<note) $KEPT") for fork in forks] == ["before yes"] * 2


def test_a_process_goes_on_in_the_source_and_in_each_fork(source, forks, counter):
    assert [next_count(sandbox, counter) for sandbox in (source, *forks)] == [2, 2, 2]


def test_a_write_stays_in_its_fork(source, forks):
    forks[0].files.write("mine", "")
    assert [sandbox.files.exists("mine") for sandbox in (source, *forks)] == [False, True, False]


def test_a_fork_has_its_own_timeout(source, forks, expiry):
    info = forks[0].get_info()
    assert (info.end_at - info.started_at).total_seconds() == pytest.approx(1800, abs=120)
    assert source.get_info().end_at == expiry


def test_a_signed_url_names_one_fork(server, forks):
    for fork in forks:
        fork.files.write("/tmp/id", fork.sandbox_id)
    served = [server.request("GET", fork.download_url("/tmp/id")).text for fork in forks]
    assert served == [fork.sandbox_id for fork in forks]


def test_a_fork_outlives_its_source(create):
    source = create()
    [fork] = source.fork(timeout=600)
    with fork:
        source.kill()
        assert output(fork, "echo alive") == "alive"
