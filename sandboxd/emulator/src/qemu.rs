//! The QEMU process: its command line, its scratch disk and the tail of its console.

use std::fs::File;
use std::io::{self, PipeReader, Read};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command};
use std::thread::{self, JoinHandle};

use crate::error::{During, Error, Result};
use crate::kernel::Kernel;
use crate::{initramfs, spawn, tools};

const SCRATCH_BYTES: u64 = 64 << 30;
const CONSOLE_BYTES: usize = 16 << 10;
const CONSOLE_LINES: usize = 50;
/// Emulated CPUs spend time on waiting for each other, so hosts that share cores are faster with one each.
const ONE_CPU_VARIABLE: &str = "SANDBOXD_EMULATED_ONE_CPU";

/// A loaded machine upsets the kernel's timer checks, though the emulated timers are sound.
const KERNEL_ARGUMENTS: &str = "console=ttyS0 quiet panic=-1 oops=panic no_timer_check tsc=reliable \
                                nowatchdog cryptomgr.notests loop.max_loop=0";
/// Hardening that only costs time on an emulated CPU. Counted runs keep it, as real hosts pay for it.
const UNCOUNTED_KERNEL_ARGUMENTS: &str = "mitigations=off init_on_alloc=0 rodata=off";

/// The emulated hardware.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Machine {
    pub(crate) memory_mib: u32,
    pub(crate) swap_mib: u32,
    pub(crate) counted: bool,
}

/// The descriptors that QEMU inherits.
struct InheritedFds {
    initramfs: RawFd,
    scratch: RawFd,
    port: RawFd,
}

/// A running emulated host. Dropping it kills QEMU.
pub(crate) struct Qemu {
    child: Child,
    console: Option<JoinHandle<String>>,
}

impl Qemu {
    /// Starts the host, and returns it with the outer end of its relay port.
    pub(crate) fn start(machine: Machine, kernel: &Kernel, cache: &Path) -> Result<(Self, UnixStream)> {
        let relay = std::env::current_exe()
            .and_then(|path| path.canonicalize())
            .during("find this executable, which must stay in place while it runs")?;
        let busybox = tools::static_busybox().ok_or(Error::MissingPackages(vec!["busybox-static"]))?;
        let initramfs = initramfs::assemble(kernel, &busybox, &relay)
            .during(format!("assemble an initramfs from {}", kernel.modules().display()))?;
        // The cache is rarely on a tmpfs, but it may be read-only.
        let scratch = scratch_disk(cache)
            .or_else(|_| scratch_disk(&std::env::temp_dir()))
            .during("make the emulated host's scratch disk in the cache or in TMPDIR")?;
        let version = tools::output(tools::command(tools::QEMU).arg("--version")).during("run QEMU")?;
        let (port, inner_port) = UnixStream::pair().during("make a socket for QEMU")?;
        let (console, console_writer) = io::pipe().during("make a pipe for QEMU")?;

        let fds = InheritedFds {
            initramfs: initramfs.as_raw_fd(),
            scratch: scratch.as_raw_fd(),
            port: inner_port.as_raw_fd(),
        };
        let mut command = tools::command(tools::QEMU);
        add_arguments(&mut command, machine, &String::from_utf8_lossy(&version), &fds);
        command.arg("-kernel").arg(kernel.image());
        command.stdout(console_writer.try_clone().during("make a pipe for QEMU")?).stderr(console_writer);
        spawn::tie_to_caller(&mut command, vec![fds.initramfs, fds.scratch, fds.port]);
        let child = command.spawn().during("start QEMU")?;
        Ok((Self { child, console: Some(thread::spawn(|| tail(console))) }, port))
    }

    pub(crate) fn stop(&mut self) {
        // Both fail only if QEMU is gone already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    /// Stops the host, and returns an error that says `what` it did and quotes the end of its console.
    pub(crate) fn into_error(mut self, what: &str) -> Error {
        let console = self.console.take();
        drop(self);
        let console = console.and_then(|thread| thread.join().ok()).unwrap_or_default();
        Error::Died { what: what.into(), console }
    }
}

impl Drop for Qemu {
    fn drop(&mut self) {
        self.stop();
    }
}

fn add_arguments(command: &mut Command, machine: Machine, version: &str, fds: &InheritedFds) {
    let InheritedFds { initramfs, scratch, port } = fds;
    command.args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-nic", "none"]);
    command.args(["-accel", "tcg", "-M", "q35,sata=off,smbus=off", "-serial", "stdio"]);
    command.args(["-m", &format!("{}M", machine.memory_mib)]);
    let wants_one_cpu = machine.counted || std::env::var_os(ONE_CPU_VARIABLE).is_some();
    command.args(["-smp", &cpus(wants_one_cpu, version).to_string()]);
    // The kernel hands an argument that it does not know to `init.sh`, as a variable.
    let arguments = format!("{KERNEL_ARGUMENTS} swap_mib={}", machine.swap_mib);
    if machine.counted {
        // With fast string moves, each byte copied would count as an instruction.
        command.args(["-icount", "shift=0,sleep=off", "-cpu", "max,-erms,-fsrm"]);
        command.args(["-append", &arguments]);
    } else {
        // Five-level paging lengthens every emulated page walk.
        command.args(["-cpu", "max,-la57,-erms,-fsrm"]);
        command.args(["-append", &format!("{arguments} {UNCOUNTED_KERNEL_ARGUMENTS}")]);
    }
    command.args(["-initrd", &format!("/proc/self/fd/{initramfs}")]);
    // The caller's files are shared twice, as `init.sh` mounts them with and without a cache.
    for share in ["root", "uncached"] {
        command.args(["-fsdev", &format!("local,id={share},path=/,security_model=none,multidevs=remap")]);
        command.args(["-device", &format!("virtio-9p-pci,fsdev={share},mount_tag={share}")]);
    }
    let drive = "if=none,id=scratch,format=raw,cache=unsafe,werror=report,file.locking=off";
    command.args(["-drive", &format!("{drive},file=/proc/self/fd/{scratch}")]);
    command.args(["-device", "virtio-blk-pci,drive=scratch"]);
    command.args(["-chardev", &format!("socket,id=relay,fd={port}")]);
    command.args(["-device", "virtio-serial-pci,max_ports=2", "-device", "virtserialport,chardev=relay"]);
}

/// Before 8.1, QEMU crashes a kernel that patches its own code while another CPU runs.
/// Of three, the first runs no command: see `init.sh`.
fn cpus(wants_one: bool, version: &str) -> u8 {
    let (_, number) = version.split_once("version ").unwrap_or_default();
    let mut parts = number.split(|c: char| !c.is_ascii_digit()).map(|part| part.parse().unwrap_or(0_u32));
    let major = parts.next().unwrap_or(0);
    let minor = parts.next().unwrap_or(0);
    if !wants_one && (major, minor) >= (8, 1) { 3 } else { 1 }
}

/// An empty ext4 in a sparse file that has no name, and so cannot be left behind.
fn scratch_disk(dir: &Path) -> io::Result<File> {
    let disk = tempfile::tempfile_in(dir)?;
    disk.set_len(SCRATCH_BYTES)?;
    let mut mke2fs = tools::command("mke2fs");
    mke2fs.args(["-qF", "-t", "ext4", "-m", "0", "-O", "^has_journal,^resize_inode,sparse_super2"]);
    mke2fs.args(["-E", "lazy_itable_init=1,nodiscard,num_backup_sb=0", "/proc/self/fd/0"]);
    tools::output(mke2fs.stdin(disk.try_clone()?))?;
    Ok(disk)
}

/// Reads the console to its end, and returns the last lines.
fn tail(mut console: PipeReader) -> String {
    let mut kept = Vec::new();
    let mut buffer = [0; 4096];
    loop {
        match console.read(&mut buffer) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Ok(0) | Err(_) => break,
            Ok(count) => kept.extend_from_slice(&buffer[..count]),
        }
        kept.drain(..kept.len().saturating_sub(CONSOLE_BYTES));
    }
    let text = String::from_utf8_lossy(&kept).replace(|c: char| c.is_control() && c != '\n', "");
    let lines: Vec<_> = text.lines().filter(|line| !line.is_empty()).collect();
    lines[lines.len().saturating_sub(CONSOLE_LINES)..].join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn more_than_one_cpu_needs_qemu_8_1_and_the_wall_clock() {
        for (version, expected) in [("7.2.19", 1), ("8.0.4", 1), ("8.1.0", 3), ("10.0.2", 3), ("?", 1)] {
            let banner = format!("QEMU emulator version {version} (Debian 1:9.9+ds)");
            assert_eq!(cpus(false, &banner), expected, "{version}");
            assert_eq!(cpus(true, &banner), 1);
        }
    }
}
