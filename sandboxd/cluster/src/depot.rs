//! Entries that have folders: their layers go to the bucket before the ledger names them.

use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use parcel::{Label, Parcel, Shelf};

use crate::error::explain;
use crate::{Bucket, Entry, Error, Ledger, Mark, Result, lock};

/// The ledger, the bucket and this host's copies of its layers.
pub struct Depot {
    /// The shared records.
    pub ledger: Ledger,
    /// Gives local files their labels.
    pub shelf: Shelf,
    /// How many layers this process has sent.
    pub sent: AtomicU64,
    pub(crate) bucket: Bucket,
    /// Callers with the same layer take turns, and the later ones find it sent.
    turns: [Mutex<()>; 64],
}

impl Depot {
    /// Joins the three.
    pub fn new(ledger: Ledger, bucket: Bucket, shelf: Shelf) -> Self {
        Self {
            ledger,
            shelf,
            sent: AtomicU64::new(0),
            bucket,
            turns: std::array::from_fn(|_| Mutex::default()),
        }
    }

    /// Makes `parcels` the files of `entry`, and sends those that the bucket lacks.
    ///
    /// `entry` is written as it is before that, and stays so on a failure. `finish` makes the changes that are
    /// to show only together with the new files.
    pub fn publish(
        &self,
        entry: &mut Entry,
        parcels: &[Parcel],
        finish: impl FnOnce(&mut Entry),
    ) -> Result<Mark> {
        let is_new = |hash: &String| entry.files.iter().all(|held| held.hash != *hash);
        let new = Vec::from_iter(parcels.iter().map(|parcel| parcel.label.hash.clone()).filter(is_new));
        if !new.is_empty() {
            // A collection writes its list and then reads ours, so one of the two sees the other.
            entry.pending = new;
            self.ledger.put(entry)?;
            self.check_not_doomed(&entry.pending)?;
        }
        // Also the others, in case the bucket has lost them.
        for parcel in parcels {
            let stripe = parcel.label.hash.bytes().map(usize::from).sum::<usize>() % self.turns.len();
            let _turn = lock(&self.turns[stripe]);
            self.sent.fetch_add(self.bucket.send(parcel)?.into(), Ordering::Relaxed);
        }
        (entry.files, entry.pending) =
            (parcels.iter().map(|parcel| parcel.label.clone()).collect(), Vec::new());
        finish(entry);
        self.ledger.put(entry)
    }

    /// Whether the bucket still has all of these.
    pub fn has(&self, files: &[Label]) -> Result<bool> {
        files.iter().try_fold(true, |all, label| Ok(all && self.bucket.has(label)?))
    }

    /// Makes the folder `dir` of these files, each verified, and fetches only those that this host lacks.
    pub fn fetch(&self, files: &[Label], dir: &Path) -> Result<()> {
        self.shelf.assemble(files, dir, |label| self.bucket.receive(label)).map_err(|error| {
            let why = format!("cannot fetch a layer from the store: {}", explain(&error));
            match error.kind() {
                std::io::ErrorKind::InvalidData | std::io::ErrorKind::NotFound => Error::Unreadable(why),
                _ => Error::Unavailable(why),
            }
        })
    }
}
