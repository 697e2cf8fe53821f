//! Bad input is refused with an error that names the cause, before KVM is touched.

use std::error::Error;
use std::fs;
use std::path::Path;

use vmm::{Config, Disk, Net, Vm};

#[track_caller]
fn assert_refused(config: Config, expected: &str) {
    let error = Vm::boot(config).unwrap_err();
    let message = format!("{error}: {}", error.source().map(ToString::to_string).unwrap_or_default());
    assert!(message.contains(expected), "{message}");
}

/// The headers of an x86-64 ELF file with one segment at `address`.
fn elf(address: u64, size: u64) -> Vec<u8> {
    // Little-endian words: magic, padding, type and machine, entry, two table offsets, sizes, one segment.
    let header = [0x0001_0102_464c_457f, 0, 0x0001_003e_0002, address, 64, 0, 0x0038_0040 << 32, 1];
    // PT_LOAD, file offset, virtual and physical address, size in the file and in memory, alignment.
    let segment = [1, 0, address, address, size, size, 0];
    header.into_iter().chain(segment).flat_map(u64::to_le_bytes).collect()
}

fn kernel(dir: &Path, bytes: &[u8]) -> Config {
    fs::write(dir.join("kernel"), bytes).unwrap();
    Config::new(dir.join("kernel"))
}

#[test]
fn a_bad_kernel_is_named_with_its_fault() {
    let dir = tempfile::tempdir().unwrap();
    let dir = dir.path();
    assert_refused(Config::new(dir.join("absent")), "absent: No such file");
    assert_refused(Config::new(dir), "Is a directory");
    assert_refused(kernel(dir, b""), "cut short");
    assert_refused(kernel(dir, &[7; 4096]), "not an ELF vmlinux");
    assert_refused(kernel(dir, &[&[0; 0x202][..], b"HdrS"].concat()), "bzImage");
    assert_refused(kernel(dir, &elf(1 << 24, 4096)), "cut short");
    assert_refused(kernel(dir, &elf(0, 8)), "a program rather than a kernel");
    assert_refused(kernel(dir, &elf(u64::MAX - 1, 8)), "does not load between");
}

#[test]
fn a_bad_disk_is_named_with_its_fault() {
    let dir = tempfile::tempdir().unwrap();
    let with = |disk| kernel(dir.path(), &elf(1 << 24, 8)).disk(disk);
    let image = dir.path().join("image");
    assert_refused(with(Disk::writable(&image)), "image for a disk: No such file");
    assert_refused(with(Disk::read_only(dir.path())), "neither a file nor a block device");
    for (size, fault) in [(0, "empty"), (513, "not a multiple of 512")] {
        fs::write(&image, vec![0; size]).unwrap();
        assert_refused(with(Disk::read_only(&image)), fault);
    }
    fs::write(&image, [0; 512]).unwrap();
    assert_refused(with(Disk::copy_on_write(&image, "/nowhere")), "/nowhere");
}

#[test]
fn a_bad_size_is_named_with_its_limit() {
    let dir = tempfile::tempdir().unwrap();
    let good = || kernel(dir.path(), &elf(1 << 24, 8));
    assert_refused(good().vcpus(0), "from 1 to 32, not 0");
    assert_refused(good().vcpus(33), "from 1 to 32, not 33");
    assert_refused(good().memory_mib(63), "from 64 to 262144, not 63");
    assert_refused(good().memory_mib(u32::MAX), "from 64 to 262144");
    assert_refused(good().cmdline(&"x".repeat(2048)), "limit of 2047");
    assert_refused(good().cmdline("a\0b"), "NUL");
    assert_refused(good().net(Net::tap("tap0").mtu(1)), "MTU must be from 1280");
    let mut eight_disks = good();
    for _ in 0..8 {
        eight_disks = eight_disks.disk(Disk::read_only("x"));
    }
    assert_refused(eight_disks, "number of disks");
}
