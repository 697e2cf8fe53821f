# shellcheck shell=bash

# check NAME EXPECTED COMMAND...: a test that COMMAND succeeds and prints EXPECTED.
check() {
    check_exit "$1" 0 "${@:2}"
}

# check_exit NAME STATUS EXPECTED COMMAND...: a test that COMMAND exits with STATUS and prints EXPECTED.
check_exit() {
    local name=$1 expected_status=$2 expected=$3
    shift 3
    local actual status=0
    actual=$("$@" </dev/null) || status=$?
    if [[ $status != "$expected_status" || $actual != "$expected" ]]; then
        echo "test $name ... FAILED: expected '$expected' and status $expected_status, got '$actual' and status $status"
        exit 1
    fi
    echo "test $name ... ok"
}
