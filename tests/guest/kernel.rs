//! What ordinary programs need of a distribution's kernel, and of a container.

use crate::fixtures::*;

#[test]
fn bridges_policy_routes_loop_devices_and_traffic_control_work_with_no_set_up() {
    let sandbox = sandbox(&small());
    let script = "
        grep -qw overlay /proc/filesystems; test -e /proc/net/ip_tables_names
        ip link add br0 type bridge; ip link add v0 type veth peer name v1; ip link set v0 master br0
        ip rule add from 192.0.2.0/24 table 7; ip rule | grep -c 'lookup 7'
        tc qdisc add dev v0 root netem delay 1ms
        truncate -s 1M /disk; losetup --find --show /disk
        unshare --mount sh -ec 'mount -t tmpfs t /mnt; cd /mnt; mkdir l u w
            mount -t overlay o -o lowerdir=l,upperdir=u,workdir=w l; mount -t binfmt_misc b /proc/sys/fs/binfmt_misc'
        ss -Hx >/dev/null; ip -6 -o address show lo | grep -c ::1/128";
    assert_eq!(sh(&sandbox, script), "1\n/dev/loop0\n1");
}

#[test]
fn a_user_finds_what_a_container_has() {
    let sandbox = sandbox(&small());
    let script = "
        ping -qc1 127.0.0.1 >/dev/null; ulimit -Sn; grep -cxE '[0-9a-f]{32}' /etc/machine-id
        touch /dev/mqueue/queue; cut -c -7 /dev/mqueue/queue; LC_ALL=en_US.UTF-8 locale charmap
        for tool in npm gcc g++ make pkg-config jq rg unzip xz wget ssh less editor; do command -v $tool >/dev/null; done
        ls /usr/include/python3*/Python.h | wc -l";
    assert_eq!(
        stdout_of(sandbox.output(shell(script).user("user")).unwrap()),
        "1048576\n1\nQSIZE:0\nUTF-8\n1"
    );
}

const SYSTEM_CALLS: &str = r#"
import ctypes, os, struct
libc = ctypes.CDLL(None, use_errno=True)
def call(name, number, *arguments):
    assert libc.syscall(number, *arguments) >= 0, (name, os.strerror(ctypes.get_errno()))
call('io_uring_setup', 425, 4, ctypes.create_string_buffer(120))
call('bpf: make a map', 321, 0, struct.pack('4I', 2, 4, 4, 1), 16)
call('fanotify_init', 300, 0, 0)
call('userfaultfd', 323, 1)
call('add_key', 248, b'user', b'name', b'value', 5, -2)
assert 'rchar' in open('/proc/self/io').read()

# A program for i386, which exits with 42.
code = bytes.fromhex('b801000000 bb2a000000 cd80')
start = 0x8048000
header = struct.pack('<4s3B9x2H5I6H', b'\x7fELF', 1, 1, 1, 2, 3, 1, start + 84, 52, 0, 0, 52, 32, 1, 0, 0, 0)
segment = struct.pack('<8I', 1, 0, start, start, 96, 96, 5, 4096)
with open('/old', 'wb', opener=lambda path, flags: os.open(path, flags, 0o755)) as program:
    program.write(header + segment + code)
print(os.spawnl(os.P_WAIT, '/old', 'old'))
"#;

#[test]
fn newer_system_calls_and_older_programs_work() {
    assert_eq!(stdout_of(sandbox(&small()).output(python(SYSTEM_CALLS)).unwrap()), "42");
}

/// Asking for an interface with a module's name loads that module.
#[test]
fn a_module_loads_by_its_name_with_those_that_it_needs() {
    let sandbox = sandbox(&small());
    let names = "br_netfilter ip6table_nat nft_compat squashfs vfat vxlan xt_set";
    let script = format!(
        "for name in {names}; do ip link show $name 2>/dev/null || :; test -d /sys/module/$name || echo $name; done
        dmesg | grep -E 'WARNING|BUG|Unknown symbol' || :"
    );
    assert_eq!(sh(&sandbox, &script), "");
}

/// A return that the boot has missed would make the kernel warn.
#[test]
fn on_a_cpu_that_needs_return_thunks_every_return_is_patched() {
    let vm = boot(config().cmdline("retbleed=unret,force").memory_mib(128));
    let script = "grep -o 'untrained return thunk' /sys/devices/system/cpu/vulnerabilities/retbleed
        ip link add br0 type bridge; dmesg | grep -E 'WARNING: CPU|Unpatched' || :";
    assert_eq!(run(&vm, shell(script)), "untrained return thunk");
}
