# shellcheck shell=bash disable=SC2034 # The callers use the lists.
# Installs the Debian packages that ./dev needs, from the system's own sources. Without apt, it only names what is missing.

RUN_PACKAGES=(
    bc bison curl flex gcc libc6-dev libelf-dev make xz-utils       # the guest kernel and its agent
    debian-archive-keyring e2fsprogs fakechroot fakeroot mmdebstrap # the base template
    python3-pip                                                     # the code interpreter
    busybox-static qemu-system-x86 zstd                             # the emulated host
)
TEST_PACKAGES=(
    buildah chromium docker-registry fonts-inter git iproute2 musl-tools openssl python3 python3-venv shellcheck skopeo strace
    systemd tinyproxy-bin umoci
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

# has PROGRAM: looks where sandboxd does.
has() {
    local dirs dir
    IFS=: read -ra dirs <<<"$PATH:/usr/sbin:/sbin:/usr/bin"
    for dir in "${dirs[@]}"; do
        [[ ! -f $dir/$1 || ! -x $dir/$1 ]] || return 0
    done
    return 1
}

# Fails, and names the packages, if a first run lacks anything. sandboxd checks too, but only once it is compiled.
check_programs() {
    # Each is a program, and its packages for apt and for dnf if they have other names.
    local needs=(awk:gawk bc bison cmp:diffutils curl find:findutils flex gcc gzip make objcopy:binutils tar xz:xz-utils:xz)
    if [[ ! -e /dev/kvm ]] || ! grep -qwE 'vmx|svm' /proc/cpuinfo; then
        needs+=(busybox:busybox-static:busybox mke2fs:e2fsprogs qemu-system-x86_64:qemu-system-x86:qemu-system-x86-core)
    fi
    local need program apt dnf for_apt=() for_dnf=()
    for need in "${needs[@]}"; do
        IFS=: read -r program apt dnf <<<"$need"
        if ! has "$program"; then
            for_apt+=("${apt:-$program}")
            for_dnf+=("${dnf:-${apt:-$program}}")
        fi
    done
    # gcc prints a bare name for a library that it cannot find.
    if [[ $(gcc -print-file-name=libc.a 2>/dev/null) != /* ]]; then
        for_apt+=(libc6-dev)
        for_dnf+=(glibc-static)
    fi
    if ! gcc -E -include gelf.h -x c /dev/null >/dev/null 2>&1; then
        for_apt+=(libelf-dev)
        for_dnf+=(elfutils-libelf-devel)
    fi
    if [[ ${#for_apt[@]} -gt 0 ]]; then
        echo "dev: this needs more packages: \`sudo apt-get install ${for_apt[*]}\` or \`sudo dnf install ${for_dnf[*]}\`" >&2
        return 125
    fi
}

install_packages() {
    if [[ $(uname -sm) != 'Linux x86_64' ]]; then
        echo 'dev: sandboxd runs only on x86-64 Linux' >&2
        return 125
    fi
    if ! command -v cargo >/dev/null; then
        echo 'dev: install Rust 1.95 or later first, with rustup' >&2
        return 125
    fi
    if ! command -v apt-get >/dev/null; then
        [[ $* == "${RUN_PACKAGES[*]}" ]] || echo "dev: without apt, install this host's equivalents of: $*" >&2
        check_programs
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
