//! The VMM's own work, from the call until a tiny guest's first instructions have run.

use std::os::unix::net::UnixDatagram;

use benchmarks::{Sample, Suite};
use vmm::{Config, Disk, Exit, Net, Vm};

/// An ELF kernel that asks for a reboot at once: `mov al, 0xfe; out 0x64, al`.
fn tiny_guest() -> Vec<u8> {
    let address = 1 << 20;
    // In words of 8 bytes: the magic number and class, padding, the type and machine, the entry point, the offsets
    // of the program and section headers, the headers' sizes, and the count of segments.
    let header = [0x0001_0102_464c_457f, 0, 0x0001_003e_0002, address, 64, 0, 0x0038_0040 << 32, 1];
    // PT_LOAD, the offset in the file, the virtual and physical addresses, both sizes, and the alignment.
    let segment = [1, 120, address, address, 8, 8, 0];
    let code = [0x64e6_feb0];
    header.into_iter().chain(segment).chain(code).flat_map(u64::to_le_bytes).collect()
}

pub fn measure(suite: &mut Suite) {
    suite.measure("vmm_setup", || {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join("kernel"), tiny_guest()).unwrap();
        std::fs::write(dir.path().join("disk"), [0; 4096]).unwrap();
        move || {
            let (_ours, theirs) = UnixDatagram::pair().unwrap();
            let disk = Disk::copy_on_write(dir.path().join("disk"), dir.path());
            let config = Config::new(dir.path().join("kernel")).disk(disk).net(Net::frames(theirs));
            let sample = Sample::start();
            let vm = Vm::boot(config).unwrap();
            assert_eq!(vm.wait(), Exit::Reboot);
            sample.stop()
        }
    });
}
