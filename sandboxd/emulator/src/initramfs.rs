//! The emulated host's initramfs. It takes milliseconds to assemble, so each run makes its own.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{MemfdFlags, memfd_create};

use crate::kernel::Kernel;

const DIRECTORY: u32 = 0o040_755;
const FILE: u32 = 0o100_755;

/// Returns an archive, in memory, whose init hands over to the executable at `relay`.
pub(crate) fn assemble(kernel: &Kernel, busybox: &Path, relay: &Path) -> io::Result<File> {
    let mut archive = Vec::new();
    for name in ["modules", "proc", "root"] {
        append(&mut archive, name, DIRECTORY, &[]);
    }
    append(&mut archive, "init", FILE, include_bytes!("init.sh"));
    append(&mut archive, "busybox", FILE, &fs::read(busybox)?);
    append(&mut archive, "relay", FILE, relay.as_os_str().as_bytes());
    for module in fs::read_dir(kernel.modules())? {
        let module = module?;
        let name = format!("modules/{}", module.file_name().display());
        append(&mut archive, &name, FILE, &fs::read(module.path())?);
    }
    append(&mut archive, "TRAILER!!!", 0, &[]);

    let mut file = File::from(memfd_create("initramfs", MemfdFlags::CLOEXEC)?);
    file.write_all(&archive)?;
    Ok(file)
}

/// Appends one member in cpio's "newc" format.
fn append(archive: &mut Vec<u8>, name: &str, mode: u32, content: &[u8]) {
    archive.extend_from_slice(b"070701");
    // Inode, mode, uid, gid, links, mtime, size, four device numbers, name size, checksum.
    for field in [0, mode as usize, 0, 0, 1, 0, content.len(), 0, 0, 0, 0, name.len() + 1, 0] {
        archive.extend_from_slice(format!("{field:08x}").as_bytes());
    }
    for part in [format!("{name}\0").as_bytes(), content] {
        archive.extend_from_slice(part);
        archive.resize(archive.len().next_multiple_of(4), 0);
    }
}
