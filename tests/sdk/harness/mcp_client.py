"""The official MCP client, connected to `sandboxd mcp` or to a daemon's /mcp."""

import asyncio
import os
from contextlib import asynccontextmanager

import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

from harness import TIMEOUT


class Tools:
    def __init__(self, client):
        self.client = client
        self.used = set()
        # The structured content of the last result. The client has checked a success's against the tool's schema.
        self.last = None

    async def __call__(self, tool, fails=False, progress=None, **arguments):
        """Calls a tool, and returns its text."""
        result = await self.client.call_tool(tool, arguments, progress_callback=progress)
        assert bool(result.is_error) == fails, result
        self.used.add(tool)
        self.last = result.structured_content
        return "".join(block.text if block.type == "text" else block.mime_type for block in result.content)

    async def output(self, command):
        await self("run_command", command=command)
        return self.last["stdout"]

    async def cancel_after(self, message, tool, **arguments):
        """Cancels a call once its progress has shown `message` twice. Returns the progress's values."""
        values = []
        messages = []
        was_shown = asyncio.Event()

        async def record(value, _total, shown):
            values.append(value)
            messages.append(shown)
            if messages.count(message) == 2:
                was_shown.set()

        call = asyncio.create_task(self(tool, progress=record, **arguments))
        await asyncio.wait_for(was_shown.wait(), TIMEOUT)
        assert call.cancel()
        await asyncio.wait([call])
        return values


@asynccontextmanager
async def over_stdio(*arguments, mode="auto", **variables):
    process = StdioServerParameters(command="sandboxd", args=["mcp", *arguments], env={**os.environ, **variables})
    async with Client(stdio_client(process), mode=mode) as client:
        yield Tools(client)


@asynccontextmanager
async def over_http(endpoint, query="template=base", key=None):
    headers = {"Authorization": f"Bearer {key or endpoint.key}"}
    async with (
        httpx2.AsyncClient(headers=headers, timeout=TIMEOUT, trust_env=False) as http,
        Client(streamable_http_client(f"{endpoint.url}/mcp?{query}", http_client=http)) as client,
    ):
        yield Tools(client)


def post(endpoint, method, params, headers=None, query="template=base"):
    """One request over plain HTTP, with the endpoint's key unless `headers` has another."""
    message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    headers = {"Accept": "application/json, text/event-stream", **(headers or {})}
    return endpoint.api("POST", f"/mcp?{query}", headers, json=message)


def initialize(endpoint, headers=None, query="template=base"):
    params = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    return post(endpoint, "initialize", params, headers, query)


def open_session(endpoint, key, query="template=base"):
    """Returns the headers for the session's requests."""
    headers = {"X-API-Key": key}
    headers["Mcp-Session-Id"] = initialize(endpoint, headers, query).raise_for_status().headers["Mcp-Session-Id"]
    message = {"jsonrpc": "2.0", "method": "notifications/initialized"}
    accept = {"Accept": "application/json, text/event-stream"}
    endpoint.api("POST", "/mcp", headers | accept, json=message).raise_for_status()
    return headers


def call_tool(endpoint, session, tool, **arguments):
    """Returns the stream of events that answers the call."""
    return post(endpoint, "tools/call", {"name": tool, "arguments": arguments}, session).raise_for_status().text
