//! Gives out a tenant's free storage to the writers of its volumes, a part at a time, so that few writes need a measurement.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use crate::lock;

/// A writer gets at most this part of the room that is left, unless one write needs more.
const GRANT_DIVISOR: u64 = 16;
/// Each grant may be larger than the last, so that a writer holds little more than it has used.
const GROWTH: u64 = 4;
const FIRST_GRANT_BYTES: u64 = 1 << 20;
const MAX_GRANT_BYTES: u64 = 256 << 20;

/// Both only grow. Their difference is what writers hold, and no measurement has seen yet.
#[derive(Default)]
struct Totals {
    granted: u128,
    returned: u128,
}

#[derive(Default)]
pub(super) struct Grants(Mutex<BTreeMap<String, Arc<Mutex<Totals>>>>);

impl Grants {
    /// `room` measures what is left. `spend` hears of each grant that has been used up or given up.
    pub(super) fn writer<Room: Fn() -> u64, Spend: Fn(u64)>(
        &self,
        pool: &str,
        room: Room,
        spend: Spend,
    ) -> Writer<Room, Spend> {
        Writer { totals: lock(&self.0).entry(pool.into()).or_default().clone(), held: 0, room, spend }
    }
}

pub(super) struct Writer<Room: Fn() -> u64, Spend: Fn(u64)> {
    totals: Arc<Mutex<Totals>>,
    held: u64,
    room: Room,
    spend: Spend,
}

impl<Room: Fn() -> u64, Spend: Fn(u64)> Writer<Room, Spend> {
    /// Replaces the last grant with one of at least `wanted` bytes, or of none.
    pub(super) fn renew(&mut self, wanted: u64) -> u64 {
        let usual = self.held.saturating_mul(GROWTH).clamp(FIRST_GRANT_BYTES, MAX_GRANT_BYTES);
        self.give_back();
        // The measurement may miss the bytes of a grant that is returned while it runs.
        let returned = lock(&self.totals).returned;
        let measured = (self.room)();
        let mut totals = lock(&self.totals);
        let room = measured.saturating_sub((totals.granted - returned).try_into().unwrap_or(u64::MAX));
        if room >= wanted {
            self.held = usual.min(room / GRANT_DIVISOR).max(wanted);
            totals.granted += u128::from(self.held);
        }
        self.held
    }

    fn give_back(&mut self) {
        (self.spend)(self.held);
        lock(&self.totals).returned += u128::from(std::mem::take(&mut self.held));
    }
}

impl<Room: Fn() -> u64, Spend: Fn(u64)> Drop for Writer<Room, Spend> {
    fn drop(&mut self) {
        self.give_back();
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn writers_together_hold_no_more_than_the_room_and_a_small_write_spends_little() {
        let grants = Grants::default();
        let spent = Cell::new(0);
        let writer = || grants.writer("tenant", || 1 << 30, |bytes| spent.set(spent.get() + bytes));
        writer().renew(1);
        assert_eq!(spent.get(), FIRST_GRANT_BYTES);

        let mut writers: Vec<_> = (0..100).map(|_| writer()).collect();
        let held: u64 = writers.iter_mut().map(|writer| writer.renew(64 << 20)).sum();
        assert_eq!(held, 1 << 30);
        assert_eq!(writer().renew(1), 0);
        writers.clear();
        assert_eq!(writer().renew(1 << 30), 1 << 30);
    }
}
