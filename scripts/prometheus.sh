#!/usr/bin/env bash
# Unpacks Debian 12's Prometheus under the target directory, and prints the directory of its programs.
# conda-forge's build lacks promtool, and installing Debian's would start a server on every address.
set -euo pipefail

VERSION=2.42.0
root=$(dirname "$(dirname "$(realpath "$0")")")
CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-$root/target}")
# shellcheck source=scripts/packages.sh
. "$root/scripts/packages.sh"
# shellcheck source=scripts/tools.sh
. "$root/scripts/tools.sh"

download() {
    # Debian's own revision is left open, as its archive keeps only the last.
    (cd "$1" && apt-get -qq download "prometheus=$VERSION+*" >&2)
}

unpack() {
    mkdir "$1"
    if ! download "$1"; then
        apt_get update || true
        download "$1"
    fi
    dpkg-deb --extract "$1"/prometheus_*.deb "$1"
    rm "$1"/prometheus_*.deb
}

provide prometheus "$VERSION" unpack
echo "$environments/prometheus/usr/bin"
