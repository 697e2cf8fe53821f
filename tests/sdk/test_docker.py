"""The template `docker`, against Debian's registry on the real machine's loopback."""

import subprocess

import pytest

from harness import MOCK_NAME
from harness.cli import own_cli
from harness.images import busybox_layer, entry, push, write_layout
from harness.loopback import client
from harness.ports import free_ports
from harness.site import GATEWAY
from harness.waiting import eventually

DOCKER = ("--template", "docker", "--memory", "512")
# The image has no real certificate, and borrows the sandbox's curl.
PULL_AND_FETCH = """
docker run -v /usr:/usr:ro -v /lib:/lib:ro -v /lib64:/lib64:ro $REGISTRY/busybox sh -c "
    /usr/bin/curl -sS https://$REGISTRY/v2/busybox/tags/list; tail -n 1 \\$SSL_CERT_FILE
    nslookup other.test >/dev/null || echo refused"
"""
BUILD_AND_SERVE = r"""
mkdir app; cd app
printf '%s\n' "FROM $REGISTRY/busybox" 'RUN mkdir /site && echo built >/site/index.html' >Dockerfile
DOCKER_BUILDKIT=1 docker build --quiet --tag app . >&2
docker network create backend >&2
docker run --detach --name web --network backend --publish 8080:80 app httpd -f -h /site >&2
"""
ASK_A_NEIGHBOUR = ("docker", "run", "--rm", "--network", "backend", "app", "wget", "-qO-", "http://web/")


@pytest.fixture(scope="module", autouse=True)
def server():
    """These tests run a daemon of their own."""


@pytest.fixture(scope="module")
def cli():
    with own_cli("base", "docker") as cli:
        yield cli


@pytest.fixture(scope="module")
def tls_registry(cli):
    [port] = free_ports(1)
    log = cli.home / "registry.log"
    (cli.home / "registry.yml").write_text(f"""version: 0.1
storage: {{filesystem: {{rootdirectory: registry}}}}
http: {{addr: "127.0.0.1:{port}", tls: {{certificate: mock.pem, key: mock.key}}}}
""")
    command = ["docker-registry", "serve", "registry.yml"]
    with log.open("w") as output, subprocess.Popen(command, cwd=cli.home, stdout=output, stderr=output) as process:
        try:
            eventually(lambda: "listening on" in log.read_text(), "the registry to listen")
            own_roots = entry("file", "etc/ssl/certs/ca-certificates.crt", b"own roots\n")
            layout = write_layout(cli.home / "busybox", [busybox_layer(), [own_roots]], {"Env": ["PATH=/bin"]})
            for name in ("busybox", "library/busybox"):
                push(layout, f"127.0.0.1:{port}/{name}", "--format=v2s2")
            yield f"{MOCK_NAME}:{port}"
        finally:
            process.kill()


@pytest.fixture(scope="module")
def daemon(cli, tls_registry):
    # Even a pull that missed the mirror would stay on loopback.
    mirror = ["--registry-mirror", tls_registry, "--resolve", "index.docker.io=127.0.0.2"]
    with cli.daemon(*GATEWAY, *mirror, SSL_CERT_FILE=str(cli.home / "authority.pem")) as url:
        yield url


@pytest.mark.timeout(1200)
def test_a_pull_and_its_container_trust_the_gateway_and_reach_only_what_is_allowed(cli, tls_registry):
    flags = [*DOCKER, *GATEWAY, "--allow", tls_registry, "-e", f"REGISTRY={tls_registry}"]
    stdout, _ = cli("run", *flags, "--", "sh", "-ec", PULL_AND_FETCH)
    assert stdout == '{"name":"busybox","tags":["latest"]}\nown roots\nrefused\n'


@pytest.mark.full
@pytest.mark.timeout(2400)
def test_a_built_container_answers_its_neighbour_and_the_host_after_suspend_and_fork(cli, tls_registry, daemon):
    [port] = free_ports(1)
    flags = ["--allow", tls_registry, "-e", f"REGISTRY={tls_registry}", "-p", f"{port}:8080"]
    cli("create", "--name", "first", *DOCKER, *flags)
    cli("exec", "first", "--", "sh", "-ec", BUILD_AND_SERVE)
    assert cli("exec", "first", "--", *ASK_A_NEIGHBOUR)[0] == "built\n"
    assert client.get(f"http://127.0.0.1:{port}/").text == "built\n"

    cli("suspend", "first")
    cli("resume", "first")
    fork = cli("fork", "first")[0].strip()
    cli("exec", fork, "--", "docker", "exec", "web", "sh", "-c", "echo forked >/site/index.html")
    assert cli("exec", fork, "--", *ASK_A_NEIGHBOUR)[0] == "forked\n"
    assert client.get(f"http://127.0.0.1:{port}/").text == "built\n"
    rules = "sudo iptables -t nat -S | grep -c 'dport 8080'"
    assert cli("exec", fork, "--", "sh", "-ec", rules)[0] == "1\n"


@pytest.mark.full
def test_a_tenant_pulls_docker_hubs_image_from_the_operators_mirror(cli, daemon):
    key = {"X-API-Key": cli("key", "create", "--tenant", "other")[0].strip()}
    created = client.post(f"{daemon}/sandboxes", headers=key, json={"image": "busybox"}, timeout=600)
    assert created.status_code == 201, created.text


def test_a_users_own_template_may_have_the_name(cli):
    layout = write_layout(cli.home / "own", [busybox_layer()], {"Env": ["PATH=/bin", "WHOSE=own"]})
    cli("template", "build", "docker", "--image", layout)
    try:
        assert cli("run", "--template", "docker", "--memory", "128", "--", "sh", "-c", "echo $WHOSE")[0] == "own\n"
    finally:
        cli("template", "rm", "docker")
