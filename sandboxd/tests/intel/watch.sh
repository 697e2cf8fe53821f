#!/busybox sh
# shellcheck shell=dash
# Becomes the agent, and leaves a process that reports on the guest once the agent serves. QEMU has no vsock here.
/busybox mkdir /proc
/busybox mount -t proc proc /proc
{
    # The agent starts its second thread once it has set the guest up and listens.
    until /busybox grep -qE '^Threads:.[2-9]' /proc/1/status; do
        /busybox sleep 1
    done
    # shellcheck disable=SC2016 # The inner shell expands it.
    /busybox chroot /proc/1/root /bin/sh -ec '
        export PATH=/usr/sbin:/usr/bin
        vendor=$(grep -m 1 ^vendor_id /proc/cpuinfo)
        answer=$(python3 -IS -c "print(6 * 7)")
        # This loads a module, whose code is patched for the CPU too.
        ip link add br0 type bridge
        echo "<0>served: ${vendor##* } $answer" >/dev/kmsg'
    /busybox reboot -f
} &
exec /init
