"""A real etcd, Kubernetes API server and S3 server, on loopback. No kubelet runs, so no pod does."""

import json
import re
import secrets
import ssl
import subprocess

import httpx

from harness import ENVIRONMENTS
from harness.loopback import client
from harness.ports import free_ports
from harness.waiting import eventually

PROGRAMS = ENVIRONMENTS / "services/bin"


class Service:
    def __init__(self, folder, program, *arguments):
        self.folder = folder
        self.command = [PROGRAMS / program, *map(str, arguments)]
        self.log = folder / f"{program}.log"

    def start(self, is_ready):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(self.command, cwd=self.folder, stdout=log, stderr=log)

        def answers():
            assert self.process.poll() is None, self.log.read_text()[-3000:]
            try:
                return is_ready()
            except (httpx.TransportError, FileNotFoundError, ssl.SSLError):
                return False

        eventually(answers, f"{self.command[0].name} to answer", seconds=300)

    def stop(self):
        self.process.kill()
        self.process.wait()


class Kubernetes:
    def __init__(self, folder):
        self.folder = folder
        self.token = secrets.token_hex(16)
        self.port, client_port, peer_port = free_ports(3)
        self.url = f"https://127.0.0.1:{self.port}"
        self.authority = folder / "apiserver.crt"
        self.etcd_url = f"http://127.0.0.1:{client_port}"
        peer = f"http://127.0.0.1:{peer_port}"
        (folder / "tokens.csv").write_text(f"{self.token},admin,admin,system:masters\n")
        subprocess.run(["openssl", "genrsa", "-out", folder / "accounts.key", "2048"], check=True, capture_output=True)
        self.etcd = Service(
            *(folder, "etcd", "--data-dir=etcd", f"--initial-cluster=default={peer}"),
            *(f"--listen-client-urls={self.etcd_url}", f"--advertise-client-urls={self.etcd_url}"),
            *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
        )
        self.server = Service(
            *(folder, "kube-apiserver", f"--etcd-servers={self.etcd_url}", "--cert-dir=.", "--allow-privileged"),
            *(f"--secure-port={self.port}", "--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"),
            *("--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.96.0.0/24"),
            *("--authorization-mode=RBAC", "--token-auth-file=tokens.csv", f"--service-account-issuer={self.url}"),
            *("--service-account-key-file=accounts.key", "--service-account-signing-key-file=accounts.key"),
        )

    def start_etcd(self):
        self.etcd.start(lambda: client.get(f"{self.etcd_url}/health").is_success)

    def start_server(self):
        def is_ready():
            trust = ssl.create_default_context(cafile=self.authority)
            headers = {"Authorization": f"Bearer {self.token}"}
            return httpx.get(f"{self.url}/readyz", headers=headers, verify=trust, trust_env=False).is_success

        self.server.start(is_ready)

    def config(self, name, token, namespace):
        """Returns the path of a new kubeconfig."""
        server = {"server": self.url, "certificate-authority": str(self.authority)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": name,
            "clusters": [{"name": name, "cluster": server}],
            "users": [{"name": name, "user": {"token": token}}],
            "contexts": [{"name": name, "context": {"cluster": name, "user": name, "namespace": namespace}}],
        }
        path = self.folder / f"{name}.kubeconfig"
        path.touch(mode=0o600)
        path.write_text(json.dumps(config))
        return path

    def run(self, program, *arguments, namespace="sandboxd", check=True):
        """Runs kubectl or helm as the administrator, and returns what it printed."""
        variables = {"HOME": str(self.folder), "KUBECONFIG": str(self.config("admin", self.token, namespace))}
        done = subprocess.run([PROGRAMS / program, *arguments], env=variables, capture_output=True, text=True)
        assert done.returncode == 0 or not check, done.stderr
        return done.stdout.strip()


class Store:
    BUCKET = "sandboxd"

    def __init__(self, folder):
        self.port, *others = free_ports(8)
        self.url = f"http://127.0.0.1:{self.port}"
        key = "sandboxd"
        secret = secrets.token_hex(16)
        self.variables = {"AWS_ACCESS_KEY_ID": key, "AWS_SECRET_ACCESS_KEY": secret}
        identities = [
            {"name": "nodes", "credentials": [{"accessKey": key, "secretKey": secret}], "actions": ["Admin"]},
            {"name": "anonymous", "actions": ["Admin"]},
        ]
        (folder / "s3.json").write_text(json.dumps({"identities": identities}))
        ports = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        self.server = Service(
            *(folder, "weed", "server", "-s3", "-s3.config=s3.json", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
            *("-master.telemetry=false", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=1000", "-volume.max=32"),
            *("-volume.minFreeSpace=1GiB", "-s3.localSocket=s3.socket", "-filer.localSocket=filer.socket"),
            *(f"-{name}={port}" for name, port in zip(ports, [self.port, *others], strict=True)),
        )

    def request(self, method, path="", **options):
        return client.request(method, f"{self.url}/{self.BUCKET}{path}", **options)

    def start(self):
        self.server.start(lambda: self.request("PUT").status_code in (200, 409))
        # It refuses concurrent writes until the first large one has made its volumes.
        eventually(lambda: self.request("PUT", "/first", content=bytes(1 << 20)).is_success, "the first write")

    def layers(self, prefix):
        listing = self.request("GET", params={"list-type": "2", "prefix": f"{prefix}/layers/"})
        return set(re.findall(r"<Key>([^<]+)</Key>", listing.raise_for_status().text))
