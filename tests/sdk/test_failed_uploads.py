"""An upload replaces a file's contents only once all of it has arrived."""

import gzip
import random
import socket
from contextlib import contextmanager

import pytest
from e2b import SandboxException

from harness import TIMEOUT
from harness.guest import output
from harness.waiting import eventually

OLD = "the old file"
DATA = random.Random(0).randbytes(2_500_000)


@pytest.fixture
def path(sandbox, folder):
    return sandbox.files.write(f"{folder}/note", OLD).path


@contextmanager
def half_an_upload(server, sandbox, path):
    """Cuts the upload off at the end of the block."""

    def agent_has_a_nameless_file():
        return "(deleted)" in output(sandbox, "ls -l /proc/1/fd | grep '> /#' || true", user="root")

    url = sandbox.upload_url(path).removeprefix(server.url)
    with socket.create_connection(("127.0.0.1", server.port), TIMEOUT) as connection:
        connection.sendall(f"POST {url} HTTP/1.1\r\nContent-Length: 1000\r\n\r\nhalf of it".encode())
        eventually(agent_has_a_nameless_file, "the upload to begin")
        yield
    eventually(lambda: not agent_has_a_nameless_file(), "the upload to end")


def test_an_upload_that_is_cut_off_leaves_the_old_file_and_no_new_one(server, sandbox, folder, path):
    for target in [path, f"{folder}/new"]:
        with half_an_upload(server, sandbox, target):
            pass
    assert output(sandbox, f"ls -A {folder}; cat {path}") == f"note\n{OLD}"


def test_a_retry_outlasts_the_upload_that_it_replaces(server, sandbox, folder):
    with half_an_upload(server, sandbox, f"{folder}/new"):
        sandbox.files.write(f"{folder}/new", "retried")
    assert sandbox.files.read(f"{folder}/new") == "retried"


def test_metadata_that_is_refused_leaves_the_old_file(sandbox, path):
    sandbox.files.write(path, OLD, metadata={"kept": "yes"})
    with pytest.raises(SandboxException):
        sandbox.files.write(path, "new", metadata={f"key{number}": "x" * 1000 for number in range(6)})
    assert (sandbox.files.read(path), sandbox.files.get_info(path).metadata) == (OLD, {"kept": "yes"})


def test_a_file_is_replaced_where_the_top_of_its_file_system_is_read_only(sandbox, folder):
    script = "mkdir top; mount -t tmpfs t top; mkdir top/in; echo old >top/in/note; mount --bind top/in top/in"
    sandbox.commands.run(f"{script}; mount -o remount,bind,ro top", cwd=folder, user="root")
    sandbox.files.write(f"{folder}/top/in/note", "new")
    assert sandbox.files.read(f"{folder}/top/in/note") == "new"


def test_bad_gzip_leaves_the_old_file(server, sandbox, path):
    cut = gzip.compress(DATA[:100_000])[:-9]
    reply = server.request("POST", sandbox.upload_url(path), content=cut, headers={"Content-Encoding": "gzip"})
    assert (reply.status_code, sandbox.files.read(path)) == (400, OLD)


def test_only_an_upload_larger_than_the_disk_fails_and_it_leaves_the_old_file(server, sandbox, folder):
    sandbox.commands.run(f"mount -t tmpfs -o size=2600k small {folder}", user="root")
    path = sandbox.files.write(f"{folder}/note", OLD).path
    reply = server.request("POST", sandbox.upload_url(path), content=DATA * 4)
    assert (reply.status_code, sandbox.files.read(path)) == (507, OLD)
    sandbox.files.write(path, DATA)
    assert sandbox.files.read(path, format="bytes") == DATA
    sandbox.commands.run(f"umount {folder}", user="root")


def test_a_replaced_file_keeps_its_mode_and_its_links(sandbox, folder, path):
    sandbox.commands.run("chmod 750 note; ln note hard; ln -s note soft", cwd=folder)
    sandbox.files.write(f"{folder}/soft", DATA)
    assert sandbox.files.read(f"{folder}/hard", format="bytes") == DATA
    assert output(sandbox, f"stat -c '%a %h' {path}") == "750 2"


@pytest.mark.parametrize("special", ["/dev/null", "/proc/sys/kernel/domainname"])
def test_a_file_that_is_on_no_disk_is_written_in_place(sandbox, special):
    sandbox.files.write(special, "example.com", user="root")
    assert sandbox.files.read(special) == ("" if special == "/dev/null" else "example.com\n")
