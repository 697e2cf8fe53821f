//! The machine that a guest sees, and how its end is reported.

use guest_kernel::{AGENT_PORT, READY_PORT, Status};
use vmm::{Error, Exit, Vm};

use crate::fixtures::*;

#[test]
fn two_vcpus_both_run_code() {
    let vm = boot(config().vcpus(2));
    let script = "nproc; for cpu in 0 1; do taskset -c $cpu cut -d' ' -f39 /proc/self/stat; done";
    assert_eq!(run(&vm, shell(script)), "2\n0\n1");
}

#[test]
fn the_largest_and_smallest_machines_boot() {
    let cpus = scaled(5, 32);
    assert_eq!(run(&boot(config().vcpus(cpus).memory_mib(256)), shell("nproc")), cpus.to_string());
    assert_eq!(run(&boot(config().memory_mib(64)), python("print(6*7)")), "42");
}

#[test]
fn memory_beyond_the_device_hole_holds_data() {
    for gib in scaled(vec![4], vec![4, 16]) {
        let vm = boot(config().memory_mib(gib << 10));
        let total: u32 =
            run(&vm, shell("awk '/MemTotal/ { print int($2 / 1024) }' /proc/meminfo")).parse().unwrap();
        assert!(total > gib * 980, "{total} MiB of {gib} GiB");
        let program = "import ctypes, struct
data = ctypes.create_string_buffer(b'x' * (4 << 20))
pages = open('/proc/self/pagemap', 'rb', buffering=0)
pages.seek(ctypes.addressof(data) // 4096 * 8)
top = max(entry % 2**55 for entry in struct.unpack('1024Q', pages.read(8192))) * 4096
print(top >= 4 << 30, data.value.count(b'x'))";
        assert_eq!(run(&vm, python(program)), "True 4194304");
    }
}

#[test]
fn the_kernel_is_fit_for_real_work() {
    let script = r#"cd /tmp; mkdir low up work top; echo overlay >low/f
mount -t overlay -o lowerdir=low,upperdir=up,workdir=work none top; cat top/f
mkdir /sys/fs/cgroup/test; grep -ow memory /sys/fs/cgroup/cgroup.controllers
sudo -u user unshare -rnpfm --mount-proc sh -c 'echo pid $$'
sudo -u user test -w /dev/fuse; grep -ow fuse /proc/filesystems
(sleep 0 &); python3 -IS -c "
import ctypes, os, socket
os.setxattr('low/f', 'user.k', b'xattr'); print(os.getxattr('low/f', 'user.k').decode())
server = socket.create_server(('::1', 7), family=socket.AF_INET6); print(socket.create_connection(('::1', 7)).getpeername()[0])
print(os.isatty(os.openpty()[1]), ctypes.CDLL(None).inotify_init() > 0)"
echo zombies $(grep -l '^State:.Z' /proc/[0-9]*/status | wc -l)"#;
    assert_eq!(
        run(&boot(config()), shell(script)),
        "overlay\nmemory\npid 1\nfuse\nxattr\n::1\nTrue True\nzombies 0"
    );
}

#[test]
fn panic_reboot_and_power_off_are_told_apart() {
    for (key, expected) in [('c', Exit::GuestPanic), ('b', Exit::Reboot), ('o', Exit::Shutdown)] {
        let vm = boot(config());
        let script = format!("echo {key} >/proc/sysrq-trigger; sleep 1000");
        assert!(shell(&script).output(vm.connect(AGENT_PORT).unwrap()).is_err());
        assert_eq!(vm.wait_timeout(TIMEOUT), Some(expected.clone()), "{}", vm.console_tail());
        assert_eq!(vm.console_tail().contains("Kernel panic"), expected == Exit::GuestPanic);
        assert!(matches!(vm.connect(AGENT_PORT), Err(Error::Stopped(exit)) if exit == expected));
    }
}

#[test]
fn running_out_of_memory_is_reported_and_the_guest_goes_on() {
    let vm = boot(config().memory_mib(64));
    let hog = shell("tail /dev/zero").output(vm.connect(AGENT_PORT).unwrap()).unwrap();
    assert_eq!(hog.status, Status::OutOfMemory);
    let killed = shell("kill -9 $$").output(vm.connect(AGENT_PORT).unwrap()).unwrap();
    assert_eq!(killed.status, Status::Signalled(9));
}

#[test]
fn the_console_says_why_a_guest_did_not_start() {
    let vm = Vm::boot(diskless().console(true)).unwrap();
    assert!(matches!(vm.accept(READY_PORT, TIMEOUT), Err(Error::Stopped(Exit::GuestPanic))));
    let console = vm.console_tail();
    assert!(
        console.contains("Linux version 6.12") && console.contains("cannot mount the first disk"),
        "{console}"
    );
}
