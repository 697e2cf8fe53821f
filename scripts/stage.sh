#!/usr/bin/env bash
# stage.sh NAME: runs one stage of `./dev test`, and notes its time. Each line of its output starts with NAME.
set -euo pipefail

root=$(dirname "$(dirname "$(realpath "$0")")")
cd "$root"
# shellcheck source=scripts/build.sh
. scripts/build.sh
# shellcheck source=scripts/tools.sh
. scripts/tools.sh

# The files of tests/sdk that have a stage, and so a server, of their own.
IMAGE_TESTS=(test_docs.py test_folders.py test_images.py test_templates.py)
TOOL_TESTS=(test_docker.py test_dockerfiles.py test_ways_out.py)
# One test at a time on a small machine, where another stage has the other core. A failure is printed at once, as a
# run that meets its time limit has no summary.
GUEST_OPTIONS=(--test-threads=$((($(nproc) + 3) / 4)) --nocapture)

# list_features EDGES: prints each package with the features that it is built with.
list_features() {
    cargo tree --locked --workspace --edges "$1" --prefix none --format '{p} {f}' | sed 's/ (\*)$//' | sort -u
}

# If tests gave a dependency more features, all that uses it would be compiled twice, and `./dev run` in one stage
# would replace the programs that another stage is running.
check_that_tests_add_no_features() {
    local for_programs for_tests changed
    for_programs=$(list_features normal,build)
    for_tests=$(list_features normal,build,dev)
    changed=$(comm -23 <(echo "$for_programs") <(echo "$for_tests"))
    if [[ -n $changed ]]; then
        printf 'A dev-dependency adds features to these; name those in Cargo.toml too:\n%s\n' "$changed"
        return 1
    fi
}

lint() {
    cargo fmt --all --check
    git ls-files -z '*.sh' deploy/package/{postinst,postrm} dev .ci/run | xargs -0 shellcheck --external-sources
    provide deny 0.19.0 from_conda_forge cargo-deny=0.19.0
    "$environments/deny/bin/cargo-deny" --locked --log-level error check licenses bans sources
    check_that_tests_add_no_features
    cargo clippy --locked --workspace --all-targets -- -D warnings
    # The library alone, and with it `egressd` and `vmm` with no feature.
    cargo clippy --locked -p sandboxd --no-default-features --all-targets -- -D warnings
}

test_frameworks() {
    scripts/framework-tools.sh
    # In a full run the server would take its own snapshot of the interpreter, which the stage `sdk` tests already.
    SANDBOXD_TEST_FULL='' scripts/test-sdk.sh frameworks -m full
}

# on_old_kernel ARGS...: runs tests/guest on Linux 6.1, which Debian 12 and Amazon Linux 2023 have.
on_old_kernel() {
    local release
    export HOST_KERNEL=linux-image-amd64
    release=$(emulated-host --kernel "$HOST_KERNEL" -- uname -r)
    if [[ $release != 6.1.* ]]; then
        echo "$HOST_KERNEL is Linux $release here; this stage needs Debian 12's sources, which have 6.1"
        return 1
    fi
    run_guest_tests "${GUEST_OPTIONS[@]}" "$@"
}

# Every test runs there. Only those of snapshots' memory take their long forms, as 6.1 cannot track writes.
test_old_kernel() {
    on_old_kernel memory::
    unset SANDBOXD_TEST_FULL
    on_old_kernel --include-ignored --skip memory:: --skip daemon::
}

test_daemon_on_old_kernel() {
    unset SANDBOXD_TEST_FULL
    on_old_kernel --include-ignored daemon::
}

run_stage() {
    case $1 in
        build) build_programs_and_tests ;;
        lint) lint ;;
        lint-sdk) scripts/lint-sdk.sh ;;
        templates) build_templates base code-interpreter-v1 docker ${SANDBOXD_TEST_FULL:+code-interpreter-full} ;;
        native) run_native_tests --test-threads="$(nproc)" ;;
        doc) cargo test --locked --release --workspace --no-fail-fast --doc ;;
        guest) run_guest_tests "${GUEST_OPTIONS[@]}" --skip daemon:: ;;
        daemon) run_guest_tests "${GUEST_OPTIONS[@]}" daemon:: ;;
        old-kernel) test_old_kernel ;;
        old-daemon) test_daemon_on_old_kernel ;;
        sdk) scripts/test-sdk.sh --ignore={cluster,console,frameworks,test_interpreter_full.py} "${IMAGE_TESTS[@]/#/--ignore=}" "${TOOL_TESTS[@]/#/--ignore=}" ;;
        tools) scripts/test-sdk.sh "${TOOL_TESTS[@]}" ;;
        images) scripts/test-sdk.sh "${IMAGE_TESTS[@]}" ;;
        cluster) scripts/test-sdk.sh cluster ;;
        console) scripts/test-sdk.sh console ;;
        frameworks) test_frameworks ;;
        languages) scripts/test-sdk.sh test_interpreter_full.py ;;
        any-host) scripts/test-any-host.sh ;;
        package) scripts/test-package.sh ;;
        outside) scripts/test-outside.sh ;;
        install) scripts/test-install.sh ;;
        release) scripts/test-release.sh ;;
        *)
            echo "there is no such stage; docs/development.md lists them"
            return 125
            ;;
    esac
}

export SANDBOXD_TEST_STAGE=$1
# One emulated CPU for the one core that a stage has. The long run and `outside` keep the host that users get.
if [[ -z ${SANDBOXD_TEST_FULL:-} && $1 != outside ]]; then
    export SANDBOXD_EMULATED_ONE_CPU=1
fi
# Rust's tests have no time limits of their own, so one that hangs would hold up the run for ever.
HOST_TIME_LIMIT=30m
[[ -z ${SANDBOXD_TEST_FULL:-} ]] || HOST_TIME_LIMIT=3h
results=$CARGO_TARGET_DIR/stages
mkdir -p "$results"
echo "$1: starting"
# Not `if` or `||`, under which bash would go on after a failed command of the stage.
set +e
(
    set -e
    run_stage "$1"
) </dev/null 2>&1 | tee "$results/$1.log" | sed --unbuffered "s/^/$1: /"
status=${PIPESTATUS[0]}
set -e

outcome=ok
[[ $status -eq 0 ]] || outcome=FAILED
printf '%-12s %5d s  %s\n' "$1" "$SECONDS" "$outcome" | tee --append "$results/times"
[[ $status -eq 0 ]]
