#!/bin/bash
# Runs code in one lasting shell. usage: kernel.sh REQUESTS-FD EVENTS-FD
# A request is two scripts, each ended by a NUL: one that sets variables, and the code.
readonly __requests=$1 __events=$2
set --
trap 'return 130 2>/dev/null' INT
while IFS= read -r -d '' -u "$__requests" __setup && IFS= read -r -d '' -u "$__requests" __code; do
    eval "$__setup"
    __status=0
    # shellcheck disable=SC1090 # Sourced, so that an interrupt can return from it.
    . <(printf '%s\n' "$__code") || __status=$?
    if [[ $__status -ne 0 ]]; then
        printf '{"type": "error", "name": "ExitStatus", "value": "%d", "traceback": ""}\n' "$__status" >&"$__events"
    fi
    echo '{"type": "end_of_execution"}' >&"$__events"
done
