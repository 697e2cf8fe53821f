"""Makes a package of a release's embedding example that depends on today's crates."""

import json
import shutil
import subprocess
from pathlib import Path

from support import REPOSITORY, Json
from support.releases import Release

EXAMPLE = "embed"


def packages(manifest: Path) -> dict[str, Json]:
    """The members of the manifest's workspace, by name. Cargo fills in what they inherit from the workspace."""
    command = ["cargo", "metadata", "--no-deps", "--format-version=1", f"--manifest-path={manifest}"]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return {package["name"]: package for package in json.loads(output)["packages"]}


def write_package(release: Release, folder: Path) -> None:
    """The example's source, features and versions stay. Only the paths of sandboxd's crates change."""
    original = release.source / "examples" / EXAMPLE
    example = packages(original / "Cargo.toml")[EXAMPLE]
    todays_crates = packages(REPOSITORY / "Cargo.toml")

    lines = ["[workspace]", "[package]", f'name = "{EXAMPLE}-of-a-release"', f'edition = "{example["edition"]}"']
    # As in today's workspace, so that cargo reuses what it has checked there.
    lines += ["[profile.dev]", "debug = false"]
    for dependency in example["dependencies"]:
        name = dependency["name"]
        lines.append(f"[dependencies.{name}]")
        if "path" in dependency:
            lines.append(f"path = {json.dumps(str(Path(todays_crates[name]['manifest_path']).parent))}")
        else:
            lines.append(f"version = {json.dumps(dependency['req'])}")
        lines.append(f"default-features = {json.dumps(dependency['uses_default_features'])}")
        lines.append(f"features = {json.dumps(dependency['features'])}")

    shutil.copytree(original / "src", folder / "src", copy_function=shutil.copy)
    shutil.copy(REPOSITORY / "Cargo.lock", folder)
    (folder / "Cargo.toml").write_text("\n".join(lines) + "\n")
