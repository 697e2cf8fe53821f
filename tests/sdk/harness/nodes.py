"""Daemons that share a store, each on a KVM host of its own, whose disk is lost with it."""

import contextlib
import json
import os
import secrets
import signal
import subprocess
from pathlib import Path

import httpx
from e2b import Sandbox

from harness import ENVIRONMENTS, TESTS
from harness.ports import free_ports
from harness.server import MEMORY_MIB, Endpoint, new_key
from harness.waiting import eventually

CHART = TESTS.parent.parent / "deploy/chart"
# For a call that may have to start a node or send a disk, under emulation.
LONG_TIMEOUT = 600


def process_tree(pid):
    """A process and all its descendants. Any process or thread may end while we look."""
    threads = []
    children = []
    ended = contextlib.suppress(FileNotFoundError, ProcessLookupError)
    with ended:
        threads = list(Path(f"/proc/{pid}/task").iterdir())
    for thread in threads:
        with ended:
            children += (thread / "children").read_text().split()
    return [pid, *(it for child in children for it in process_tree(int(child)))]


class Node(Endpoint):
    def __init__(self, name, port, key):
        super().__init__(port, key)
        self.name = name
        self.log = ENVIRONMENTS / f"node-{name}.log"
        self.process = None

    def start(self, arguments, variables, inward=(), outward=()):
        """The host's ports `inward` lead to the node's, and the node's `outward` to the host's."""
        command = ["emulated-host", "--memory", "3072"]
        command += [word for port in (self.port, *inward) for word in ("--forward", f"{port}:{port}")]
        command += [word for port in outward for word in ("--reach", str(port))]
        command += ["--", "sh", "-c", 'exec sandboxd "$@" --data-dir "$TMPDIR/data"', "sh", *arguments]
        command += [f"--listen=127.0.0.1:{self.port}", f"--default-memory={MEMORY_MIB}", "--reserve-memory=64"]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
        variables = {**inherited, **variables, "SANDBOXD_API_KEY": self.key}
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(command, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def await_health(self):
        def is_healthy():
            assert self.is_alive(), self.log.read_text()[-3000:]
            with contextlib.suppress(httpx.TransportError):
                return self.request("GET", "/health").is_success

        eventually(is_healthy, f"the node {self.name} to answer", seconds=LONG_TIMEOUT)

    def is_alive(self):
        return self.process is not None and self.process.poll() is None

    def signal_all(self, number):
        """Signals the daemon with its guests, or the whole emulated host."""
        for pid in process_tree(self.process.pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def kill(self):
        if self.is_alive():
            self.signal_all(signal.SIGKILL)
            self.process.wait()

    def select(self):
        """Points the SDK's next calls at this node."""
        os.environ.update(self.variables())

    def create(self, template=None, **options):
        self.select()
        return Sandbox.create(template, **{"timeout": 3600, "request_timeout": LONG_TIMEOUT, **options})

    def connect(self, sandbox):
        self.select()
        return Sandbox.connect(sandbox.sandbox_id, timeout=3600, request_timeout=LONG_TIMEOUT)

    def info(self, sandbox):
        reply = self.api("GET", f"/sandboxes/{sandbox.sandbox_id}")
        return reply.json() if reply.is_success else {}

    def post(self, sandbox, route):
        return self.api("POST", f"/sandboxes/{sandbox.sandbox_id}/{route}", timeout=LONG_TIMEOUT)

    def await_stored(self, sandbox):
        eventually(lambda: self.info(sandbox).get("stored"), "the store to have the sandbox", seconds=LONG_TIMEOUT)

    def metric(self, name):
        lines = self.api("GET", "/metrics").text.splitlines()
        return next(int(line.split()[-1]) for line in lines if line.startswith(f"sandboxd_{name} "))

    def running(self):
        return self.metric('sandboxes{state="running"}')

    def cli(self, *arguments, **options):
        variables = {**os.environ, "SANDBOXD_URL": self.url, "SANDBOXD_API_KEY": self.key}
        done = subprocess.run(["sandboxd", *arguments], env=variables, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stderr
        return done


class Cluster:
    """Installs the chart, and then does a kubelet's part: runs the DaemonSet's arguments as its service account."""

    PREFIX = "cluster"
    LEASE_SECONDS = 12

    def __init__(self, kubernetes, store, folder):
        self.kubernetes = kubernetes
        self.store = store
        self.folder = folder
        values = [f"store.url=s3://{store.BUCKET}/{self.PREFIX}", f"store.endpoint={store.url}"]
        values = ",".join([*values, "image.repository=example.com/sandboxd", f"leaseSeconds={self.LEASE_SECONDS}"])
        kubernetes.run("helm", "install", "test", CHART, "--create-namespace", "--set", values)
        daemon_set = json.loads(kubernetes.run("kubectl", "get", "daemonset", "test", "--output=json"))
        pod = daemon_set["spec"]["template"]["spec"]
        token = kubernetes.run("kubectl", "create", "token", pod["serviceAccountName"], "--duration=6h")
        self.arguments = pod["containers"][0]["args"]
        key = new_key()
        self.variables = {**store.variables, "SANDBOXD_SHARED_KEY": secrets.token_hex(32)}
        self.variables["KUBECONFIG"] = str(kubernetes.config("node", token, "sandboxd"))
        self.all = [Node(name, *free_ports(1), key) for name in "abcdefgh"]
        # Where each node listens to the other nodes.
        self.peer_ports = dict(zip(self.all, free_ports(len(self.all)), strict=True))

    def start(self, node):
        own = self.peer_ports[node]
        arguments = [it.replace("$(NODE_NAME)", node.name).replace("$(POD_IP)", "127.0.0.1") for it in self.arguments]
        outward = [self.kubernetes.port, self.store.port, *(port for port in self.peer_ports.values() if port != own)]
        (self.folder / node.name).mkdir()
        variables = {**self.variables, "TMPDIR": str(self.folder / node.name)}
        node.start([*arguments, f"--node-listen=127.0.0.1:{own}"], variables, [own], outward)

    def alive(self):
        return [node for node in self.all if node.is_alive()]

    def nodes(self, count):
        """Returns exactly this many running nodes, which know one another and have no sandbox."""
        while len(self.alive()) < count:
            self.start(next(node for node in self.all if node.process is None))
        nodes = self.alive()
        for node in nodes[count:]:
            node.kill()
        nodes = nodes[:count]
        for node in nodes:
            node.await_health()

        def knows_all(node):
            known = {it["name"]: it["draining"] for it in node.api("GET", "/nodes").json()}
            return known == {it.name: False for it in nodes}

        eventually(lambda: all(map(knows_all, nodes)), "the nodes to know one another")
        for left in nodes[0].api("GET", "/v2/sandboxes?state=running,paused,lost").json():
            nodes[0].api("DELETE", f"/sandboxes/{left['sandboxID']}").raise_for_status()
        return nodes

    def create_on(self, node, **options):
        """Creates through that node until one is placed there."""
        for _ in range(100):
            sandbox = node.create(**options)
            if node.info(sandbox)["node"] == node.name:
                return sandbox
            sandbox.kill()
        raise AssertionError(f"no sandbox was placed on {node.name}")
