//! The entries that need a look, and who is looking at which. Each is a sandbox's id, or `KIND/ID`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::lock;

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Errands {
    queue: Mutex<Queue>,
    changed: Condvar,
}

#[derive(Default)]
struct Queue {
    /// With when each is due, and the pause before that.
    waiting: BTreeMap<String, (Instant, Duration)>,
    busy: BTreeSet<String>,
}

/// While it lasts, nobody else looks at this entry.
pub(super) struct Turn<'a> {
    errands: &'a Errands,
    pub id: String,
    pause: Duration,
}

impl Errands {
    pub(super) fn add(&self, id: &str) {
        lock(&self.queue).waiting.insert(id.into(), (Instant::now(), Duration::ZERO));
        self.changed.notify_all();
    }

    /// Leaves the pause of one that has failed as it is.
    pub(super) fn add_unless_known(&self, id: &str) {
        let mut queue = lock(&self.queue);
        if !queue.busy.contains(id) {
            queue.waiting.entry(id.into()).or_insert((Instant::now(), Duration::ZERO));
            self.changed.notify_all();
        }
    }

    /// Waits for the one that has been due for longest.
    pub(super) fn next(&self) -> Turn<'_> {
        let mut queue = lock(&self.queue);
        loop {
            let free = queue.waiting.iter().filter(|(id, _)| !queue.busy.contains(*id));
            queue = match free.min_by_key(|(_, (due, _))| *due).map(|(id, times)| (id.clone(), *times)) {
                Some((id, (due, pause))) if due <= Instant::now() => {
                    queue.waiting.remove(&id);
                    queue.busy.insert(id.clone());
                    return Turn { errands: self, id, pause };
                }
                Some((_, (due, _))) => {
                    let wait = due.saturating_duration_since(Instant::now());
                    self.changed.wait_timeout(queue, wait).unwrap_or_else(PoisonError::into_inner).0
                }
                None => self.changed.wait(queue).unwrap_or_else(PoisonError::into_inner),
            };
        }
    }

    pub(super) fn turn(&self, id: &str) -> Turn<'_> {
        let free = self.changed.wait_while(lock(&self.queue), |queue| queue.busy.contains(id));
        free.unwrap_or_else(PoisonError::into_inner).busy.insert(id.into());
        Turn { errands: self, id: id.into(), pause: Duration::ZERO }
    }
}

impl Turn<'_> {
    /// After a pause that grows with each failure, even if the failed try has itself asked for another look.
    pub(super) fn try_again(self) {
        let pause = (self.pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        lock(&self.errands.queue).waiting.insert(self.id.clone(), (Instant::now() + pause, pause));
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        lock(&self.errands.queue).busy.remove(&self.id);
        self.errands.changed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_that_asks_for_another_look_still_pauses() {
        let errands = Errands::default();
        errands.add("a");
        let turn = errands.next();
        errands.add("a");
        turn.try_again();
        assert_eq!(lock(&errands.queue).waiting["a"].1, FIRST_PAUSE);
    }
}
