//! Copies files from an archive into a build's sandbox, by the rules of Docker's COPY.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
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

/// The longest that the agent may be silent while it writes files.
pub(super) const TIMEOUT: Duration = Duration::from_secs(1800);

/// One COPY, with its variables expanded.
pub(super) struct Job {
    /// A glob pattern, from the root of the build's files.
    pub source: String,
    matcher: GlobMatcher,
    destination: String,
    owner: Option<String>,
    mode: Option<u32>,
}

/// Fails for a path that leaves its root.
fn relative_path(path: &[u8]) -> io::Result<PathBuf> {
    let components = oci_disk::entry_path(path).map_err(io::Error::other)?;
    Ok(components.into_iter().map(OsStr::from_bytes).collect())
}

/// Compiles a glob pattern that is relative to the build's directory.
pub(super) fn pattern(text: &str) -> Result<GlobMatcher, Error> {
    let Ok(path) = relative_path(text.as_bytes()) else {
        return Err(Error::Invalid(format!("{text:?} is outside the build's folder")));
    };
    let glob = GlobBuilder::new(&path.to_string_lossy())
        .literal_separator(true)
        .build()
        .map_err(|error| Error::Invalid(error.to_string()))?;
    Ok(glob.compile_matcher())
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

    /// Text that changes with any of the job's settings.
    pub(super) fn cache_key(&self) -> String {
        format!("({:?}, {:?}, {:?}, {:?})", self.source, self.destination, self.owner, self.mode)
    }

    /// The shortest prefix of `path` that the source names. A source with brackets also matches itself literally.
    pub(super) fn root_of<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        let literal = Path::new(self.matcher.glob().glob());
        let is_named = |prefix: &&Path| {
            *prefix == literal || (prefix.file_name().is_some() && self.matcher.is_match(prefix))
        };
        path.ancestors().filter(is_named).last()
    }

    /// Where an entry of the archive goes in the guest; `None` if the source does not name the entry.
    ///
    /// A directory's contents go into the destination. A file becomes the destination, unless `into_dir` is set.
    fn guest_path(&self, path: &Path, is_dir: bool, into_dir: bool) -> Option<Vec<u8>> {
        let mut rest = path.strip_prefix(self.root_of(path)?).ok()?;
        if rest.as_os_str().is_empty() && !is_dir && into_dir {
            rest = Path::new(path.file_name()?);
        }
        Some(Path::new(&self.destination).join(rest).as_os_str().as_bytes().to_vec())
    }

    pub(super) fn perform(&self, sandbox: &Sandbox, archive: File) -> Result<(), Error> {
        let into_dir = self.is_destination_a_dir(sandbox)?;
        unpack(sandbox, self.owner.clone(), |agent| self.send_archive(agent, archive, into_dir))
    }

    fn is_destination_a_dir(&self, sandbox: &Sandbox) -> Result<bool, Error> {
        let stat = Request::File {
            user: self.owner.clone(),
            path: self.destination.clone().into(),
            op: FileOp::Stat,
        };
        let reply = sandbox.call(Some(TIMEOUT), |agent| {
            wire::send(&agent, &stat)?;
            Ok(wire::receive(&agent)?)
        })?;
        let is_dir = matches!(reply, Reply::Entries(entries) if entries.iter().any(|entry| entry.is_dir()));
        Ok(is_dir || self.destination.ends_with('/'))
    }

    fn send_archive(&self, agent: &mut impl Write, archive: File, into_dir: bool) -> io::Result<()> {
        let size = archive.metadata()?.len();
        let mut decompressed = oci_disk::decompress(BufReader::new(archive), size)?;
        let mut has_sent_any = false;
        oci_disk::each_entry::<io::Error>(&mut decompressed, |entry, _| {
            let Some(item) = self.item_for(entry, into_dir)? else {
                return Ok(());
            };
            has_sent_any = true;
            wire::send(&mut *agent, &Some(&item))?;
            if matches!(item.body, Body::File) {
                wire::send_input(&mut *agent, entry)?;
            }
            Ok(())
        })?;
        // A wildcard may match nothing, but a plain name must exist.
        if !has_sent_any && !self.source.contains(['*', '?', '[']) {
            return Err(io::Error::new(io::ErrorKind::NotFound, "none has that name"));
        }
        Ok(())
    }

    /// What the agent is to make for `entry`; `None` if the entry is not copied.
    fn item_for(&self, entry: &tar::Entry<'_, impl Read>, into_dir: bool) -> io::Result<Option<Item>> {
        let path = relative_path(&entry.path_bytes())?;
        let link = entry.link_name_bytes().unwrap_or_default();
        let body = match entry.header().entry_type() {
            EntryType::Directory => Body::Dir { is_kept: self.root_of(&path) == Some(&path) },
            EntryType::Regular | EntryType::GNUSparse => Body::File,
            EntryType::Symlink => Body::Symlink(link.into()),
            EntryType::Link => {
                let target = self.guest_path(&relative_path(&link)?, false, into_dir);
                Body::HardLink(target.unwrap_or_default())
            }
            _ => return Ok(None),
        };
        let is_dir = matches!(body, Body::Dir { .. });
        let Some(path) = self.guest_path(&path, is_dir, into_dir) else {
            return Ok(None);
        };
        let mode = self.mode.unwrap_or(entry.header().mode()? & 0o7777);
        let modified = Duration::from_secs(entry.header().mtime().unwrap_or(0));
        Ok(Some(Item { path, mode, modified, body }))
    }
}

pub(super) fn make_dir(sandbox: &Sandbox, dir: &str, owner: Option<String>) -> Result<(), Error> {
    let item =
        Item { path: dir.into(), mode: 0o755, modified: Duration::ZERO, body: Body::Dir { is_kept: true } };
    unpack(sandbox, owner, |agent| wire::send(agent, &Some(item)))
}

/// Has the agent make the items that `send_items` writes, as files of `owner`.
fn unpack(
    sandbox: &Sandbox,
    owner: Option<String>,
    send_items: impl FnOnce(&mut BufWriter<&UnixStream>) -> io::Result<()>,
) -> Result<(), Error> {
    let agent = sandbox.agent()?;
    agent.set_read_timeout(Some(TIMEOUT)).doing("set a timeout")?;
    agent.set_write_timeout(Some(TIMEOUT)).doing("set a timeout")?;
    let mut writer = BufWriter::new(&agent);
    let send_request = || {
        wire::send(&mut writer, &Request::Unpack { owner })?;
        send_items(&mut writer)?;
        wire::send(&mut writer, &None::<Item>)?;
        writer.flush()
    };
    // An agent that gives up says why before it hangs up, so its reply is read even after a hang-up.
    if let Err(error) = send_request()
        && !wire::is_hang_up(&error)
    {
        return Err(error).doing("copy the files");
    }
    match wire::receive(&agent).map_err(guest_kernel::Error::from)? {
        Reply::Done => Ok(()),
        refusal => Err(guest_kernel::Error::from(refusal).into()),
    }
}
