#!/usr/bin/env bash
# test-embedder.sh [--compare]: makes a project outside the checkout that depends on the last commit's git URL, with
# default features off, and checks its dependencies. A full run also builds the project from nothing, and runs it on a
# KVM host. --compare then builds it with the default features too, for the time that this takes.
set -euo pipefail
root=$PWD
# shellcheck source=scripts/check.sh
. scripts/check.sh

ONLY_FOR_THE_PROGRAM=(axum clap kube object_store rmcp rusqlite)
commit=$(git rev-parse HEAD)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# make_project DIR DEFAULT_FEATURES
make_project() {
    mkdir -p "$1/src"
    git show "$commit:tests/outside/main.rs" >"$1/src/main.rs"
    # So that a new release of a dependency cannot change the result.
    git show "$commit:Cargo.lock" >"$1/Cargo.lock"
    cat >"$1/Cargo.toml" <<END
[workspace]

[package]
name = "outside"
edition = "2024"

[dependencies]
sandboxd = { git = "file://$root", rev = "$commit", default-features = $2 }
tokio = { version = "1", features = ["macros", "rt"] }

[profile.dev]
debug = false
END
    cargo tree --quiet --manifest-path "$1/Cargo.toml" --edges normal,build --prefix none |
        cut -d ' ' -f 1,2 | sort -u | sed '/^outside /d' >"$1/crates"
}

# unwanted_crates DIR: prints, on one line, those that the project depends on.
unwanted_crates() {
    local name found=()
    for name in "${ONLY_FOR_THE_PROGRAM[@]}"; do
        if grep -q "^$name " "$1/crates"; then
            found+=("$name")
        fi
    done
    echo "${found[*]}"
}

# build DIR
build() {
    cargo fetch --quiet --manifest-path "$1/Cargo.toml" --target x86_64-unknown-linux-gnu
    local TIMEFORMAT="${1##*/}: a first debug build took %0R s of wall time, and %0U + %0S s of user and system CPU time"
    time cargo build --quiet --manifest-path "$1/Cargo.toml" --target-dir "$1/target"
}

make_project "$work/library" false
make_project "$work/default" true
check the_library_alone_depends_on_nothing_of_the_programs '' unwanted_crates "$work/library"
check the_default_features_still_have_the_program "${ONLY_FOR_THE_PROGRAM[*]}" unwanted_crates "$work/default"
echo "library: $(wc -l <"$work/library/crates") crates; default: $(wc -l <"$work/default/crates") crates"

[[ -n ${SANDBOXD_TEST_FULL:-} ]] || exit 0
build "$work/library"
check an_outside_project_reads_a_file_back_from_a_fork 'from the parent' \
    emulated-host -- "$work/library/target/debug/outside"
[[ ${1:-} != --compare ]] || build "$work/default"
