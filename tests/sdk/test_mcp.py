"""`sandboxd mcp` and the daemon's /mcp, through the official client."""

import asyncio
import base64
from datetime import UTC, datetime, timedelta

import httpx
import pytest
from e2b import Sandbox

from harness import TESTS, TIMEOUT
from harness.cli import own_cli
from harness.loopback import client
from harness.mcp_client import call_tool, initialize, open_session, over_http, over_stdio, post
from harness.server import Endpoint
from harness.waiting import eventually

# Python's own server takes seconds to start under emulation.
SERVER = """perl -MIO::Socket::INET -e '$| = 1; print "starting\\n";
$server = IO::Socket::INET->new(LocalAddr => "127.0.0.1:8000", Listen => 9, ReuseAddr => 1);
$SIG{PIPE} = "IGNORE";
while ($client = $server->accept) {
    while (<$client>) { last if /^\\r$/ }
    print "a request\\n";
    print $client "HTTP/1.0 200 OK\\r\\nContent-Length: 5\\r\\n\\r\\nhello";
    close $client;
}'"""


def stdio(server, *arguments, mode="auto"):
    return over_stdio(*arguments, mode=mode, SANDBOXD_URL=server.url, SANDBOXD_API_KEY=server.key)


def connect(server, transport, template="base"):
    if transport == "stdio":
        return stdio(server, "--template", template)
    return over_http(server, f"template={template}")


def everything(server, key=None):
    headers = {"X-API-Key": key or server.key}
    return server.api("GET", "/v2/sandboxes", headers).json() + server.api("GET", "/snapshots", headers).json()


def new_key(server, tenant, **quotas):
    return server.api("POST", "/keys", json={"tenant": tenant, "quotas": quotas}).raise_for_status().json()


def fetch(server, url):
    url = httpx.URL(url)
    if url.host == "127.0.0.1":
        return client.get(url).text
    # Not every resolver knows the names under localhost.
    assert (url.scheme, url.host.split(".")[1:], url.port) == ("http", ["localhost"], server.port)
    return server.request("GET", url.path, headers={"Host": url.netloc.decode()}).text


def test_every_tool_is_listed_and_works(server, sandbox, interpreter):
    async def use():
        async with stdio(server, mode="legacy") as call:
            await call("write_file", path="a/note", content="één")
            assert (
                await call("run_command", command="cat note; exit 3", cwd="a", fails=True)
                == "exit code 3\nstdout:\néén"
            )
            assert (call.last["exit_code"], call.last["stdout"], call.last["timed_out"]) == (3, "één", False)
            assert await call("run_command", command="sleep 999", timeout_seconds=1, fails=True) == "killed after 1s"
            assert (call.last["exit_code"], call.last["timed_out"]) == (None, True)
            await call("write_file", path="bytes", content=base64.b64encode(b"\xff\0").decode(), base64=True)
            assert await call("read_file", path="bytes") == "base64:\n/wA="
            assert (call.last["content"], call.last["base64"]) == ("/wA=", True)
            assert "No such file" in await call("read_file", path="absent", fails=True)
            assert await call("list_directory", path="a") == "note (5 bytes)"
            assert await call("edit_file", path="a/note", old_text="één", new_text="twee") == "replaced 1 occurrence"
            assert await call("run_code", code="x = 6 * 7; x") == "42\n"
            assert (
                await call("run_code", code="import matplotlib.pyplot as p; p.figure().text(0, 0, 'a'); p.axes();")
                == "image/png"
            )
            await call.cancel_after("asleep", "run_code", code="import time; print('asleep'); time.sleep(999); x = 0")
            assert await call("run_code", code="x") == "42\n"
            await call("start_server", command=SERVER, port=8000)
            url = call.last["url"]

            snapshot = await call("snapshot")
            assert call.last == {"snapshot": snapshot}
            child = await call("fork")
            assert call.last == {"sandboxes": [child], "failures": []}
            assert "NameError" in await call("run_code", code="del x\n!rm a/note\nx", fails=True)
            assert call.last["error"] == "NameError: name 'x' is not defined"
            assert await call("run_code", code="x", sandbox=child) == "42\n"
            await call("rollback", snapshot=snapshot)
            assert (await call("run_code", code="x"), await call("read_file", path="a/note")) == ("42\n", "twee")
            assert fetch(server, url) == "hello"
            await call("kill", sandbox=child)
            for other in [child, sandbox.sandbox_id]:
                assert "no sandbox" in await call("run_command", command="true", sandbox=other, fails=True)

            tools = (await call.client.list_tools()).tools
            assert {tool.name for tool in tools} == call.used
            assert all(tool.title and tool.output_schema["properties"] for tool in tools)
            assert {tool.name for tool in tools if tool.annotations.read_only_hint} == {"read_file", "list_directory"}

    before = len(everything(server))
    asyncio.run(use())
    assert len(everything(server)) == before


def test_a_command_is_a_process_that_an_sdk_can_list_and_kill(server, unique):
    def kill_the_command():
        for info in server.api("GET", "/v2/sandboxes").json():
            if info["sandboxID"] not in others:
                commands = Sandbox.connect(info["sandboxID"]).commands
                return [commands.kill(process.pid) for process in commands.list() if unique in process.args[-1]]
        return None

    async def use():
        async with connect(server, "stdio") as call:
            assert await call("run_command", command="cat; sleep 999 &") == "exit code 0"
            killer = asyncio.to_thread(eventually, kill_the_command, "the command to be listed")
            result, _ = await asyncio.gather(call("run_command", command=f"sleep 999 # {unique}", fails=True), killer)
            assert "137" in result

    others = {info["sandboxID"] for info in server.api("GET", "/v2/sandboxes").json()}
    asyncio.run(use())


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_a_command_reports_progress_and_a_cancellation_ends_its_descendants(server, transport):
    async def use():
        async with connect(server, transport) as call:
            command = "setsid sleep 999 & echo $$ $! > pids; seq 9999; echo waiting; wait"
            seconds = await call.cancel_after("waiting", "run_command", command=command)
            assert seconds == sorted(set(seconds))
            gone = "for pid in $(< pids); do while [ -e /proc/$pid ]; do sleep 0.1; done; echo gone; done"
            await call("run_command", command=gone, timeout_seconds=TIMEOUT)
            assert call.last["stdout"] == "gone\ngone\n"

    asyncio.run(use())


@pytest.mark.full
def test_a_cancellation_over_http_interrupts_a_cell(server, interpreter):
    async def use():
        async with over_http(server, query="") as call:
            code = "import time; x = 1; print('asleep'); time.sleep(999); x = 2"
            await call.cancel_after("asleep", "run_code", code=code)
            assert await call("run_code", code="x") == "1\n"
            await call("run_code", code="time.sleep(999)", timeout_seconds=1, fails=True)
            assert call.last["timed_out"]

    asyncio.run(use())


def test_an_edit_changes_only_its_text_and_a_listing_shows_what_is_there(server):
    async def use():
        async with over_http(server) as call:
            await call("write_file", path="d/e/f", content="\ufeffone\r\ntwo\r\ntwo\r\n")
            await call.output(
                "cd d; ln -s $PWD/e/f link; printf '\\377' > raw; sudo sh -c 'chown 12:34 e/f; chmod 4750 e/f'"
            )

            for path, old, cause in [
                ("d/link", "two", "first on line 2 and last on line 3"),
                ("d/link", "three", "does not occur"),
                ("d/link", "", "is empty"),
                ("d/raw", "a", "not UTF-8"),
                ("d/absent", "a", "No such file"),
                ("/dev/null", "a", "not a regular file"),
            ]:
                assert cause in await call("edit_file", path=path, old_text=old, new_text="x", fails=True)
            await asyncio.gather(
                call("edit_file", path="d/link", old_text="one\n", new_text="1\n½\n"),
                call("edit_file", path="d/e/f", old_text="two", new_text="2", replace_all=True),
            )
            assert await call("read_file", path="d/e/f") == "\ufeff1\r\n½\r\n2\r\n2\r\n"
            assert await call.output("stat -c '%u:%g %a' d/e/f") == "12:34 4750\n"

            # Whichever comes first, the write is not undone.
            await call("write_file", path="raced", content="same old")
            await asyncio.gather(
                call("edit_file", path="raced", old_text="same", new_text="edited"),
                call("write_file", path="raced", content="same new"),
            )
            assert await call("read_file", path="raced") in ["same new", "edited new"]

            listing = await call("list_directory", path="d", depth=2)
            assert listing == "e/\ne/f (16 bytes)\nlink -> /home/user/d/e/f\nraw (1 bytes)"
            assert [entry["type"] for entry in call.last["entries"]] == ["directory", "file", "symlink", "file"]
            assert "d/" in (await call("list_directory")).splitlines()
            assert "Not a directory" in await call("list_directory", path="d/raw", fails=True)
            await call("list_directory", path="/usr", depth=9)
            assert (len(call.last["entries"]), call.last["truncated"]) == (1000, True)

            await call.output("sudo mount -t tmpfs -o size=8k none d && echo kept > d/small")
            assert "No space" in await call(
                "edit_file", path="d/small", old_text="kept", new_text="x" * 99_999, fails=True
            )
            assert await call("read_file", path="d/small") == "kept\n"

    asyncio.run(use())


def test_a_server_gets_a_url_or_else_its_failure_is_explained(server):
    async def use():
        async with over_http(server) as call:
            early = await call("start_server", command="echo oops >&2; exit 7", port=8000, fails=True)
            assert early == "the command ended before port 8000 was open: exit code 7\nstderr:\noops\n"
            await call("start_server", command="sleep 999", port=8000, timeout_seconds=1, fails=True)
            assert (call.last["url"], call.last["timed_out"]) == (None, True)
            await call.output(f"while [ -e /proc/{call.last['pid']} ]; do sleep 0.1; done")

            text = await call("start_server", command=f"{SERVER} &", port=8000)
            assert text.startswith(call.last["url"])
            assert [fetch(server, call.last["url"]) for _ in range(2)] == ["hello", "hello"]
            assert "in use" in await call("start_server", command="true", port=8000, fails=True)
            assert "no code interpreter" in await call("run_code", code="1", fails=True)

    asyncio.run(use())


def test_a_session_has_its_keys_quotas_and_its_urls_options_and_leaves_nothing(server, sandbox, unique):
    key = new_key(server, unique, sandboxes=1)["key"]

    async def use():
        async with over_http(server, "template=base&allow=example.com&timeout=900", key) as call:
            assert "no sandbox" in await call("read_file", path="a", sandbox=sandbox.sandbox_id, fails=True)
            await call("snapshot")
            [main, _] = everything(server, key)
            assert main["network"]["policy"]["allow"] == ["example.com"]
            assert datetime.fromisoformat(main["endAt"]) < datetime.now(UTC) + timedelta(seconds=1800)
            async with over_http(server, key=key) as second:
                assert "no sandbox" in await second("kill", sandbox=main["sandboxID"], fails=True)
                assert "quota" in await second("run_command", command="true", fails=True)

    asyncio.run(use())
    assert everything(server, key) == []


def test_a_session_belongs_to_its_key_and_ends_with_it(server, unique):
    key = new_key(server, unique)
    same_tenant = new_key(server, unique)["key"]
    session = open_session(server, key["key"])
    assert "notifications/progress" not in call_tool(server, session, "run_command", command="sleep 2")
    call_tool(server, session, "snapshot")
    assert len(everything(server, same_tenant)) == 2

    for other, status in [(same_tenant, 404), (server.key, 404), ("e2b_wrong", 401), ("", 401)]:
        headers = session | {"X-API-Key": other}
        assert post(server, "ping", {}, headers).status_code == status
        assert server.api("DELETE", "/mcp", headers).status_code == status
    assert post(server, "ping", {}, session).status_code == 200
    assert "at most 10000 JSON values" in post(server, "ping", {"_meta": {"many": [{}] * 10_000}}, session).text

    server.api("DELETE", f"/keys/{key['keyID']}").raise_for_status()
    assert post(server, "ping", {}, session).status_code == 401
    eventually(lambda: everything(server, same_tenant) == [], "the session's sandbox and snapshot to go")


def test_a_request_that_may_not_open_a_session_is_refused(server, unique):
    key = {"X-API-Key": new_key(server, unique)["key"]}
    assert initialize(server, {"X-API-Key": "e2b_wrong"}).status_code == 401
    for origin in ["https://example.com", "null", "http://localhost.example.com", "http://80-a.localhost"]:
        assert initialize(server, key | {"Origin": origin}).status_code == 403
    for query, cause in [
        ("mount=/:/host", "no option"),
        ("cpus=many", "whole number"),
        ("timeout=0", "from 10"),
        ("allow=example.com:port", "network rules"),
    ]:
        refusal = initialize(server, key, query)
        assert (refusal.status_code, cause in refusal.text) == (400, True), refusal.text
    assert "`initialize` first" in post(server, "tools/call", {"name": "snapshot"}, key).text
    assert "64 KiB" in post(server, "initialize", {"padding": "x" * (64 << 10)}, key).text

    session = key | {"Mcp-Session-Id": initialize(server, key | {"Origin": server.url}).headers["Mcp-Session-Id"]}
    assert "4 MiB" in post(server, "ping", {"padding": "x" * (4 << 20)}, session).text
    assert server.api("DELETE", "/mcp", session).status_code == 204
    assert post(server, "ping", {}, session).status_code == 404


@pytest.mark.full
def test_a_tenant_has_at_most_128_sessions(server, unique):
    key = new_key(server, unique)
    headers = {"X-API-Key": key["key"]}
    opened = [initialize(server, headers).headers["Mcp-Session-Id"] for _ in range(128)]
    assert initialize(server, headers).status_code == 429
    server.api("DELETE", "/mcp", open_session(server, server.key)).raise_for_status()
    server.api("DELETE", "/mcp", headers | {"Mcp-Session-Id": opened[0]}).raise_for_status()
    assert initialize(server, headers).status_code == 200
    server.api("DELETE", f"/keys/{key['keyID']}").raise_for_status()


@pytest.mark.full
def test_a_session_outlasts_its_timeout_during_a_call_and_ends_once_idle(server, unique):
    key = new_key(server, unique)["key"]
    session = open_session(server, key, "template=base&timeout=20")
    assert "exit code 0" in call_tool(server, session, "run_command", command="sleep 25")
    call_tool(server, session, "snapshot")
    eventually(lambda: everything(server, key) == [], "the idle session to end")
    assert post(server, "ping", {}, session).status_code == 404


@pytest.mark.full
def test_a_session_over_http_refuses_a_snapshot_that_mounts_a_folder_of_the_host():
    with own_cli("base") as cli:
        cli.shell("mkdir shared; echo private > shared/note")
        with cli.daemon("--allow-mount", str(cli.home / "shared")) as url:
            snapshot = cli.shell("id=$(sandboxd create -v ./shared:/shared); sandboxd snapshot $id").strip()
            key = (cli.home / ".local/share/sandboxd/api-key").read_text().strip()
            daemon = Endpoint(httpx.URL(url).port, key)
            session = open_session(daemon, key, f"template={snapshot}")
            assert "mounts a folder of the host" in call_tool(daemon, session, "read_file", path="/shared/note")
            assert len(daemon.api("GET", "/v2/sandboxes").json()) == 1


@pytest.mark.full
def test_with_no_daemon_it_runs_one_of_its_own(tmp_path):
    async def use():
        nothing = {"SANDBOXD_URL": "", "SANDBOXD_API_KEY": "", "SANDBOXD_DATA_DIR": str(tmp_path / "none")}
        arguments = ["--template", "base", "-v", f"{TESTS}:/tests:ro"]
        async with over_stdio(*arguments, TMPDIR=str(tmp_path), **nothing) as call:
            assert "official client" in await call("read_file", path="/tests/test_mcp.py")
            assert "-sandboxd" in await call("run_command", command="uname -r")
            assert "no code interpreter" in await call("run_code", code="1", fails=True)

    asyncio.run(use())
    assert not list(tmp_path.iterdir())
