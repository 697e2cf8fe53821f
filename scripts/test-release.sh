#!/usr/bin/env bash
# Tests today's programs, in the target directory's `release`, against earlier releases, which it builds from git history.
# Arguments go to pytest, in tests/release.
set -euo pipefail

root=$(dirname "$(dirname "$(realpath "$0")")")
# shellcheck source=scripts/sdk-tools.sh
. "$root/scripts/sdk-tools.sh"
export CARGO_TARGET_DIR

cd "$root"
"$environments/python/bin/mypy" --cache-dir "$environments/mypy-release" --no-error-summary tests/release/support
cd tests/release
exec "$environments/python/bin/pytest" -v "$@"
