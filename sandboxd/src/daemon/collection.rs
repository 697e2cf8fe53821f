//! Removes what no record names.

use super::refusal::Result;
use super::{Daemon, State};
use crate::files::remove_all_but;
use crate::lock;

impl Daemon {
    /// Forgets the lost sandboxes, and removes the folders and the stored layers that no record names. Returns
    /// how many of each.
    pub(crate) fn collect_garbage(&self) -> Result<[usize; 3]> {
        let lost = self.sandboxes.filter(|record| record.state == State::Lost);
        let forgotten = lost.iter().filter(|record| self.kill(&record.tenant, &record.id).is_ok()).count();
        Ok([forgotten, self.remove_strays() + self.prune_templates()?, self.tidy_store(true)?])
    }

    pub(super) fn remove_strays(&self) -> usize {
        let mut removed = {
            let _alone = self.collecting.write();
            remove_all_but(&self.dir.join("snapshots"), |name| self.snapshots.get(name).is_some())
        };
        removed += remove_all_but(&self.dir.join("sandboxes"), |name| self.sandboxes.get(name).is_some());
        for found in self.sandboxes.filter(|_| true) {
            let Ok(live) = self.live(&found.id) else { continue };
            let _alone = lock(&live.operation);
            let kept = self.sandboxes.get(&found.id).and_then(|record| Some(record.stored?.to_string()));
            removed += remove_all_but(&self.sandbox_dir(&found.id), |name| Some(name) == kept.as_deref());
        }
        removed
    }
}
