//! Removes the layers that no entry names, while other nodes go on publishing.
//!
//! A collector writes the layers that it means to remove to the ledger, and only then reads which are named. A
//! publisher names its layers, and only then reads the collector's list. So at least one sees the other.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::{Depot, Entry, Error, Result, now};

const KIND: &str = "collection";
const BATCH: usize = 2000;
/// A collector removes nothing later than this after writing its list.
const WINDOW: Duration = Duration::from_secs(300);
/// After this the list of one that has died counts no more. The rest is room for clocks that differ.
const LIST_SECONDS: u64 = 1800;

fn doomed(list: &Entry) -> impl Iterator<Item = &str> {
    let hashes = list.body.as_array().filter(|_| now() < list.written + LIST_SECONDS);
    hashes.into_iter().flatten().filter_map(|hash| hash.as_str())
}

impl Depot {
    pub(crate) fn check_not_doomed(&self, hashes: &[String]) -> Result<()> {
        if doomed(&self.ledger.get(KIND, "")?).any(|doomed| hashes.iter().any(|hash| hash == doomed)) {
            return Err(Error::Unavailable(
                "the store is being cleared of an old copy of a layer; try again".into(),
            ));
        }
        Ok(())
    }

    /// Fails unless the bucket's layers are those of the ledger with this id. The first to ask gets them.
    pub fn check_bucket(&self, ledger: &str) -> Result<()> {
        let foreign = "the store holds the layers of another cluster or of an earlier one, so none is collected; if \
                       those are no longer wanted, remove the object `ledger` under its prefix";
        self.bucket.belongs_to(ledger)?.then_some(()).ok_or_else(|| Error::Invalid(foreign.into()))
    }

    /// Returns how many layers it removed. `ledger` is as for [`check_bucket`](Self::check_bucket).
    pub fn collect(&self, ledger: &str) -> Result<usize> {
        self.check_bucket(ledger)?;
        let (layers, named) = (self.bucket.layers()?, self.named()?);
        let unnamed = Vec::from_iter(layers.into_iter().filter(|hash| !named.contains(hash)));
        unnamed.chunks(BATCH).map(|batch| self.sweep(batch)).sum()
    }

    fn sweep(&self, batch: &[String]) -> Result<usize> {
        let (mut list, deadline) = (self.ledger.get(KIND, "")?, Instant::now() + WINDOW);
        if doomed(&list).next().is_some() {
            return Err(Error::Unavailable("another collection of the store is under way".into()));
        }
        list.body = json!(batch);
        self.ledger.put(&mut list)?;
        let named = self.named().inspect_err(|_| drop(self.ledger.remove(&list)))?;
        let batch = Vec::from_iter(batch.iter().filter(|hash| !named.contains(*hash)).cloned());
        let late = || Error::Unavailable("the collection of the store took too long".into());
        let removal = async {
            let left = deadline.checked_duration_since(Instant::now()).ok_or_else(late)?;
            tokio::time::timeout(left, self.bucket.remove_layers(&batch)).await.map_err(|_| late())?
        };
        // After a failure the list stays, as a removal may still be on its way.
        self.bucket.runtime.block_on(removal)?;
        self.ledger.remove(&list).map(|_| batch.len())
    }

    fn named(&self) -> Result<HashSet<String>> {
        let mut named = HashSet::new();
        for mut entry in self.ledger.list()? {
            if entry.owner.is_none() && !entry.pending.is_empty() && entry.is_abandoned() {
                // This makes the last write of its publisher fail, should that still come.
                entry.pending.clear();
                if entry.body.is_null() { self.ledger.remove(&entry) } else { self.ledger.put(&mut entry) }?;
            }
            named.extend(entry.files.into_iter().map(|label| label.hash).chain(entry.pending));
        }
        Ok(named)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::sync::Arc;
    use std::sync::atomic::Ordering;

    use object_store::memory::InMemory;
    use parcel::{Parcel, Shelf};

    use super::*;
    use crate::{Bucket, Ledger, SharedKey};

    fn with_depot(test: impl FnOnce(&Depot, &dyn Fn(&[&str]) -> Vec<Parcel>)) {
        let (runtime, dir) = (tokio::runtime::Runtime::new().unwrap(), tempfile::tempdir().unwrap());
        let _context = runtime.enter();
        let bucket = Bucket::on(Arc::new(InMemory::new()), "prefix".into());
        let ledger = Ledger::in_bucket(bucket.clone(), SharedKey::new(&"k".repeat(32)).unwrap());
        let depot = Depot::new(ledger, bucket, Shelf::open(dir.path().join("shelf")).unwrap());
        test(&depot, &|words| {
            let folder = tempfile::tempdir_in(&dir).unwrap();
            words.iter().try_for_each(|word| fs::write(folder.path().join(word), word)).unwrap();
            depot.shelf.label(parcel::open_folder(folder.path()).unwrap()).unwrap()
        });
    }

    #[test]
    fn only_what_is_new_is_sent_and_only_what_is_unnamed_is_collected() {
        with_depot(|depot, parcels| {
            let [mut first, mut second] = ["first", "second"].map(|id| Entry::new("thing", id));
            depot.publish(&mut first, &parcels(&["base", "old"]), |_| ()).unwrap();
            depot.publish(&mut second, &parcels(&["base", "other"]), |_| ()).unwrap();
            let mut stale = first.clone();
            depot.publish(&mut first, &parcels(&["base", "new"]), |_| ()).unwrap();
            assert!(matches!(depot.publish(&mut stale, &parcels(&["late"]), |_| ()), Err(Error::Conflict)));
            assert_eq!((depot.sent.load(Ordering::Relaxed), depot.collect("ours").unwrap()), (4, 1));
            depot.ledger.remove(&second).unwrap();
            assert!(matches!(depot.collect("another"), Err(Error::Invalid(_))));
            assert_eq!(depot.collect("ours").unwrap(), 1);
            let mut left = Vec::from_iter(first.files.iter().map(|label| label.hash.clone()));
            left.sort();
            assert_eq!(depot.bucket.layers().unwrap(), left);

            depot.bucket.runtime.block_on(depot.bucket.remove_layers(&left)).unwrap();
            assert!(!depot.has(&first.files).unwrap());
            depot.publish(&mut first, &parcels(&["base", "new"]), |_| ()).unwrap();
            assert!(depot.has(&first.files).unwrap());
        });
    }

    #[test]
    fn a_publisher_and_a_collector_that_meet_lose_nothing_whichever_is_first() {
        with_depot(|depot, parcels| {
            let (layer, mut entry) = (parcels(&["orphan"]), Entry::new("thing", "id"));
            let hashes = [layer[0].label.hash.clone()];
            depot.bucket.send(&layer[0]).unwrap();

            let mut list = Entry { body: json!(hashes), ..Entry::new(KIND, "") };
            depot.ledger.put(&mut list).unwrap();
            assert!(matches!(depot.publish(&mut entry, &layer, |_| ()), Err(Error::Unavailable(_))));
            assert!(depot.ledger.get("thing", "id").unwrap().files.is_empty());
            depot.ledger.remove(&list).unwrap();

            // This collector chose its batch before the publisher named the layer.
            assert_eq!(depot.sweep(&hashes).unwrap(), 0);
            depot.publish(&mut entry, &layer, |_| ()).unwrap();
            assert_eq!(depot.bucket.layers().unwrap(), hashes);
        });
    }
}
