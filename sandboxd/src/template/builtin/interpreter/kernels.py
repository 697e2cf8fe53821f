"""The processes that run code: IPython's kernel over Jupyter's protocol, and the others over pipes."""

import base64
import codecs
import contextlib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any

import zmq

Event = dict[str, Any]
# A variable that is None is to be unset.
Changes = dict[str, str | None]

HERE = Path(__file__).parent
RUNTIME = Path("/dev/shm/interpreter")
VARIABLES = "/dev/sandboxd.env"
END: Event = {"type": "end_of_execution"}
# The most characters of an unfinished line that are held back.
MAX_HELD = 4096
COLOURS = re.compile(r"\x1b\[[0-9;]*m")
FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    "e2b/data": "data",
    "e2b/chart": "chart",
}


class Died(Exception):
    """The kernel's process has ended."""


def sandbox_variables() -> dict[str, str]:
    """This server started before the sandbox had any."""
    with open(VARIABLES, "rb", buffering=0) as file:
        text = os.fsdecode(file.read())
    pairs = (pair.partition("=") for pair in text.split("\0") if pair)
    return {name: value for name, _, value in pairs}


class Kernel(ABC):
    # Whether an interrupt is lost if it comes just before the code starts to run.
    may_miss_interrupt = False

    def __init__(self, argv: list[str], cwd: str, **options: Any) -> None:
        self.resources = contextlib.ExitStack()
        try:
            self.process = subprocess.Popen(argv, cwd=cwd, stdin=subprocess.DEVNULL, start_new_session=True, **options)
        except OSError as error:
            raise Died(f"the kernel cannot start: {error}") from error
        # The OOM killer spares this server, but must not spare the code that the server runs.
        with contextlib.suppress(OSError):
            Path(f"/proc/{self.process.pid}/oom_score_adj").write_text("0")
        self.ended = os.pidfd_open(self.process.pid)
        self.resources.callback(os.close, self.ended)
        self.sources: list[Any] = []

    @abstractmethod
    def submit(self, code: str, changes: Changes, reseed: bool) -> None: ...

    @abstractmethod
    def read(self) -> list[Event]:
        """What has come, without waiting."""

    def wait(self, client: int | None, seconds: float) -> list[Event] | None:
        """The next events, or None if `client` has hung up."""
        poller = zmq.Poller()
        for source in [*self.sources, self.ended] + ([] if client is None else [client]):
            poller.register(source, zmq.POLLIN)
        ready = dict(poller.poll(int(seconds * 1000)))
        if client in ready:
            return None
        if not (events := self.read()) and self.ended in ready:
            raise Died(f"the kernel ended with {self.process.wait()}, as when memory runs out; its variables are gone")
        return events if ready else [*events, {"type": "keepalive"}]

    def is_alive(self) -> bool:
        return self.process.poll() is None

    def interrupt(self) -> None:
        self._signal(signal.SIGINT)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def close(self) -> None:
        self.kill()
        self.process.wait()
        self.resources.close()


class Python(Kernel):
    def __init__(self, cwd: str) -> None:
        folder = tempfile.mkdtemp(dir=RUNTIME)
        ports = {f"{name}_port": port for port, name in enumerate(["shell", "iopub", "stdin", "control", "hb"], 1)}
        # Only this user can reach the sockets, so messages need no signature.
        Path(folder, "json").write_text(json.dumps({"transport": "ipc", "ip": f"{folder}/socket", "key": "", **ports}))
        options = ["--HistoryManager.enabled=False", f"--IPKernelApp.exec_lines={EXTEND}"]
        argv = [sys.executable, "-Xfrozen_modules=on", "-m", "ipykernel_launcher", "-f", f"{folder}/json", *options]
        super().__init__(argv, cwd, env={"MATPLOTLIBRC": f"{HERE}/matplotlibrc", **os.environ})
        self.resources.callback(shutil.rmtree, folder, ignore_errors=True)
        self.shell, self.output = (
            self._connect(zmq.DEALER, f"{folder}/socket-1"),
            self._connect(zmq.SUB, f"{folder}/socket-2"),
        )
        self.output.subscribe(b"")
        self.sources, self.request = [self.output], ""
        # What is published before the subscription arrives is lost.
        while not self.output.poll(0):
            self._send("kernel_info_request", {}, {})
            while not self.shell.poll(1000):
                self._check_start()
            self.shell.recv_multipart()
            self.output.poll(200)

    def _check_start(self) -> None:
        if not self.is_alive():
            self.close()
            raise Died(f"the kernel ended with {self.process.returncode} as it started")

    def _connect(self, kind: int, path: str) -> "zmq.Socket[bytes]":
        socket: zmq.Socket[bytes] = self.resources.enter_context(zmq.Context.instance().socket(kind))
        socket.linger = socket.rcvhwm = 0
        socket.connect(f"ipc://{path}")
        return socket

    def _send(self, kind: str, content: dict[str, Any], metadata: dict[str, Any]) -> None:
        self.request = os.urandom(16).hex()
        header = {"msg_id": self.request, "msg_type": kind, "session": "sandboxd", "username": "", "version": "5.3"}
        parts: list[object] = [header, {}, metadata, content]
        self.shell.send_multipart([b"<IDS|MSG>", b"", *(json.dumps(part).encode() for part in parts)])

    def submit(self, code: str, changes: Changes, reseed: bool, counted: bool = True) -> None:
        content = {
            "code": code,
            "silent": False,
            "store_history": counted,
            "allow_stdin": False,
            "stop_on_error": False,
        }
        self._send("execute_request", content, {"changes": changes, "reseed": reseed})

    def run_unseen(self, code: str) -> None:
        """Runs code that is no part of the context's history."""
        self.submit(code, {}, reseed=False, counted=False)
        while END not in (events := self.wait(None, 60) or []):
            if failures := [event["traceback"] for event in events if event["type"] == "error"]:
                raise Died(failures[0])

    def read(self) -> list[Event]:
        while self.shell.poll(0):
            self.shell.recv_multipart()
        events: list[Event] = []
        while len(events) < 100 and self.output.poll(0):
            parts = self.output.recv_multipart()
            header, parent, _, content = parts[parts.index(b"<IDS|MSG>") + 2 :][:4]
            if self.request.encode() in parent:
                events += translate(json.loads(header)["msg_type"], json.loads(content))
        return events


EXTEND = f"__import__('runpy').run_path('{HERE}/extension.py')['extend'](get_ipython())"


def as_result(forms: dict[str, Any], is_main: bool) -> Event:
    """`forms` are those of one value, by their media types."""
    known = {FORMATS[name]: value for name, value in forms.items() if name in FORMATS}
    extra = {name: value for name, value in forms.items() if name not in FORMATS}
    return {"type": "result", "is_main_result": is_main, "extra": extra, **known}


def translate(kind: str, content: dict[str, Any]) -> list[Event]:
    match kind:
        case "stream":
            return [{"type": content["name"], "text": content["text"]}]
        case "execute_input":
            return [{"type": "number_of_executions", "execution_count": content["execution_count"]}]
        case "error":
            traceback = COLOURS.sub("", "\n".join(content["traceback"]))
            return [{"type": "error", "name": content["ename"], "value": content["evalue"], "traceback": traceback}]
        case "execute_result" | "display_data" | "update_display_data":
            return [as_result(content["data"], is_main=kind == "execute_result")]
        case "status" if content["execution_state"] == "idle":
            return [END]
    return []


class Piped(Kernel):
    """Takes requests on one pipe, and gives events as lines of JSON on another. Its arguments are their numbers."""

    def __init__(self, argv: list[str], cwd: str, env: dict[str, str] | None = None) -> None:
        (take, requests), (events, give), (stdout, out), (stderr, err) = (os.pipe() for _ in range(4))
        try:
            super().__init__([*argv, str(take), str(give)], cwd, env=env, pass_fds=[take, give], stdout=out, stderr=err)
        finally:
            for theirs in (take, give, out, err):
                os.close(theirs)
        self.requests = requests
        self.sources = [events, stdout, stderr]
        for ours in [*self.sources, requests]:
            self.resources.callback(os.close, ours)
            os.set_blocking(ours, ours == requests)
        decoder = codecs.getincrementaldecoder("utf-8")
        self.streams = {"stdout": (stdout, decoder("replace")), "stderr": (stderr, decoder("replace"))}
        self.events, self.partial, self.count = events, b"", 0
        self.pending: list[Event] = []

    def send(self, request: str) -> None:
        self.count += 1
        self.pending = [{"type": "number_of_executions", "execution_count": self.count}]
        with contextlib.suppress(BrokenPipeError), open(self.requests, "wb", closefd=False) as pipe:
            pipe.write(request.encode(errors="replace"))

    def _take(self, pipe: int) -> bytes:
        with contextlib.suppress(BlockingIOError):
            if data := os.read(pipe, 1 << 20):
                return data
            self.sources = [source for source in self.sources if source != pipe]
        return b""

    def read(self) -> list[Event]:
        # Read first and told last, so that no output is left behind an end.
        *lines, self.partial = (self.partial + self._take(self.events)).split(b"\n")
        events, self.pending = self.pending, []
        for name, (pipe, decoder) in self.streams.items():
            if text := decoder.decode(self._take(pipe)):
                events.append({"type": name, "text": text})
        return events + [json.loads(line.decode(errors="replace")) for line in lines]


class Bash(Piped):
    def __init__(self, cwd: str) -> None:
        super().__init__(["bash", f"{HERE}/kernel.sh"], cwd)

    def submit(self, code: str, changes: Changes, reseed: bool) -> None:
        lines = [
            f"unset {shlex.quote(name)}" if value is None else f"export {shlex.quote(f'{name}={value}')}"
            for name, value in changes.items()
        ]
        self.send("\0".join(["\n".join(lines), code.replace("\0", ""), ""]))


class JavaScript(Piped):
    language = "javascript"

    def __init__(self, cwd: str) -> None:
        super().__init__(["node", f"{HERE}/kernel.js", self.language], cwd)

    def submit(self, code: str, changes: Changes, reseed: bool) -> None:
        self.send(json.dumps({"code": code, "changes": changes}) + "\n")


class TypeScript(JavaScript):
    language = "typescript"


class R(Piped):
    may_miss_interrupt = True

    def __init__(self, cwd: str) -> None:
        super().__init__(["Rscript", f"{HERE}/kernel.R"], cwd, env=os.environ | sandbox_variables())
        self.unfinished = {"stdout": "", "stderr": ""}

    def submit(self, code: str, changes: Changes, reseed: bool) -> None:
        self.send(json.dumps({"code": code, "changes": changes, "reseed": reseed}) + "\n")

    def read(self) -> list[Event]:
        """R writes a line in many pieces. They are held until the line ends, or the cell does, or nothing comes."""
        events = super().read()
        whole: list[Event] = []
        for event in events:
            if event["type"] in self.unfinished:
                text = self.unfinished[event["type"]] + event["text"]
                end = len(text) if len(text) > MAX_HELD else max(text.rfind("\n"), text.rfind("\r")) + 1
                self.unfinished[event["type"]] = text[end:]
                whole += [event | {"text": text[:end]}] if end else []
            else:
                whole += self._release()
                whole.append(as_result(event["data"], is_main=False) if event["type"] == "display" else event)
        return whole if events else self._release()

    def _release(self) -> list[Event]:
        events: list[Event] = [{"type": name, "text": text} for name, text in self.unfinished.items() if text]
        self.unfinished = dict.fromkeys(self.unfinished, "")
        return events


class Java(Piped):
    may_miss_interrupt = True

    def __init__(self, cwd: str) -> None:
        options = ["--add-opens=java.base/java.util=ALL-UNNAMED", "-XX:+UseSerialGC", "-XX:MaxRAMPercentage=60"]
        # The JVM reads CLASSPATH at its start, and gives its children the variables that it started with.
        super().__init__(["java", *options, f"{HERE}/Kernel.java"], cwd, env=os.environ | sandbox_variables())

    def submit(self, code: str, changes: Changes, reseed: bool) -> None:
        words = [code, *(name if value is None else f"{name}={value}" for name, value in changes.items())]
        self.send(" ".join(base64.b64encode(word.encode(errors="replace")).decode() for word in words) + "\n")


LANGUAGES: dict[str, Callable[[str], Kernel]] = {
    "python": Python,
    "bash": Bash,
    "javascript": JavaScript,
    "typescript": TypeScript,
    "r": R,
    "java": Java,
}
# The languages that only the larger template has, each with a program that shows it to be installed.
OPTIONAL_LANGUAGES = {"r": "Rscript", "java": "jshell"}
