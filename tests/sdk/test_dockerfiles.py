"""Dockerfiles of several stages give the same files, owners and modes as Debian's buildah does."""

import lzma
import os
import re
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest

from harness import TESTS
from harness.cli import Cli
from harness.images import busybox_layer, entry, write_layout

DOCKERFILE = """ARG IMAGE
FROM $IMAGE AS base
ENV WORD=inherited
WORKDIR /src

FROM base AS unused
RUN false

FROM base AS build
ARG TARGETARCH
ADD vendor.tgz vendor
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
FROM scratch AS whole
COPY --from=made / /
FROM absent
"""
# What a runtime adds.
RUNTIME = ("./dev", "./etc", "./proc", "./sys", "./usr")


@pytest.fixture(scope="module", autouse=True)
def server():
    """These tests need no daemon."""


@pytest.fixture(scope="module")
def cli():
    with tempfile.TemporaryDirectory() as home:
        yield Cli(Path(home), "example.com")


@pytest.fixture(scope="module")
def image(cli):
    return write_layout(cli.home / "busybox", [busybox_layer()], {"Env": ["PATH=/bin"]})


def without_times(listing):
    """Each path's description, but for its inode's number and its time."""
    lines = [line.split("\t") for line in listing.splitlines()]
    return {path: re.sub(r"time=\d+", "", text) for path, _, text, *_ in lines if not path.startswith(RUNTIME)}


def test_a_program_and_its_files_reach_scratch_as_with_buildah(cli, image):
    folder = cli.home / "context"
    folder.mkdir()
    (folder / "Dockerfile").write_text(DOCKERFILE)
    subprocess.run(["musl-gcc", "-static", TESTS / "programs/describe.c", "-o", folder / "describe"], check=True)
    (folder / "words.xz").write_bytes(lzma.compress(b"words"))
    with tarfile.open(folder / "vendor.tgz", "w:gz") as archive:
        archive.addfile(*entry("dir", "library", uid=3, gid=4, mode=0o750))
        archive.addfile(*entry("file", "library/code", b"code", uid=3, gid=4, mode=0o640))
        archive.addfile(*entry("symlink", "current", "library"))

    as_root = [] if os.geteuid() == 0 else ["sudo"]
    state = cli.home / "buildah"
    buildah = [*as_root, "buildah", "--root", state / "root", "--runroot", state / "run", "--storage-driver", "vfs"]
    built = state / "built"
    options = ["--isolation", "chroot", "--build-arg", f"IMAGE={image}", "--output", built]
    try:
        subprocess.run([*buildah, "build", "--quiet", *options, folder], check=True)
        expected = subprocess.check_output([*as_root, folder / "describe", "tree", built], text=True)
    finally:
        subprocess.run([*as_root, "rm", "-rf", state], check=True)

    build = ["template", "build", "tiny", folder, "--memory", "128", "--build-arg", f"IMAGE={image}"]
    cli(*build)
    found, _ = cli("run", "--template", "tiny", "--", "/describe", "tree", "/")
    assert len(without_times(expected)) > 15
    assert without_times(found) == without_times(expected)


@pytest.mark.full
def test_here_documents_a_target_and_a_copy_of_a_whole_stage_build_and_are_cached(cli, image):
    (cli.home / "Dockerfile").write_text(HERE_DOCUMENTS.replace("$IMAGE", image))
    build = ["template", "build", "whole", "--memory", "128", "--target", "Whole"]
    cli(*build)
    assert cli(*build)[1].count("(cached)") == 4
    assert cli("run", "--template", "whole", "--", "cat", "/conf", "/named")[0] == "a=word\nb=$WORD\nawk\nc=word\n"
