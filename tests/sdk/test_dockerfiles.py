"""Dockerfiles of several stages give the same files, owners and modes as Debian's buildah does."""

import hashlib
import lzma
import os
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

from harness import TESTS
from harness.caches import PYTHON
from harness.cli import own_cli
from harness.images import busybox_layer, entry, write_layout
from harness.site import GATEWAY, serving

DOCKERFILE = """ARG IMAGE
FROM $IMAGE AS base
ENV WORD=inherited
WORKDIR /src

FROM base AS unused
RUN false

FROM base AS build
ARG TARGETARCH
ADD vendor.tgz vendor
ADD more.tar.xz more.tar.bz2 vendor/
RUN mkdir -p out/private out/bin && echo $WORD $TARGETARCH >out/a.txt && echo b >out/b.txt && ln out/a.txt out/twin \\
 && ln -s a.txt out/link && touch out/private/key && chmod 700 out/private && chown -R 1000:50 out/private out/b.txt \\
 && cp /bin/busybox out/bin/tool && chmod 4755 out/bin/tool

FROM scratch
COPY --chmod=755 describe /describe
ADD words.xz /
COPY --from=build /src/out /app
COPY --from=build /src/out/*.txt /texts/
COPY --from=build /s*/out/twi? /src/out/lin? /matched/
COPY --from=2 --chown=7:8 /src/vendor/ /vendor/
COPY --from=build /src/vendor /kept
"""
HERE_DOCUMENTS = """FROM $IMAGE AS unused
FROM $IMAGE AS made
ARG WORD=word
RUN cat <<END >/conf && cat <<-'END' >>/conf
a=$WORD
END
\tb=$WORD
\tEND
RUN <<END
#!/bin/awk -f
BEGIN { print "awk" >>"/conf" }
END
COPY <<named /
c=$WORD
named
RUN --mount=type=cache,from=$IMAGE,source=/etc,target=seeded \\
    mv /etc/ssl/certs /etc/real && ln -s ../real /etc/ssl/certs && cat seeded/group >>/named
FROM scratch AS whole
COPY --from=made / /
FROM absent
"""
MOUNTS = """FROM $IMAGE
WORKDIR /src
RUN --mount=target=. --mount=type=tmpfs,dst=scratch --mount=type=cache,target=/var/cache/tool,uid=1000 \\
    --mount=type=secret,id=file --mount=type=secret,id=variable,env=TOKEN --mount=type=secret,id=absent \\
    touch scratch/a && ! touch b && cat /run/secrets/* | wc -c >/report && echo ${#TOKEN} $0 $(cat note) >>/report \\
    && echo kept >/var/cache/tool/entry && stat -c %u /var/cache/tool >>/report
RUN --mount=type=cache,target=/cache,id=/var/cache/tool,uid=1000 --mount=from=$IMAGE,src=/etc/group,dst=/group \\
    cat /cache/entry /group >>/report
COPY --chmod=u+x,go= note /
"""
DOWNLOADS = """FROM $IMAGE
ARG SITE
ARG CHECKSUM
ENV NAME=a%20file.txt
ADD --checksum=$CHECKSUM https://$SITE/$NAME /downloads/
ADD https://$SITE/repo.git#v1:docs /docs
"""
REPOSITORY = """
git init -q work; mkdir work/docs; echo cloned >work/docs/note; git -C work add .
git -C work -c user.name=test -c user.email=test@example.com commit -qm first; git -C work tag v1
git clone -q --bare work site/repo.git; git -C site/repo.git update-server-info
"""
NODE_AND_PYTHON = """ARG IMAGE
FROM $IMAGE AS frontend
WORKDIR /build
COPY package*.json build.js ./
RUN --mount=type=cache,target=/root/.npm node build.js

FROM $IMAGE AS environment
ENV PYTHONDONTWRITEBYTECODE=1
RUN python3 -m venv --without-pip /opt/venv
ENV PATH=/opt/venv/bin:$PATH
RUN --mount=type=bind,source=library.py,target=/tmp/library.py \\
    cp /tmp/library.py "$(python -c 'import site; print(site.getsitepackages()[0])')"

FROM $IMAGE
COPY --from=environment /opt/venv /opt/venv
WORKDIR /opt/app
COPY --from=frontend --chown=taken:0 /build/dist ./dist
COPY --from=frontend /build/node_modules ./node_modules
COPY --from=frontend /build/package.json .
COPY --chmod=755 describe /
USER taken
"""
BUILD_JS = """const fs = require("fs");
for (const dir of ["dist/assets", "node_modules/.bin", "node_modules/tool"]) fs.mkdirSync(dir, {recursive: true});
fs.writeFileSync("dist/assets/app.js", require("./package.json").name);
fs.writeFileSync("node_modules/tool/cli.js", "", {mode: 0o755});
fs.symlinkSync("../tool/cli.js", "node_modules/.bin/tool");
"""
# What a runtime adds.
RUNTIME = ("./dev", "./etc", "./proc", "./sys", "./usr")


@pytest.fixture(scope="module", autouse=True)
def server():
    """These tests need no daemon."""


@pytest.fixture(scope="module")
def cli():
    with own_cli("base") as cli:
        yield cli


@pytest.fixture(scope="module")
def image(cli):
    return write_layout(cli.home / "busybox", [busybox_layer()], {"Env": ["PATH=/bin"]})


def without_times(listing):
    """Each path's description, but for its inode's number and its time."""
    lines = [line.split("\t") for line in listing.splitlines()]
    # The top is buildah's own folder.
    lines = [line for line in lines if line[0] != "." and not line[0].startswith(RUNTIME)]
    return {path: re.sub(r"time=\d+", "", text) for path, _, text, *_ in lines}


def new_context(cli, name, dockerfile):
    folder = cli.home / name
    folder.mkdir()
    (folder / "Dockerfile").write_text(dockerfile)
    subprocess.run(["musl-gcc", "-static", TESTS / "programs/describe.c", "-o", folder / "describe"], check=True)
    return folder


def assert_builds_as_with_buildah(cli, folder, image, top, memory):
    """Compares the files below `top`."""
    as_root = [] if os.geteuid() == 0 else ["sudo"]
    state = cli.home / "buildah"
    buildah = [*as_root, "buildah", "--root", state / "root", "--runroot", state / "run", "--storage-driver", "vfs"]
    built = state / "built"
    options = ["--isolation", "chroot", "--build-arg", f"IMAGE={image}", "--output", built]
    try:
        subprocess.run([*buildah, "build", "--quiet", *options, folder], check=True)
        expected = subprocess.check_output([*as_root, folder / "describe", "tree", f"{built}{top}"], text=True)
    finally:
        subprocess.run([*as_root, "rm", "-rf", state], check=True)

    cli("template", "build", folder.name, folder, "--memory", memory, "--build-arg", f"IMAGE={image}")
    found, _ = cli("run", "--template", folder.name, "--", "/describe", "tree", top)
    assert len(without_times(expected)) > 15
    assert without_times(found) == without_times(expected)


def test_a_program_and_its_files_reach_scratch_as_with_buildah(cli, image):
    folder = new_context(cli, "tiny", DOCKERFILE)
    for compression in ("xz", "bz2"):
        with tarfile.open(folder / f"more.tar.{compression}", f"w:{compression}") as archive:
            archive.addfile(*entry("file", compression, b"unpacked"))
    (folder / "words.xz").write_bytes(lzma.compress(b"words"))
    with tarfile.open(folder / "vendor.tgz", "w:gz") as archive:
        archive.addfile(*entry("dir", "library", uid=3, gid=4, mode=0o750))
        archive.addfile(*entry("file", "library/code", b"code", uid=3, gid=4, mode=0o640))
        archive.addfile(*entry("symlink", "current", "library"))
    assert_builds_as_with_buildah(cli, folder, image, "/", "128")


def runtimes_layer():
    """This machine's Node and Python."""
    node = Path(shutil.which("node")).resolve()
    listing = subprocess.check_output(["ldd", node, PYTHON], text=True)
    library = Path("/usr/lib") / PYTHON.name
    paths = {*map(Path, re.findall(r"/[^\s:]+", listing)), *library.rglob("*.py"), *library.rglob("*.so")}
    paths |= set(library.glob("venv/scripts/*/*"))
    return [
        *(entry("file", os.path.normpath(path)[1:], path.read_bytes()) for path in sorted(paths) if path.is_file()),
        entry("symlink", "bin/node", str(node)),
        entry("symlink", "usr/bin/python3", PYTHON.name),
    ]


@pytest.mark.full
@pytest.mark.timeout(1200)
def test_a_node_build_and_a_virtual_environment_reach_a_runtime_stage_as_with_buildah(cli):
    image = write_layout(cli.home / "runtimes", [busybox_layer(), runtimes_layer()], {"Env": ["PATH=/usr/bin:/bin"]})
    folder = new_context(cli, "app", NODE_AND_PYTHON)
    for name, text in {"package.json": '{"name": "app"}', "build.js": BUILD_JS, "library.py": "answer = 42"}.items():
        (folder / name).write_text(text)
    assert_builds_as_with_buildah(cli, folder, image, "/opt", "256")


def test_mounts_last_for_their_step_and_no_secret_reaches_a_layer(cli):
    image = write_layout(cli.home / "ash", [busybox_layer()], {"Env": ["PATH=/bin"], "Shell": ["/bin/ash", "-c"]})
    folder = new_context(cli, "mounts", MOUNTS.replace("$IMAGE", image))
    (folder / "note").write_text("bound")
    (cli.home / "secret").write_text("file-5f1c9a")
    secrets = ["--secret", "id=file,src=secret", "--secret", "id=variable,env=VALUE"]
    cli("template", "build", "mounts", folder, "--memory", "128", *secrets, VALUE="variable-5f1c9a")

    report = "cat /report; stat -c %a /note; ls -A /src; ls -A / | grep -E 'run|var|cache|group|build' || :"
    assert cli("run", "--template", "mounts", "--", "sh", "-ec", report)[0].splitlines() == [
        *("11", "15 /bin/ash bound", "1000", "kept", "root:x:0:", "700")
    ]
    stored = [path for path in cli.cache.glob("steps/**/*") if path.is_file() and not path.name.endswith("-image")]
    assert any(b"15 /bin/ash bound" in path.read_bytes() for path in stored)
    assert not any(b"5f1c9a" in path.read_bytes() for path in stored)


@pytest.mark.full
def test_add_downloads_files_and_repositories_under_the_builds_rules(cli, image):
    folder = new_context(cli, "downloads", DOWNLOADS.replace("$IMAGE", image))
    cli.shell(REPOSITORY + "echo fetched >'site/a file.txt'")
    checksum = "sha256:" + hashlib.sha256(b"fetched\n").hexdigest()
    with serving(cli.home) as site:
        build = ["template", "build", "downloads", folder, "--memory", "128", *GATEWAY, "--build-arg", f"SITE={site}"]
        assert "no rule allows it" in cli(*build, code=125)[1]
        build += ["--allow", site]
        assert f"has the checksum {checksum}" in cli(*build, "--build-arg", "CHECKSUM=sha256:0", code=125)[1]
        cli(*build, "--build-arg", f"CHECKSUM={checksum}")
    report = "stat -c '%n %a' /downloads/* /docs/*; cat /downloads/* /docs/note"
    assert cli("run", "--template", "downloads", "--", "sh", "-ec", report)[0].splitlines() == [
        *("/downloads/a file.txt 600", "/docs/note 644", "fetched", "cloned")
    ]


@pytest.mark.full
def test_here_documents_a_target_and_a_copy_of_a_whole_stage_build_and_are_cached(cli, image):
    (cli.home / "Dockerfile").write_text(HERE_DOCUMENTS.replace("$IMAGE", image))
    build = ["template", "build", "whole", "--memory", "128", "--target", "Whole"]
    cli(*build)
    assert cli(*build)[1].count("(cached)") == 5
    report = "cat /conf /named; readlink /etc/ssl/certs"
    assert cli("run", "--template", "whole", "--", "sh", "-c", report)[0].split() == [
        *("a=word", "b=$WORD", "awk", "c=word", "root:x:0:", "../real")
    ]
