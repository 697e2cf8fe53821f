"""The stored history of what the SDKs and MCP do."""

import asyncio
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from e2b import CommandExitException, TimeoutException
from e2b_code_interpreter import Sandbox as Interpreter

from harness.mcp_client import over_http
from harness.waiting import eventually


def ends(server, sandbox_id, kind):
    """The entries of the commands or cells that have ended, by their text."""
    page = server.api("GET", f"/sandboxes/{sandbox_id}/history?kinds={kind}&limit=1000").raise_for_status().json()
    return {entry.get("text"): entry for entry in page["entries"] if "outcome" in entry}


def test_commands_are_recorded_with_their_outcomes_and_without_their_variables(server, sandbox, unique):
    failing = f"echo $HIDDEN; exit 3 # {unique}"
    with pytest.raises(CommandExitException):
        sandbox.commands.run(failing, envs={"HIDDEN": "a-variables-value"}, user="root")
    sandbox.commands.run(": " + "x" * 1000)

    recorded = ends(server, sandbox.sandbox_id, "command")
    entry = recorded[failing]
    assert (entry["outcome"], entry["exitCode"], entry["user"], entry["level"]) == ("exited", 3, "root", "warn")
    assert recorded[": " + "x" * 254 + "…"]["exitCode"] == 0
    assert "a-variables-value" not in str(recorded)


@pytest.mark.full
def test_a_timeout_a_signal_and_a_client_that_leaves_are_told_apart(server, create):
    sandbox = create()
    with pytest.raises(TimeoutException):
        sandbox.commands.run("sleep 901", timeout=10)
    killed = sandbox.commands.run("sleep 902", background=True, timeout=0)
    killed.kill()
    with pytest.raises(CommandExitException):
        killed.wait()
    sandbox.commands.run("sleep 903", background=True, timeout=0).disconnect()

    eventually(lambda: len(ends(server, sandbox.sandbox_id, "command")) == 3, "the three ends")
    recorded = ends(server, sandbox.sandbox_id, "command")
    assert (recorded["sleep 901"]["outcome"], recorded["sleep 901"]["durationMs"] >= 9000) == ("timed_out", True)
    assert (recorded["sleep 902"]["outcome"], recorded["sleep 902"]["signal"]) == ("signalled", 9)
    assert recorded["sleep 903"]["outcome"] == "disconnected"


@pytest.mark.full
def test_cells_are_recorded_with_only_the_name_of_an_exception(server, interpreter):
    with Interpreter.create(timeout=3600) as box:
        assert box.run_code("6 * 7", envs={"HIDDEN": "a-variables-value"}).text == "42"
        assert box.run_code("{}['some' + 'data']").error
        assert box.run_code("exit_code() { return 3; }; exit_code", language="bash").error

    recorded = ends(server, box.sandbox_id, "cell")
    assert [(entry["outcome"], entry.get("error")) for entry in recorded.values()] == [
        ("ok", None),
        ("error", "KeyError"),
        ("error", "ExitStatus"),
    ]
    assert "a-variables-value" not in str(recorded)
    assert "somedata" not in str(recorded)


@pytest.mark.full
def test_the_commands_and_cells_of_mcp_are_recorded(server, interpreter, unique):
    async def use():
        async with over_http(server, "template=code-interpreter-v1") as call:
            await call("run_command", command=f"exit 5 # {unique}", fails=True)
            await call("run_code", code=f"1 # {unique}")

    asyncio.run(use())
    entries = server.api("GET", "/events?limit=1000").json()["entries"]
    recorded = [(it["kind"], it["text"], it.get("outcome")) for it in entries if unique in it.get("text", "")]
    assert recorded == [
        ("command", f"exit 5 # {unique}", None),
        ("command", f"exit 5 # {unique}", "exited"),
        ("cell", f"1 # {unique}", None),
        ("cell", f"1 # {unique}", "ok"),
    ]


@pytest.mark.full
def test_e2bs_newer_route_for_logs_filters_and_goes_backward(server, create):
    sandbox = create()
    with pytest.raises(CommandExitException):
        sandbox.commands.run("exit 7")
    sandbox.kill()

    def messages(query):
        logs = server.api("GET", f"/v2/sandboxes/{sandbox.sandbox_id}/logs?{query}").json()["logs"]
        return [entry["message"] for entry in logs]

    assert messages("limit=1") == ["created from base"]
    assert messages("direction=backward&limit=1") == ["ended, as it was killed"]
    assert messages("level=warn") == messages("search=exited with 7") != []
    assert messages("cursor=99999999999999") == []


def test_the_cli_changes_nothing_on_a_daemon_that_would_ignore_its_tenant():
    methods = []

    class OldDaemon(BaseHTTPRequestHandler):
        def answer(self):
            methods.append(self.command)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"[]")

        do_GET = do_DELETE = answer

    with HTTPServer(("127.0.0.1", 0), OldDaemon) as old:
        threading.Thread(target=old.serve_forever, daemon=True).start()
        variables = {**os.environ, "SANDBOXD_URL": f"http://127.0.0.1:{old.server_port}", "SANDBOXD_API_KEY": "key"}
        command = ["sandboxd", "secret", "rm", "token", "--tenant", "other"]
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
        old.shutdown()
    assert "too old for --tenant" in done.stderr
    assert methods == ["GET"]
