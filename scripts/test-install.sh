#!/usr/bin/env bash
# Installs the last commit with `cargo install`, and runs a command with the result.
set -euo pipefail
root=$PWD
# shellcheck source=scripts/check.sh
. scripts/check.sh

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
# `cargo install` would move sandboxd out of the usual target directory, from under the other stages.
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")/install
# Cargo would take our crates of an earlier commit for fresh.
cargo clean --quiet --release --workspace --target-dir "$target"
cd "$work"
# It compiles every dependency again, which is much quicker without optimisation.
CARGO_PROFILE_RELEASE_OPT_LEVEL=0 cargo install --quiet --jobs "$((($(nproc) + 1) / 2))" --target-dir "$target" \
    --root . --git "file://$root" sandboxd
check an_installed_sandboxd_prints_42 42 bin/sandboxd run --memory 128 -- python3 -c 'print(6*7)'
