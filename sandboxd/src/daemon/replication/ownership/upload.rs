//! Keeps a sandbox's entry, and its files in the store, in step with the sandbox.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cluster::Entry;
use parcel::SourceFile;
use tokio::sync::watch;

use super::removals::Whose;
use super::{Ownership, epoch_of, set_owner};
use crate::daemon::database::Survive;
use crate::daemon::lifecycle::{Event, Managed, SandboxRecord};
use crate::daemon::refusal::{Kind, Result};
use crate::daemon::replication::connection::Connection;
use crate::daemon::replication::entries::to_body;
use crate::error::Doing;
use crate::lock;

/// How long a suspend waits for the store. E2B's SDKs wait 60 s for the suspend's answer.
const UPLOAD_WAIT: Duration = Duration::from_secs(20);

/// How far the uploads of one sandbox's snapshots have got.
#[derive(Clone, Default)]
pub(crate) struct UploadStatus {
    /// How many snapshots the sandbox has taken on this node.
    taken: u64,
    /// The value of `taken` that the store is up to date with.
    uploaded: Option<u64>,
    /// Why the last attempt failed.
    pub failure: Option<String>,
}

impl UploadStatus {
    pub(crate) fn is_done(&self) -> bool {
        self.uploaded == Some(self.taken)
    }
}

/// The status of each sandbox on this node, by its id.
#[derive(Default)]
pub(super) struct Uploads(Mutex<BTreeMap<String, watch::Sender<UploadStatus>>>);

impl Uploads {
    pub(super) fn follow(&self, event: &Event) {
        let id = &event.record.id;
        let mut all = lock(&self.0);
        if !event.record.state.is_listed() {
            all.remove(id);
            return;
        }
        let status = all.entry(id.clone()).or_default();
        if event.has_new_snapshot() {
            status.send_modify(|status| {
                status.taken += 1;
                status.failure = None;
            });
        }
    }

    /// For a sandbox that is about to be loaded from the store.
    pub(super) fn expect_from_store(&self, id: &str) {
        let status = UploadStatus { uploaded: Some(0), ..UploadStatus::default() };
        lock(&self.0).insert(id.into(), watch::Sender::new(status));
    }

    pub(super) fn forget(&self, id: &str) {
        lock(&self.0).remove(id);
    }

    fn get(&self, id: &str) -> Option<watch::Sender<UploadStatus>> {
        lock(&self.0).get(id).cloned()
    }

    pub(super) fn report_failure(&self, id: &str, why: &str) {
        if let Some(status) = self.get(id) {
            status.send_modify(|status| status.failure = Some(why.into()));
        }
    }
}

/// A sandbox at one moment between two of its jobs.
struct Captured {
    record: Arc<SandboxRecord>,
    /// The files of its snapshot, open so that a later snapshot cannot take them away. `None` if the sandbox has
    /// not run on this node yet, and so has its files in the store alone.
    files: Option<Vec<SourceFile>>,
    snapshots_taken: u64,
}

impl Ownership {
    pub(crate) fn upload_status(&self, id: &str) -> UploadStatus {
        self.uploads.get(id).map(|status| status.borrow().clone()).unwrap_or_default()
    }

    /// Waits a while for the store to have the sandbox's last snapshot, and returns whether it does. `None` if this
    /// node has no such sandbox.
    pub(crate) async fn wait_for_upload(&self, id: &str) -> Option<bool> {
        let mut status = self.uploads.get(id)?.subscribe();
        let ended = status.wait_for(|status| status.is_done() || status.failure.is_some());
        Some(matches!(tokio::time::timeout(UPLOAD_WAIT, ended).await, Ok(Ok(status)) if status.is_done()))
    }

    /// Makes the entry say what this node has of the sandbox.
    pub(super) async fn upload(self: &Arc<Self>, mut entry: Entry) -> Result<()> {
        let Some(handle) = self.core.sandboxes.handle(&entry.id) else { return Ok(()) };
        let Some(status) = self.uploads.get(&entry.id) else { return Ok(()) };
        let capture = {
            let status = status.subscribe();
            move |sandbox: &mut Managed| {
                let snapshots_taken = status.borrow().taken;
                capture(sandbox, snapshots_taken)
            }
        };
        let Some(Captured { record, files, snapshots_taken }) = handle.call_unless_gone(capture).await?
        else {
            return Ok(());
        };
        if files.is_none() && entry.files.is_empty() {
            let why = "the sandbox's files are neither on this host nor in this store; remove it";
            return Err(Kind::Internal.because(why));
        }

        let mut shared = SandboxRecord { epoch: None, worker: None, ..SandboxRecord::clone(&record) };
        if self.connection.deployment().check_storable(&shared).is_err() {
            shared.timeline.forget_points();
        }
        let body = to_body(&shared)?;
        let has_new_body = entry.body != body;
        entry.body = body;
        if !entry.exists() {
            if record.state.snapshot().is_none() {
                return Ok(());
            }
            set_owner(&mut entry, &self.connection.node_id);
            entry = self.connection.write(entry).await?;
        }
        let epoch = epoch_of(&entry);
        if record.epoch != epoch {
            let set_epoch =
                move |sandbox: &mut Managed| sandbox.amend(Survive::HostCrash, |record| record.epoch = epoch);
            if handle.call_unless_gone(set_epoch).await?.is_none() {
                // The kill may not have known of the entry.
                return self.remove_entry(entry, Whose::OnlyOurs).await;
            }
        }
        self.connection.run(move |connection| publish(connection, entry, files, has_new_body)).await?;
        status.send_modify(|status| {
            status.uploaded = Some(snapshots_taken);
            status.failure = None;
        });
        Ok(())
    }
}

fn capture(sandbox: &Managed, snapshots_taken: u64) -> Result<Captured> {
    let record = sandbox.record();
    let files = match record.state.snapshot().map(|number| sandbox.snapshot_dir(number)) {
        None => Some(Vec::new()),
        Some(dir) if dir.exists() => Some(parcel::open_folder(&dir).doing("read the snapshot")?),
        Some(_) => None,
    };
    Ok(Captured { record, files, snapshots_taken })
}

/// Writes the entry, if it has a new body or is to list other files. It blocks.
fn publish(
    connection: &Connection,
    mut entry: Entry,
    files: Option<Vec<SourceFile>>,
    has_new_body: bool,
) -> Result<()> {
    let store = &connection.store;
    if let Some(files) = files {
        let files = store.layer_cache().hash_files(files).doing("read the snapshot")?;
        if !files.iter().map(|file| file.digest()).eq(&entry.files) {
            let cpu = if files.is_empty() { String::new() } else { connection.cpu.clone() };
            store.publish(&mut entry, &files, |entry| entry.cpu = cpu)?;
            return Ok(());
        }
    }
    if has_new_body {
        store.ledger.put(&mut entry)?;
    }
    Ok(())
}
