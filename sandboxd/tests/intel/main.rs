//! Boots our kernel and its agent on QEMU's Intel CPUs. QEMU is the machine here, so this tests the guest and not our VMM.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::{Command, Stdio};

use sandboxd::Cache;

/// Linux picks other mitigations for each.
const MODELS: [&str; 4] = ["Haswell", "Skylake-Server", "Icelake-Server", "SapphireRapids"];
const TIMEOUT_SECONDS: &str = "600";

const MEMORY: u32 = 256 << 20;
const ZERO_PAGE: u32 = 3 << 20;
const INITRD: u32 = 128 << 20;
/// Where the firmware's MP table starts.
const END_OF_BASE_MEMORY: u32 = 0x9_fc00;
const HIGH_MEMORY: u32 = 1 << 20;

/// Without kvmclock the kernel would have to measure the TSC, which fails on a busy machine.
const CMDLINE: &str =
    "console=ttyS0 reboot=t panic=-1 tsc_early_khz=2500000 virtio_mmio.device=512@0xfeb00000:5 rdinit=/watch";

#[test]
#[ignore = "for --full: the other tests boot the guest on the host's own CPU"]
fn the_guest_boots_to_its_agent_and_runs_programs_on_intels_cpus() {
    let base = Cache::default().template("base").unwrap();
    let dir = tempfile::tempdir().unwrap();
    symlink(base.kernel(), dir.path().join("vmlinux")).unwrap();
    symlink(base.disk().unwrap(), dir.path().join("disk")).unwrap();
    let initrd = initrd();
    fs::write(dir.path().join("zero-page"), zero_page(initrd.len().try_into().unwrap())).unwrap();
    fs::write(dir.path().join("initrd"), initrd).unwrap();
    assemble_entry(dir.path());

    for model in MODELS {
        let console = boot(dir.path(), model);
        assert!(console.contains("served: GenuineIntel 42"), "on {model}:\n{console}");
        for fault in ["WARNING: CPU", "BUG:", "Unpatched"] {
            assert!(!console.contains(fault), "{fault:?} on {model}:\n{console}");
        }
    }
}

/// Our own initramfs, and behind it a second archive with `watch.sh`.
fn initrd() -> Vec<u8> {
    let mut archive = guest_kernel::INITRD.to_vec();
    let busybox = fs::read("/bin/busybox").unwrap();
    let members: [(&str, &[u8]); 3] =
        [("busybox", &busybox), ("watch", include_bytes!("watch.sh")), ("TRAILER!!!", &[])];
    for (name, content) in members {
        // In cpio's "newc" format: inode, mode, uid, gid, links, mtime, size, four device numbers, name size, checksum.
        let fields = [0, 0o100_755, 0, 0, 1, 0, content.len(), 0, 0, 0, 0, name.len() + 1, 0];
        let header = fields.map(|field| format!("{field:08x}")).concat();
        for part in [format!("070701{header}{name}\0").as_bytes(), content] {
            archive.extend(part);
            archive.resize(archive.len().next_multiple_of(4), 0);
        }
    }
    archive
}

/// The boot protocol's `boot_params`, and on the next page the command line.
fn zero_page(initrd_size: u32) -> Vec<u8> {
    const E820_RAM: u32 = 1;
    let mut page = vec![0; 4096];
    let mut put = |offset: usize, bytes: &[u8]| page[offset..][..bytes.len()].copy_from_slice(bytes);
    put(0x1fe, b"\x55\xaa\0\0HdrS");
    // The type of the loader, the initrd's address and size, and the command line's address.
    put(0x210, &[0xff]);
    put(0x218, &INITRD.to_le_bytes());
    put(0x21c, &initrd_size.to_le_bytes());
    put(0x228, &(ZERO_PAGE + 4096).to_le_bytes());
    // The memory map has two entries, each a 64-bit address and size, and a type.
    put(0x1e8, &[2]);
    let map = [[0, 0, END_OF_BASE_MEMORY, 0, E820_RAM], [HIGH_MEMORY, 0, MEMORY - HIGH_MEMORY, 0, E820_RAM]];
    put(0x2d0, &Vec::from_iter(map.as_flattened().iter().flat_map(|word| word.to_le_bytes())));
    page.extend(format!("{CMDLINE} {}\0", guest_kernel::CMDLINE).bytes());
    page
}

/// Makes the file `enter` in `dir`.
fn assemble_entry(dir: &Path) {
    const ELF_ENTRY: usize = 24;
    let vmlinux = fs::read(dir.join("vmlinux")).unwrap();
    let entry = u64::from_le_bytes(*vmlinux[ELF_ENTRY..].first_chunk().unwrap());
    fs::write(dir.join("enter.s"), include_str!("enter.s")).unwrap();
    let script = format!(
        "as --defsym ENTRY={entry} --defsym ZERO_PAGE={ZERO_PAGE} -o enter.o enter.s
        objcopy --output-target=binary --only-section=.text enter.o enter"
    );
    assert!(Command::new("sh").args(["-ec", &script]).current_dir(dir).status().unwrap().success());
}

/// Returns all that the guest and QEMU have printed.
fn boot(dir: &Path, model: &str) -> String {
    let mut qemu = Command::new("timeout");
    qemu.args([TIMEOUT_SECONDS, "qemu-system-x86_64"]);
    qemu.args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-nic", "none"]);
    // Like our own machine, this one has an MP table and virtio-mmio, and neither ACPI nor PCI.
    qemu.args(["-M", "microvm,acpi=off,auto-kernel-cmdline=off", "-accel", "tcg", "-cpu", model]);
    qemu.args(["-m", &format!("{}M", MEMORY >> 20), "-serial", "stdio", "-kernel", "enter"]);
    qemu.args(["-device", "loader,file=vmlinux"]);
    qemu.args(["-device", &format!("loader,file=zero-page,addr={ZERO_PAGE:#x},force-raw=on")]);
    qemu.args(["-device", &format!("loader,file=initrd,addr={INITRD:#x},force-raw=on")]);
    qemu.args(["-global", "virtio-mmio.force-legacy=false"]);
    qemu.args(["-drive", "if=none,id=root,format=raw,snapshot=on,file=disk"]);
    qemu.args(["-device", "virtio-blk-device,drive=root,bus=virtio-mmio-bus.0"]);
    let output = qemu.current_dir(dir).stdin(Stdio::null()).output().unwrap();
    String::from_utf8_lossy(&[output.stderr, output.stdout].concat()).into_owned()
}
