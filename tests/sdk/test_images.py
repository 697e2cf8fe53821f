"""`run --image` and `template`, by a user who is not root. sandboxd/oci-disk's tests have more hostile images."""

import os
import socket
import subprocess
import tempfile
import threading
from collections import defaultdict
from pathlib import Path

import pytest

from harness import TESTS
from harness.cli import Cli
from harness.images import busybox_layer, copy, entry, push, write_layout
from harness.waiting import eventually

SMALL = ("--memory", "128")
CONFIG = {
    "Env": ["PATH=/opt/bin", "GREETING=hello"],
    "User": "app:staff",
    "WorkingDir": "/srv",
    "Entrypoint": ["describe"],
    "Cmd": ["by", "default"],
}
# What any runtime adds, and the gateway's authority.
ADDED = {"./etc/hosts", "./etc/resolv.conf", "./etc/ssl/certs/ca-certificates.crt"}
ADDED |= {"./usr/local/share/ca-certificates/sandboxd.crt", "./dev", "./proc", "./sys", "./srv"}
CAP_FOWNER_AND_DAC_OVERRIDE = "\x01\0\0\x02\n" + "\0" * 15


@pytest.fixture(scope="module")
def cli(registry):
    with tempfile.TemporaryDirectory() as home:
        yield Cli(Path(home), registry)


@pytest.fixture(scope="module")
def layout(cli):
    """On musl, with no shell."""
    flags = ["-O1", "-Wall", "-Wextra", "-Werror"]
    subprocess.run(["musl-gcc", *flags, TESTS / "programs/describe.c", "-o", cli.home / "describe"], check=True)
    first = [
        *(entry("dir", name) for name in [".", "etc/ssl/certs", "usr/local/share/ca-certificates"]),
        entry("file", "lib/ld-musl-x86_64.so.1", Path("/lib/ld-musl-x86_64.so.1").read_bytes()),
        entry("file", "opt/bin/describe", (cli.home / "describe").read_bytes()),
        entry("file", "etc/passwd", b"app:x:70000:70000::/srv:/none\n"),
        entry("file", "etc/group", b"staff:x:50:\n"),
        *(entry("file", f"old/{name}", name.encode()) for name in ["gone", "also-gone", "kept", "to-dir", "to-link"]),
        *(
            entry("file", f"{name}/deep/old", b"old")
            for name in ["tree", "opaque", "late", "again", "to-file", "merged"]
        ),
        entry("link", "old/twin", "old/kept"),
        entry("link", "old/survivor", "old/gone"),
        entry("file", "old/setuid", b"x" * 10_000, mode=0o6750, uid=70000, gid=80000, mtime=5_000_000_000),
        entry("file", "old/capable", xattrs={"security.capability": CAP_FOWNER_AND_DAC_OVERRIDE, "user.a": "b"}),
        entry("dir", "sticky", mode=0o1777, xattrs={"user.old": "1"}),
        entry("fifo", "old/fifo", mode=0o600),
        entry("char", "old/char", devmajor=10, devminor=300),
        entry("block", "old/block", devmajor=259, devminor=1),
        entry("symlink", "relative", "old"),
        entry("symlink", "old/absolute", "/merged/deep"),
        entry("symlink", "old/climbing", "../../../merged"),
        entry("symlink", "old/dangling", "no/" * 100),
        entry("symlink", "replaced", "merged"),
    ]
    second = [
        entry("file", "old/.wh.gone"),
        entry("link", "old/.wh.also-gone", "old/.wh.gone"),
        entry("file", "old/.wh.never-there"),
        entry("file", ".wh.tree"),
        entry("file", "opaque/.wh..wh..opq"),
        entry("file", "opaque/new", b"new"),
        entry("file", "late/deep/new", b"new"),
        entry("file", "late/.wh..wh..opq"),
        entry("file", ".wh.again"),
        entry("file", "again/new", b"new"),
        entry("file", "to-file", b"was a folder"),
        entry("dir", "old/to-dir", mode=0o700),
        entry("symlink", "old/to-link", "kept"),
        entry("dir", "replaced"),
        entry("dir", "merged", mode=0o711, uid=5),
        entry("dir", "sticky", mode=0o1770, xattrs={"user.new": "2"}),
        entry("file", "relative/through", b"1"),
        entry("file", "old/absolute/through", b"2"),
        entry("file", "old/climbing/through", b"3"),
        entry("link", "across-layers", "old/kept"),
        entry("link", "link-to-symlink", "relative"),
        entry("file", "old/twin", b"its own now"),
        entry("file", "ünï cödé/" + "n" * 255, os.urandom(1 << 20)),
    ]
    return write_layout(cli.home / "layout", [first, second, [entry("file", "relative/.wh.fifo")]], CONFIG)


def tree(listing):
    """Each path's description, with the paths that share its inode."""
    lines = [line.split("\t") for line in listing.splitlines()]
    sharing = defaultdict(set)
    for path, inode, *_ in lines:
        sharing[inode].add(path)
    return {path: (text, sorted(xattrs), sharing[inode]) for path, inode, text, *xattrs in lines if path not in ADDED}


def test_the_guests_tree_equals_the_one_that_umoci_unpacks(cli, layout, registry):
    as_root = [] if os.geteuid() == 0 else ["sudo"]
    root = cli.home / "umoci"
    subprocess.run([*as_root, "umoci", "raw", "unpack", "--image", layout.removeprefix("oci:"), root], check=True)
    expected = subprocess.check_output([*as_root, cli.home / "describe", "tree", root], text=True)
    subprocess.run([*as_root, "rm", "-r", root], check=True)
    image = push(layout, f"{registry}/tree:v1", "--dest-compress-format=zstd")
    found, progress = cli("run", *SMALL, "--image", image, "-u", "0", "--", "tree", "/")
    assert "downloading layer 3 of 3 [##########]" in progress
    assert len(tree(expected)) > 45
    assert tree(found) == tree(expected)


def test_a_saved_image_runs_its_command_as_its_user_in_its_folder(cli, layout):
    copy(layout, f"docker-archive:{cli.home}/saved.tar:example.com/app:v1")
    assert cli("run", *SMALL, "--image", "saved.tar")[0] == "70000:50 /srv hello by default\n"


def test_flags_replace_what_a_layout_says(cli, layout):
    flags = ["--entrypoint", "/opt/bin/describe", "-u", "7", "-w", "/etc", "-e", "GREETING=hi"]
    assert cli("run", *SMALL, "--image", layout, *flags, "--", "own")[0] == "7:0 /etc hi own\n"


KEYTOOL = b'#!/bin/sh\necho "$1 $4" >> /imported'
COUNT_AUTHORITIES = "grep -hc -e '-BEGIN CERT' $SSL_CERT_FILE"


def test_an_image_of_red_hats_kind_keeps_its_roots_and_each_of_its_stores_gains_the_gateways(cli):
    files = [
        entry("file", "etc/os-release", b"ID=test"),
        entry("file", "etc/pki/tls/certs/ca-bundle.crt", b"-----BEGIN CERTIFICATE-----\nimage\n"),
        entry("symlink", "etc/ssl/cert.pem", "../pki/tls/certs/ca-bundle.crt"),
        entry("dir", "etc/pki/ca-trust/source/anchors"),
        entry("file", "opt/java/openjdk/bin/keytool", KEYTOOL),
        entry("file", "opt/java/openjdk/lib/security/cacerts"),
    ]
    image = write_layout(cli.home / "red", [busybox_layer(), files], {"Env": ["JAVA_HOME=/opt/java/openjdk"]})
    script = f"""{COUNT_AUTHORITIES} $GRPC_DEFAULT_SSL_ROOTS_FILE_PATH /etc/ssl/cert.pem $DENO_CERT
        ls /etc/pki/ca-trust/source/anchors /etc/chromium/policies/managed | grep -c sandboxd; cat /imported"""
    assert cli("run", *SMALL, "--image", image, "--", "sh", "-ec", script)[0].splitlines() == [
        *("2", "2", "2", "1", "2"),
        "-importcert /opt/java/openjdk/lib/security/cacerts",
    ]


@pytest.mark.full
def test_an_image_with_no_roots_gets_the_hosts(cli):
    image = write_layout(cli.home / "rootless", [busybox_layer()], {})
    assert int(cli("run", *SMALL, "--image", image, "--", "sh", "-c", COUNT_AUTHORITIES)[0]) > 50


def test_a_pull_without_the_login_is_refused(cli, layout, registry):
    image = push(layout, f"{registry}/private:v1", "--format=v2s2")
    assert "docker login" in cli("template", "build", "private", "--image", image, code=125, DOCKER_CONFIG="/none")[1]
    assert cli("template", "build", "Private", "--image", image)[0] == "private\n"
    assert "downloading" not in cli("template", "build", "private", "--image", image, "--pull")[1]


def test_a_killed_pull_leaves_nothing_that_the_next_one_trips_on(cli, tmp_path):
    layout = Path(write_layout(tmp_path, [[entry("file", "a", os.urandom(99_999))]], {}).split(":")[1])
    stalled = threading.Event()
    blobs = sorted((layout / "blobs/sha256").iterdir(), key=lambda blob: blob.stat().st_size)
    manifest = next(blob for blob in blobs if b"schemaVersion" in blob.read_bytes())

    def serve(listener, held):
        while True:
            connection, _ = listener.accept()
            request = connection.recv(4096)
            name = request.split()[1].split(b":")[-1].decode() if request.startswith(b"GET") else ""
            body = (manifest if "manifests" in name or not name else layout / "blobs/sha256" / name).read_bytes()
            answer = b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
            is_cut = name == blobs[-1].name and not stalled.is_set()
            connection.sendall(answer[:5000] if is_cut else answer)
            held.append(connection)
            if is_cut:
                stalled.set()

    listener = socket.create_server(("127.0.0.1", 0))
    threading.Thread(target=serve, args=(listener, []), daemon=True).start()
    build = ["template", "build", "cut", "--image", f"127.0.0.1:{listener.getsockname()[1]}/cut"]
    with cli.start(*build) as process:
        eventually(stalled.is_set, "the download to stall")
        process.kill()
    assert "cut" not in cli("template", "ls")[0]
    cli(*build)
    assert "cut" in cli("template", "ls")[0]
    assert not list(cli.cache.glob("images/*.work"))


DOCKERFILE = """\ufeffARG IMAGE
FROM $IMAGE
ARG WORD=unset
ENV PATH=/app/bin:$PATH NOTE="a $WORD"
WORKDIR /app
COPY --chown=taken . .
COPY --chmod=700 bin/*.sh deep/ optional* /copied/
COPY linked renamed
RUN cat /proc/sys/kernel/random/uuid > first; echo "said $WORD"; sleep 9999 &
USER taken
RUN echo LAST > /tmp/last
CMD ["hello.sh"]
"""
REPORT = "hello.sh; cat /tmp/last /tmp/served; pidof sleep | wc -w; stat -c '%n %U %a' /app/* /copied/*; hostname -i"


@pytest.mark.full
def test_a_dockerfile_builds_and_a_change_to_its_last_step_reruns_only_that(cli):
    image = write_layout(cli.home / "busybox", [busybox_layer()], {})
    folder = cli.home / "context"
    files = {"bin/hello.sh": '#!/bin/sh\necho "$NOTE $(id -un) $PWD"', "deep/x": "", "no.log": ""}
    for name, text in {**files, ".dockerignore": "*.log\r\nDockerfile\r\n"}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    (folder / "linked").symlink_to("bin/hello.sh")

    def build(last, code=0):
        (folder / "Dockerfile").write_text(DOCKERFILE.replace("echo LAST", last), newline="\r\n")
        servers = ["--start", "echo up > /tmp/served; exec sleep 9999", "--ready", "test -s /tmp/served"]
        arguments = ["--build-arg", f"IMAGE={image}", "--build-arg", "WORD=word"]
        return cli("template", "build", "app", folder, *SMALL, *servers, *arguments, code=code)[1]

    log = build("echo 'no luck' >&2; exit 3; :", code=125)
    assert "said word" in log
    assert "exited with 3\n  no luck" in log
    assert "app" not in cli("template", "ls")[0]
    log = build("echo two")
    assert (log.count("(cached)"), "said word" in log) == (7, False), log
    cli("template", "export", "App", "app.template")
    cli("template", "rm", "app")
    cli("template", "prune")
    (cli.home / "cut.template").write_bytes((cli.home / "app.template").read_bytes()[:-9])
    assert "ends too soon" in cli("template", "import", "cut.template", code=125)[1]
    assert "app" not in cli("template", "ls")[0]
    assert cli("template", "import", "app.template")[0] == "app\n"
    cli("template", "prune")
    assert cli("run", "--template", "app", "--", "sh", "-c", REPORT)[0].splitlines() == [
        *("a word taken /app", "two", "up", "1"),
        *(
            "/app/bin taken 755",
            "/app/deep taken 755",
            "/app/first root 644",
            "/app/linked taken 777",
            "/app/renamed root 755",
        ),
        *("/copied/hello.sh root 700", "/copied/x root 700", "127.0.1.1"),
    ]
    cli("template", "rm", "APP")
    assert "no template" in cli("run", "--template", "app", code=125)[1]


def test_base_is_made_from_an_image_when_one_is_named(cli):
    """No package source can be reached from here, so the image's apt-get only notes what it was asked."""
    tools = [
        entry("file", "bin/apt-get", b'#!/bin/sh\necho "$@" >> /asked'),
        entry("file", "bin/useradd", b"#!/bin/sh\necho user:x:1001:1001::/tmp:/bin/sh >> /etc/passwd"),
        entry("file", "bin/locale-gen", b"#!/bin/sh"),
        *(entry("dir", name) for name in ["etc/sudoers.d", "usr/local"]),
    ]
    image = write_layout(cli.home / "not-debian", [busybox_layer(), tools], {})
    # With a cache on the host's own disk, as the emulated host's shared files do not show their holes.
    script = 'own=$(mktemp -d); ln -s "$SANDBOXD_CACHE_DIR/kernel" "$own"; SANDBOXD_CACHE_DIR=$own "$@"; rm -r "$own"'
    report = "id -un; cat /asked; ls /etc/sudoers.d"
    run = ["sh", "-ec", script, "sh", "sandboxd", "run", *SMALL, "--", "sh", "-c", report]
    emulate = ["--emulated"] if cli.variables.get("SANDBOXD_ACCEL") == "emulated" else []
    command = ["emulated-host", *emulate, "--", *run]
    variables = {**cli.variables, "SANDBOXD_BASE_IMAGE": image}
    user, _, install, sudoer = subprocess.check_output(command, env=variables, cwd="/", **cli.account).splitlines()
    assert (user, sudoer) == (b"user", b"user")
    assert b" python3-pip " in install
