#!/usr/bin/env bash
# rustc-for-tests.sh RUSTC ARGS...: a RUSTC_WRAPPER that leaves test programs unoptimised.
#
# Optimising them takes far longer than running them, and a cargo profile cannot tell a test from its library. The
# programs and the libraries that the tests link stay optimised. This needs bash, as dash drops variables such as
# CARGO_BIN_EXE_emulated-host.

if [[ " $* " != *' --test '* ]]; then
    exec "$@"
fi
level=0
# The daemon's unit tests take very many random steps.
if [[ " $* " == *' --crate-name sandboxd '* ]]; then
    level=1
fi
# Level 0 would turn on the standard library's debug checks, whose system calls the jail refuses.
exec "$@" -C opt-level="$level" -C lto=off -C debug-assertions=off
