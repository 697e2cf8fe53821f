"""The console's sign-in and terminal, where any node takes any request."""

import pytest

from harness.terminal import open_terminal


@pytest.mark.full
def test_a_ticket_signs_in_once_on_any_node_and_its_session_works_and_ends_on_all(cluster):
    owner, other = cluster.nodes(2)
    sandbox = cluster.create_on(owner)
    ticket = owner.api("POST", "/console/tickets").json()["ticket"]

    def redeem(node):
        return node.request("POST", "/console/tickets/redeem", headers={"Origin": node.url}, json={"ticket": ticket})

    token = redeem(other).json()["token"]
    assert redeem(owner).status_code == 401
    session = {"Authorization": f"Bearer {token}"}
    assert owner.request("GET", "/whoami", headers=session).json()["cluster"] is True

    with open_terminal(other, sandbox.sandbox_id, token) as terminal:
        terminal.run("echo $((6 * 7))")
        terminal.await_row("42")
        other.request("DELETE", "/console/sessions/current", headers=session).raise_for_status()
        assert "sign in again" in terminal.last_message()["message"]
    assert [node.request("GET", "/whoami", headers=session).status_code for node in (owner, other)] == [401, 401]
    sandbox.kill()
