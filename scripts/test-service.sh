#!/usr/bin/env bash
# test-service.sh DEB: runs the package's service under real systemd, as PID 1 of a container on the emulated host.
set -euo pipefail
# shellcheck source=scripts/check.sh
. scripts/check.sh
# shellcheck source=scripts/packages.sh
. scripts/packages.sh

deb=$(realpath "$1")
if [[ ${2:-} != inside ]]; then
    cache=${SANDBOXD_CACHE_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/sandboxd}
    as_root env PATH="$PATH:/usr/sbin" SANDBOXD_CACHE_DIR="$cache" emulated-host --emulated -- "$0" "$deb" inside
    exit
fi
root=$TMPDIR/root

# link_all DIR EXCEPT...: fills DIR of the container with symlinks to this host's files.
link_all() {
    local dir=$1
    mkdir -p "$root$dir"
    (cd "$dir" && printf "/host$dir/%s\n" *) | xargs -d '\n' ln -s -t "$root$dir"
    for name in "${@:2}"; do
        rm -f "$root$dir/$name"
        mkdir "$root$dir/$name"
    done
}

# The container has this host's programs, read-only, and none of its services or settings.
make_root() {
    mkdir -p "$root"/{dev,etc,host/usr,old,proc,run,sys,tmp,usr/share,var/lib/dpkg,var/log,var/tmp}
    link_all /usr/bin
    link_all /usr/lib sandboxd systemd sysusers.d
    link_all /usr/lib/systemd system system-generators
    rm -f "$root"/usr/bin/{sandboxd,egressd,emulated-host}
    ln -s /host/usr/{lib64,sbin} "$root/usr"
    ln -s usr/{bin,lib,lib64,sbin} "$root"
    echo root:x:0:0::/:/bin/sh >"$root/etc/passwd"
    echo root:x:0: >"$root/etc/group"
    for target in sysinit basic default; do
        printf '[Unit]\nDefaultDependencies=no\n' >"$root/usr/lib/systemd/system/$target.target"
    done
    # There is no journal.
    mkdir -p "$root/etc/systemd/system/sandboxd.service.d"
    printf '[Service]\nStandardOutput=append:/var/log/sandboxd\n' >"$root/etc/systemd/system/sandboxd.service.d/log.conf"
    cp "$deb" "$root/sandboxd.deb"
}

# A `base` of busybox alone, since a copy of the real one takes minutes here.
make_template() {
    local templates=$root/var/lib/sandboxd/cache/templates
    mkdir -p "$templates" "$TMPDIR"/guest/{bin,etc}
    cp /bin/busybox "$TMPDIR/guest/bin"
    for name in sh sleep pidof true; do
        ln -s busybox "$TMPDIR/guest/bin/$name"
    done
    cp "$root/etc/passwd" "$TMPDIR/guest/etc"
    mke2fs -q -t ext4 -b 4096 -d "$TMPDIR/guest" "$templates/base-imported.ext4" 32M >/dev/null
}

boot() {
    mkdir /sys/fs/cgroup/container
    # shellcheck disable=SC2016 # The inner shell expands it.
    exec unshare --mount --pid --fork sh -ec '
        echo 0 >/sys/fs/cgroup/container/cgroup.procs
        exec unshare --cgroup sh -ec "$2" sh "$1"' sh "$root" '
        mount --bind "$1" "$1"
        cd "$1"
        mount --bind -o ro /usr host/usr
        mount --rbind /dev dev
        mount -t proc proc proc
        mount -t sysfs sysfs sys
        mount -t cgroup2 cgroup2 sys/fs/cgroup
        pivot_root . old
        umount --lazy /old
        exec env -i container=test /usr/lib/systemd/systemd --log-target=null'
}

inside() {
    nsenter --target "$init" --all --root --wd env -i PATH=/usr/bin:/usr/sbin SANDBOXD_DATA_DIR=/var/lib/sandboxd/data "$@"
}

# wait_until COMMAND...
wait_until() {
    local deadline=$((SECONDS + 300))
    until "$@" >/dev/null 2>&1; do
        ((SECONDS < deadline)) || { echo "timed out: $*" && exit 1; }
        sleep 0.5
    done
}

daemon_pid() {
    inside systemctl show --value --property MainPID sandboxd
}

serves_after() {
    [[ $(daemon_pid) != "$1" ]] && inside sandboxd ls
}

# Prints the process ID and the memory limit of each VM.
vms() {
    for cgroup in /sys/fs/cgroup/container/system.slice/sandboxd.service/sandboxd-*; do
        [[ ! -d $cgroup ]] || echo "$(cat "$cgroup/cgroup.procs") $(cat "$cgroup/memory.max")"
    done
}

install_package() {
    inside dpkg --force-depends --install /sandboxd.deb >"$root/var/log/dpkg.out" 2>&1
}

make_root
make_template
trap '[[ $? -eq 0 ]] || tail -n 20 "$root"/var/log/{dpkg.out,sandboxd}' EXIT
boot &
wait_until test -S "/proc/$!/root/run/systemd/private"
init=$(tr -d ' ' <"/proc/$!/task/$!/children")

install_package
inside sh -c 'echo default-memory = 128 >>/etc/sandboxd/sandboxd.toml && chown -R sandboxd: /var/lib/sandboxd'
inside systemctl start sandboxd
check the_daemon_serves_once_its_start_has_returned '' inside sandboxd ls -q
id=$(inside sandboxd create)
sleeper=$(inside sandboxd exec "$id" -- sh -c 'sleep 9999 >/dev/null 2>&1 & echo $!' </dev/null)
first_vm=$(vms)
check the_services_vm_has_its_memory_limit $((513 << 20)) echo "${first_vm#* }"

pid=$(daemon_pid)
inside sh -c "kill -9 $pid"
wait_until serves_after "$pid"
check after_a_crash_the_service_adopts_its_vm_and_limits_it_again "$first_vm" vms
check after_a_crash_the_guests_process_runs_on "$sleeper" inside sandboxd exec "$id" -- pidof sleep

pid=$(daemon_pid)
install_package
wait_until serves_after "$pid"
check an_upgrade_replaces_the_daemon_and_not_the_vm "$first_vm" vms
check_exit an_upgrade_asks_for_no_restart 1 '' grep 'still serves' "$root/var/log/dpkg.out"
check after_an_upgrade_the_guests_process_runs_on "$sleeper" inside sandboxd exec "$id" -- pidof sleep

inside systemctl stop sandboxd
check a_stop_leaves_no_vm '' vms
inside systemctl start sandboxd
check after_a_stop_the_guests_process_is_resumed "$sleeper" inside sandboxd exec "$id" -- pidof sleep
