//! The files that this host has sent or received, linked by their hashes, so that none is read or fetched twice.

use std::collections::HashMap;
use std::fs::{self, Metadata};
use std::io::{self, BufRead};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use crate::{Label, Parcel, Source, packing, publish_folder};

/// A disk's image serves many snapshots, and is kept for this long after the last of them.
const IMAGE: &str = "-image";
const IMAGE_SECONDS: i64 = 24 * 3600;

type Identity = [i128; 5];

fn identity(file: &Metadata) -> Identity {
    [file.dev().into(), file.ino().into(), file.len().into(), file.mtime().into(), file.mtime_nsec().into()]
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A folder of links, on the file system of the folders that it makes.
pub struct Shelf {
    dir: PathBuf,
    hashes: Mutex<HashMap<Identity, String>>,
    /// Callers that want the same file take turns, and the later ones find it.
    turns: [Mutex<()>; 64],
}

impl Shelf {
    /// Makes `dir` if need be. One process uses it at a time.
    pub fn open(dir: PathBuf) -> io::Result<Self> {
        let _ = fs::remove_dir_all(dir.join("work"));
        fs::create_dir_all(dir.join("work"))?;
        let shelf = Self { dir, hashes: Mutex::default(), turns: std::array::from_fn(|_| Mutex::default()) };
        shelf.prune().map(|()| shelf)
    }

    fn turn(&self, key: &[u8]) -> MutexGuard<'_, ()> {
        lock(&self.turns[usize::from(blake3::hash(key).as_bytes()[0]) % self.turns.len()])
    }

    fn place(&self, label: &Label) -> PathBuf {
        self.dir.join([label.hash.as_str(), if label.name.ends_with(IMAGE) { IMAGE } else { "" }].concat())
    }

    /// Reads only the files that it has not met before.
    pub fn label(&self, sources: Vec<Source>) -> io::Result<Vec<Parcel>> {
        let label = |Source { name, path, file }| {
            let identity = identity(&file.metadata()?);
            let _turn = self.turn(&identity[1].to_le_bytes());
            let known = lock(&self.hashes).get(&identity).cloned();
            let label = Label { name, hash: known.map_or_else(|| packing::hash(&file), Ok)? };
            self.remember(&label, &path, identity);
            Ok(Parcel { label, file })
        };
        sources.into_iter().map(label).collect()
    }

    /// Without the link it is only read again.
    fn remember(&self, label: &Label, path: &Path, expected: Identity) {
        lock(&self.hashes).insert(expected, label.hash.clone());
        let place = self.place(label);
        let linked = fs::hard_link(path, &place).or_else(|error| match error.kind() {
            io::ErrorKind::CrossesDevices => symlink(path, &place),
            _ => Err(error),
        });
        // The path may have come to mean another file.
        if linked.is_ok() && !place.metadata().is_ok_and(|found| identity(&found) == expected) {
            let _ = fs::remove_file(place);
        }
    }

    /// Makes the folder `dir`, whole or not at all. `fetch` gives the packed form of a file that is not here.
    pub fn assemble<R: BufRead>(
        &self,
        labels: &[Label],
        dir: &Path,
        fetch: impl Fn(&Label) -> io::Result<R>,
    ) -> io::Result<()> {
        labels.iter().try_for_each(Label::check)?;
        publish_folder(&self.dir.join("work"), dir, |draft| {
            labels.iter().try_for_each(|label| {
                let (_turn, place) = (self.turn(label.hash.as_bytes()), self.place(label));
                let path = draft.join(&label.name);
                let is_it = |found: Metadata| lock(&self.hashes).get(&identity(&found)) == Some(&label.hash);
                // A link to a symbolic link is one too.
                if place.metadata().is_ok_and(is_it) && fs::hard_link(&place, &path).is_ok() {
                    return Ok(());
                }
                packing::unpack(&mut fetch(label)?, label, &path)?;
                let _ = fs::remove_file(place);
                path.metadata().map(|made| self.remember(label, &path, identity(&made)))
            })
        })
    }

    /// Lets go of the files that no other folder holds.
    pub fn prune(&self) -> io::Result<()> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs().cast_signed();
        let mut hashes = lock(&self.hashes);
        let mut kept = HashMap::new();
        for entry in fs::read_dir(&self.dir)? {
            let (entry, name) = entry.map(|entry| (entry.path(), entry.file_name().display().to_string()))?;
            let Ok(link) = entry.symlink_metadata() else { continue };
            let is_wanted = |file: &Metadata| match link.is_symlink() {
                // What it points to must be older than the link, or it has been replaced.
                true => (file.ctime(), file.ctime_nsec()) <= (link.mtime(), link.mtime_nsec()),
                false => file.nlink() > 1 || name.ends_with(IMAGE) && now - file.ctime() < IMAGE_SECONDS,
            };
            match entry.metadata().ok().filter(is_wanted) {
                _ if link.is_dir() => {}
                Some(file) => drop(kept.insert(identity(&file), name.trim_end_matches(IMAGE).to_owned())),
                None => drop(fs::remove_file(entry)),
            }
        }
        *hashes = kept;
        Ok(())
    }
}
