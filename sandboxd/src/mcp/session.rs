//! What one client owns: the sandboxes and snapshots that its model has made.
//!
//! The model can reach only those sandboxes and snapshots, and they are removed when the session ends.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use futures_util::future::join_all;
use serde::Serialize;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

use super::daemon::{Daemon, is_not_found};
use super::{Failure, Transport, Urls};
use crate::lock;
use crate::schema::lifecycle::Connect;
use crate::schema::sandboxes::{Connection, Create, Sandbox};

/// The calls that may be under way at once.
const MAX_CALLS: u32 = 32;

#[derive(Serialize)]
struct Renewal {
    timeout: u32,
}

/// The ids of what a closed session could not remove.
pub(crate) struct Leftovers {
    pub sandboxes: Vec<String>,
    pub snapshots: Vec<String>,
}

pub(crate) struct Session {
    pub(super) daemon: Daemon,
    pub(super) urls: Urls,
    /// Held from an edit's read to its write, and during a write, so that none undoes another.
    pub(super) editing: tokio::sync::Mutex<()>,
    /// The request that creates the main sandbox.
    create: Create,
    may_mount_host: bool,
    /// The main sandbox's id; `None` until a call needs the main sandbox, and after that sandbox has ended.
    main: tokio::sync::Mutex<Option<String>>,
    /// The model's sandboxes, by id, as the daemon described each at its creation.
    sandboxes: Mutex<BTreeMap<String, Connection>>,
    /// The ids of the model's snapshots.
    snapshots: Mutex<Vec<String>>,
    calls: Arc<Semaphore>,
    is_closed: watch::Sender<bool>,
}

impl Session {
    /// `create` describes the main sandbox. Its timeout is that of every sandbox, and each use renews it.
    pub(crate) fn new(transport: Arc<dyn Transport>, create: Create, urls: Urls) -> Self {
        Self {
            daemon: Daemon(transport),
            urls,
            editing: tokio::sync::Mutex::default(),
            create,
            may_mount_host: true,
            main: tokio::sync::Mutex::default(),
            sandboxes: Mutex::default(),
            snapshots: Mutex::default(),
            calls: Arc::new(Semaphore::new(MAX_CALLS as usize)),
            is_closed: watch::Sender::new(false),
        }
    }

    /// Makes the session refuse a main sandbox that has a folder of the host, as one from a snapshot can.
    pub(crate) fn without_host_mounts(self) -> Self {
        Self { may_mount_host: false, ..self }
    }

    /// A call is under way until the permit is dropped.
    pub(super) fn admit_call(&self) -> Result<OwnedSemaphorePermit, Failure> {
        let permit = Arc::clone(&self.calls).try_acquire_owned();
        if *self.is_closed.borrow() {
            return Err("this session has ended".into());
        }
        permit.map_err(|_| format!("{MAX_CALLS} calls are under way already; wait for one to end").into())
    }

    pub(crate) fn has_calls(&self) -> bool {
        self.calls.available_permits() < MAX_CALLS as usize
    }

    /// The timeout of each of the model's sandboxes, in seconds.
    pub(super) fn timeout(&self) -> Option<u32> {
        self.create.timeout
    }

    /// Makes sure that the named sandbox runs, or else the main sandbox.
    pub(super) async fn running_sandbox(&self, named: Option<&str>) -> Result<Connection, Failure> {
        if let Some(named) = named.map(str::trim).filter(|named| !named.is_empty()) {
            return self.resume(&named.to_ascii_lowercase()).await;
        }
        // Held while the main sandbox is created, so that two calls cannot both create it.
        let mut main = self.main.lock().await;
        if let Some(id) = main.clone() {
            drop(main);
            return self.resume(&id).await;
        }
        let created: Connection = self.daemon.post("/v2/sandboxes", &self.create).await?;
        if let Err(failure) = self.check_mounts(&created.id).await {
            self.remove(&format!("/sandboxes/{}", created.id)).await;
            return Err(failure);
        }
        self.add_sandbox(created.clone());
        *main = Some(created.id.clone());
        Ok(created)
    }

    async fn check_mounts(&self, id: &str) -> Result<(), Failure> {
        if self.may_mount_host {
            return Ok(());
        }
        let sandbox: Sandbox = self.daemon.get(&format!("/sandboxes/{id}")).await?;
        // Any other source is the name of a volume.
        if sandbox.mounts.iter().any(|mount| mount.source.contains('/')) {
            return Err(
                "this session's template mounts a folder of the host, which only `sandboxd mcp` allows"
                    .into(),
            );
        }
        Ok(())
    }

    /// Also renews the sandbox's timeout.
    async fn resume(&self, id: &str) -> Result<Connection, Failure> {
        let sandbox = self.sandbox(id)?;
        let request = Connect { timeout: self.timeout(), ..Connect::default() };
        let outcome = self.daemon.act(&format!("/sandboxes/{id}/connect"), &request).await;
        if outcome.as_ref().is_err_and(is_not_found) {
            self.forget_sandbox(id).await;
        }
        outcome.map(|()| sandbox)
    }

    /// Refuses a sandbox that the model did not make.
    fn sandbox(&self, id: &str) -> Result<Connection, Failure> {
        let sandboxes = lock(&self.sandboxes);
        let Some(sandbox) = sandboxes.get(id) else {
            let known: Vec<_> = sandboxes.keys().collect();
            return Err(format!("there is no sandbox {id:?}, but there are {known:?}").into());
        };
        Ok(sandbox.clone())
    }

    fn sandbox_ids(&self) -> Vec<String> {
        lock(&self.sandboxes).keys().cloned().collect()
    }

    pub(super) fn add_sandbox(&self, sandbox: Connection) {
        lock(&self.sandboxes).insert(sandbox.id.clone(), sandbox);
    }

    pub(super) async fn forget_sandbox(&self, id: &str) {
        lock(&self.sandboxes).remove(id);
        self.urls.close(id);
        let mut main = self.main.lock().await;
        main.take_if(|main| main == id);
    }

    pub(super) fn add_snapshot(&self, id: String) {
        lock(&self.snapshots).push(id);
    }

    /// Refuses a snapshot that the model did not take.
    pub(super) fn check_snapshot(&self, id: &str) -> Result<(), Failure> {
        let known = lock(&self.snapshots);
        if !known.iter().any(|snapshot| snapshot == id) {
            return Err(format!("there is no snapshot {id:?}, but there are {known:?}").into());
        }
        Ok(())
    }

    /// Starts the timeout of every sandbox again.
    pub(crate) async fn renew(&self) {
        let Some(timeout) = self.timeout() else { return };
        let paths: Vec<_> = self.sandbox_ids().iter().map(|id| format!("/sandboxes/{id}/timeout")).collect();
        let renewal = Renewal { timeout };
        // All at once, so that a busy sandbox delays no other. A sandbox's next use reports what is wrong with it.
        join_all(paths.iter().map(|path| self.daemon.act(path, &renewal))).await;
    }

    /// Returns once `close` has been called.
    pub(crate) async fn closed(&self) {
        let _ = self.is_closed.subscribe().wait_for(|&is_closed| is_closed).await;
    }

    /// Stops the calls that are under way, and removes all that the model has made.
    pub(crate) async fn close(&self) -> Leftovers {
        self.is_closed.send_replace(true);
        // At once, since a client on stdio soon kills a server that is slow to exit.
        self.remove_everything().await;
        // A create, a fork or a snapshot runs to its end, and leaves more to remove.
        let _no_calls = self.calls.acquire_many(MAX_CALLS).await;
        self.remove_everything().await;
        let snapshots = lock(&self.snapshots).clone();
        Leftovers { sandboxes: self.sandbox_ids(), snapshots }
    }

    async fn remove_everything(&self) {
        for id in self.sandbox_ids() {
            if self.remove(&format!("/sandboxes/{id}")).await {
                lock(&self.sandboxes).remove(&id);
            }
        }
        let snapshots = lock(&self.snapshots).clone();
        for id in snapshots {
            if self.remove(&format!("/templates/{id}")).await {
                lock(&self.snapshots).retain(|other| *other != id);
            }
        }
    }

    /// Returns whether the thing is gone.
    async fn remove(&self, path: &str) -> bool {
        match self.daemon.delete(path).await {
            Ok(()) => true,
            Err(failure) => is_not_found(&failure),
        }
    }
}
