//! `cp`: copies files and directories, with their permissions.
//!
//! Symlinks and special files inside a directory are left out, with a warning.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};

use guest_kernel::files::{Entry, FileOp};
use guest_kernel::wire::{self, Kind, Reply};

use super::client::{Client, sandbox_path};
use super::files::{GuestFiles, check_reply, receive_reply};
use crate::cli::output::printable;
use crate::cli::{Failure, Progress, say};
use crate::error::Doing;
use crate::random;
use crate::schema::sandboxes::Sandbox;

// Parts of a file's mode.
const TYPE_BITS: u32 = 0o170_000;
const REGULAR_FILE: u32 = 0o100_000;
const PERMISSION_BITS: u32 = 0o777;

/// `ID:PATH`.
struct GuestPath<'a> {
    id: &'a str,
    path: &'a str,
}

impl<'a> GuestPath<'a> {
    /// `None` for a local path.
    fn parse(text: &'a str) -> Option<Self> {
        let (id, path) = text.split_once(':')?;
        random::is_id(id).then_some(Self { id, path })
    }
}

pub(super) fn copy(
    client: &Client,
    source: &str,
    destination: &str,
    user: Option<String>,
) -> Result<(), Failure> {
    let _progress = Progress::spinning("copying");
    match (GuestPath::parse(source), GuestPath::parse(destination)) {
        (None, Some(to)) => {
            let guest = guest_files(client, to.id, user)?;
            let is_dir = guest.stat(to.path).is_ok_and(|entry| entry.is_dir());
            upload(&guest, Path::new(source), &target_path(source, to.path, is_dir))
        }
        (Some(from), None) => {
            let guest = guest_files(client, from.id, user)?;
            let is_dir = Path::new(destination).is_dir();
            download(&guest, from.path, &target_path(from.path, destination, is_dir))
        }
        _ => Err("write exactly one of the two as ID:PATH".into()),
    }
}

/// Without `user`, the sandbox's default user acts.
fn guest_files<'a>(client: &'a Client, id: &'a str, user: Option<String>) -> Result<GuestFiles<'a>, Failure> {
    let sandbox: Sandbox = client.get(&sandbox_path(id))?;
    Ok(GuestFiles { client, id, user: user.or(sandbox.connection.user) })
}

/// As with `cp -r`, the source goes inside a destination that is a directory, and `DIR/.` means DIR's content.
fn target_path(source: &str, destination: &str, destination_is_dir: bool) -> PathBuf {
    let goes_inside = (destination_is_dir || destination.ends_with('/')) && !source.ends_with("/.");
    match Path::new(source).file_name() {
        Some(name) if goes_inside => Path::new(destination).join(name),
        _ => destination.into(),
    }
}

fn upload(guest: &GuestFiles<'_>, from: &Path, to: &Path) -> Result<(), Failure> {
    let target = to.to_str().ok_or_else(|| format!("the name of {} is not UTF-8", from.display()))?;
    let metadata = fs::metadata(from).on("read", from)?;
    if !metadata.is_dir() {
        let mode = metadata.permissions().mode() & PERMISSION_BITS;
        return guest.write(target, Some(mode), File::open(from).on("read", from)?);
    }
    guest.start(target, FileOp::MakeDir)?;
    for entry in fs::read_dir(from).on("read", from)? {
        let entry = entry?;
        let file_type = entry.file_type()?;
        if file_type.is_dir() || file_type.is_file() {
            upload(guest, &entry.path(), &to.join(entry.file_name()))?;
        } else {
            warn_left_out(&entry.path().to_string_lossy());
        }
    }
    Ok(())
}

fn download(guest: &GuestFiles<'_>, from: &str, to: &Path) -> Result<(), Failure> {
    let top = guest.stat(from)?;
    if !top.is_dir() {
        return download_file(guest, from, top.mode, to);
    }
    fs::create_dir_all(to).on("create", to)?;
    let listing = guest.start(&top.path, FileOp::List { depth: u32::MAX })?;
    let mut reply = listing.first_reply;
    while let Reply::Entries(entries) = reply {
        for entry in entries {
            download_entry(guest, &top.path, &entry, to)?;
        }
        reply = receive_reply(&listing.agent)?;
    }
    Ok(())
}

/// Copies one entry of the guest's directory `top` to its place under `to`.
fn download_entry(guest: &GuestFiles<'_>, top: &str, entry: &Entry, to: &Path) -> Result<(), Failure> {
    let Some(relative) = below(top, &entry.path) else {
        let path = printable(&entry.path);
        return Err(format!("the guest named {path}, which is outside the directory").into());
    };
    let is_regular = entry.mode & TYPE_BITS == REGULAR_FILE;
    if entry.link_target.is_some() || !(entry.is_dir() || is_regular) {
        warn_left_out(&printable(&entry.path));
        return Ok(());
    }
    let target = to.join(relative);
    if target.ancestors().take_while(|ancestor| *ancestor != to).any(Path::is_symlink) {
        return Err(format!("will not write through a symlink on the way to {}", target.display()).into());
    }
    if entry.is_dir() {
        fs::create_dir_all(&target).on("create", &target)?;
        return Ok(());
    }
    download_file(guest, &entry.path, entry.mode, &target)
}

fn download_file(guest: &GuestFiles<'_>, from: &str, mode: u32, to: &Path) -> Result<(), Failure> {
    let agent = guest.start(from, FileOp::Read { offset: 0 })?.agent;
    let mut file = File::options()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(mode & PERMISSION_BITS)
        .open(to)
        .on("write", to)?;
    loop {
        let (kind, bytes) = wire::read_frame(&agent).doing("hear from the sandbox")?;
        // A message follows the last byte, and says whether the whole file was read.
        if matches!(kind, Kind::Message) {
            check_reply(wire::decode(&bytes)?)?;
            return Ok(());
        }
        file.write_all(&bytes).on("write", to)?;
    }
}

fn warn_left_out(path: &str) {
    say(&format!("left out {path}, which is neither a regular file nor a directory"));
}

/// `path` relative to `top`; `None` if `path` lies outside `top`. The guest is not trusted to stay inside.
fn below<'a>(top: &str, path: &'a str) -> Option<&'a Path> {
    let relative = Path::new(path).strip_prefix(top).ok()?;
    let stays_inside = relative.components().all(|part| matches!(part, Component::Normal(_)));
    stays_inside.then_some(relative)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guest_cannot_name_a_path_outside_the_directory() {
        assert_eq!(below("/a", "/a/b/c"), Some(Path::new("b/c")));
        for path in ["/a/../b", "/ab", "/etc/passwd", "a/b"] {
            assert_eq!(below("/a", path), None, "{path}");
        }
    }

    #[test]
    fn a_source_goes_inside_a_directory_unless_it_ends_in_a_dot() {
        assert_eq!(target_path("a/b", "c", true), Path::new("c/b"));
        assert_eq!(target_path("a/b", "c/", false), Path::new("c/b"));
        assert_eq!(target_path("a/b", "c", false), Path::new("c"));
        assert_eq!(target_path("a/b/.", "c", true), Path::new("c"));
    }
}
