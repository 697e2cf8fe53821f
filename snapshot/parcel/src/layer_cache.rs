//! Links to the files that this host has sent or received, named by hash, so that none is hashed or fetched twice.

use std::collections::HashMap;
use std::fs::{self, Metadata};
use std::io::{self, BufRead};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use crate::folder::{SourceFile, create_atomically};
use crate::packing::{self, FileDigest, HashedFile};

/// Holds the folders that are being assembled.
const WORK_DIR: &str = "work";
/// Ends the name of a disk image.
const IMAGE_SUFFIX: &str = "-image";
/// A disk image serves many snapshots, so the cache keeps it this long after the last of them is removed.
const IMAGE_RETENTION_SECONDS: i64 = 24 * 3600;

/// Tells one version of one file from every other, without reading the file.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct FileIdentity {
    device: u64,
    inode: u64,
    length: u64,
    mtime: i64,
    mtime_nsec: i64,
}

impl FileIdentity {
    fn of(file: &Metadata) -> Self {
        Self {
            device: file.dev(),
            inode: file.ino(),
            length: file.len(),
            mtime: file.mtime(),
            mtime_nsec: file.mtime_nsec(),
        }
    }
}

/// A folder of links to layers. It must be on the same file system as the folders that it assembles.
pub struct LayerCache {
    dir: PathBuf,
    hashes: Mutex<HashMap<FileIdentity, String>>,
    /// Striped locks. Callers that want the same file wait for the first, and then find the file cached.
    file_locks: [Mutex<()>; 64],
}

impl LayerCache {
    /// Opens the cache in `dir`, which is created if missing. Only one process may use `dir` at a time.
    pub fn open(dir: PathBuf) -> io::Result<Self> {
        let _ = fs::remove_dir_all(dir.join(WORK_DIR));
        fs::create_dir_all(dir.join(WORK_DIR))?;
        let file_locks = std::array::from_fn(|_| Mutex::default());
        let cache = Self { dir, hashes: Mutex::default(), file_locks };
        cache.prune()?;
        Ok(cache)
    }

    /// Finds the hash of each file. Only the files that are new to the cache are read.
    pub fn hash_files(&self, sources: Vec<SourceFile>) -> io::Result<Vec<HashedFile>> {
        sources.into_iter().map(|source| self.hash_file(source)).collect()
    }

    fn hash_file(&self, source: SourceFile) -> io::Result<HashedFile> {
        let identity = FileIdentity::of(&source.file.metadata()?);
        let _guard = self.lock_file(&identity.inode.to_le_bytes());
        let hash = match self.known_hash(identity) {
            Some(hash) => hash,
            None => packing::hash(&source.file)?,
        };
        let digest = FileDigest { name: source.name, hash };
        self.insert(&digest, &source.path, identity);
        Ok(HashedFile { label: digest, file: source.file })
    }

    /// Creates the folder `dir` atomically. `fetch` returns the packed form of a file that is not cached.
    pub fn assemble<R: BufRead>(
        &self,
        digests: &[FileDigest],
        dir: &Path,
        fetch: impl Fn(&FileDigest) -> io::Result<R>,
    ) -> io::Result<()> {
        for digest in digests {
            digest.check()?;
        }
        create_atomically(&self.dir.join(WORK_DIR), dir, |draft| {
            for digest in digests {
                let _guard = self.lock_file(digest.hash.as_bytes());
                let link = self.link_path(digest);
                let path = draft.join(&digest.name);
                // If `link` is a symlink, the hard link is a symlink to the same file.
                if self.has_hash(&link, &digest.hash) && fs::hard_link(&link, &path).is_ok() {
                    continue;
                }
                packing::unpack(&mut fetch(digest)?, digest, &path)?;
                let _ = fs::remove_file(link);
                self.insert(digest, &path, FileIdentity::of(&path.metadata()?));
            }
            Ok(())
        })
    }

    /// Removes the links to files that no other folder uses.
    pub fn prune(&self) -> io::Result<()> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs().cast_signed();
        let mut hashes = lock(&self.hashes);
        let mut kept = HashMap::new();
        for entry in fs::read_dir(&self.dir)? {
            let entry = entry?;
            let path = entry.path();
            let name = entry.file_name().display().to_string();
            let Ok(link) = path.symlink_metadata() else { continue };
            if link.is_dir() {
                continue;
            }
            match path.metadata() {
                Ok(file) if is_in_use(&name, &link, &file, now) => {
                    kept.insert(FileIdentity::of(&file), name.trim_end_matches(IMAGE_SUFFIX).to_owned());
                }
                _ => {
                    let _ = fs::remove_file(path);
                }
            }
        }
        *hashes = kept;
        Ok(())
    }

    fn lock_file(&self, key: &[u8]) -> MutexGuard<'_, ()> {
        let stripe = usize::from(blake3::hash(key).as_bytes()[0]) % self.file_locks.len();
        lock(&self.file_locks[stripe])
    }

    fn link_path(&self, digest: &FileDigest) -> PathBuf {
        let suffix = if digest.name.ends_with(IMAGE_SUFFIX) { IMAGE_SUFFIX } else { "" };
        self.dir.join(format!("{}{suffix}", digest.hash))
    }

    fn known_hash(&self, identity: FileIdentity) -> Option<String> {
        lock(&self.hashes).get(&identity).cloned()
    }

    /// Whether the file at `path` is known to have this hash.
    fn has_hash(&self, path: &Path, hash: &str) -> bool {
        let Ok(file) = path.metadata() else { return false };
        self.known_hash(FileIdentity::of(&file)).as_deref() == Some(hash)
    }

    /// A failure to link is ignored: the file is then only hashed or fetched again.
    fn insert(&self, digest: &FileDigest, path: &Path, identity: FileIdentity) {
        lock(&self.hashes).insert(identity, digest.hash.clone());
        let link = self.link_path(digest);
        let linked = match fs::hard_link(path, &link) {
            Err(error) if error.kind() == io::ErrorKind::CrossesDevices => symlink(path, &link),
            other => other,
        };
        // Another file may have replaced the hashed one at `path`.
        if linked.is_ok() && !link.metadata().is_ok_and(|found| FileIdentity::of(&found) == identity) {
            let _ = fs::remove_file(link);
        }
    }
}

/// `link` describes the cache's own directory entry, and `file` what that entry resolves to.
fn is_in_use(name: &str, link: &Metadata, file: &Metadata, now: i64) -> bool {
    if link.is_symlink() {
        // A target that is newer than its symlink has been replaced.
        return (file.ctime(), file.ctime_nsec()) <= (link.mtime(), link.mtime_nsec());
    }
    let is_recent_image = name.ends_with(IMAGE_SUFFIX) && now - file.ctime() < IMAGE_RETENTION_SECONDS;
    file.nlink() > 1 || is_recent_image
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
