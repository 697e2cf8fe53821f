//! The ledger entries that need to be brought up to date, and who is working on which.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Mutex;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use crate::lock;

const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Item {
    /// A sandbox's id.
    Sandbox(String),
    /// `KIND/ID` of a shared record that the backup lacks.
    Record(String),
}

impl fmt::Display for Item {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Sandbox(name) | Self::Record(name)) = self;
        f.write_str(name)
    }
}

#[derive(Clone, Copy)]
struct Schedule {
    due: Instant,
    /// How long the item waits after its last failure; zero if it has not failed.
    backoff: Duration,
}

impl Schedule {
    fn after(backoff: Duration) -> Self {
        Self { due: Instant::now() + backoff, backoff }
    }
}

#[derive(Default)]
struct Items {
    waiting: BTreeMap<Item, Schedule>,
    busy: BTreeSet<Item>,
}

#[derive(Default)]
pub(super) struct Queue {
    items: Mutex<Items>,
    changed: Notify,
}

/// While a turn lasts, nobody else works on its item.
pub(super) struct Turn<'a> {
    queue: &'a Queue,
    pub item: Item,
    backoff: Duration,
}

/// When there is an item that nobody is working on.
enum Next<'a> {
    Now(Turn<'a>),
    At(Instant),
    Nothing,
}

impl Queue {
    /// Makes the item due now.
    pub(super) fn add(&self, item: Item) {
        lock(&self.items).waiting.insert(item, Schedule::after(Duration::ZERO));
        self.changed.notify_waiters();
    }

    /// Leaves the backoff of an item that has failed as it is.
    pub(super) fn add_unless_known(&self, item: Item) {
        let mut items = lock(&self.items);
        if !items.busy.contains(&item) {
            items.waiting.entry(item).or_insert(Schedule::after(Duration::ZERO));
            self.changed.notify_waiters();
        }
    }

    /// Waits for the item that has been due for longest.
    pub(super) async fn next(&self) -> Turn<'_> {
        loop {
            // Made before the check, so that it cannot miss a change that follows the check.
            let changed = self.changed.notified();
            match self.take_due() {
                Next::Now(turn) => return turn,
                Next::At(due) => _ = timeout_at(due, changed).await,
                Next::Nothing => changed.await,
            }
        }
    }

    fn take_due(&self) -> Next<'_> {
        let mut items = lock(&self.items);
        let free = items.waiting.iter().filter(|(item, _)| !items.busy.contains(item));
        let Some((item, &schedule)) = free.min_by_key(|(_, schedule)| schedule.due) else {
            return Next::Nothing;
        };
        if schedule.due > Instant::now() {
            return Next::At(schedule.due);
        }
        let item = item.clone();
        items.waiting.remove(&item);
        items.busy.insert(item.clone());
        Next::Now(Turn { queue: self, item, backoff: schedule.backoff })
    }

    /// Waits until nobody else works on `item`, whether or not the item is in the queue.
    pub(super) async fn turn(&self, item: Item) -> Turn<'_> {
        loop {
            let changed = self.changed.notified();
            if lock(&self.items).busy.insert(item.clone()) {
                return Turn { queue: self, item, backoff: Duration::ZERO };
            }
            changed.await;
        }
    }
}

impl Turn<'_> {
    /// The backoff grows with each failure, even if the failed attempt has itself added the item again.
    pub(super) fn retry_later(self) {
        let backoff = (self.backoff * 2).clamp(FIRST_BACKOFF, LONGEST_BACKOFF);
        lock(&self.queue.items).waiting.insert(self.item.clone(), Schedule::after(backoff));
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        lock(&self.queue.items).busy.remove(&self.item);
        self.queue.changed.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_failure_that_adds_its_item_again_still_backs_off() {
        let queue = Queue::default();
        let item = Item::Sandbox("a".into());
        queue.add(item.clone());
        let turn = queue.next().await;
        queue.add(item.clone());
        turn.retry_later();
        assert_eq!(lock(&queue.items).waiting[&item].backoff, FIRST_BACKOFF);
    }
}
