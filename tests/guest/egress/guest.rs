//! A guest behind a gateway, and all that it holds.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};

use egressd::{Access, Gateway};
use guest_kernel::{Command, Output};
use rustix::fs::{SeekFrom, seek};
use sandboxd::Sandbox;

use crate::fixtures::{mapped_range, sandbox, small};

/// A sandbox on threads of this process, where its memory and its disk can be searched.
pub struct Guest {
    pub sandbox: Sandbox,
}

impl Guest {
    pub fn start(gateway: &Gateway, access: Access) -> Self {
        Self { sandbox: sandbox(&small().gateway(gateway.clone()).access(access)) }
    }

    pub fn run(&self, command: Command) -> Output {
        self.sandbox.output(command).unwrap()
    }

    /// Calls `look` with all of the guest's RAM, in pieces. It must be the only guest of this process.
    pub fn read_ram(&self, mut look: impl FnMut(&[u8])) {
        let memory = File::open("/proc/self/mem").unwrap();
        let mut mapping = 0..0;
        for line in fs::read_to_string("/proc/self/smaps").unwrap().lines() {
            if let Some(range) = mapped_range(line) {
                mapping = range;
            }
            let Some(flags) = line.strip_prefix("VmFlags:") else { continue };
            // Only guest RAM is kept from both forks and dumps.
            if flags.contains(" dc") && flags.contains(" dd") && !flags.contains(" io") {
                read(&memory, mapping.start, mapping.end, &mut look);
            }
        }
    }

    /// Calls `look` with all that the guest has written to its disk, which is in an unlinked file.
    pub fn read_disk(&self, mut look: impl FnMut(&[u8])) {
        for path in fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path()) {
            if fs::metadata(&path).is_ok_and(|file| file.is_file() && file.nlink() == 0) {
                let file = File::open(path).unwrap();
                let mut end = 0;
                while let Ok(start) = seek(&file, SeekFrom::Data(end)) {
                    end = seek(&file, SeekFrom::Hole(start)).unwrap();
                    read(&file, start, end, &mut look);
                }
            }
        }
    }
}

/// The pieces overlap by a page.
fn read(file: &File, start: u64, end: u64, look: &mut impl FnMut(&[u8])) {
    let mut buffer = vec![0; (1 << 20) + 4096];
    for at in (start..end).step_by(1 << 20) {
        let length = buffer.len().min((end - at).try_into().unwrap());
        file.read_exact_at(&mut buffer[..length], at).unwrap();
        look(&buffer[..length]);
    }
}
