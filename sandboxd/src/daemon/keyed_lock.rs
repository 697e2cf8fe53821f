//! An asynchronous lock for each of any number of keys.

use std::collections::BTreeSet;
use std::sync::Mutex;

use tokio::sync::Notify;

use crate::lock;

#[derive(Default)]
pub(crate) struct KeyedLock {
    locked: Mutex<BTreeSet<String>>,
    released: Notify,
}

/// Releases its key when it is dropped.
pub(crate) struct KeyGuard<'a> {
    owner: &'a KeyedLock,
    key: String,
}

impl KeyedLock {
    pub(crate) async fn lock(&self, key: &str) -> KeyGuard<'_> {
        loop {
            // Made before the check, so that it cannot miss a release that follows the check.
            let released = self.released.notified();
            if lock(&self.locked).insert(key.into()) {
                return KeyGuard { owner: self, key: key.into() };
            }
            released.await;
        }
    }

    pub(super) fn is_locked(&self, key: &str) -> bool {
        lock(&self.locked).contains(key)
    }

    pub(super) async fn wait_until_unlocked(&self, key: &str) {
        loop {
            let released = self.released.notified();
            if !self.is_locked(key) {
                return;
            }
            released.await;
        }
    }
}

impl Drop for KeyGuard<'_> {
    fn drop(&mut self) {
        lock(&self.owner.locked).remove(&self.key);
        self.owner.released.notify_waiters();
    }
}
