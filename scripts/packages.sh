# shellcheck shell=bash disable=SC2034 # The callers use the lists.
# Installs the Debian packages that ./dev needs, from the system's own sources.

RUN_PACKAGES=(
    bc bison flex gcc libc6-dev libelf-dev make xz-utils            # the guest kernel and its agent
    debian-archive-keyring e2fsprogs fakechroot fakeroot mmdebstrap # the base template
    python3-pip                                                     # the code interpreter
    busybox-static qemu-system-x86 zstd                             # the emulated host
)
TEST_PACKAGES=(
    buildah curl docker-registry git iproute2 musl-tools openssl python3 python3-venv shellcheck skopeo strace systemd tinyproxy-bin
    umoci
)
BENCH_PACKAGES=(git iproute2 nginx-light)

as_root() {
    if [[ $EUID -eq 0 ]]; then "$@"; else sudo "$@"; fi
}

apt_get() {
    as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq -o Acquire::Retries=3 -o DPkg::Lock::Timeout=600 "$@" \
        </dev/null >&2
}

# Prints the addresses of the system's sources for one origin and release.
mirrors() {
    # shellcheck disable=SC2016 # These are apt's variables.
    apt-get indextargets --format '$(REPO_URI)' 'Created-By: Packages' "Origin: $1" "Codename: $2"
}

# Debian 12's own QEMU can emulate only one CPU safely, and conflicts with a newer qemu-utils.
install_qemu_from_backports() {
    if [[ -z $(mirrors 'Debian Backports' bookworm-backports) ]]; then
        echo "deb $(mirrors Debian bookworm | sed -n 1p) bookworm-backports main" |
            as_root tee /etc/apt/sources.list.d/sandboxd-backports.list >/dev/null
        apt_get update || true
    fi
    apt_get install --no-install-recommends -t bookworm-backports qemu-system-x86
}

# Tests and benchmarks run their own servers. Debian's would listen on every address, now and after each boot.
install_unstarted() {
    local package=$1 service=$2
    as_root mkdir -p /etc/systemd/system
    as_root ln -sf /dev/null "/etc/systemd/system/$service.service"
    apt_get install --no-install-recommends "$package"
    if [[ -e /etc/init.d/$service ]]; then
        as_root update-rc.d "$service" disable >&2 || true
        as_root "/etc/init.d/$service" stop >&2 || true
    fi
}

install_packages() {
    if ! command -v cargo >/dev/null; then
        echo 'dev: install Rust 1.95 or later first, with rustup' >&2
        return 125
    fi
    if ! command -v apt-get >/dev/null; then
        echo "dev: without apt, install this host's equivalents of: $*" >&2
        return
    fi
    local package missing=()
    for package; do
        # shellcheck disable=SC2016 # This is dpkg's variable.
        [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
    done
    [[ ${#missing[@]} -gt 0 ]] || return 0
    echo "dev: installing ${missing[*]}" >&2
    # A third party's source that is down must not stop us; a package that cannot be had still will.
    apt_get update || true
    if [[ " ${missing[*]} " == *' qemu-system-x86 '* && -n $(mirrors Debian bookworm) ]]; then
        install_qemu_from_backports
    fi
    [[ " ${missing[*]} " != *' nginx-light '* || -e /usr/sbin/nginx ]] || install_unstarted nginx-light nginx
    [[ " ${missing[*]} " != *' docker-registry '* ]] || install_unstarted docker-registry docker-registry
    apt_get install --no-install-recommends "${missing[@]}"
}
