//! Ledger entries that have files. The files are uploaded to the bucket before the entry lists them.

mod collection;

use std::io::ErrorKind;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use parcel::{FileDigest, HashedFile, LayerCache};

use crate::error::explain;
use crate::{Bucket, Entry, Error, Ledger, Result, Revision, lock};

/// The ledger, the bucket of layers, and this host's cache of those layers.
pub struct SharedStore {
    /// The shared records.
    pub ledger: Ledger,
    /// This host's copies of layers, which [`layer_cache`](Self::layer_cache) also returns.
    pub shelf: LayerCache,
    /// How many layers this process has uploaded.
    pub sent: AtomicU64,
    bucket: Bucket,
    /// Striped locks. Callers with the same layer wait for the first, and then find the layer uploaded.
    upload_locks: [Mutex<()>; 64],
}

impl SharedStore {
    /// A store whose `ledger` lists the layers in `bucket`.
    pub fn new(ledger: Ledger, bucket: Bucket, layer_cache: LayerCache) -> Self {
        let upload_locks = std::array::from_fn(|_| Mutex::default());
        Self { ledger, shelf: layer_cache, sent: AtomicU64::new(0), bucket, upload_locks }
    }

    /// This host's copies of layers. The cache also hashes local files.
    pub fn layer_cache(&self) -> &LayerCache {
        &self.shelf
    }

    /// Uploads the `files` that the bucket lacks, and makes `files` the files of `entry`.
    ///
    /// If any file is new, `entry` is also written before the uploads, and a failure leaves that version in the
    /// ledger. So make the changes that must appear only together with the new files in `finish`.
    pub fn publish(
        &self,
        entry: &mut Entry,
        files: &[HashedFile],
        finish: impl FnOnce(&mut Entry),
    ) -> Result<Revision> {
        let is_new = |hash: &String| entry.files.iter().all(|listed| listed.hash != *hash);
        let new_hashes: Vec<_> = files.iter().map(|file| file.digest().hash.clone()).filter(is_new).collect();
        if !new_hashes.is_empty() {
            // A collector writes its list and then reads ours, so at least one of us sees the other.
            entry.pending = new_hashes;
            self.ledger.put(entry)?;
            self.check_not_being_collected(&entry.pending)?;
        }
        // Files that the entry already lists are checked too, in case the bucket has lost them.
        for file in files {
            self.upload(file)?;
        }
        entry.files = files.iter().map(|file| file.digest().clone()).collect();
        entry.pending.clear();
        finish(entry);
        self.ledger.put(entry)
    }

    fn upload(&self, file: &HashedFile) -> Result<()> {
        let stripe = file.digest().hash.bytes().map(usize::from).sum::<usize>() % self.upload_locks.len();
        let _guard = lock(&self.upload_locks[stripe]);
        if !self.bucket.has_layer(file.digest())? {
            self.bucket.upload_layer(file)?;
            self.sent.fetch_add(1, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Whether the bucket still has all of `files`.
    pub fn has(&self, files: &[FileDigest]) -> Result<bool> {
        for digest in files {
            if !self.bucket.has_layer(digest)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Creates the folder `dir` with `files`. Only those that this host lacks are downloaded, and each is verified.
    pub fn fetch(&self, files: &[FileDigest], dir: &Path) -> Result<()> {
        self.layer_cache().assemble(files, dir, |digest| self.bucket.download_layer(digest)).map_err(
            |error| {
                let message = format!("cannot fetch a layer from the store: {}", explain(&error));
                match error.kind() {
                    ErrorKind::InvalidData | ErrorKind::NotFound => Error::Unreadable(message),
                    _ => Error::Unavailable(message),
                }
            },
        )
    }
}
