//! The programs that the emulated host is made with: finding and running them.

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{env, fs, io};

use crate::spawn;

pub(crate) const QEMU: &str = "qemu-system-x86_64";

/// The packages that the emulated host needs and this machine lacks, by Debian's names.
pub fn missing_packages() -> Vec<&'static str> {
    let needed = [
        ("qemu-system-x86", find(QEMU)),
        ("busybox-static", static_busybox()),
        ("e2fsprogs", find("mke2fs")),
        ("xz-utils", find("xz")),
    ];
    needed.into_iter().filter_map(|(package, found)| found.is_none().then_some(package)).collect()
}

/// Whether apt is on the `PATH`.
pub fn has_apt() -> bool {
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|dir| dir.join("apt-get").is_file())
}

fn candidates(name: &str) -> impl Iterator<Item = PathBuf> {
    let mut dirs: Vec<_> = env::split_paths(&env::var_os("PATH").unwrap_or_default()).collect();
    dirs.extend(["/usr/local/sbin", "/usr/sbin", "/sbin", "/usr/bin", "/bin"].map(PathBuf::from));
    dirs.into_iter().map(move |dir| dir.join(name)).filter(|path| {
        fs::metadata(path).is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
    })
}

pub(crate) fn find(name: &str) -> Option<PathBuf> {
    candidates(name).next()
}

/// The `busybox` package installs a dynamic build at the same path, which an initramfs cannot run.
pub(crate) fn static_busybox() -> Option<PathBuf> {
    candidates("busybox").find(|path| fs::read(path).is_ok_and(|elf| is_static(&elf)))
}

fn is_static(elf: &[u8]) -> bool {
    // The loader's path follows the program headers, within the first page.
    elf.starts_with(b"\x7fELF") && !elf.windows(4).take(4096).any(|bytes| bytes == b"/ld-")
}

/// A command that reads nothing, speaks English and does not outlive the calling thread.
pub(crate) fn command(name: &str) -> Command {
    let mut command = Command::new(find(name).unwrap_or_else(|| name.into()));
    command.env("LC_ALL", "C").stdin(Stdio::null());
    spawn::tie_to_caller(&mut command, Vec::new());
    command
}

/// Runs `command` and returns its stdout. A failure carries its stderr.
pub(crate) fn output(command: &mut Command) -> io::Result<Vec<u8>> {
    let name = command.get_program().display().to_string();
    let output = command.output().map_err(|error| io::Error::other(format!("cannot run {name}: {error}")))?;
    if output.status.success() {
        return Ok(output.stdout);
    }
    let stderr = String::from_utf8_lossy(&output.stderr);
    Err(io::Error::other(format!("{name} failed ({}): {}", output.status, stderr.trim())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scripts_and_dynamic_executables_are_not_static() {
        assert!(is_static(b"\x7fELF\0\0\0\0"));
        assert!(!is_static(b"\x7fELF\0/lib64/ld-linux-x86-64.so.2\0"));
        assert!(!is_static(b"#!/bin/sh\n"));
    }

    #[test]
    fn a_failed_tool_is_quoted() {
        let error = output(command("sh").args(["-c", "echo no luck >&2; exit 3"])).unwrap_err();
        assert!(error.to_string().ends_with("no luck"), "{error}");
    }
}
