"""The HTTP API that E2B's code-interpreter SDKs expect on port 49999."""

import gc
import json
import os
import select
import shutil
import socket
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kernels import LANGUAGES, OPTIONAL_LANGUAGES, RUNTIME, Died, Event, Kernel, Python, sandbox_variables
from listener import Exchange, Listener, Refusal

PORT = 49999
LARGER_TEMPLATE = "code-interpreter-full"
ALIASES = {"js": "javascript", "sh": "bash", "py": "python", "ts": "typescript"}
MAX_CONTEXTS = 256
KEEPALIVE_SECONDS = 5
INTERRUPT_GRACE_SECONDS = 60
# Python 3.11 starts to rewrite a function at its eighth call.
REHEARSALS = 12


class Context:
    """One kernel, which starts at its first use and again after it has died."""

    def __init__(self, language: str, cwd: str) -> None:
        self.description = {"id": str(uuid.uuid4()), "language": language, "cwd": cwd}
        self.turn = threading.Lock()
        self.kernel: Kernel | None = None
        self.variables: dict[str, str] = {}
        self.hostname = ""

    def stop(self) -> None:
        if kernel := self.kernel:
            kernel.kill()
        with self.turn:
            self._forget()

    def _forget(self) -> None:
        if self.kernel:
            self.kernel.close()
        self.kernel, self.variables = None, {}

    def started(self) -> Kernel:
        if self.kernel and not self.kernel.is_alive():
            self._forget()
        self.kernel = self.kernel or LANGUAGES[self.description["language"]](self.description["cwd"])
        return self.kernel

    def execute(self, code: str, variables: dict[str, str], client: int, send: Callable[[Event], None]) -> None:
        """Interrupts the code if `client` hangs up."""
        while not self.turn.acquire(timeout=KEEPALIVE_SECONDS):
            send({"type": "keepalive"})
        try:
            if not select.select([client], [], [], 0)[0]:
                self._run(self.started(), code, {**sandbox_variables(), **variables}, client, send)
        except Died as death:
            self._forget()
            send({"type": "error", "name": "KernelDied", "value": str(death), "traceback": ""})
        finally:
            self.turn.release()

    def _run(
        self, kernel: Kernel, code: str, variables: dict[str, str], client: int | None, send: Callable[[Event], None]
    ) -> None:
        names = {*variables, *self.variables}
        changes = {name: variables.get(name) for name in names if variables.get(name) != self.variables.get(name)}
        # Each new sandbox, a fork too, has a name of its own.
        kernel.submit(code, changes, reseed=self.hostname != socket.gethostname())
        self.variables, self.hostname = variables, socket.gethostname()
        abandoned = interrupted = 0.0
        while True:
            events = kernel.wait(client, KEEPALIVE_SECONDS)
            if events is None:
                client, events = None, []
                abandoned = interrupted = time.monotonic()
                kernel.interrupt()
            elif abandoned and time.monotonic() - abandoned > INTERRUPT_GRACE_SECONDS:
                raise Died("the code ignored its interrupt")
            elif abandoned and kernel.may_miss_interrupt and time.monotonic() - interrupted >= KEEPALIVE_SECONDS:
                interrupted = time.monotonic()
                kernel.interrupt()
            for event in events:
                if event["type"] == "end_of_execution":
                    return
                send({**event, "timestamp": time.time_ns()} if event["type"].startswith("std") else event)


class Contexts:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.by_id: dict[str, Context] = {}
        self.defaults: dict[str, Context] = {}

    def create(self, language: str | None, cwd: str | None) -> Context:
        context = Context(known_language(language), os.path.join(Path.home(), cwd or Path.home()))
        with self.lock:
            if len(self.by_id) >= MAX_CONTEXTS:
                raise Refusal(429, f"there are {MAX_CONTEXTS} contexts already")
            try:
                os.makedirs(context.description["cwd"], exist_ok=True)
            except OSError as error:
                raise Refusal(400, f"cannot use the folder: {error}") from error
            return self.by_id.setdefault(context.description["id"], context)

    def default(self, language: str | None) -> Context:
        language = known_language(language)
        with self.lock:
            if self.defaults.get(language) not in self.by_id.values():
                self.defaults[language] = self.create(language, None)
            return self.defaults[language]

    def find(self, name: str) -> Context:
        if context := self.by_id.get(name) or self.defaults.get(name):
            return context
        raise Refusal(404, f"the context {name!r} was not found")


def known_language(typed: str | None) -> str:
    language = (typed or "python").strip().lower()
    if (language := ALIASES.get(language, language)) not in LANGUAGES:
        raise Refusal(501, f"sandboxd does not offer {language!r}; there are {', '.join(LANGUAGES)}")
    if language in OPTIONAL_LANGUAGES and not shutil.which(OPTIONAL_LANGUAGES[language]):
        raise Refusal(501, f"this template does not offer {language!r}; create the sandbox from {LARGER_TEMPLATE}")
    return language


def field(body: dict[str, Any], name: str, kind: type) -> Any:
    if (value := body.get(name)) is not None and not isinstance(value, kind):
        raise Refusal(400, f"{name} has the wrong type")
    return value


CONTEXTS = Contexts()


def handle(exchange: Exchange) -> None:
    if (exchange.method, exchange.path) == ("POST", "/execute"):
        execute(exchange)
    else:
        exchange.answer(manage(exchange.method, exchange.path, exchange.body))


def manage(method: str, path: str, body: dict[str, Any]) -> object:
    match method, path.strip("/").split("/"):
        case "GET", ["health"]:
            pass
        case "GET", ["contexts"]:
            return [context.description for context in list(CONTEXTS.by_id.values())]
        case "POST", ["contexts"]:
            return CONTEXTS.create(field(body, "language", str), field(body, "cwd", str)).description
        case "POST", ["contexts", name, "restart"]:
            CONTEXTS.find(name).stop()
        case "DELETE", ["contexts", name]:
            context = CONTEXTS.find(name)
            CONTEXTS.by_id.pop(context.description["id"], None)
            context.stop()
        case _:
            raise Refusal(404, "the interpreter has no such route")
    return {}


def execute(exchange: Exchange) -> None:
    name = field(exchange.body, "context_id", str)
    language = field(exchange.body, "language", str)
    if name and language:
        raise Refusal(400, "give a context or a language, not both")
    code = field(exchange.body, "code", str) or ""
    variables = {key: str(value) for key, value in (field(exchange.body, "env_vars", dict) or {}).items()}
    if not all(key and "=" not in key and "\0" not in key + value for key, value in variables.items()):
        raise Refusal(400, "env_vars has a name that no variable can have, or a NUL")
    context = CONTEXTS.find(name) if name else CONTEXTS.default(language)
    exchange.begin_stream()
    context.execute(code, variables, exchange.connection.fileno(), exchange.stream)
    exchange.stream({"type": "end_of_execution"}, last=True)


def main() -> None:
    RUNTIME.mkdir(mode=0o700, exist_ok=True)
    context = CONTEXTS.default("python")
    kernel = context.kernel = Python(context.description["cwd"])
    kernel.run_unseen("get_ipython().warm_up()")
    # E2B lists this context from the start too. Its kernel waits for its first use.
    CONTEXTS.default("javascript")
    Listener(PORT, handle)
    rehearse(context)
    kernel.run_unseen("get_ipython().settle()")
    # A collection would touch, and so copy, pages that all sandboxes share.
    gc.freeze()
    (RUNTIME / "ready").touch()
    threading.Event().wait()


def rehearse(context: Context) -> None:
    """Runs what a sandbox's first call will run. Each page that the call writes to must be copied for that sandbox.

    So whatever Python does only once is done here: imports, caches, and the rewriting of code that has run often.
    """
    for number in range(REHEARSALS, -1, -1):
        # As in a new sandbox, each call reseeds and changes a variable. The last call unsets the variable.
        variables = {"REHEARSAL": str(number)} if number else {}
        body = json.dumps({"code": f"print(len('a'))\n{number} * 2", "env_vars": variables}).encode()
        with socket.create_connection(("127.0.0.1", PORT)) as connection:
            connection.sendall(b"POST /execute HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
            connection.makefile("rb").read()
        context.hostname = ""


if __name__ == "__main__":
    main()
