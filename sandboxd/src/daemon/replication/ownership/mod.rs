//! Which node owns each sandbox, and how a sandbox changes hands.
//!
//! A sandbox gets an entry in the ledger when it is first stored. Until then it belongs to the node that its id names.
//! Every write of an entry is a compare-and-swap on an entry that names the writer, and that is the whole fence.

mod drain;
mod location;
mod reconcile;
mod removals;
mod upload;

use std::path::Path;
use std::sync::Arc;

use cluster::{Entry, Owner};

pub(crate) use self::location::Location;
use self::removals::Removal;
use self::upload::Uploads;
use super::Core;
use super::connection::Connection;
use super::queue::{Item, Queue};
use super::records::fetch_files;
use crate::daemon::database::{Database, Record, Table};
use crate::daemon::keyed_lock::KeyedLock;
use crate::daemon::lifecycle::{Cause, Event, Fence, Listener, SandboxRecord};
use crate::daemon::refusal::{Kind, Result};

/// The kind of a sandbox's entry.
pub(super) const SANDBOX: &str = SandboxRecord::KIND;

pub(crate) struct Ownership {
    connection: Arc<Connection>,
    core: Core,
    queue: Arc<Queue>,
    removals: Table<Removal>,
    uploads: Uploads,
    /// Locked by a sandbox's id while the sandbox moves to another node. Requests wait for that, and then follow it.
    moving: KeyedLock,
}

fn may_have_entry(record: &SandboxRecord) -> bool {
    record.state.snapshot().is_some() || record.epoch.is_some()
}

fn epoch_of(entry: &Entry) -> Option<u64> {
    entry.owner.as_ref().map(|owner| owner.epoch)
}

/// Names `node` as the owner, under a new epoch.
fn set_owner(entry: &mut Entry, node: &str) {
    let epoch = epoch_of(entry).unwrap_or(0) + 1;
    entry.owner = Some(Owner { node: node.into(), epoch });
}

impl Ownership {
    /// Starts to follow and to fence the sandboxes. Call it before they are loaded.
    pub(super) fn attach(
        connection: Arc<Connection>,
        core: Core,
        queue: Arc<Queue>,
        database: &Arc<Database>,
    ) -> Result<Arc<Self>> {
        let ownership = Arc::new(Self {
            connection,
            core,
            queue,
            removals: Table::load(database)?,
            uploads: Uploads::default(),
            moving: KeyedLock::default(),
        });
        ownership.finish_interrupted_kills()?;
        ownership.core.sandboxes.subscribe(&ownership);
        ownership.core.sandboxes.set_fence(&ownership);
        Ok(ownership)
    }

    /// Has the sandbox's entry reconciled soon.
    fn enqueue(&self, id: &str) {
        self.queue.add(Item::Sandbox(id.into()));
    }

    fn names_this_node(&self, entry: &Entry) -> bool {
        entry.owner.as_ref().is_some_and(|owner| owner.node == self.connection.node_id)
    }

    /// Whether `record`, our copy of the sandbox, is the copy that the entry means.
    fn is_our_copy(&self, entry: &Entry, record: &SandboxRecord) -> bool {
        self.names_this_node(entry) && (record.epoch.is_none() || record.epoch == epoch_of(entry))
    }

    /// Writes the entry as it is. A node that is taking the sandbox over from an older reading then loses its race.
    fn renew_entry(&self, record: &SandboxRecord) -> Result<()> {
        let ledger = self.connection.ledger();
        let is_ours = ledger.change(SANDBOX, &record.id, |mut entry| {
            if !self.is_our_copy(&entry, record) {
                return Ok(!entry.exists() && !self.connection.is_ledger_intact());
            }
            ledger.put(&mut entry)?;
            Ok(true)
        })?;
        if !is_ours {
            return Err(Kind::Conflict.because("the sandbox has moved to another node; try again"));
        }
        Ok(())
    }
}

impl Listener for Ownership {
    fn on_event(&self, event: &Event) {
        self.uploads.follow(event);
        if event.record.state.is_listed() && may_have_entry(&event.record) {
            self.enqueue(&event.record.id);
        }
    }
}

impl Fence for Ownership {
    fn confirm_ownership(&self, record: &SandboxRecord) -> Result<()> {
        let Some(cluster) = &self.connection.cluster else { return Ok(()) };
        if record.epoch.is_none() {
            return Ok(());
        }
        if !cluster.membership.is_current() {
            let why = "this node cannot renew its lease at the Kubernetes API server, so the sandbox may be another's";
            return Err(Kind::Outage.because(why));
        }
        let renewed = self.renew_entry(record);
        if renewed.is_err() {
            // Our copy may have to go.
            self.queue.add_unless_known(Item::Sandbox(record.id.clone()));
        }
        renewed
    }

    fn fetch_snapshot(&self, record: &SandboxRecord, dir: &Path) -> Result<()> {
        let entry = self.connection.ledger().get(SANDBOX, &record.id)?;
        fetch_files(&self.connection, &self.core, &entry, dir)
    }

    fn release(&self, record: &SandboxRecord, cause: Cause) -> Result<()> {
        if may_have_entry(record) { self.note_removal(record, cause) } else { Ok(()) }
    }
}
