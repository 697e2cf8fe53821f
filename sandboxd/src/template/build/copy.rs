//! Copies files into a build's sandbox, by the rules of Docker's COPY and ADD.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use globset::{GlobBuilder, GlobMatcher};
use guest_kernel::files::{Body, Item};
use tar::EntryType;

use super::mode::Mode;
use super::unpacker::{Unpacker, missing_dir};
use crate::{Error, Sandbox};

/// A user's and a group's number.
pub(super) type Ids = [u64; 2];
const ROOT: Ids = [0, 0];
/// A boot makes this directory, even in `scratch`. Red Hat's systems and SUSE's have a symlink there.
const CERTIFICATES_DIR: &str = "/etc/ssl/certs";

pub(super) enum Owner {
    /// `None` is the sandbox's own user.
    Named(Option<String>),
    /// Whoever has each file in its stage or archive.
    Kept,
}

/// One COPY, with its variables expanded.
pub(super) struct Job {
    /// A glob pattern, from the root of the build's files.
    pub source: String,
    matcher: GlobMatcher,
    destination: String,
    owner: Owner,
    mode: Option<Mode>,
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
        owner: Owner,
        mode: Option<Mode>,
    ) -> Result<Self, Error> {
        Ok(Self { matcher: pattern(&source)?, source, destination, owner, mode })
    }

    /// Text that changes with any of the job's settings.
    pub(super) fn cache_key(&self) -> String {
        let owner = match &self.owner {
            Owner::Named(name) => format!("{name:?}"),
            Owner::Kept => "kept".into(),
        };
        format!("({:?}, {:?}, {owner}, {:?})", self.source, self.destination, self.mode)
    }

    /// The names in the source, each of which may have wildcards.
    pub(super) fn source_names(&self) -> impl Iterator<Item = &str> {
        self.matcher.glob().glob().split_terminator('/')
    }

    /// Whether it may replace the files that a guest gets at boot.
    pub(super) fn may_write_in_etc(&self) -> bool {
        relative_path(self.destination.as_bytes())
            .is_ok_and(|path| path.iter().next().is_none_or(|top| top == "etc"))
    }

    fn owner(&self, [uid, gid]: Ids) -> Option<String> {
        match &self.owner {
            Owner::Named(name) => name.clone(),
            Owner::Kept => Some(format!("{uid}:{gid}")),
        }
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

    /// Makes the files that `add_all` gives to a [`Copying`], if the source names them.
    pub(super) fn perform(
        &self,
        sandbox: &Sandbox,
        add_all: impl FnOnce(&mut Copying<'_, '_>) -> io::Result<()>,
    ) -> Result<(), Error> {
        let into_dir = self.is_destination_a_dir(sandbox)?;
        Unpacker::run(sandbox, |unpacker| {
            let mut copying = Copying { job: self, unpacker, into_dir, has_copied: false };
            add_all(&mut copying)?;
            // A wildcard may match nothing, but a plain name must exist.
            if !copying.has_copied && !has_wildcard(&self.source) {
                return Err(io::Error::new(io::ErrorKind::NotFound, "none has that name"));
            }
            Ok(())
        })
    }

    /// With a `scratch_dir`, each source that is itself an archive is unpacked.
    pub(super) fn copy_archive(
        &self,
        sandbox: &Sandbox,
        archive: File,
        scratch_dir: Option<&PathBuf>,
    ) -> Result<(), Error> {
        self.perform(sandbox, |copying| {
            each_item(archive, |item, _, contents| {
                let path = relative_path(&item.path)?;
                let is_source = matches!(item.body, Body::File) && self.root_of(&path) == Some(&path);
                let Some(scratch_dir) = scratch_dir.filter(|_| is_source) else {
                    return copying.add(item, ROOT, contents);
                };
                let mut file = tempfile::tempfile_in(scratch_dir)?;
                io::copy(contents, &mut file)?;
                if is_archive(&mut file)? { copying.unpack(file) } else { copying.add(item, ROOT, &mut file) }
            })
        })
    }

    fn is_destination_a_dir(&self, sandbox: &Sandbox) -> Result<bool, Error> {
        let is_dir =
            sandbox.stat(self.owner(ROOT), self.destination.as_str())?.is_some_and(|entry| entry.is_dir());
        Ok(is_dir || self.destination.ends_with('/'))
    }
}

pub(super) fn has_wildcard(text: &str) -> bool {
    text.contains(['*', '?', '['])
}

/// A job that is under way.
pub(super) struct Copying<'a, 'b> {
    job: &'a Job,
    unpacker: &'a mut Unpacker<'b>,
    into_dir: bool,
    has_copied: bool,
}

impl Copying<'_, '_> {
    /// The item's paths start from the root of the build's files. It is left out unless the source names it.
    pub(super) fn add(&mut self, mut item: Item, ids: Ids, contents: &mut dyn Read) -> io::Result<()> {
        let path = relative_path(&item.path)?;
        let is_source = self.job.root_of(&path) == Some(&path);
        let is_dir = matches!(item.body, Body::Dir { .. });
        let Some(guest_path) = self.job.guest_path(&path, is_dir, self.into_dir) else { return Ok(()) };
        match &mut item.body {
            Body::Dir { is_kept } => *is_kept = is_source,
            Body::HardLink(other) => {
                *other =
                    self.job.guest_path(&relative_path(other)?, false, self.into_dir).unwrap_or_default();
            }
            _ => {}
        }
        if is_source && ids != ROOT {
            let parent = Path::new(OsStr::from_bytes(&guest_path)).parent().unwrap_or("/".as_ref());
            self.make_dir(parent)?;
        }
        self.make(Item { path: guest_path, ..item }, ids, contents)
    }

    fn unpack(&mut self, archive: File) -> io::Result<()> {
        let destination = Path::new(&self.job.destination);
        let place = |path: &[u8]| {
            io::Result::Ok(destination.join(relative_path(path)?).into_os_string().into_encoded_bytes())
        };
        self.make_dir(destination)?;
        each_item(archive, |mut item, ids, contents| {
            match &mut item.body {
                Body::Dir { is_kept } => *is_kept = relative_path(&item.path)?.as_os_str().is_empty(),
                Body::HardLink(other) => *other = place(other)?,
                _ => {}
            }
            self.make(Item { path: place(&item.path)?, ..item }, ids, contents)
        })
    }

    /// So that it does not go to the owner of the first file in it.
    fn make_dir(&mut self, dir: &Path) -> io::Result<()> {
        self.has_copied = true;
        self.unpacker.add(self.job.owner(ROOT), &missing_dir(dir.as_os_str().as_bytes()), &mut io::empty())
    }

    fn make(&mut self, item: Item, ids: Ids, contents: &mut dyn Read) -> io::Result<()> {
        self.has_copied = true;
        if matches!(item.body, Body::Symlink(_))
            && Path::new(OsStr::from_bytes(&item.path)) == Path::new(CERTIFICATES_DIR)
        {
            self.unpacker.remove(CERTIFICATES_DIR)?;
        }
        let is_dir = matches!(item.body, Body::Dir { .. });
        let mode = self.job.mode.as_ref().map_or(item.mode, |mode| mode.apply(item.mode, is_dir));
        self.unpacker.add(self.job.owner(ids), &Item { mode, ..item }, contents)
    }
}

/// Visits the directories, files and links of a tar archive, which may be compressed.
fn each_item(
    archive: File,
    mut visit: impl FnMut(Item, Ids, &mut dyn Read) -> io::Result<()>,
) -> io::Result<()> {
    let size = archive.metadata()?.len();
    let mut decompressed = oci_disk::decompress(BufReader::new(archive), size)?;
    oci_disk::each_entry::<io::Error>(&mut decompressed, |entry, _| {
        let link = entry.link_name_bytes().unwrap_or_default();
        let header = entry.header();
        let body = match header.entry_type() {
            EntryType::Directory => Body::Dir { is_kept: false },
            EntryType::Regular | EntryType::GNUSparse => Body::File,
            EntryType::Symlink => Body::Symlink(link.into()),
            EntryType::Link => Body::HardLink(link.into()),
            _ => return Ok(()),
        };
        let modified = Duration::from_secs(header.mtime().unwrap_or(0));
        let ids = [header.uid().unwrap_or(0), header.gid().unwrap_or(0)];
        let item = Item { path: entry.path_bytes().into(), mode: header.mode()? & 0o7777, modified, body };
        visit(item, ids, entry)
    })
}

/// As in Docker, the bytes decide and not the name. Leaves the file at its start.
fn is_archive(file: &mut File) -> io::Result<bool> {
    const HEADER_BYTES: u64 = 512;
    const MAGIC_OFFSET: usize = 257;
    file.rewind()?;
    let mut header = Vec::new();
    // What cannot be decompressed is an ordinary file.
    let _ = oci_disk::decompress(BufReader::new(&*file), 0)?.take(HEADER_BYTES).read_to_end(&mut header);
    file.rewind()?;
    Ok(header.get(MAGIC_OFFSET..).is_some_and(|rest| rest.starts_with(b"ustar")))
}
