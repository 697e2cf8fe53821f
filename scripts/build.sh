# shellcheck shell=bash disable=SC2034,SC2154 # The caller sets $root, and uses PROGRAMS.
# Builds the programs and the templates, and runs the Rust tests.
#
# Every cargo command selects the whole workspace. A narrower one would give the dependencies other features, and so
# compile them again.

CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-$root/target}")
export CARGO_TARGET_DIR
export PATH=$CARGO_TARGET_DIR/release:$PATH
PROGRAMS=(sandboxd egressd emulated-host)
# shellcheck source=scripts/packages.sh
. "$root/scripts/packages.sh"

# build_programs NAME...
build_programs() {
    install_packages "${RUN_PACKAGES[@]}"
    local options=("${@/#/--bin=}")
    [[ -t 2 ]] || options+=(--quiet)
    cargo build --locked --release --workspace --manifest-path "$root/Cargo.toml" "${options[@]}" </dev/null
}

# cargo_for_tests SUBCOMMAND ARGS...
cargo_for_tests() {
    RUSTC_WRAPPER=${RUSTC_WRAPPER:-$root/scripts/rustc-for-tests.sh} cargo "$1" --locked --release --workspace "${@:2}"
}

build_programs_and_tests() {
    cargo_for_tests build --bins --tests
}

# build_templates NAME...: the tests' emulated hosts have no network, so templates are built before it starts.
build_templates() {
    printf '%s\n' "$@" | xargs --max-procs=0 --max-args=1 sandboxd prepare >/dev/null
}

# Prints cargo's option for running test programs on a KVM host, with these options of emulated-host.
# If HOST_TIME_LIMIT is set, a program that takes longer is ended.
on_host() {
    local limit=(--verbose --foreground --kill-after=1m "${HOST_TIME_LIMIT:-0}")
    printf -- '--config=target."cfg(unix)".runner=["timeout"'
    printf ', "%s"' "${limit[@]}" emulated-host "$@" --
    printf ']'
}

# Runs every test program but `guest`. The arguments go to each of them.
run_native_tests() {
    cargo_for_tests test --no-fail-fast --tests --exclude guest-tests -- ${SANDBOXD_TEST_FULL:+--include-ignored} "$@"
}

# Runs tests/guest on a KVM host, with these arguments. HOST_KERNEL names a package for the emulated host's kernel.
run_guest_tests() {
    local scratch status=0 host=(--memory 8192 --swap 512)
    [[ -z ${HOST_KERNEL:-} ]] || host+=(--kernel "$HOST_KERNEL")
    # For the files that the tests share, which no single test can remove.
    scratch=$(mktemp -d)
    # Some tests run a program as another account.
    chmod 711 "$scratch"
    TMPDIR=$scratch cargo_for_tests test "$(on_host "${host[@]}")" --test guest -- \
        ${SANDBOXD_TEST_FULL:+--include-ignored} "$@" || status=$?
    rm -rf "$scratch"
    return "$status"
}
