#!/busybox sh
# shellcheck shell=dash
# The emulated host's first process: builds the command's view of the system, then becomes the relay.
set -eu
# A kernel panic would push the real error off the console's tail.
trap '/busybox reboot -f' EXIT

mount() { /busybox mount "$@"; }

mount -t proc proc /proc
# The shared modprobe knows nothing of this kernel.
echo >/proc/sys/kernel/modprobe
for module in /modules/*; do
    # A kernel that we built has none.
    [ ! -e "$module" ] || /busybox insmod "$module"
done

mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000,cache=loose,noatime root /root
mount -t proc proc /root/proc
mount -t sysfs sysfs /root/sys
mount -t debugfs debugfs /root/sys/kernel/debug
mount -t cgroup2 cgroup2 /root/sys/fs/cgroup
read -r controllers </root/sys/fs/cgroup/cgroup.controllers
for controller in $controllers; do
    echo "+$controller" >/root/sys/fs/cgroup/cgroup.subtree_control
done

mount -t devtmpfs devtmpfs /root/dev
cd /root/dev
/busybox mkdir pts shm scratch uncached
mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000,cache=none,noatime uncached uncached
mount -t devpts -o gid=5,mode=620,ptmxmode=666 devpts pts
mount -t tmpfs -o nosuid,nodev tmpfs shm
mount -t ext4 -o noatime,nobarrier,noinit_itable,no_prefetch_block_bitmaps vda scratch
/busybox chmod 1777 scratch
if [ "${swap_mib:=0}" -gt 0 ]; then
    /busybox fallocate -l $((swap_mib << 20)) scratch/.swap
    /busybox chmod 600 scratch/.swap
    /busybox mkswap scratch/.swap >/dev/null
    /busybox swapon scratch/.swap
fi
/busybox chmod 666 kvm net/tun
/busybox ip link set lo up

# A CPU that lost its timer while booting would hang the command later. Stalling here has the boot tried again.
for cpu in $(/busybox seq 0 $(($(/busybox nproc) - 1))); do
    /busybox taskset $((1 << cpu)) /busybox usleep 1000
done

# When any CPU restores its FPU, QEMU rewrites a word of the first CPU's state without a lock. That word
# also says whether a guest is running there, so no guest may.
if [ "$(/busybox nproc)" -eq 3 ]; then
    /busybox taskset -p 6 $$ >/dev/null
fi

# The dot keeps a newline at the end of the path.
relay=$(/busybox cat /relay && echo .)
cd /
exec /busybox switch_root /root "${relay%.}" --inside-emulated-host
