//! A folder or a file of the host's that a sandbox is to see, and how that source is opened.

use std::fmt;
use std::fs::DirBuilder;
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{self, CWD, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use shared_folders::{Identity, Rules};

use crate::Error;
use crate::error::Doing;
use crate::worker::Allowance;

pub(crate) const MAX_MOUNTS: usize = 32;
/// The agent needs these as they are.
const GUESTS_OWN: [&str; 3] = ["/.mounts", "/proc", "/sys"];
/// They would show the memory and the variables of this user's processes.
const HOSTS_OWN: [&str; 2] = ["/proc", "/sys"];

/// What becomes of a sandbox's writes to a mount.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum MountMode {
    /// They reach the host.
    #[default]
    #[serde(rename = "rw")]
    ReadWrite,
    /// They are refused.
    #[serde(rename = "ro")]
    ReadOnly,
    /// They stay on the sandbox's own disk.
    #[serde(rename = "cow")]
    CopyOnWrite,
}

impl fmt::Display for MountMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::ReadWrite => "rw",
            Self::ReadOnly => "ro",
            Self::CopyOnWrite => "cow",
        })
    }
}

/// A folder or a file of the host's, and where a sandbox sees it.
///
/// ```no_run
/// use sandboxd::{Mount, MountMode, Options};
///
/// let options = Options::new().mount(Mount::new(".", "/work")?.mode(MountMode::ReadOnly));
/// # Ok::<(), sandboxd::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Mount {
    /// Absolute, and with no symlink in it. A guest may plant one there later, so none is ever followed.
    pub(crate) source: PathBuf,
    pub(crate) path: String,
    pub(crate) mode: MountMode,
    pub(crate) user: Option<String>,
    pub(crate) hidden: Vec<PathBuf>,
    pub(crate) allowance: Option<Allowance>,
    /// Whether the source counts against a quota, and so must stay measurable.
    pub(crate) is_metered: bool,
}

impl fmt::Debug for Mount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}", self.source.display(), self.path, self.mode)
    }
}

/// An open source, and what its server may do there.
pub(crate) struct Source {
    pub dir: OwnedFd,
    pub rules: Rules,
}

impl Mount {
    /// Shows `source` at the absolute `path`, for reading and writing. Symlinks in `source` are resolved now, and
    /// never again.
    ///
    /// The default cache and the daemon's default data directory are [hidden](Self::hide).
    pub fn new(source: impl AsRef<Path>, path: &str) -> Result<Self, Error> {
        let source = source.as_ref();
        Ok(Self::resolved(source.canonicalize().on("mount", source)?, path)?.hiding_our_own())
    }

    pub(crate) fn hiding_our_own(mut self) -> Self {
        self.hidden.extend([emulator::default_cache_dir(), crate::files::default_data_dir()]);
        self.hidden.extend(HOSTS_OWN.map(PathBuf::from));
        self
    }

    /// A mount that hides nothing. `source` is absolute, and has no symlink in it.
    pub(crate) fn resolved(source: PathBuf, path: &str) -> Result<Self, Error> {
        let path = check_path(path)?;
        let mode = MountMode::default();
        Ok(Self { source, path, mode, user: None, hidden: Vec::new(), allowance: None, is_metered: false })
    }

    /// What becomes of the sandbox's writes.
    pub fn mode(mut self, mode: MountMode) -> Self {
        self.mode = mode;
        self
    }

    /// The guest's `USER` or `USER:GROUP` who owns the files there. By default, the user that commands run as.
    pub fn owner(mut self, user: impl Into<String>) -> Self {
        self.user = Some(user.into());
        self
    }

    /// Keeps this directory of the host's from the sandbox, if it lies within the source. There it is made if need be.
    pub fn hide(mut self, dir: impl Into<PathBuf>) -> Self {
        self.hidden.push(dir.into());
        self
    }

    /// Opens the source for a file server.
    pub(crate) fn open(&self) -> Result<Source, Error> {
        self.open_through(uncached)
    }

    /// `view` says where each of the host's paths is to be opened.
    pub(crate) fn open_through(&self, view: impl Fn(&Path) -> PathBuf) -> Result<Source, Error> {
        let mut rules = Rules {
            is_writable: self.mode == MountMode::ReadWrite,
            is_metered: self.is_metered,
            ..Rules::default()
        };
        let identity = |dir: &Path| Ok::<_, Error>(Identity::of(&fs::stat(view(dir)).on("hide", dir)?));
        for hidden in &self.hidden {
            let Some(hidden) = self.find_hidden(hidden)? else { continue };
            if self.source.starts_with(&hidden) {
                let why = format!(
                    "cannot mount {}: no sandbox may see {}",
                    self.source.display(),
                    hidden.display()
                );
                return Err(Error::Invalid(why));
            }
            if hidden.starts_with(&self.source) {
                rules.hidden.push(identity(&hidden)?);
                for above in hidden.ancestors().skip(1).take_while(|above| *above != self.source) {
                    rules.pinned.push(identity(above)?);
                }
            }
        }
        let open = |path: &Path| {
            let flags = OFlags::PATH | OFlags::CLOEXEC;
            fs::openat2(CWD, view(path), flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)
                .map_err(|error| self.gone(error))
        };
        let mut dir = open(&self.source)?;
        match FileType::from_raw_mode(fs::fstat(&dir).map_err(|error| self.gone(error))?.st_mode) {
            FileType::Directory => {}
            // By its name, as editors replace a file when they save it.
            FileType::RegularFile => {
                rules.only = self.source.file_name().map(|name| name.as_bytes().into());
                dir = open(self.source.parent().unwrap_or(&self.source))?;
            }
            _ => {
                let why = format!(
                    "cannot mount {}: it is neither a folder nor a regular file",
                    self.source.display()
                );
                return Err(Error::Invalid(why));
            }
        }
        Ok(Source { dir, rules })
    }

    /// The real path of a directory that is to be hidden. Only one that exists can be, so it is made if need be.
    fn find_hidden(&self, dir: &Path) -> Result<Option<PathBuf>, Error> {
        let error = match dir.canonicalize() {
            Ok(found) => return Ok(Some(found)),
            Err(error) => error,
        };
        let nearest = dir.ancestors().find_map(|above| above.canonicalize().ok());
        if !nearest.is_some_and(|above| above.starts_with(&self.source)) {
            return Ok(None);
        }
        match error.kind() {
            ErrorKind::NotFound => {
                let made = DirBuilder::new().recursive(true).mode(0o700).create(dir);
                Ok(made.and_then(|()| dir.canonicalize()).ok())
            }
            ErrorKind::NotADirectory => Ok(None),
            // A guest may have closed a directory on the way, to open it again later.
            _ => Err(error).on("hide", dir),
        }
    }

    /// Tells the folder that is at the source's path now from one that was there before. `None` for a file.
    pub(crate) fn identity(&self) -> Option<Identity> {
        let stat = fs::stat(uncached(&self.source)).ok()?;
        FileType::from_raw_mode(stat.st_mode).is_dir().then(|| Identity::of(&stat))
    }

    fn gone(&self, error: Errno) -> Error {
        let what = format!("{}, which is mounted at {}", self.source.display(), self.path);
        match error {
            Errno::NOENT | Errno::NOTDIR => {
                Error::Invalid(format!("{what}, has gone; put it back, even if empty"))
            }
            Errno::LOOP => Error::Invalid(format!("{what}, now has a symlink in its path")),
            other => Error::Host { action: format!("open {what}"), source: other.into() },
        }
    }
}

fn uncached(path: &Path) -> PathBuf {
    if crate::is_emulated() { emulator::uncached(path) } else { path.to_owned() }
}

/// Returns a path in the guest in its plain form.
pub(crate) fn check_path(typed: &str) -> Result<String, Error> {
    let refuse =
        |why: &str| Err(Error::Invalid(format!("cannot mount at {:.200}: {why}", format!("{typed:?}"))));
    let path: PathBuf = Path::new(typed.trim()).components().collect();
    if !path.is_absolute() || path.components().any(|part| part == Component::ParentDir) {
        return refuse("the path must start with /, and have no ..");
    }
    if typed.len() > shared_folders::path::MAX_LENGTH || typed.contains('\0') {
        return refuse("the path is too long, or holds a NUL");
    }
    if path == Path::new("/")
        || path == Path::new("/dev")
        || GUESTS_OWN.iter().any(|own| path.starts_with(own))
    {
        return refuse("the guest needs that path for itself");
    }
    Ok(path.to_string_lossy().into_owned())
}

/// Refuses too many mounts, and two at one path.
pub(crate) fn check_paths<'a>(paths: impl Iterator<Item = &'a str>) -> Result<(), Error> {
    let mut paths: Vec<_> = paths.collect();
    if paths.len() > MAX_MOUNTS {
        return Err(Error::Invalid(format!("a sandbox has at most {MAX_MOUNTS} mounts")));
    }
    paths.sort_unstable();
    match paths.windows(2).find(|pair| pair[0] == pair[1]) {
        Some(pair) => Err(Error::Invalid(format!("two mounts are at {}", pair[0]))),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guests_path_is_made_plain_or_refused() {
        assert_eq!(check_path(" /work//a/./b/ ").unwrap(), "/work/a/b");
        for bad in ["", "work", "/", "//.", "/a/../b", "/proc/1", "/dev", "/.mounts/0", "/a\0"] {
            assert!(check_path(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_source_that_has_become_a_symlink_or_lies_in_a_hidden_directory_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        let source = dir.path().join("source");
        std::fs::create_dir(&source).unwrap();
        let mount = Mount::new(&source, "/work").unwrap();
        let refusal = |mount: &Mount| mount.open().err().unwrap().to_string();
        assert!(refusal(&mount.clone().hide(dir.path())).contains("no sandbox may see"));
        std::fs::remove_dir(&source).unwrap();
        assert!(refusal(&mount).contains("has gone"));
        std::os::unix::fs::symlink("/etc", &source).unwrap();
        assert!(refusal(&mount).contains("symlink"));
    }
}
