//! What one MCP server owns: its daemon, and the sandboxes and snapshots that its model has made.
//!
//! The model can reach only those sandboxes and snapshots, and they are removed when the server ends.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use rustix::process::Pid;

use super::own_daemon::{self, OwnDaemon};
use crate::cli::Failure;
use crate::cli::remote::client::{Client, escape, sandbox_path};
use crate::lock;
use crate::schema::host::Health;
use crate::schema::lifecycle::Connect;
use crate::schema::sandboxes::{Connection, Create};

/// Ends the sandboxes that a killed server leaves behind. Each use of a sandbox renews its timeout.
const MAX_TIMEOUT_SECONDS: u32 = 24 * 3600;

/// Both fields are `None` once the session is closed.
#[derive(Default)]
struct Daemon {
    /// `None` until the private daemon serves.
    client: Option<Arc<Client>>,
    /// The private daemon; `None` if a daemon was already running.
    own: Option<OwnDaemon>,
}

impl Daemon {
    /// Starts a private daemon only if no daemon answers and SANDBOXD_URL names none.
    fn find_or_start(create: &Create) -> Result<Self, Failure> {
        match connect_to_running_daemon() {
            Ok(client) => Ok(Self { client: Some(Arc::new(client)), own: None }),
            Err(error) if std::env::var_os("SANDBOXD_URL").is_some_and(|url| !url.is_empty()) => Err(error),
            Err(_) => Ok(Self { client: None, own: Some(OwnDaemon::start(create)?) }),
        }
    }
}

fn connect_to_running_daemon() -> Result<Client, Failure> {
    let client = Client::new()?;
    client.get::<Health>("/health")?;
    Ok(client)
}

pub(super) struct Session {
    /// The request that creates the main sandbox.
    create: Create,
    daemon: Mutex<Daemon>,
    /// Kept outside the lock on `daemon`, so that `close` can kill a daemon that a call is waiting for.
    own_daemon: Option<Pid>,
    /// The main sandbox's id; `None` until a call needs the main sandbox, and after that sandbox has ended.
    main: Mutex<Option<String>>,
    /// The model's sandboxes, by id.
    sandboxes: Mutex<BTreeMap<String, Connection>>,
    /// The ids of the model's snapshots.
    snapshots: Mutex<Vec<String>>,
}

impl Session {
    pub(super) fn new(mut create: Create) -> Result<Self, Failure> {
        create.timeout = create.timeout.map(|seconds| seconds.min(MAX_TIMEOUT_SECONDS));
        let daemon = Daemon::find_or_start(&create)?;
        Ok(Self {
            create,
            own_daemon: daemon.own.as_ref().map(OwnDaemon::id),
            daemon: Mutex::new(daemon),
            main: Mutex::default(),
            sandboxes: Mutex::default(),
            snapshots: Mutex::default(),
        })
    }

    /// Waits for the private daemon, if that is still starting.
    pub(super) fn client(&self) -> Result<Arc<Client>, Failure> {
        let mut daemon = lock(&self.daemon);
        if let Some(client) = &daemon.client {
            return Ok(Arc::clone(client));
        }
        let Some(own) = &mut daemon.own else { return Err("this server is closing".into()) };
        let client = Arc::new(own.client()?);
        daemon.client = Some(Arc::clone(&client));
        Ok(client)
    }

    /// The timeout of each of the model's sandboxes, in seconds.
    pub(super) fn timeout(&self) -> Option<u32> {
        self.create.timeout
    }

    /// Makes sure that the named sandbox runs, or else the main sandbox, and returns the sandbox's id.
    pub(super) fn running_sandbox(&self, named: Option<&str>) -> Result<String, Failure> {
        // Held while the main sandbox is created, so that two calls cannot both create it.
        let mut main = lock(&self.main);
        let id = if let Some(named) = named.map(str::trim).filter(|named| !named.is_empty()) {
            named.to_ascii_lowercase()
        } else if let Some(id) = &*main {
            id.clone()
        } else {
            let created: Connection = self.client()?.post("/v2/sandboxes", &self.create)?;
            let id = created.id.clone();
            self.add_sandbox(created);
            *main = Some(id.clone());
            return Ok(id);
        };
        drop(main);
        self.resume(&id)?;
        Ok(id)
    }

    /// Also renews the sandbox's timeout.
    fn resume(&self, id: &str) -> Result<(), Failure> {
        // Refuses a sandbox that the model did not make.
        self.sandbox(id)?;
        let request = Connect { timeout: self.timeout(), ..Connect::default() };
        let outcome = self.client()?.act(&format!("{}/connect", sandbox_path(id)), &request);
        if let Err(error) = &outcome
            && error.to_string().contains("was not found")
        {
            self.forget_sandbox(id);
        }
        outcome
    }

    /// One of the model's sandboxes, as the daemon described it at its creation.
    pub(super) fn sandbox(&self, id: &str) -> Result<Connection, Failure> {
        let sandboxes = lock(&self.sandboxes);
        let Some(sandbox) = sandboxes.get(id) else {
            let known: Vec<_> = sandboxes.keys().collect();
            return Err(format!("there is no sandbox {id:?}, but there are {known:?}").into());
        };
        Ok(sandbox.clone())
    }

    pub(super) fn add_sandbox(&self, sandbox: Connection) {
        lock(&self.sandboxes).insert(sandbox.id.clone(), sandbox);
    }

    pub(super) fn forget_sandbox(&self, id: &str) {
        lock(&self.sandboxes).remove(id);
        let mut main = lock(&self.main);
        if main.as_deref() == Some(id) {
            *main = None;
        }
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

    /// Removes all that the model has made.
    pub(super) fn close(&self) {
        // The kill comes first, since a call may hold the lock while it waits for this daemon to start.
        if let Some(pid) = self.own_daemon {
            own_daemon::kill(pid);
        }
        let daemon = std::mem::take(&mut *lock(&self.daemon));
        // A private daemon's sandboxes and snapshots go with its directory.
        if daemon.own.is_some() {
            return;
        }
        let Some(client) = daemon.client else { return };
        let sandboxes = lock(&self.sandboxes).clone();
        let snapshots = lock(&self.snapshots).clone();
        for id in sandboxes.keys() {
            let _ = client.delete(&sandbox_path(id));
        }
        for id in &snapshots {
            let _ = client.delete(&format!("/templates/{}", escape(id)));
        }
    }
}
