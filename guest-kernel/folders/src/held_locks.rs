//! What one owner holds of a file, as Linux splits and replaces its locks.

use crate::protocol::{Lock, LockKind, LockRange};

/// What an owner holds once it has been granted `new`, which replaces whatever it overlaps.
pub(crate) fn with_lock(held: &[Lock], new: Lock) -> Vec<Lock> {
    let mut after = Vec::new();
    for &Lock { kind, range } in held {
        let (Some(old), Some(new)) = (range, new.range) else { continue };
        if old.first < new.first {
            after.push(Lock { kind, range: Some(LockRange { last: old.last.min(new.first - 1), ..old }) });
        }
        if old.last > new.last {
            after.push(Lock { kind, range: Some(LockRange { first: old.first.max(new.last + 1), ..old }) });
        }
    }
    if new.kind != LockKind::Unlocked {
        after.push(new);
    }
    after
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_lock_replaces_what_it_overlaps() {
        let lock = |kind, first, last| Lock { kind, range: Some(LockRange { first, last }) };
        let held = with_lock(&[lock(LockKind::Shared, 0, i64::MAX)], lock(LockKind::Exclusive, 5, 9));
        assert_eq!(
            held,
            [
                lock(LockKind::Shared, 0, 4),
                lock(LockKind::Shared, 10, i64::MAX),
                lock(LockKind::Exclusive, 5, 9)
            ]
        );
        assert_eq!(with_lock(&held, lock(LockKind::Unlocked, 3, i64::MAX)), [lock(LockKind::Shared, 0, 2)]);
    }
}
