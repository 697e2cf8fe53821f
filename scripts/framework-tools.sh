#!/usr/bin/env bash
# Installs the agent frameworks and E2B's command line for tests/sdk/frameworks, at pinned versions.
set -euo pipefail

root=$(dirname "$(dirname "$(realpath "$0")")")
# shellcheck source=scripts/sdk-tools.sh
. "$root/scripts/sdk-tools.sh"

# Harbor and inspect-sandboxes need Python 3.12. uv installs their hundreds of packages in seconds.
PYTHON_VERSION=3.12.12
UV_VERSION=0.14.0
# install_javascript reads its package files from this folder too.
tests=$tests/frameworks

install_python_and_uv() {
    from_conda_forge "python=$PYTHON_VERSION" pip "$1"
    "$1/bin/python" -m pip install --quiet --disable-pip-version-check --root-user-action=ignore "uv==$UV_VERSION"
}

# install_framework REQUIREMENTS DIRECTORY
install_framework() {
    local programs=$environments/python-3.12/bin
    "$programs/uv" venv --quiet --python "$programs/python" "$2"
    "$programs/uv" pip sync --quiet --python "$2/bin/python" "$1"
    "$programs/uv" pip check --quiet --python "$2/bin/python"
}

provide python-3.12 "$PYTHON_VERSION $UV_VERSION" install_python_and_uv
# Each has an environment of its own, as they need different versions of E2B's SDK.
for requirements in "$tests"/requirements/*.txt; do
    name=$(basename "$requirements" .txt)
    provide "framework-$name" "$PYTHON_VERSION $(<"$requirements")" install_framework "$requirements"
done
provide framework-javascript "$(cat "$tests"/javascript/package{,-lock}.json)" install_javascript "$tests/javascript"
