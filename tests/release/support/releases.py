"""The releases that today's build must stay compatible with, and how to build them from git history."""

import fcntl
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from support import REPOSITORY, TARGET

# A new release is one more commit here.
RELEASES = ["4dd180b"]
PROGRAMS = ["egressd", "emulated-host", "sandboxd"]


@dataclass(frozen=True)
class Release:
    source: Path
    programs: Path


def provide(commit: str) -> Release:
    """Puts the release's source and programs under releases/COMMIT of the target directory, unless they are there."""
    folder = TARGET / "releases" / commit
    release = Release(source=folder / "source", programs=folder / "bin")
    if not release.programs.exists():
        # A build that was cut short leaves the other folders.
        shutil.rmtree(folder, ignore_errors=True)
        extract(commit, release.source)
        build(release, folder / "target")
    return release


def extract(commit: str, source: Path) -> None:
    archive = subprocess.run(["git", "archive", commit], cwd=REPOSITORY, stdout=subprocess.PIPE)
    if archive.returncode != 0:
        message = f"cannot read release {commit} from git history; in a shallow clone, run `git fetch --unshallow`"
        pytest.fail(message, pytrace=False)
    source.mkdir(parents=True)
    subprocess.run(["tar", "--extract"], cwd=source, input=archive.stdout, check=True)


def build(release: Release, target: Path) -> None:
    """The release gets a target directory of its own, so that its programs never replace today's."""

    def cargo(subcommand: str, *arguments: str) -> None:
        options = ["--locked", "--release", "--workspace", "--target-dir", str(target)]
        subprocess.run(["cargo", subcommand, *options, *arguments], cwd=release.source, check=True)

    copy_compiled_libraries(TARGET, target)
    # Cargo knows a workspace's crate by its relative path, and judges its sources by their times. So the copy of
    # one of today's crates could pass for the release's.
    cargo("clean")
    cargo("build", "--bins")
    finished = target / "finished"
    finished.mkdir()
    for name in PROGRAMS:
        (target / "release" / name).rename(finished / name)
    finished.rename(release.programs)
    shutil.rmtree(target)


def copy_compiled_libraries(from_target: Path, to_target: Path) -> None:
    """Cargo reuses each dependency whose version, features and profile are the same, and compiles the others.

    These are copies, as hard links would let cargo write to today's files.
    """
    source = from_target / "release"
    destination = to_target / "release"
    with (source / ".cargo-lock").open("a") as lock:
        # Cargo holds this lock while it builds.
        fcntl.flock(lock, fcntl.LOCK_EX)
        for folder in [".fingerprint", "build"]:
            # A `target` in there is a build script's own build of the guest's agent.
            shutil.copytree(
                source / folder, destination / folder, symlinks=True, ignore=shutil.ignore_patterns("target")
            )
        (destination / "deps").mkdir()
        for file in (source / "deps").iterdir():
            if file.suffix in {".d", ".rlib", ".rmeta", ".so"}:
                shutil.copy2(file, destination / "deps")
    # `cargo clean` looks for this mark of a target directory.
    (to_target / "CACHEDIR.TAG").write_text("Signature: 8a477f597d28d172789f06886806bc55\n")
