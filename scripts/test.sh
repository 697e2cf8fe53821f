#!/usr/bin/env bash
# test.sh [STAGE...]: builds, runs these stages of stage.sh or else all of them, and prints each one's time.
# `./dev test` calls it.
set -euo pipefail

root=$(dirname "$(dirname "$(realpath "$0")")")
# shellcheck source=scripts/build.sh
. "$root/scripts/build.sh"
results=$CARGO_TARGET_DIR/stages

# The longest come first, so that no core is idle for long at the end.
TESTS=(sdk guest tools images daemon cluster native console outside package doc any-host)
LONG_TESTS=(
    any-host sdk daemon tools languages guest images cluster console release frameworks install old-kernel
    old-daemon native package outside doc
)

# side_by_side COUNT STAGE...: runs COUNT at a time. Unlike `&`, xargs leaves Ctrl-C working in them.
side_by_side() {
    printf '%s\n' "${@:2}" | xargs --max-procs="$1" --max-args=1 "$root/scripts/stage.sh"
}

has_passed() {
    grep -q "^$1 .* ok$" "$results/times"
}

# Stages' lines are mixed, and a CI service may show only the last of them.
print_failures() {
    local stage outcome
    while read -r stage _ _ outcome; do
        [[ $outcome == ok ]] || tail --verbose --lines=80 "$results/$stage.log"
    done <"$results/times"
}

print_times() {
    echo
    cat "$results/times"
    printf '%-12s %5d s  of wall time; the logs are in %s\n' total "$SECONDS" "$results"
}

if [[ $# -gt 0 ]]; then
    first=(build)
    tests=("$@")
else
    first=(build lint lint-sdk)
    tests=("${TESTS[@]}")
    [[ -z ${SANDBOXD_TEST_FULL:-} ]] || tests=("${LONG_TESTS[@]}")
fi

mkdir -p "$results"
: >"$results/times"
status=0
side_by_side "${#first[@]}" "${first[@]}" || status=1
if has_passed build && side_by_side 1 templates; then
    # Each of these keeps about one core busy.
    side_by_side "${SANDBOXD_TEST_JOBS:-$(nproc)}" "${tests[@]}" || status=1
else
    status=1
fi
print_failures
print_times
exit "$status"
