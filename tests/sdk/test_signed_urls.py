"""Signed URLs, which carry neither a sandbox's id nor any header."""

import httpx
import pytest


@pytest.fixture
def path(sandbox, folder):
    return sandbox.files.write(f"{folder}/a note+é", "hello").path


def upload(server, url):
    return server.request("POST", url, files={"file": ("ignored", b"uploaded")})


@pytest.mark.parametrize("options", [{}, {"use_signature_expiration": 3600}, {"user": "root"}], ids=str)
def test_a_download_url_serves_the_file(server, sandbox, path, options):
    reply = server.request("GET", sandbox.download_url(path, **options))
    assert (reply.status_code, reply.text) == (200, "hello")


def test_a_download_may_ask_for_a_range(server, sandbox, path):
    reply = server.request("GET", sandbox.download_url(path), headers={"Range": "bytes=1-3"})
    assert (reply.status_code, reply.text, reply.headers["Content-Range"]) == (206, "ell", "bytes 1-3/5")


def test_a_download_tells_its_size_to_a_head(server, sandbox, path):
    assert server.request("HEAD", sandbox.download_url(path)).headers["Content-Length"] == "5"
    assert server.request("HEAD", sandbox.upload_url(path)).status_code == 401


def test_a_download_of_a_missing_file_is_not_found(server, sandbox, folder):
    assert server.request("GET", sandbox.download_url(f"{folder}/missing")).status_code == 404


@pytest.mark.parametrize(
    ("options", "owner"), [({}, "user"), ({"user": "root", "use_signature_expiration": 3600}, "root")]
)
def test_an_upload_url_writes_the_file(server, sandbox, folder, options, owner):
    reply = upload(server, sandbox.upload_url(f"{folder}/new", **options))
    assert (reply.status_code, reply.json()[0]["path"]) == (200, f"{folder}/new")
    assert sandbox.files.read(f"{folder}/new") == "uploaded"
    assert sandbox.files.get_info(f"{folder}/new").owner == owner


def test_an_expired_download_url_is_refused(server, sandbox, path):
    assert server.request("GET", sandbox.download_url(path, use_signature_expiration=-600)).status_code == 401


def test_an_expired_upload_url_is_refused(server, sandbox, path):
    assert upload(server, sandbox.upload_url(path, use_signature_expiration=-600)).status_code == 401
    assert sandbox.files.read(path) == "hello"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("signature", "v1_" + "A" * 43),
        ("path", "/etc/passwd"),
        ("username", "root"),
        ("signature_expiration", "4000000000"),
    ],
)
def test_a_changed_url_is_refused(server, sandbox, path, name, value):
    url = httpx.URL(sandbox.download_url(path, use_signature_expiration=3600)).copy_set_param(name, value)
    assert server.request("GET", url).status_code == 401


def test_a_download_url_cannot_upload(server, sandbox, path):
    assert upload(server, sandbox.download_url(path)).status_code == 401
    assert sandbox.files.read(path) == "hello"
