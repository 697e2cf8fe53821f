//! A guest behind a gateway, and all that it holds.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};

use egressd::{Access, Gateway};
use guest_kernel::{Command, Output};
use rustix::fs::{SeekFrom, seek};
use sandboxd::Sandbox;

use crate::fixtures::{sandbox, small};

/// A sandbox on threads of this process, where its memory and its disk can be searched.
pub struct Guest(pub Sandbox);

impl Guest {
    pub fn start(gateway: &Gateway, access: Access) -> Self {
        Self(sandbox(&small().gateway(gateway.clone()).access(access)))
    }

    pub fn run(&self, command: Command) -> Output {
        self.0.output(command).unwrap()
    }

    /// Calls `look` with all of the guest's RAM, in pieces. It must be the only guest of this process.
    pub fn read_ram(&self, mut look: impl FnMut(&[u8])) {
        let (memory, mut range) = (File::open("/proc/self/mem").unwrap(), 0..0);
        for line in fs::read_to_string("/proc/self/smaps").unwrap().lines() {
            let address = |text| u64::from_str_radix(text, 16).ok();
            if let Some((Some(start), Some(end))) =
                line.split(' ').next().unwrap().split_once('-').map(|(a, b)| (address(a), address(b)))
            {
                range = start..end;
            // Nothing else is kept from both forks and dumps.
            } else if line.starts_with("VmFlags:")
                && line.contains(" dc")
                && line.contains(" dd")
                && !line.contains(" io")
            {
                read(&memory, range.start, range.end, &mut look);
            }
        }
    }

    /// Likewise with all that it has written to its disk, which is in a file that has no name.
    pub fn read_disk(&self, mut look: impl FnMut(&[u8])) {
        for path in fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path()) {
            if fs::metadata(&path).is_ok_and(|file| file.is_file() && file.nlink() == 0) {
                let (file, mut end) = (File::open(path).unwrap(), 0);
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
