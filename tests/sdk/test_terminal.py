"""The console's terminal, as a client of its WebSocket sees it."""

import pytest
from websockets.exceptions import InvalidStatus

from harness.terminal import open_terminal, sign_in
from harness.waiting import eventually


def shells(sandbox):
    return [process for process in sandbox.commands.list() if process.tag == "console"]


def test_a_shell_takes_keys_and_sizes_and_its_screen_comes_as_styled_text(server, sandbox):
    with open_terminal(server, sandbox.sandbox_id, sign_in(server, server.key), "cols=100&rows=30") as terminal:
        terminal.run(r"printf '\033[1;32m<b>%s\033[m\n' $((6 * 7))")
        assert terminal.await_row("<b>42")[-1] == {"text": "<b>42", "fg": 2, "bold": True}
        terminal.send("resize", cols=90, rows=20)
        terminal.run("sh -c 'stty size; exec sleep 9999'")
        terminal.await_row("20 90")
        terminal.send("key", key="c", ctrl=True)
        terminal.await_row("^C")
        terminal.run("exit 3")
        assert terminal.last_message() == {"type": "exit", "message": "exit status 3"}


def test_the_handshake_refuses_another_origin_and_another_tenant(server, sandbox, unique):
    guests_page = f"http://{sandbox.get_host(8000)}"
    others_key = server.api("POST", "/keys", json={"tenant": unique}).json()["key"]
    for credential, origin, status in [
        (sign_in(server, server.key), guests_page, 403),
        (server.key, guests_page, 403),
        (sign_in(server, others_key), None, 404),
        ("wrong", None, 401),
    ]:
        with (
            pytest.raises(InvalidStatus) as refusal,
            open_terminal(server, sandbox.sandbox_id, credential, origin=origin),
        ):
            pass
        assert refusal.value.response.status_code == status


@pytest.mark.full
def test_the_shell_ends_with_its_socket_and_with_its_session(server, sandbox):
    token = sign_in(server, server.key)
    with open_terminal(server, sandbox.sandbox_id, token, "user=root") as terminal:
        terminal.run("echo uid=$(id -u)")
        terminal.await_row("uid=0")
        assert len(shells(sandbox)) == 1
    eventually(lambda: not shells(sandbox), "the shell to end with its socket")

    with open_terminal(server, sandbox.sandbox_id, token) as terminal:
        terminal.receive()
        server.request("DELETE", "/console/sessions/current", headers={"X-API-Key": token}).raise_for_status()
        assert "sign in again" in terminal.last_message()["message"]
    eventually(lambda: not shells(sandbox), "the shell to end with its session")


@pytest.mark.full
def test_a_flood_of_output_can_be_interrupted_and_an_endless_escape_sequence_is_dropped(server, sandbox):
    with open_terminal(server, sandbox.sandbox_id, server.key) as terminal:
        terminal.run("yes $((6 * 7))")
        terminal.await_row("42")
        terminal.send("key", key="c", ctrl=True)
        terminal.await_row("^C")
        terminal.run(r"printf '\033]0;'; head -c 1M /dev/zero | tr '\0' x; printf '\a%s\n' after-$((1 + 1))")
        terminal.await_row("after-2")


@pytest.mark.full
def test_a_terminal_says_why_it_ends_or_cannot_start(server, create):
    sandbox = create()

    def failure(query="", act=lambda _: None):
        with open_terminal(server, sandbox.sandbox_id, server.key, query) as terminal:
            act(terminal)
            message = terminal.last_message()
        assert message["type"] == "error"
        return message["message"]

    def suspend(terminal):
        terminal.receive()
        sandbox.pause()

    assert "nobody-here" in failure("user=nobody-here")
    assert "unknown variant `dance`" in failure(act=lambda terminal: terminal.send("dance"))
    assert "paused or killed" in failure(act=suspend)
    assert "is paused" in failure()
