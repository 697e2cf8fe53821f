# shellcheck shell=bash disable=SC2154 # The caller sets $root.
# Installs the SDKs, the linters and the services that tests/sdk needs, at pinned versions.

NODE_VERSION=22.22.3
SERVICES=(etcd=3.4.16 kubernetes-client=1.34.3 kubernetes-helm=4.2.0 kubernetes-server=1.34.3 seaweedfs=4.18)
tests=$root/tests/sdk
CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-$root/target}")
# shellcheck source=scripts/tools.sh
. "$root/scripts/tools.sh"

install_python() {
    python3 -m venv "$2"
    "$2/bin/pip" install --quiet --disable-pip-version-check --no-deps --requirement "$1"
    "$2/bin/pip" check --quiet
}

install_javascript() {
    mkdir "$2"
    cp "$1"/package{,-lock}.json "$2"
    (cd "$2" && npm ci --ignore-scripts --no-audit --no-fund --no-update-notifier --loglevel=error)
}

node_is_recent() {
    command -v node >/dev/null && printf '%s\n' v22.19.0 "$(node --version)" | sort --check=quiet --version-sort
}

provide_python() {
    provide "$1" "$(python3 --version && cat "$2")" install_python "$2"
}

provide_python python "$tests/requirements.txt"
provide_python python-2.21 "$tests/requirements-2.21.txt"
if ! node_is_recent; then
    provide node "$NODE_VERSION" from_conda_forge "nodejs=$NODE_VERSION"
    PATH=$environments/node/bin:$PATH
fi
provide services "${SERVICES[*]}" from_conda_forge "${SERVICES[@]}"
provide javascript "$(cat "$tests"/javascript/package{,-lock}.json)" install_javascript "$tests/javascript"
