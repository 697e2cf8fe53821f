"""The web console's screen for a cluster's nodes."""

import pytest
from playwright.sync_api import expect

from console.browser import Console, chromium


@pytest.mark.full
def test_the_console_lists_the_nodes_and_their_sandboxes_and_drains_a_node(cluster):
    first, second = cluster.nodes(2)
    with chromium() as browser:
        console = Console(browser, first.url)
        console.sign_in(first.key)
        sandbox = cluster.create_on(second)
        expect(console.row(sandbox.sandbox_id)).to_contain_text("Running")
        console.link(sandbox.sandbox_id).click()
        console.link("Terminal").click()
        console.terminal()
        sandbox.kill()

        console.link("Nodes").click()
        states = console.main.locator("[data-label=State]")
        expect(states).to_have_text(["Ready", "Ready"])
        console.button(f"Drain {second.name}").click()
        console.confirm("Drain")
        expect(states.filter(has_text="Draining")).to_have_count(1)
        assert [it["name"] for it in second.api("GET", "/nodes").json() if it["draining"]] == [second.name]
        console.button(f"Stop draining {second.name}").click()
        expect(states).to_have_text(["Ready", "Ready"])
    assert console.faults == []
