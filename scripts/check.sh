# shellcheck shell=bash

# check NAME EXPECTED COMMAND...: a test of what COMMAND prints.
check() {
    local name=$1 expected=$2
    shift 2
    local actual
    actual=$("$@" </dev/null) || true
    if [[ $actual != "$expected" ]]; then
        echo "test $name ... FAILED: expected '$expected', got '$actual'"
        exit 1
    fi
    echo "test $name ... ok"
}
