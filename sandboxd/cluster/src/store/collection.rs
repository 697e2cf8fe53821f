//! Garbage collection: removes the layers that no entry refers to, while other nodes go on publishing.
//!
//! A collector first writes the list of layers that it means to remove to the ledger, and then reads which layers
//! entries refer to. A publisher first writes which layers it refers to, and then reads the collector's list. So at
//! least one of the two sees the other.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use super::SharedStore;
use crate::{Entry, Error, Result, now};

/// The kind of the entry that holds the collector's list.
const LIST_KIND: &str = "collection";
const BATCH_SIZE: usize = 2000;
/// A collector removes nothing later than this after writing its list.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(300);
/// The list of a collector that has died expires after this. The margin over the timeout allows for clock skew.
const LIST_LIFETIME_SECONDS: u64 = 1800;

/// The hashes on a collector's list; none if the list has expired.
fn hashes_being_collected(list: &Entry) -> Vec<&str> {
    let has_expired = now() >= list.written + LIST_LIFETIME_SECONDS;
    match list.body.as_array() {
        Some(hashes) if !has_expired => hashes.iter().filter_map(|hash| hash.as_str()).collect(),
        _ => Vec::new(),
    }
}

impl SharedStore {
    pub(super) fn check_not_being_collected(&self, hashes: &[String]) -> Result<()> {
        let list = self.ledger.get(LIST_KIND, "")?;
        let being_collected = hashes_being_collected(&list);
        if hashes.iter().any(|hash| being_collected.contains(&hash.as_str())) {
            return Err(Error::Unavailable(
                "the store is being cleared of an old copy of a layer; try again".into(),
            ));
        }
        Ok(())
    }

    /// Fails unless the bucket's layers belong to the ledger `ledger_id`. The first ledger to ask claims them.
    pub fn check_bucket(&self, ledger_id: &str) -> Result<()> {
        if !self.bucket.claim(ledger_id)? {
            return Err(Error::Invalid(
                "the store holds the layers of another cluster or of an earlier one, so none is collected; if \
                 those are no longer wanted, remove the object `ledger` under its prefix"
                    .into(),
            ));
        }
        Ok(())
    }

    /// Calls [`check_bucket`](Self::check_bucket), removes the unreferenced layers, and returns how many.
    pub fn collect(&self, ledger_id: &str) -> Result<usize> {
        self.check_bucket(ledger_id)?;
        let mut candidates = self.bucket.list_layers()?;
        let referenced = self.referenced_layers()?;
        candidates.retain(|hash| !referenced.contains(hash));
        let mut removed = 0;
        for batch in candidates.chunks(BATCH_SIZE) {
            removed += self.sweep(batch)?;
        }
        Ok(removed)
    }

    /// Removes the `candidates` that are still unreferenced once they are on the list, and returns how many.
    fn sweep(&self, candidates: &[String]) -> Result<usize> {
        let mut list = self.ledger.get(LIST_KIND, "")?;
        let deadline = Instant::now() + REMOVAL_TIMEOUT;
        if !hashes_being_collected(&list).is_empty() {
            return Err(Error::Unavailable("another collection of the store is under way".into()));
        }
        list.body = candidates.into();
        self.ledger.put(&mut list)?;

        let referenced = match self.referenced_layers() {
            Ok(referenced) => referenced,
            Err(error) => {
                let _ = self.ledger.remove(&list);
                return Err(error);
            }
        };
        let garbage: Vec<_> = candidates.iter().filter(|hash| !referenced.contains(*hash)).cloned().collect();
        // After a failure the list stays, as a removal may still be in flight.
        self.bucket.runtime.block_on(self.remove_layers_before(deadline, &garbage))?;
        self.ledger.remove(&list)?;
        Ok(garbage.len())
    }

    async fn remove_layers_before(&self, deadline: Instant, hashes: &[String]) -> Result<()> {
        let too_late = || Error::Unavailable("the collection of the store took too long".into());
        let time_left = deadline.checked_duration_since(Instant::now()).ok_or_else(too_late)?;
        tokio::time::timeout(time_left, self.bucket.remove_layers(hashes)).await.map_err(|_| too_late())?
    }

    /// The hashes that entries refer to. On the way, it cancels the uploads that have been abandoned.
    fn referenced_layers(&self) -> Result<HashSet<String>> {
        let mut referenced = HashSet::new();
        for mut entry in self.ledger.list()? {
            if entry.owner.is_none() && !entry.pending.is_empty() && entry.is_abandoned() {
                // This write makes the publisher's final write fail, should that still come.
                entry.pending.clear();
                if entry.body.is_null() {
                    self.ledger.remove(&entry)?;
                } else {
                    self.ledger.put(&mut entry)?;
                }
            }
            referenced.extend(entry.files.into_iter().map(|digest| digest.hash));
            referenced.extend(entry.pending);
        }
        Ok(referenced)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::sync::Arc;
    use std::sync::atomic::Ordering;

    use object_store::memory::InMemory;
    use parcel::{HashedFile, LayerCache};
    use tempfile::TempDir;
    use tokio::runtime::Runtime;

    use super::*;
    use crate::{Bucket, Ledger, SharedKey};

    struct Fixture {
        store: SharedStore,
        dir: TempDir,
        runtime: Runtime,
    }

    impl Fixture {
        fn new() -> Self {
            let runtime = Runtime::new().unwrap();
            let dir = tempfile::tempdir().unwrap();
            let bucket = runtime.block_on(async { Bucket::new(Arc::new(InMemory::new()), "prefix".into()) });
            let ledger = Ledger::in_bucket(bucket.clone(), SharedKey::new(&"k".repeat(32)).unwrap());
            let layers = LayerCache::open(dir.path().join("layers")).unwrap();
            Self { store: SharedStore::new(ledger, bucket, layers), dir, runtime }
        }

        /// Files that each hold their own name.
        fn files(&self, names: &[&str]) -> Vec<HashedFile> {
            let folder = tempfile::tempdir_in(&self.dir).unwrap();
            for name in names {
                fs::write(folder.path().join(name), name).unwrap();
            }
            self.store.layer_cache().hash_files(parcel::open_folder(folder.path()).unwrap()).unwrap()
        }

        fn publish(&self, entry: &mut Entry, names: &[&str]) -> Result<()> {
            self.store.publish(entry, &self.files(names), |_| ())?;
            Ok(())
        }
    }

    #[test]
    fn only_new_layers_are_uploaded_and_only_unreferenced_layers_are_collected() {
        let fixture = Fixture::new();
        let store = &fixture.store;
        let mut first = Entry::new("thing", "first");
        let mut second = Entry::new("thing", "second");
        fixture.publish(&mut first, &["base", "old"]).unwrap();
        fixture.publish(&mut second, &["base", "other"]).unwrap();
        let mut stale = first.clone();
        fixture.publish(&mut first, &["base", "new"]).unwrap();
        assert!(matches!(fixture.publish(&mut stale, &["late"]), Err(Error::Conflict)));
        assert_eq!(store.sent.load(Ordering::Relaxed), 4);
        assert_eq!(store.collect("ours").unwrap(), 1);

        store.ledger.remove(&second).unwrap();
        assert!(matches!(store.collect("another"), Err(Error::Invalid(_))));
        assert_eq!(store.collect("ours").unwrap(), 1);
        let mut left: Vec<_> = first.files.iter().map(|digest| digest.hash.clone()).collect();
        left.sort();
        assert_eq!(store.bucket.list_layers().unwrap(), left);

        fixture.runtime.block_on(store.bucket.remove_layers(&left)).unwrap();
        assert!(!store.has(&first.files).unwrap());
        fixture.publish(&mut first, &["base", "new"]).unwrap();
        assert!(store.has(&first.files).unwrap());
    }

    #[test]
    fn a_publisher_and_a_collector_that_race_lose_nothing_whichever_is_first() {
        let fixture = Fixture::new();
        let store = &fixture.store;
        let files = fixture.files(&["orphan"]);
        let hashes = vec![files[0].digest().hash.clone()];
        let mut entry = Entry::new("thing", "id");
        store.bucket.upload_layer(&files[0]).unwrap();

        let mut list = Entry { body: hashes.clone().into(), ..Entry::new(LIST_KIND, "") };
        store.ledger.put(&mut list).unwrap();
        assert!(matches!(store.publish(&mut entry, &files, |_| ()), Err(Error::Unavailable(_))));
        assert!(store.ledger.get("thing", "id").unwrap().files.is_empty());
        store.ledger.remove(&list).unwrap();

        // This collector chose its batch before the publisher referred to the layer.
        assert_eq!(store.sweep(&hashes).unwrap(), 0);
        store.publish(&mut entry, &files, |_| ()).unwrap();
        assert_eq!(store.bucket.list_layers().unwrap(), hashes);
    }
}
