//! Sandboxes that were killed, until their entries are gone too.

use cluster::Entry;
use serde::{Deserialize, Serialize};

use super::ownership::KIND;
use super::{Remote, until_unopposed};
use crate::daemon::refusal::{Kind, Result};
use crate::daemon::store::{Record, Survive};
use crate::daemon::{Daemon, SandboxRecord};

#[derive(Clone, Serialize, Deserialize)]
pub(in crate::daemon) struct Removal {
    pub id: String,
    /// Who asked for it. Such a kill holds whoever owns the sandbox by now, and a time-out here does not.
    pub tenant: Option<String>,
}

impl Record for Removal {
    const KIND: &'static str = "removal";

    fn id(&self) -> &str {
        &self.id
    }
}

impl Daemon {
    /// Notes, ahead of a kill, that its entry must go too.
    pub(in crate::daemon) fn note_removal(&self, record: &SandboxRecord, is_asked_for: bool) -> Result<()> {
        if let Some(remote) = self.remote.as_ref().filter(|_| record.may_have_entry()) {
            let tenant = is_asked_for.then(|| record.tenant.clone());
            self.removals.put(Removal { id: record.id.clone(), tenant }, Survive::HostCrash)?;
            remote.errands.add(&record.id);
        }
        Ok(())
    }

    /// A caller hears that a sandbox is gone only once this node's death can no longer bring it back.
    pub(in crate::daemon) fn confirm_removal(&self, tenant: &str, id: &str) -> Result<()> {
        let is_open = self.removals.get(id).is_some_and(|removal| removal.tenant.as_deref() == Some(tenant));
        let Some(remote) = self.remote.as_ref().filter(|remote| is_open && remote.cluster.is_some()) else {
            return Ok(());
        };
        // Not in its turn, which an upload may have.
        let removed =
            until_unopposed(|| self.remove_entry(remote, &remote.depot.ledger.get(KIND, id)?, true));
        removed.map_err(|why| {
            Kind::Outage
                .because(format!("the sandbox has ended, but its stored copy is not yet removed: {why}"))
        })
    }

    pub(super) fn remove_entry(&self, remote: &Remote, entry: &Entry, whoevers: bool) -> Result<()> {
        if remote.owns(entry) || entry.exists() && whoevers && remote.cluster.is_some() {
            self.tell(remote, &remote.depot.ledger.remove(entry)?, &[]);
        }
        Ok(())
    }
}
