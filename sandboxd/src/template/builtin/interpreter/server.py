"""The HTTP API that E2B's code-interpreter SDKs expect on port 49999."""

import gc
import json
import os
import select
import socket
import threading
import time
import uuid
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from kernels import LANGUAGES, RUNTIME, Died, Event, Kernel

PORT = 49999
VARIABLES = Path("/dev/sandboxd.env")
ALIASES = {"js": "javascript", "sh": "bash", "py": "python", "ts": "typescript"}
MAX_BODY = 64 << 20
MAX_CONTEXTS = 256
KEEPALIVE_SECONDS = 5
INTERRUPT_GRACE_SECONDS = 60


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def sandbox_variables() -> dict[str, str]:
    """This server started before the sandbox had any."""
    pairs = (os.fsdecode(pair).partition("=") for pair in VARIABLES.read_bytes().split(b"\0") if pair)
    return {name: value for name, _, value in pairs}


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
        abandoned = 0.0
        while True:
            events = kernel.wait(client, KEEPALIVE_SECONDS)
            if events is None:
                client, events, abandoned = None, [], time.monotonic()
                kernel.interrupt()
            elif abandoned and time.monotonic() - abandoned > INTERRUPT_GRACE_SECONDS:
                raise Died("the code ignored its interrupt")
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
    return language


def field(body: dict[str, Any], name: str, kind: type) -> Any:
    if (value := body.get(name)) is not None and not isinstance(value, kind):
        raise Refusal(400, f"{name} has the wrong type")
    return value


CONTEXTS = Contexts()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        try:
            body = self.read_body()
            if (self.command, self.path) == ("POST", "/execute"):
                return self.execute(body)
            status, answer = 200, self.manage(body)
        except Refusal as refusal:
            status, answer = refusal.status, {"code": refusal.status, "message": str(refusal)}
        text = json.dumps(answer).encode()
        self.begin(status, f"Content-Length: {len(text)}")
        self.wfile.write(text)

    do_POST = do_DELETE = do_GET

    def begin(self, status: int, framing: str) -> None:
        self.close_connection = True
        head = f"HTTP/1.1 {status} \r\nContent-Type: application/json\r\nConnection: close\r\n{framing}\r\n\r\n"
        self.wfile.write(head.encode())

    def read_body(self) -> dict[str, Any]:
        text = bytearray()
        try:
            if "chunked" in self.headers.get("Transfer-Encoding", ""):
                while size := int(self.rfile.readline(100), 16):
                    text += self.read(size + 2, len(text))[:-2]
                self.rfile.readline(100)
            body = json.loads(text or self.read(int(self.headers.get("Content-Length", 0)), 0) or b"{}")
        except ValueError as error:
            raise Refusal(400, f"cannot read the request's JSON: {error}") from error
        if not isinstance(body, dict):
            raise Refusal(400, "the request must be a JSON object")
        return body

    def read(self, size: int, so_far: int) -> bytes:
        if not 0 <= size <= MAX_BODY - so_far:
            raise Refusal(413, "a request may hold at most 64 MiB")
        return self.rfile.read(size)

    def manage(self, body: dict[str, Any]) -> object:
        match self.command, self.path.strip("/").split("/"):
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

    def execute(self, body: dict[str, Any]) -> None:
        name, language = field(body, "context_id", str), field(body, "language", str)
        if name and language:
            raise Refusal(400, "give a context or a language, not both")
        code, variables = field(body, "code", str) or "", field(body, "env_vars", dict) or {}
        if not all(key and "=" not in key and "\0" not in f"{key}{value}" for key, value in variables.items()):
            raise Refusal(400, "env_vars has a name that no variable can have, or a NUL")
        context = CONTEXTS.find(name) if name else CONTEXTS.default(language)
        self.begin(200, "Transfer-Encoding: chunked")
        context.execute(code, {key: str(value) for key, value in variables.items()}, self.request.fileno(), self.emit)
        self.emit({"type": "end_of_execution"}, last=True)

    def emit(self, event: Event, last: bool = False) -> None:
        line = json.dumps(event).encode() + b"\n"
        try:
            self.wfile.write(b"%x\r\n%s\r\n%s" % (len(line), line, b"0\r\n\r\n" if last else b""))
        except OSError:
            # The code is interrupted, and its output must still be drained.
            return

    def log_message(self, format: str, *args: Any) -> None:
        pass


def main() -> None:
    RUNTIME.mkdir(mode=0o700, exist_ok=True)
    CONTEXTS.default("python").started().warm_up()
    # E2B lists this context from the start too. Its kernel waits for its first use.
    CONTEXTS.default("javascript")
    with ThreadingHTTPServer(("127.0.0.1", PORT), Handler) as server:
        threading.Thread(target=rehearse).start()
        # With no polling, an idle sandbox stays asleep.
        while True:
            server.handle_request()


def rehearse() -> None:
    """Serves one request, so that the first real one loads nothing."""
    with socket.create_connection(("127.0.0.1", PORT)) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\n\r\n")
        connection.makefile("rb").read()
    # A collection would touch, and so copy, pages that all sandboxes share.
    gc.freeze()
    (RUNTIME / "ready").touch()


if __name__ == "__main__":
    main()
