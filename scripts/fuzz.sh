#!/usr/bin/env bash
# fuzz.sh SECONDS [TARGET...]: fuzzes each target for so long, and stores the inputs that reach new code.
set -euo pipefail

CARGO_FUZZ=0.13.2
cd "$(dirname "$0")/.."
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
seconds=$1
shift
[[ $# -gt 0 ]] || { mapfile -t all < <(basename -s .rs tests/fuzz/targets/*) && set -- "${all[@]}"; }

cargo install --quiet --locked --root "$target/tools" --version "$CARGO_FUZZ" cargo-fuzz
PATH=$target/tools/bin:$PATH cargo fuzz build --fuzz-dir tests/fuzz --sanitizer none --features libfuzzer --codegen-units 16 --target-dir "$target/fuzz"

failed=0
for name; do
    work=$target/fuzz/$name
    mkdir -p "$work/corpus" "tests/fuzz/findings/$name"
    [[ ! -f tests/fuzz/corpus/$name.tar.zst ]] || tar -xf "tests/fuzz/corpus/$name.tar.zst" -C "$work/corpus"
    # Some targets sync files, which is slow on a disk.
    fuzzer=(env TMPDIR=/dev/shm "$target/fuzz/x86_64-unknown-linux-gnu/release/$name" -max_len=4096 -timeout=60
        -rss_limit_mb=2048 -artifact_prefix="tests/fuzz/findings/$name/")
    if "${fuzzer[@]}" -max_total_time="$seconds" "$work/corpus" 2>"$work/log"; then
        rm -rf "$work/least" && mkdir "$work/least"
        "${fuzzer[@]}" -merge=1 -use_counters=0 "$work/least" "$work/corpus" 2>"$work/merge.log"
        tar --create --sort=name --mtime=@0 --owner=0 --group=0 -C "$work/least" . | zstd -19 -qfo "tests/fuzz/corpus/$name.tar.zst"
        echo "$name: $(tail -n 1 "$work/log")"
    else
        grep -A 3 'panicked\|ERROR\|Test unit written' "$work/log"
        failed=1
    fi
    rmdir --ignore-fail-on-non-empty "tests/fuzz/findings/$name"
done
exit "$failed"
