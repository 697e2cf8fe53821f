//! Keeps the shared pages of templates' snapshots on huge pages, within one budget for the whole process.

use std::sync::{Arc, Mutex, Weak};

use snapshot::Layer;

use crate::sandbox::Metadata;
use crate::{Error, Snapshot, lock};

/// Tenants choose templates and sizes, and no quota counts these copies, nor can the host reclaim them.
const BUDGET: u64 = 512 << 20;
const MAX_COPY: u64 = 96 << 20;
/// The kernel's code, which a snapshot gets even when the budget is spent.
const MIN_COPY: u64 = 12 << 20;

/// A copy lasts as long as its template holds it, or a sandbox maps it.
static COPIES: Mutex<Vec<Weak<Layer>>> = Mutex::new(Vec::new());

/// Returns `snapshot` as it is on a host that cannot make huge pages.
pub(super) fn on_huge_pages(snapshot: Snapshot) -> Result<Snapshot, Error> {
    let hot_pages = Metadata::of(&snapshot)?.hot_pages;
    let mut copies = lock(&COPIES);
    let Ok(resident) = vmm::worker::on_huge_pages(&snapshot, &hot_pages, allowance(&mut copies)) else {
        return Ok(snapshot);
    };
    copies.extend(resident.contents().memory.layers().last().map(Arc::downgrade));
    Ok(resident)
}

/// How large the next copy may be. Forgets the copies that have gone.
fn allowance(copies: &mut Vec<Weak<Layer>>) -> u64 {
    copies.retain(|copy| copy.strong_count() > 0);
    let size = |copy: Arc<Layer>| {
        copy.extents().iter().map(|extent| extent.range.end - extent.range.start).sum::<u64>()
    };
    let used = copies.iter().filter_map(Weak::upgrade).map(size).sum();
    BUDGET.saturating_sub(used).clamp(MIN_COPY, MAX_COPY)
}

#[cfg(test)]
mod tests {
    use snapshot::{Contents, Draft, Sink, Space};

    use super::*;

    #[test]
    fn copies_shrink_once_the_budget_is_spent_and_grow_when_others_have_gone() {
        let dir = tempfile::tempdir().unwrap();
        let mut draft =
            Draft::new(dir.path().join("s"), Contents::blank(1 << 20, Vec::new())).unwrap().transient();
        draft.data(Space::Memory, 0, &vec![7; 1 << 20]).unwrap();
        let snapshot = draft.publish(Vec::new(), Vec::new()).unwrap();
        let one_mib = Arc::downgrade(&snapshot.contents().memory.layers()[0]);

        for (count, expected) in [(0, MAX_COPY), (480, 32 << 20), (600, MIN_COPY)] {
            assert_eq!(allowance(&mut vec![one_mib.clone(); count]), expected);
        }
        drop(snapshot);
        assert_eq!(allowance(&mut vec![one_mib; 600]), MAX_COPY);
    }
}
