"""`sandboxd mcp`, through the official client."""

import asyncio
import base64
import os
from contextlib import asynccontextmanager

import pytest
from e2b import Sandbox
from mcp import ClientSession, StdioServerParameters
from mcp.client.stdio import stdio_client

from harness import TESTS
from harness.waiting import eventually


@asynccontextmanager
async def connected(*arguments, **variables):
    """Yields the session, and a function that calls a tool and returns its text."""
    process = StdioServerParameters(command="sandboxd", args=["mcp", *arguments], env={**os.environ, **variables})
    async with stdio_client(process) as streams, ClientSession(*streams) as session:
        await session.initialize()

        async def call(tool, fails=False, **arguments):
            result = await session.call_tool(tool, arguments)
            assert bool(result.is_error) == fails, result
            call.tools.add(tool)
            return "".join(block.text if block.type == "text" else block.mime_type for block in result.content)

        call.tools = set()
        yield session, call


def test_every_tool_is_listed_and_works(server, sandbox, interpreter):
    def everything():
        return server.api("GET", "/v2/sandboxes").json() + server.api("GET", "/snapshots").json()

    async def use():
        async with connected(SANDBOXD_URL=server.url, SANDBOXD_API_KEY=server.key) as (session, call):
            await call("write_file", path="a/note", content="één")
            assert (
                await call("run_command", command="cat note; exit 3", cwd="a", fails=True)
                == "exit code 3\nstdout:\néén"
            )
            assert await call("run_command", command="sleep 999", timeout_seconds=1, fails=True) == "killed after 1s"
            await call("write_file", path="bytes", content=base64.b64encode(b"\xff\0").decode(), base64=True)
            assert await call("read_file", path="bytes") == "base64:\n/wA="
            assert "No such file" in await call("read_file", path="absent", fails=True)
            assert await call("run_code", code="x = 6 * 7; x") == "42\n"
            assert (
                await call("run_code", code="import matplotlib.pyplot as p; p.figure().text(0, 0, 'a'); p.axes();")
                == "image/png"
            )

            snapshot = await call("snapshot")
            child = await call("fork")
            assert "NameError" in await call("run_code", code="del x\n!rm a/note\nx", fails=True)
            assert await call("run_code", code="x", sandbox=child) == "42\n"
            await call("rollback", snapshot=snapshot)
            assert (await call("run_code", code="x"), await call("read_file", path="a/note")) == ("42\n", "één")
            await call("kill", sandbox=child)
            for other in [child, sandbox.sandbox_id]:
                assert "no sandbox" in await call("run_command", command="true", sandbox=other, fails=True)
            assert {tool.name for tool in (await session.list_tools()).tools} == call.tools

    before = len(everything())
    asyncio.run(use())
    assert len(everything()) == before


def test_a_command_is_a_process_that_an_sdk_can_list_and_kill(server, unique):
    def kill_the_command():
        for info in server.api("GET", "/v2/sandboxes").json():
            if info["sandboxID"] not in others:
                commands = Sandbox.connect(info["sandboxID"]).commands
                return [commands.kill(process.pid) for process in commands.list() if unique in process.args[-1]]
        return None

    async def use():
        async with connected("--template", "base", SANDBOXD_URL=server.url, SANDBOXD_API_KEY=server.key) as (_, call):
            assert await call("run_command", command="cat; sleep 999 &") == "exit code 0"
            killer = asyncio.to_thread(eventually, kill_the_command, "the command to be listed")
            result, _ = await asyncio.gather(call("run_command", command=f"sleep 999 # {unique}", fails=True), killer)
            assert "137" in result

    others = {info["sandboxID"] for info in server.api("GET", "/v2/sandboxes").json()}
    asyncio.run(use())


@pytest.mark.full
def test_with_no_daemon_it_runs_one_of_its_own(tmp_path):
    async def use():
        nothing = {"SANDBOXD_URL": "", "SANDBOXD_API_KEY": "", "SANDBOXD_DATA_DIR": str(tmp_path / "none")}
        arguments = ["--template", "base", "-v", f"{TESTS}:/tests:ro"]
        async with connected(*arguments, TMPDIR=str(tmp_path), **nothing) as (_, call):
            assert "official client" in await call("read_file", path="/tests/test_mcp.py")
            assert "-sandboxd" in await call("run_command", command="uname -r")
            assert "no code interpreter" in await call("run_code", code="1", fails=True)

    asyncio.run(use())
    assert not list(tmp_path.iterdir())
