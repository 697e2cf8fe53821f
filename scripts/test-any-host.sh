#!/usr/bin/env bash
# A first run on a host that is not Debian, played by this host with no tool of Debian's on the PATH.
set -euo pipefail
# shellcheck source=scripts/check.sh
. scripts/check.sh
# shellcheck source=scripts/packages.sh
. scripts/packages.sh
# shellcheck source=scripts/tools.sh
. scripts/tools.sh

work=$(mktemp -d)
trap 'jobs -p | xargs -r kill; rm -rf "$work"' EXIT

mkdir "$work/bin"
ln -s -t "$work/bin" /usr/bin/*
for program in cargo emulated-host sandboxd; do
    ln -sf -t "$work/bin" "$(command -v "$program")"
done
rm -f "$work"/bin/{apt,apt-*,dpkg,dpkg-*,debootstrap,fakechroot,fakeroot*,mmdebstrap}
foreign=(env PATH="$work/bin" SANDBOXD_CACHE_DIR="$work/cache" SANDBOXD_ACCEL=auto no_proxy=127.0.0.1)
# Should a check before a download fail, the download still reaches no real server.
foreign+=(SANDBOXD_KERNEL_MIRROR="file://$work/none" SANDBOXD_BASE_IMAGE="oci:$work/none")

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
check_exit the_emulated_hosts_kernel_needs_them_too 125 "$for_kernel" \
    only "$commands" lacking '/usr/bin/bison /usr/bin/xz' emulated-host --emulated -- true
check doctor_needs_no_valid_choice_of_host 'none is missing' \
    only 'none is missing' "${foreign[@]}" SANDBOXD_ACCEL=other sandboxd doctor
mkdir "$work/small"
check_exit a_first_build_warns_of_a_small_disk 125 'under 6 GiB free' only 'under 6 GiB free' \
    unshare --map-root-user --mount sh -ec "mount -t tmpfs -o size=1m none '$work/small'; exec \"\$@\"" sh \
    "${foreign[@]}" SANDBOXD_CACHE_DIR="$work/small" sandboxd prepare base

# The mirror serves $work/site. Each download of these tests is pointed at it.
mkdir -p "$work/site/wrong/v6.x"
python3 -u -m http.server --bind 127.0.0.1 --directory "$work/site" 0 >"$work/mirror.log" 2>&1 &
until port=$(grep -m 1 -oP ' port \K\d+' "$work/mirror.log"); do
    kill -0 $!
    sleep 0.2
done
mirror=http://127.0.0.1:$port

tarball=$(grep -oP 'UPSTREAM_TARBALL: &str = "\K[^"]+' guest-kernel/src/source.rs)
check doctor_says_where_the_source_will_come_from "from $mirror/wrong/$tarball" \
    only "from http://\\S+" lacking '' SANDBOXD_KERNEL_MIRROR="$mirror/wrong" sandboxd doctor
# A root disk that is named by its path needs only the kernel.
prepare=(SANDBOXD_KERNEL_MIRROR="$mirror/wrong" sandboxd prepare /etc/passwd)
check_exit a_source_that_the_mirror_lacks_is_named 125 $'SANDBOXD_KERNEL_MIRROR\nerror: 404' \
    only 'SANDBOXD_KERNEL_MIRROR|error: 404' lacking '' "${prepare[@]}"
echo wrong >"$work/site/wrong/$tarball"
checksum=$(sha256sum <"$work/site/wrong/$tarball" | cut -c -64)
check_exit a_source_with_another_checksum_is_refused 125 "$tarball has the SHA-256 $checksum, but" \
    only 'v6\S+ has the SHA-256 \w+, but' lacking '' "${prepare[@]}"
check_exit the_emulated_hosts_kernel_comes_from_the_same_source 125 "$tarball has the SHA-256 $checksum, but" \
    only 'v6\S+ has the SHA-256 \w+, but' lacking '' SANDBOXD_KERNEL_MIRROR="$mirror/wrong" emulated-host --emulated -- true

[[ -n ${SANDBOXD_TEST_FULL:-} ]] || exit 0

# from_apt PACKAGE DIRECTORY
from_apt() {
    mkdir "$2"
    (cd "$2" && apt-get -qq download "$1" && mv ./*.deb package.deb)
}

# Installing packages is slow under emulation, so the image has all those of base but these.
left_out='jq locales sudo'
in_image=$(tr -d '\\\n' <sandboxd/src/template/builtin/mod.rs | grep -oP 'const PACKAGES: &str = "\K[^"]+' |
    xargs -n 1 | grep -vxE "${left_out// /|}" | xargs)

# make_debian DIRECTORY: makes root.tar, which leaves out what a slim image does, and a repository of $left_out.
make_debian() {
    local suite package number=0
    suite=$(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)
    mkdir -p "$1/repository"
    cd "$1"
    # shellcheck disable=SC2016 # mmdebstrap's hooks get the new root as $1.
    mmdebstrap --quiet --variant=minbase --include="$in_image" --dpkgopt=force-unsafe-io \
        --dpkgopt='path-exclude=/usr/share/locale/*' --dpkgopt='path-exclude=/usr/share/man/*' \
        --customize-hook='rm -f "$1"/var/cache/apt/archives/*.deb' \
        --customize-hook='APT_CONFIG=$MMDEBSTRAP_APT_CONFIG apt-get -qq install --download-only '"$left_out" \
        --customize-hook='mkdir "$1/out" && mv "$1"/var/cache/apt/archives/*.deb "$1/out"' \
        --customize-hook='sync-out /out repository' --customize-hook='rm -r "$1/out"' \
        "$suite" root.tar "deb $(mirrors Debian "$suite" | sed -n 1p) $suite main"
    for package in repository/*.deb; do
        # apt would decode the % in a name with an epoch.
        number=$((number + 1))
        dpkg-deb --field "$package"
        printf 'Filename: %s.deb\nSize: %s\nSHA256: %s\n\n' "$number" "$(stat -c %s "$package")" \
            "$(sha256sum <"$package" | cut -c -64)"
        mv "$package" "repository/$number.deb"
    done >repository/Packages
    cd "$OLDPWD"
}

provide debian "$in_image, $left_out" make_debian
ln -s "$environments/debian/repository" "$work/site/debian"
mkdir -p "$work/layer/etc/apt"
echo "deb [trusted=yes] http://mirror.test:$port/debian/ ./" >"$work/layer/etc/apt/sources.list"
tar --create --owner=0 --group=0 --mode=644 --file "$work/sources.tar" --directory "$work/layer" etc/apt/sources.list

registry=127.0.0.1:$(python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
cat >"$work/registry.yml" <<END
version: 0.1
log: {level: error, accesslog: {disabled: true}}
storage: {filesystem: {rootdirectory: "$work/registry"}}
http: {addr: "$registry"}
END
docker-registry serve "$work/registry.yml" &
until curl --silent --fail --noproxy '*' --output /dev/null "http://$registry/v2/"; do
    kill -0 $!
    sleep 0.2
done
skopeo --insecure-policy copy --quiet --dest-tls-verify=false \
    "tarball:$environments/debian/root.tar:$work/sources.tar" "docker://$registry/library/debian:stable-slim"

# The release's own tarball cannot be had from apt, so Debian's stands in for it.
provide kernel-source 6.12 from_apt linux-source-6.12
dpkg-deb --fsys-tarfile "$environments/kernel-source/package.deb" |
    tar --extract --to-stdout ./usr/src/linux-source-6.12.tar.xz >"$work/site/linux.tar.xz"

rm -rf "$work/cache"
foreign+=(
    SANDBOXD_KERNEL_SOURCE="$mirror/linux.tar.xz"
    SANDBOXD_KERNEL_SHA256="$(sha256sum <"$work/site/linux.tar.xz" | cut -c -64)"
    SANDBOXD_BASE_IMAGE='' SANDBOXD_REGISTRY_MIRROR="$registry"
    SANDBOXD_BASE_NETWORK='--allow-private 127.0.0.1 --resolve mirror.test=127.0.0.1'
)
check the_emulated_host_builds_its_kernel_without_apt 'sandboxd@sandboxd' \
    only 'sandboxd@sandboxd' "${foreign[@]}" emulated-host --emulated -- cat /proc/version
check a_fresh_cache_gives_a_working_run $'42\nuser\n0\nUTF-8' "${foreign[@]}" sandboxd run --memory 256 -- \
    sh -ec 'python -c "print(6*7)" | jq .; id -un; sudo id -u; LC_ALL=en_US.UTF-8 locale charmap'
# shellcheck disable=SC2016 # The inner shell expands it.
check doctor_passes_every_step_there 8 \
    bash -eo pipefail -c '"$@" | tee /dev/stderr | grep -c "clock: ok$"' bash "${foreign[@]}" sandboxd doctor --deep
