//! Copies files from a sandbox of an earlier stage, with no stop on the host.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use guest_kernel::files::{Body, FileOp, Packed};
use guest_kernel::wire::{self, Fault, Reply, Request};
use shared_folders::path;

use super::copy::{Copying, Job, has_wildcard, pattern};
use super::unpacker::patient_agent;
use crate::{Sandbox, packed};

/// What a running guest has at its root that is none of the image's.
const NOT_COPIED: [&str; 4] = ["/dev", "/lost+found", "/proc", "/sys"];
/// The most entries of a directory that is listed, and the most matches of a wildcard.
const MAX_PATHS: usize = 100_000;

pub(super) fn copy(from: &Sandbox, to: &Sandbox, job: &Job) -> Result<(), crate::Error> {
    job.perform(to, |copying| {
        let is_whole_root = job.source_names().next().is_none();
        let tops = if is_whole_root { list(from, "/".as_ref())? } else { find_sources(from, job)? };
        for top in tops.iter().filter(|top| !NOT_COPIED.iter().any(|own| top.starts_with(own))) {
            // A symlink that the source itself names stands for its target.
            copy_tree(from, top, !is_whole_root, copying)?;
        }
        Ok(())
    })
}

fn failure(reply: Reply) -> io::Error {
    io::Error::other(guest_kernel::Error::from(reply))
}

fn too_many() -> io::Error {
    io::Error::other(format!("a wildcard meets over {MAX_PATHS} files"))
}

/// Expands the source's wildcards. A path that it returns need not exist.
fn find_sources(sandbox: &Sandbox, job: &Job) -> io::Result<Vec<PathBuf>> {
    let mut paths = vec![PathBuf::from("/")];
    for name in job.source_names() {
        if !has_wildcard(name) {
            paths.iter_mut().for_each(|path| path.push(name));
            continue;
        }
        let matcher = pattern(name).map_err(io::Error::other)?;
        let is_named =
            |path: &PathBuf| path.file_name().is_some_and(|own| own == name || matcher.is_match(own));
        for dir in std::mem::take(&mut paths) {
            paths.extend(list(sandbox, &dir)?.into_iter().filter(is_named));
            if paths.len() > MAX_PATHS {
                return Err(too_many());
            }
        }
    }
    Ok(paths)
}

/// What is not a directory has no entries.
fn list(sandbox: &Sandbox, dir: &Path) -> io::Result<Vec<PathBuf>> {
    let root = || Some("0".to_owned());
    let path = dir.as_os_str().as_bytes();
    if !sandbox.stat(root(), path).map_err(io::Error::other)?.is_some_and(|entry| entry.is_dir()) {
        return Ok(Vec::new());
    }
    let agent = patient_agent(sandbox).map_err(io::Error::other)?;
    wire::send(&agent, &Request::File { user: root(), path: path.into(), op: FileOp::List { depth: 1 } })?;
    let mut paths = Vec::new();
    while paths.len() <= MAX_PATHS {
        match wire::receive(&agent)? {
            Reply::Entries(entries) => paths.extend(
                entries.iter().filter_map(|entry| Some(dir.join(Path::new(&entry.path).file_name()?))),
            ),
            Reply::Done => return Ok(paths),
            other => return Err(failure(other)),
        }
    }
    Err(too_many())
}

fn copy_tree(from: &Sandbox, top: &Path, follows_top: bool, copying: &mut Copying<'_, '_>) -> io::Result<()> {
    let top = top.as_os_str().as_bytes();
    let agent = patient_agent(from).map_err(io::Error::other)?;
    wire::send(&agent, &Request::Pack { user: Some("0".into()), path: top.into(), follows_top })?;
    match wire::receive(&agent)? {
        Reply::Done => {}
        // The job knows whether that matters.
        Reply::Refused { fault: Fault::NotFound, .. } => return Ok(()),
        other => return Err(failure(other)),
    }
    let last = packed::read(agent, &mut |packed, contents| {
        let Packed::Item { mut item, uid, gid, .. } = packed else { return Ok(()) };
        item.path = path::join(top, &item.path);
        if let Body::HardLink(other) = &mut item.body {
            *other = path::join(top, other);
        }
        copying.add(item, [uid.into(), gid.into()], contents)
    })?;
    if matches!(last, Reply::Done) { Ok(()) } else { Err(failure(last)) }
}
