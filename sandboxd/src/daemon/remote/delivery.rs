//! Keeps a sandbox's entry, and its files in the store, in step with its owner.

use std::time::Duration;

use cluster::Entry;
use serde_json::json;

use super::Remote;
use super::ownership::pass;
use crate::daemon::refusal::{Kind, Result};
use crate::daemon::store::Survive;
use crate::daemon::{Daemon, SandboxRecord};
use crate::error::Doing;
use crate::lock;

/// How long a suspend waits for the store. E2B's SDKs wait 60 s for its answer.
const PATIENCE: Duration = Duration::from_secs(20);
/// It must fit an entry, beside the names of its files.
const MAX_RECORD: usize = 240 << 10;

/// How far a sandbox's snapshots have got.
#[derive(Clone, Default)]
pub(crate) struct Delivery {
    /// Counts them.
    taken: u64,
    /// Which of them the store has.
    sent: Option<u64>,
    /// Why the last try failed.
    pub obstacle: Option<String>,
}

impl Delivery {
    pub(in crate::daemon) fn begin(&mut self) {
        (self.taken, self.obstacle) = (self.taken + 1, None);
    }

    /// For one that came from the store.
    pub(super) fn skip(&mut self) {
        self.sent = Some(self.taken);
    }

    pub(crate) fn is_done(&self) -> bool {
        self.sent == Some(self.taken)
    }
}

impl Daemon {
    /// Refuses now what could never be stored.
    pub(in crate::daemon) fn check_storable(&self, record: &impl serde::Serialize) -> Result<()> {
        let fits = self.remote.is_none() || json!(record).to_string().len() <= MAX_RECORD;
        Kind::Invalid.unless(fits, || {
            "with a store, metadata, rules and values may hold at most 240 KiB together".into()
        })
    }

    /// Has its entry looked at soon, if it has or needs one.
    pub(in crate::daemon) fn touch(&self, id: &str) {
        if let Some(remote) = &self.remote
            && self.sandboxes.get(id).is_some_and(|record| record.may_have_entry())
        {
            remote.errands.add(id);
        }
    }

    /// Waits a while for the store to have its last snapshot, and returns whether it does. `None` without a store.
    pub(crate) async fn await_delivery(&self, id: &str) -> Option<bool> {
        let mut delivery = self.remote.as_ref().and(self.live(id).ok())?.delivery.subscribe();
        let ended = delivery.wait_for(|it| it.is_done() || it.obstacle.is_some());
        Some(tokio::time::timeout(PATIENCE, ended).await.is_ok_and(|it| it.is_ok_and(|it| it.is_done())))
    }

    /// Makes the entry say what we hold of the sandbox.
    pub(super) fn deliver(&self, remote: &Remote, mut entry: Entry) -> Result<()> {
        let Ok(live) = self.live(&entry.id) else { return Ok(()) };
        let (record, sources, taken) = {
            let _alone = lock(&live.operation);
            let Some(record) = self.sandboxes.get(&entry.id) else { return Ok(()) };
            // One that has not run here yet has its files in the store alone.
            let dir = record.stored.map(|number| self.stored_dir(&record.id, number));
            let sources =
                dir.map_or(Some(Ok(Vec::new())), |dir| dir.exists().then(|| parcel::open_folder(&dir)));
            (record, sources.transpose().doing("read the snapshot")?, live.delivery.borrow().taken)
        };
        Kind::Internal.unless(sources.is_some() || !entry.files.is_empty(), || {
            "the sandbox's files are neither on this host nor in this store; remove it".into()
        })?;
        let body = json!(SandboxRecord { epoch: None, ..SandboxRecord::clone(&record) });
        let is_changed = std::mem::replace(&mut entry.body, body) != entry.body;
        if !entry.exists() {
            if record.stored.is_none() {
                return Ok(());
            }
            pass(&mut entry, &remote.node);
            remote.depot.ledger.put(&mut entry)?;
        }
        let epoch = entry.owner.as_ref().map(|owner| owner.epoch);
        if record.epoch != epoch {
            let _alone = lock(&live.operation);
            if live.is_retired() {
                return self.remove_entry(remote, &entry, false);
            }
            self.sandboxes.update(&record.id, Survive::HostCrash, |record| record.epoch = epoch)?;
        }
        let parcels =
            sources.map(|it| remote.depot.shelf.label(it)).transpose().doing("read the snapshot")?;
        match parcels.filter(|parcels| !parcels.iter().map(|it| &it.label).eq(&entry.files)) {
            Some(parcels) => {
                let cpu = if parcels.is_empty() { String::new() } else { remote.cpu.clone() };
                remote.depot.publish(&mut entry, &parcels, |entry| entry.cpu = cpu)?;
            }
            None if is_changed => drop(remote.depot.ledger.put(&mut entry)?),
            None => {}
        }
        live.delivery.send_modify(|delivery| (delivery.sent, delivery.obstacle) = (Some(taken), None));
        Ok(())
    }
}
