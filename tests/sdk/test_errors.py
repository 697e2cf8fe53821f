"""The words, codes and ends of streams that E2B's services give. SDKs and frameworks branch on them."""

import re

import pytest
from e2b import (
    AuthenticationException,
    CommandExitException,
    FileNotFoundException,
    InvalidArgumentException,
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
    SandboxNotRunningException,
)

MISSING = "no such file or directory"


def begins(kind, words):
    return pytest.raises(kind, match=f"^{re.escape(words)}")


@pytest.mark.parametrize(
    ("call", "arguments", "kind", "words"),
    [
        ("read", ["/none"], FileNotFoundException, "path '/none' does not exist"),
        ("read", ["/etc"], InvalidArgumentException, "path '/etc' is a directory"),
        ("write", ["/etc", "text"], InvalidArgumentException, "path is a directory: /etc"),
        ("get_info", ["/none"], FileNotFoundException, f"file not found: lstat /none: {MISSING}"),
        ("list", ["/none"], FileNotFoundException, f"path not found: lstat /none: {MISSING}"),
        ("list", ["/etc/passwd"], InvalidArgumentException, "path is not a directory: /etc/passwd"),
        ("rename", ["/none", "/tmp/other"], FileNotFoundException, "source file not found"),
        ("make_dir", ["/etc/passwd"], InvalidArgumentException, "path already exists but it is not a directory"),
        ("watch_dir", ["/none"], FileNotFoundException, "path /none not found"),
        ("watch_dir", ["/etc/passwd"], InvalidArgumentException, "path /etc/passwd not a directory"),
    ],
    ids=str,
)
def test_a_file_call_fails_in_their_words(sandbox, call, arguments, kind, words):
    with begins(kind, words):
        getattr(sandbox.files, call)(*arguments)


def test_a_command_fails_in_their_words(sandbox):
    with begins(InvalidArgumentException, "cwd '/none' does not exist"):
        sandbox.commands.run("true", cwd="/none")
    with begins(AuthenticationException, "invalid username: 'nobody-here'"):
        sandbox.commands.run("true", user="nobody-here")
    with begins(SandboxException, "process with pid 999999 not found"):
        sandbox.commands.connect(999999)


@pytest.mark.parametrize(("signal", "error"), [("KILL", "signal: killed"), ("TERM", "signal: terminated")])
def test_a_signal_goes_by_its_name(sandbox, signal, error):
    with pytest.raises(CommandExitException) as raised:
        sandbox.commands.run(f"kill -{signal} $$")
    assert (raised.value.exit_code, raised.value.error) == (-1, error)


def test_a_symlink_names_its_resolved_target(sandbox, folder):
    sandbox.commands.run("mkdir a; : >real; ln -s real first; ln -s ../first a/second; ln -s none dangling", cwd=folder)
    assert sandbox.files.get_info(f"{folder}/a/second").symlink_target == f"{folder}/real"
    assert [entry.symlink_target for entry in sandbox.files.list(f"{folder}/a")] == [f"{folder}/real"]
    assert sandbox.files.get_info(f"{folder}/dangling").symlink_target == f"{folder}/dangling"


def test_a_signed_url_fails_in_their_words(server, sandbox):
    expired = server.request("GET", sandbox.download_url("/etc/passwd", use_signature_expiration=-100))
    assert (expired.status_code, expired.json()) == (401, {"code": 401, "message": "signature is already expired"})
    forged = sandbox.download_url("/etc/passwd").replace("passwd", "shadow")
    assert server.request("GET", forged).json()["message"].startswith("invalid signature")


def test_a_sandbox_that_is_killed_ends_its_streams_and_later_calls_as_theirs_does(server, create):
    sandbox = create()
    sandbox_id = sandbox.sandbox_id
    command = sandbox.commands.run("sleep 999", background=True, timeout=0)
    sandbox.kill()
    with pytest.raises(SandboxNotRunningException, match=f"connection to sandbox {sandbox_id} ended before the stream"):
        command.wait()
    for call in [sandbox.commands.run, sandbox.files.read, sandbox.files.list]:
        with begins(SandboxNotRunningException, "The sandbox was not found"):
            call("true")
    with pytest.raises(SandboxNotFoundException):
        sandbox.get_info()
    message = server.api("GET", f"/sandboxes/{sandbox_id}").json()["message"]
    assert message.startswith(f"Sandbox \"{sandbox_id}\" doesn't exist or you don't have access to it")
    reply = server.request("GET", "/", headers={"Host": sandbox.get_host(80)})
    assert reply.json() == {"code": 502, "message": "The sandbox was not found", "sandboxId": sandbox_id, "port": 80}


def test_a_create_fails_in_their_words(server, unique):
    with begins(SandboxException, f"404: template '{unique}' not found"):
        Sandbox.create(unique)
    with begins(SandboxException, f"404: tag 'v9' does not exist for template '{unique}'"):
        Sandbox.create(f"{unique}:v9")

    key = server.api("POST", "/keys", json={"tenant": unique, "quotas": {"sandboxes": 0, "cpus": 1}}).json()["key"]
    for request, waiting_helps in [({}, True), ({"cpuCount": 2}, False)]:
        reply = server.api("POST", "/v2/sandboxes", {"X-API-Key": key}, json=request)
        assert (reply.status_code, "maximum number of concurrent" in reply.text) == (429, waiting_helps)
