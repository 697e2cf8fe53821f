#!/usr/bin/env bash
# The tests that start outside any KVM host: `./dev run`, `./dev host`, `serve --accel emulated`, and a project
# that embeds the library.
set -euo pipefail
# shellcheck source=scripts/check.sh
. scripts/check.sh

check dev_run_prints_42 42 ./dev run -- python3 -c 'print(6*7)'
check_exit dev_host_has_sandboxd_and_passes_on_the_exit_code 7 '' ./dev host -- sandboxd run --accel kvm -- sh -c 'exit 7'

work=$(mktemp -d)
trap 'jobs -p | xargs -r kill -9; rm -rf "$work"' EXIT
export SANDBOXD_DATA_DIR=$work/data
unset SANDBOXD_URL SANDBOXD_API_KEY
# Below the ephemeral ports, as the port is free for a moment during the restart.
port=$((19000 + $$ % 500))
while (: <>"/dev/tcp/127.0.0.1/$port") 2>/dev/null; do ((++port)); done

# Returns once the daemon has told a stand-in for systemd that it is ready.
serve_emulated() {
    rm -f "$work/notify"
    python3 -c 'import socket, sys
manager = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
manager.bind(sys.argv[1])
assert manager.recv(64) == b"READY=1\n"' "$work/notify" &
    local manager=$!
    NOTIFY_SOCKET=$work/notify \
        sandboxd serve --accel emulated --listen "127.0.0.1:$port" --default-memory 128 --log-level warn </dev/null &
    daemon=$!
    while kill -0 "$manager" 2>/dev/null; do
        kill -0 "$daemon"
        sleep 0.5
    done
    wait "$manager"
}

stop_daemon() {
    kill "$daemon"
    wait "$daemon"
}

serve_emulated
id=$(sandboxd create)
sandboxd exec "$id" -- sh -c 'sleep 9999 >/dev/null 2>&1 &' </dev/null
stop_daemon
serve_emulated
check a_daemon_on_the_emulated_host_keeps_its_sandboxes_over_a_restart 1 sandboxd exec "$id" -- pgrep -c sleep
sandboxd rm "$id"
stop_daemon

scripts/test-embedder.sh
[[ -z ${SANDBOXD_TEST_FULL:-} ]] || scripts/test-memory.sh
