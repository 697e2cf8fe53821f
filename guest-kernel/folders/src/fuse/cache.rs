//! Remembers attributes and listings for under a second, so that one request to the server answers many lookups.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::nodes::Name;
use crate::protocol::{Attributes, Entry};

/// How long an answer is trusted, by us and the kernel together. So a change on the host shows within a second.
const LIFETIME: Duration = Duration::from_millis(900);

/// An answer of the server's, and when it was asked for.
#[derive(Clone, Copy)]
pub(super) struct Dated<T> {
    pub value: T,
    pub asked: Instant,
}

impl<T> Dated<T> {
    pub(super) fn validity(&self) -> Duration {
        LIFETIME.saturating_sub(self.asked.elapsed())
    }

    fn is_fresh(&self) -> bool {
        !self.validity().is_zero()
    }

    pub(super) fn with<U>(&self, value: U) -> Dated<U> {
        Dated { value, asked: self.asked }
    }
}

/// Decides when to fetch a directory's whole listing, in place of looking up its entries one by one.
#[derive(Default)]
pub(super) struct ListingCost {
    /// The lookups since the last listing, and the time that they took.
    lookups: u64,
    spent: Duration,
    last_listing: Duration,
    last_lookup: Duration,
    /// The lookups that the last listing has answered.
    hits: u32,
}

impl ListingCost {
    /// A listing is due once lookups have cost a good part of what it will, or at once if the last one paid for itself.
    /// Until the first, the directory's size stands for that cost.
    pub(super) fn is_listing_due(&self, dir: &Attributes) -> bool {
        let has_paid = self.hits > 2 && self.last_lookup.saturating_mul(self.hits) >= self.last_listing;
        has_paid
            || self.lookups >= 2 + dir.size.saturating_sub(4096) / 2048 && self.spent * 4 >= self.last_listing
    }

    pub(super) fn count_lookup(&mut self, took: Duration) {
        self.lookups += 1;
        self.spent += took;
        self.last_lookup = took;
    }

    pub(super) fn count_hit(&mut self) {
        self.hits = self.hits.saturating_add(1);
    }

    pub(super) fn count_listing(&mut self, took: Duration) {
        *self = Self { last_listing: took, last_lookup: self.last_lookup, ..Self::default() };
    }
}

pub(super) struct Cache {
    by_id: BTreeMap<u64, Dated<Attributes>>,
    /// For a directory's node, the id behind each of its names.
    listings: BTreeMap<u64, Dated<BTreeMap<Vec<u8>, u64>>>,
    last_sweep: Instant,
}

impl Cache {
    pub(super) fn new() -> Self {
        Self { by_id: BTreeMap::new(), listings: BTreeMap::new(), last_sweep: Instant::now() }
    }

    pub(super) fn attributes(&self, id: u64) -> Option<Dated<Attributes>> {
        self.by_id.get(&id).copied().filter(Dated::is_fresh)
    }

    pub(super) fn put(&mut self, attributes: Dated<Attributes>) {
        if attributes.asked > self.last_sweep + LIFETIME {
            self.by_id.retain(|_, cached| cached.is_fresh());
            self.listings.retain(|_, cached| cached.is_fresh());
            self.last_sweep = attributes.asked;
        }
        self.by_id.insert(attributes.value.id, attributes);
    }

    pub(super) fn drop_attributes(&mut self, id: u64) {
        self.by_id.remove(&id);
    }

    /// `None` if the answer is not known. A value of `None` says that there is no such entry.
    pub(super) fn look_up(&self, dir: u64, name: &[u8]) -> Option<Dated<Option<Attributes>>> {
        let listing = self.listings.get(&dir)?;
        let found = match listing.value.get(name) {
            Some(id) => {
                let attributes = self.by_id.get(id)?;
                Dated { value: Some(attributes.value), asked: attributes.asked.min(listing.asked) }
            }
            None => listing.with(None),
        };
        found.is_fresh().then_some(found)
    }

    pub(super) fn listing(&self, dir: u64) -> Option<Vec<Entry>> {
        let listing = self.listings.get(&dir).filter(|listing| listing.is_fresh())?;
        let entry = |(name, id): (&Vec<u8>, _)| {
            Some(Entry { name: name.clone(), attributes: self.by_id.get(id)?.value })
        };
        listing.value.iter().map(entry).collect()
    }

    pub(super) fn has_listing(&self, dir: u64) -> bool {
        self.listings.get(&dir).is_some_and(Dated::is_fresh)
    }

    pub(super) fn put_listing(&mut self, dir: u64, entries: Dated<&[Entry]>) {
        for entry in entries.value {
            self.put(entries.with(entry.attributes));
        }
        let ids = entries.value.iter().map(|entry| (entry.name.clone(), entry.attributes.id));
        self.listings.insert(dir, entries.with(ids.collect()));
    }

    pub(super) fn drop_listing(&mut self, dir: u64) {
        self.listings.remove(&dir);
    }

    /// Enters a change that the guest itself has made.
    pub(super) fn set_name(&mut self, name: &Name, id: Option<u64>) {
        let Some(listing) = self.listings.get_mut(&name.dir) else { return };
        match id {
            Some(id) => listing.value.insert(name.name.clone(), id),
            None => listing.value.remove(&name.name),
        };
    }
}
