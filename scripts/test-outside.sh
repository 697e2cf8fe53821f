#!/usr/bin/env bash
# The tests that start outside any KVM host: the way there, and with --full an installed sandboxd.
set -euo pipefail
root=$PWD

check() {
    local name=$1 expected=$2
    shift 2
    local actual
    actual=$("$@" </dev/null) || true
    if [[ $actual != "$expected" ]]; then
        echo "test $name ... FAILED: expected '$expected', got '$actual'"
        exit 1
    fi
    echo "test $name ... ok"
}

check dev_run_prints_42 42 ./dev run -- python3 -c 'print(6*7)'
# shellcheck disable=SC2016 # For the inner shell.
check dev_host_has_sandboxd_and_passes_on_the_exit_code 7 \
    sh -c './dev host -- sandboxd run --accel kvm -- sh -c "exit 7"; echo $?'

if [[ -n ${SANDBOXD_TEST_FULL:-} ]]; then
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    cd "$work"
    cargo install --quiet --root . --git "file://$root" sandboxd
    check an_installed_sandboxd_prints_42 42 bin/sandboxd run -- python3 -c 'print(6*7)'
fi
