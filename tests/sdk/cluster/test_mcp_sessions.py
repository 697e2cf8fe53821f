"""An MCP session lives on one node, and every node takes its requests."""

import pytest

from harness.mcp_client import call_tool, open_session, post


@pytest.mark.full
def test_a_session_is_used_and_ended_through_another_node(cluster, unique):
    one, two = cluster.nodes(2)
    key = one.cli("key", "create", "--tenant", unique).stdout.strip()
    session = open_session(one, key)
    assert "wrote 4 bytes" in call_tool(one, session, "write_file", path="note", content="same")
    assert "stdout:\\nsame" in call_tool(two, session, "run_command", command="cat note")
    assert post(two, "ping", {}, session | {"X-API-Key": two.key}).status_code == 404
    assert two.api("DELETE", "/mcp", session).status_code == 204
    assert two.api("GET", "/v2/sandboxes", {"X-API-Key": key}).json() == []
