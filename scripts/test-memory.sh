#!/usr/bin/env bash
# Lets a guest touch more memory than its host has, on an emulated host of its own.
set -euo pipefail
# shellcheck source=scripts/check.sh
. scripts/check.sh

if [[ ${1:-} != inside ]]; then
    exec emulated-host --emulated --memory 640 -- "$0" inside
fi

export SANDBOXD_DATA_DIR=$TMPDIR/data
unset SANDBOXD_URL SANDBOXD_API_KEY
sandboxd serve --reserve-memory 256 --default-memory 128 --log-level warn </dev/null &
until [[ -e $SANDBOXD_DATA_DIR/url ]]; do
    kill -0 $!
    sleep 0.5
done

bystander=$(sandboxd create)
hog=$(sandboxd create --memory 2048)
# This ends when the sandbox is suspended, or killed.
sandboxd exec "$hog" -- python3 -c 'b"x" * (1500 << 20)' </dev/null || true

status_of() {
    sandboxd --json inspect "$1" | sed -n 's/.*"status": "\([a-z]*\)".*/\1/p'
}
check the_guest_that_took_the_hosts_memory_is_suspended suspended status_of "$hog"
check the_hosts_kernel_killed_nothing 'oom_kill 0' grep oom_kill /proc/vmstat
check the_other_guest_runs_on alive sandboxd exec "$bystander" -- echo alive
