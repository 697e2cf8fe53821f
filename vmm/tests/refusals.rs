//! Bad input is refused by name, before KVM is touched.

use std::error::Error;
use std::fs;
use std::path::Path;

use vmm::{Config, Disk, Net, Vm};

#[track_caller]
fn refused(config: Config, expected: &str) {
    let error = Vm::boot(config).unwrap_err();
    let message = format!("{error}: {}", error.source().map(ToString::to_string).unwrap_or_default());
    assert!(message.contains(expected), "{message}");
}

/// The headers of an x86-64 ELF file with one segment at `address`.
fn elf(address: u64, size: u64) -> Vec<u8> {
    let words = [0x0001_0102_464c_457f, 0, 0x0001_003e_0002, address, 64, 0, 0x0038_0040 << 32, 1];
    let segment = [1, 0, address, address, size, size, 0];
    words.into_iter().chain(segment).flat_map(u64::to_le_bytes).collect()
}

fn kernel(dir: &Path, bytes: &[u8]) -> Config {
    fs::write(dir.join("kernel"), bytes).unwrap();
    Config::new(dir.join("kernel"))
}

#[test]
fn a_bad_kernel_is_named_with_its_fault() {
    let dir = tempfile::tempdir().unwrap();
    let dir = dir.path();
    refused(Config::new(dir.join("absent")), "absent: No such file");
    refused(Config::new(dir), "Is a directory");
    refused(kernel(dir, b""), "cut short");
    refused(kernel(dir, &[7; 4096]), "not an ELF vmlinux");
    refused(kernel(dir, &[&[0; 0x202][..], b"HdrS"].concat()), "bzImage");
    refused(kernel(dir, &elf(1 << 24, 4096)), "cut short");
    refused(kernel(dir, &elf(0, 8)), "a program rather than a kernel");
    refused(kernel(dir, &elf(u64::MAX - 1, 8)), "does not load between");
}

#[test]
fn a_bad_disk_is_named_with_its_fault() {
    let dir = tempfile::tempdir().unwrap();
    let with = |disk| kernel(dir.path(), &elf(1 << 24, 8)).disk(disk);
    let image = dir.path().join("image");
    refused(with(Disk::writable(&image)), "image for a disk: No such file");
    refused(with(Disk::read_only(dir.path())), "neither a file nor a block device");
    for (size, fault) in [(0, "empty"), (513, "not a multiple of 512")] {
        fs::write(&image, vec![0; size]).unwrap();
        refused(with(Disk::read_only(&image)), fault);
    }
    fs::write(&image, [0; 512]).unwrap();
    refused(with(Disk::copy_on_write(&image, "/nowhere")), "/nowhere");
}

#[test]
fn a_bad_size_is_named_with_its_limit() {
    let dir = tempfile::tempdir().unwrap();
    let good = || kernel(dir.path(), &elf(1 << 24, 8));
    refused(good().vcpus(0), "from 1 to 32, not 0");
    refused(good().vcpus(33), "from 1 to 32, not 33");
    refused(good().memory_mib(63), "from 64 to 262144, not 63");
    refused(good().memory_mib(u32::MAX), "from 64 to 262144");
    refused(good().cmdline(&"x".repeat(2048)), "limit of 2047");
    refused(good().cmdline("a\0b"), "NUL");
    refused(good().net(Net::tap("tap0").mtu(1)), "MTU must be from 1280");
    refused((0..8).fold(good(), |config, _| config.disk(Disk::read_only("x"))), "number of disks");
}
