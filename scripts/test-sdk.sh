#!/usr/bin/env bash
# Runs the tests that drive `sandboxd serve` through E2B's SDKs. Arguments go to pytest, in tests/sdk.
# With SANDBOXD_TEST_FULL=1, that includes the tests that are marked `full`.
set -euo pipefail

root=$(dirname "$(dirname "$(realpath "$0")")")
# shellcheck source=scripts/sdk-tools.sh
. "$root/scripts/sdk-tools.sh"

selection=()
[[ -n ${SANDBOXD_TEST_FULL:-} ]] || selection=(-m 'not full')
cd "$tests"
PATH=$CARGO_TARGET_DIR/release:$PATH exec "$environments/python/bin/pytest" -v "${selection[@]}" "$@"
