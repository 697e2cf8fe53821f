#!/usr/bin/env bash
# screenshots.sh [--all DIR]: takes the README's screenshot of the console, or one of each screen in both themes and
# widths. It uses what `./dev test` has built and installed.
set -euo pipefail

root=$(dirname "$(dirname "$(realpath "$0")")")
# shellcheck source=scripts/sdk-tools.sh
. "$root/scripts/sdk-tools.sh"

export PATH=$CARGO_TARGET_DIR/release:$PATH PYTHONPATH=$tests SANDBOXD_TEST_STAGE=screenshots
exec "$environments/python/bin/python" -m console.screenshots "$@"
