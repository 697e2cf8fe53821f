"""The live list of sandboxes."""

from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qs, urlsplit

import pytest
from playwright.sync_api import expect


def test_the_list_follows_a_sandbox_through_create_pause_suspend_resume_and_kill(console, tenant):
    console.button("New sandbox").click()
    console.submit("Create", name="first", source="no-such-template")
    problem = tenant.api("POST", "/sandboxes", json={"templateID": "no-such-template"}).json()
    expect(console.dialog.get_by_role("alert")).to_have_text(problem.get("detail", problem["message"]))
    console.confirm("Create", source="base")
    expect(console.heading("first")).to_be_visible()

    console.go("sandboxes")
    for action, status in [("Pause", "paused"), ("Suspend", "suspended"), ("Resume", "running")]:
        console.button(f"{action} first").click()
        expect(console.row("first")).to_contain_text(status.capitalize())
        assert [it["status"] for it in tenant.sandboxes()] == [status]

    console.button("Kill first").click()
    expect(console.dialog).to_contain_text("Kill first?")
    assert len(tenant.sandboxes()) == 1
    console.confirm("Kill")
    expect(console.heading("No sandboxes")).to_be_visible()
    console.button("Ended").click()
    expect(console.row("first")).to_contain_text("Ended")


@pytest.mark.full
def test_sandboxes_that_others_create_appear_and_can_be_searched_and_filtered(console, tenant):
    expect(console.heading("No sandboxes")).to_be_visible()
    tenant.create("alpha", metadata={"team": "red"})
    beta = tenant.create("beta", metadata={"team": "blue"})
    names = console.main.get_by_role("table").get_by_role("link")
    expect(names).to_have_text(["beta", "alpha"])

    search = console.page.get_by_label("Search")
    for words, found in [("TEAM=red", ["alpha"]), (beta.sandbox_id[:8], ["beta"]), ("base team", ["beta", "alpha"])]:
        search.fill(words)
        expect(names).to_have_text(found)
    beta.pause()
    console.button("Suspended1").or_(console.button("Suspended 1")).click()
    expect(names).to_have_text(["beta"])

    console.link("beta").click()
    expect(console.heading("beta")).to_be_visible()
    console.page.go_back()
    expect(search).to_have_value("base team")
    expect(names).to_have_text(["beta"])


@pytest.mark.full
def test_the_list_says_when_the_daemon_is_away_and_catches_up_afterwards(console, tenant):
    first = tenant.create("first")
    expect(console.row("first")).to_be_visible()
    console.page.route("**/events?*", lambda route: route.abort())
    first.set_timeout(3000)
    expect(console.main.get_by_role("alert")).to_contain_text("The daemon does not answer")
    first.kill()
    tenant.create("second")
    console.page.unroute("**/events?*")
    expect(console.main.get_by_role("table").get_by_role("link")).to_have_text(["second"])
    expect(console.main.get_by_role("alert")).to_have_count(0)


@pytest.mark.full
def test_the_list_is_polled_if_the_daemon_keeps_no_history(open_console, tenant):
    console = open_console()
    console.page.route("**/events?*", lambda route: route.fulfill(status=501, json={"message": "no history"}))
    console.sign_in(tenant.key)
    expect(console.heading("No sandboxes")).to_be_visible()
    tenant.create("polled")
    expect(console.row("polled")).to_be_visible()


@pytest.mark.full
def test_a_list_of_10000_is_read_once_and_has_elements_only_for_the_rows_in_view(open_console, tenant):
    """One sandbox and its events are real. The list's other rows are copies of its row."""
    real = tenant.create("real")
    model = tenant.info(real)
    start = datetime.now(UTC) - timedelta(hours=1)
    rows = [model]
    for index in range(1, 10_000):
        started = (start - timedelta(seconds=index)).isoformat()
        rows.append({**model, "sandboxID": f"{index:020}", "name": f"copy-{index}", "startedAt": started})
    offsets = []

    def answer(route):
        query = parse_qs(urlsplit(route.request.url).query)
        offset = int(query.get("nextToken", ["0"])[0])
        end = offset + int(query["limit"][0])
        offsets.append(offset)
        route.fulfill(json=rows[offset:end], headers={"X-Next-Token": str(end)} if end < len(rows) else {})

    console = open_console()
    console.page.route("**/v2/sandboxes?*", answer)
    console.sign_in(tenant.key)
    expect(console.main.get_by_role("status")).to_have_text("10,000 sandboxes")
    assert console.main.get_by_role("row").count() < 40

    console.link("real").focus()
    console.page.keyboard.press("End")
    expect(console.link("copy-9999")).to_be_focused()
    expect(console.link("copy-9999")).to_be_in_viewport()
    assert console.main.get_by_role("row").count() < 40

    console.page.get_by_label("Search").fill("copy-777")
    expect(console.main.get_by_role("status")).to_have_text("11 sandboxes")
    console.page.get_by_label("Search").fill("")
    real.pause()
    expect(console.row("real")).to_contain_text("Suspended")
    assert offsets == list(range(0, 10_000, 1000))
