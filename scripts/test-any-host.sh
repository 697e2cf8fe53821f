#!/usr/bin/env bash
# A first run on a host that is not Debian, played by this host with no tool of Debian's on the PATH.
set -euo pipefail
# shellcheck source=scripts/check.sh
. scripts/check.sh

work=$(mktemp -d)
trap 'jobs -p | xargs -r kill; rm -rf "$work"' EXIT

mkdir "$work/bin"
ln -s -t "$work/bin" /usr/bin/* "$(command -v sandboxd)" --force
ln -s -t "$work/bin" "$(command -v cargo)" --force
rm -f "$work"/bin/{apt,apt-*,dpkg,dpkg-*,debootstrap,fakechroot,fakeroot*,mmdebstrap}
foreign=(env PATH="$work/bin" SANDBOXD_CACHE_DIR="$work/cache" SANDBOXD_ACCEL=auto no_proxy=127.0.0.1)

# lacking 'FILE...' COMMAND...: runs COMMAND with no kernel source installed, and with each FILE hidden.
lacking() {
    # shellcheck disable=SC2016 # The inner shell expands it.
    unshare --map-root-user --mount sh -ec '
        mount -t tmpfs none /usr/src
        for file in $1; do mount --bind /dev/null "$file"; done
        shift
        exec "$@"' sh "$1" "${foreign[@]}" "${@:2}"
}

# only PATTERN COMMAND...: prints what matches PATTERN in all of COMMAND's output, and has COMMAND's status.
only() {
    local status=0
    "${@:2}" >"$work/output" 2>&1 || status=$?
    grep -oE "$1" "$work/output" || cat "$work/output"
    return "$status"
}

hidden='/usr/bin/bison /usr/bin/qemu-system-x86_64 /usr/bin/xz'
commands='sudo (apt-get|dnf) install[a-z0-9 -]*'
for_kernel=$'sudo apt-get install bison xz-utils\nsudo dnf install bison xz'
for_all=$'sudo apt-get install bison qemu-system-x86 xz-utils\nsudo dnf install bison qemu-system-x86-core xz'
check_exit a_first_run_names_all_that_is_missing_for_apt_and_dnf 125 "$for_all" \
    only "$commands" lacking "$hidden" sandboxd run --accel emulated -- true
check_exit it_has_fetched_and_built_nothing 1 '' test -e "$work/cache"
check_exit doctor_names_the_packages 1 "$for_kernel" \
    only "$commands" lacking '/usr/bin/bison /usr/bin/xz' sandboxd doctor
check_exit dev_names_them_before_it_compiles 125 "$for_kernel" \
    only "$commands" lacking '/usr/bin/bison /usr/bin/xz' ./dev run -- true
