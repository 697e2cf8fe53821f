//! Copies files from an archive into a build's sandbox, by the rules of Docker's COPY.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use globset::{GlobBuilder, GlobMatcher};
use guest_kernel::files::{Body, FileOp, Item};
use guest_kernel::wire::{self, Reply, Request};
use tar::EntryType;

use crate::error::Doing;
use crate::{Error, Sandbox};

pub(super) const PATIENCE: Duration = Duration::from_secs(1800);

pub(super) struct Job {
    /// A pattern, from the root of the build's files.
    pub source: String,
    matcher: GlobMatcher,
    destination: String,
    owner: Option<String>,
    mode: Option<u32>,
}

impl std::fmt::Debug for Job {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        (&self.source, &self.destination, &self.owner, self.mode).fmt(f)
    }
}

fn relative(path: &[u8]) -> io::Result<PathBuf> {
    Ok(oci_disk::entry_path(path).map_err(io::Error::other)?.into_iter().map(OsStr::from_bytes).collect())
}

pub(super) fn pattern(text: &str) -> Result<GlobMatcher, Error> {
    let outside = |_| Error::Invalid(format!("{text:?} is outside the build's folder"));
    let text = relative(text.as_bytes()).map_err(outside)?.to_string_lossy().into_owned();
    let glob = GlobBuilder::new(&text).literal_separator(true).build();
    Ok(glob.map_err(|error| Error::Invalid(error.to_string()))?.compile_matcher())
}

impl Job {
    pub(super) fn new(
        source: String,
        destination: String,
        owner: Option<String>,
        mode: Option<u32>,
    ) -> Result<Self, Error> {
        Ok(Self { matcher: pattern(&source)?, source, destination, owner, mode })
    }

    /// The shortest start of `path` that the source names. A name with brackets also means itself.
    pub(super) fn root_of<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        let literal = Path::new(self.matcher.glob().glob());
        path.ancestors()
            .filter(|it| *it == literal || it.file_name().is_some() && self.matcher.is_match(it))
            .last()
    }

    /// What is in a folder goes into the destination. A file becomes the destination, unless that is a folder.
    fn target(&self, path: &Path, is_dir: bool, into_dir: bool) -> Option<Vec<u8>> {
        let rest = path.strip_prefix(self.root_of(path)?).ok()?;
        let rest = if rest.as_os_str().is_empty() && !is_dir && into_dir {
            path.file_name()?.as_ref()
        } else {
            rest
        };
        Some(Path::new(&self.destination).join(rest).as_os_str().as_bytes().to_vec())
    }

    pub(super) fn perform(&self, sandbox: &Sandbox, archive: File) -> Result<(), Error> {
        let stat =
            Request::File { user: self.owner.clone(), path: self.destination.clone(), op: FileOp::Stat };
        let found = sandbox.call(Some(PATIENCE), |agent| {
            Ok(wire::send(&agent, &stat).and_then(|()| wire::receive(&agent))?)
        })?;
        let into_dir = self.destination.ends_with('/')
            || matches!(found, Reply::Entries(entries) if entries.iter().any(|entry| entry.is_dir()));
        unpack(sandbox, self.owner.clone(), |agent| {
            let size = archive.metadata()?.len();
            let (mut plain, mut count) = (oci_disk::decompress(BufReader::new(archive), size)?, 0_u64);
            oci_disk::each_entry(&mut plain, |entry, _| {
                let (path, link) =
                    (relative(&entry.path_bytes())?, entry.link_name_bytes().unwrap_or_default());
                let body = match entry.header().entry_type() {
                    EntryType::Directory => Body::Dir { is_kept: self.root_of(&path) == Some(&path) },
                    EntryType::Regular | EntryType::GNUSparse => Body::File,
                    EntryType::Symlink => Body::Symlink(link.into()),
                    EntryType::Link => {
                        Body::HardLink(self.target(&relative(&link)?, false, into_dir).unwrap_or_default())
                    }
                    _ => return Ok(()),
                };
                let Some(path) = self.target(&path, matches!(body, Body::Dir { .. }), into_dir) else {
                    return Ok(());
                };
                let modified = Duration::from_secs(entry.header().mtime().unwrap_or(0));
                let item =
                    Item { path, mode: self.mode.unwrap_or(entry.header().mode()? & 0o7777), modified, body };
                count += 1;
                wire::send(&mut *agent, &Some(&item))?;
                if matches!(item.body, Body::File) { wire::send_input(&mut *agent, entry) } else { Ok(()) }
            })?;
            if count > 0 || self.source.contains(['*', '?', '[']) {
                Ok(())
            } else {
                Err(io::Error::new(io::ErrorKind::NotFound, "none has that name"))
            }
        })
    }
}

pub(super) fn make_dir(sandbox: &Sandbox, dir: &str, owner: Option<String>) -> Result<(), Error> {
    let item =
        Item { path: dir.into(), mode: 0o755, modified: Duration::ZERO, body: Body::Dir { is_kept: true } };
    unpack(sandbox, owner, |agent| wire::send(agent, &Some(item)))
}

fn unpack(
    sandbox: &Sandbox,
    owner: Option<String>,
    send: impl FnOnce(&mut BufWriter<&UnixStream>) -> io::Result<()>,
) -> Result<(), Error> {
    let agent = sandbox.agent()?;
    agent
        .set_read_timeout(Some(PATIENCE))
        .and(agent.set_write_timeout(Some(PATIENCE)))
        .doing("set a time-out")?;
    let mut writer = BufWriter::new(&agent);
    let sent = wire::send(&mut writer, &Request::Unpack { owner }).and_then(|()| send(&mut writer));
    match sent.and_then(|()| wire::send(&mut writer, &None::<Item>)).and_then(|()| writer.flush()) {
        // An agent that gives up says why before it hangs up.
        Err(error) if !wire::is_hang_up(&error) => Err(error).doing("copy the files"),
        _ => match wire::receive(&agent).map_err(guest_kernel::Error::from)? {
            Reply::Done => Ok(()),
            refusal => Err(guest_kernel::Error::from(refusal).into()),
        },
    }
}
