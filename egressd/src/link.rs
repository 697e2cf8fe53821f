//! One sandbox's attachment to the gateway.

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fmt, io};

use tokio::sync::{Semaphore, watch};

use crate::journal::{Entry, Journal};
use crate::net::{self, Connections, Names, Stack, Traffic};
use crate::policy::Query;
use crate::rate::Rate;
use crate::{Access, AuditRecord, Decision, Gateway, Policy, Saved, lock};

/// A guest's network. Dropping it resets every connection and closes the socket.
pub struct Link {
    sandbox: Arc<Sandbox>,
    driver: tokio::task::AbortHandle,
    /// Closes when the driver ends.
    running: watch::Receiver<()>,
}

impl Link {
    pub(crate) fn start(
        gateway: Gateway,
        id: &str,
        socket: OwnedFd,
        access: Access,
        saved: Saved,
    ) -> io::Result<Self> {
        let runtime = crate::runtime::current()?;
        let settings = gateway.settings();
        let limits = settings.limits;
        let stack = Arc::new(Mutex::new(Stack::new(socket, limits)?));
        let sandbox = Arc::new(Sandbox {
            id: id.to_owned(),
            stack: stack.clone(),
            journal: Mutex::default(),
            access: watch::Sender::new(Arc::new(access)),
            names: Mutex::new(saved.names),
            lookup_permits: settings.resolver.new_permits(),
            upstream_permits: Arc::new(Semaphore::new(limits.connections.min(1 << 20) * 2)),
            grant_budget: Mutex::new(AuditBudget::new(limits.audit_records_per_second)),
            denial_budget: Mutex::new(AuditBudget::new(limits.audit_records_per_second)),
            gateway,
        });
        lock(&stack).reset_saved(saved.connections);
        let (alive, running) = watch::channel(());
        let driver = net::drive(stack, sandbox.clone());
        let driver = runtime.spawn(async move {
            driver.await;
            drop(alive);
        });
        Ok(Self { sandbox, driver: driver.abort_handle(), running })
    }

    /// Replaces what the sandbox may do, and resets the connections that are no longer allowed.
    pub fn update(&self, access: Access) {
        self.sandbox.access.send_replace(Arc::new(access));
    }

    /// The state to store with the guest. Call it once the guest is paused.
    pub fn save(&self) -> Saved {
        self.sandbox.save()
    }

    /// How much the link has carried.
    #[doc(hidden)]
    pub fn traffic(&self) -> Traffic {
        lock(&self.sandbox.stack).traffic()
    }

    /// From now on, writes each change of [`save`](Self::save) to `path` before the guest learns of the change.
    #[doc(hidden)]
    pub fn keep_journal(&self, path: PathBuf) {
        *lock(&self.sandbox.journal) = Some(Journal::new(path));
    }

    /// Writes the journal now, and not only at the next change.
    #[doc(hidden)]
    pub fn write_journal(&self) -> io::Result<()> {
        match &mut *lock(&self.sandbox.journal) {
            Some(journal) => journal.write_whole(&self.save()),
            None => Ok(()),
        }
    }

    /// Once this returns, the journal's file is not written again.
    #[doc(hidden)]
    pub fn close_journal(&self) {
        *lock(&self.sandbox.journal) = None;
    }

    /// Another descriptor of the gateway's end of the frame socket.
    #[doc(hidden)]
    pub fn clone_socket(&self) -> io::Result<OwnedFd> {
        lock(&self.sandbox.stack).clone_socket()
    }

    /// Waits until the other end of a `SOCK_SEQPACKET` socket has closed.
    pub async fn closed(&self) {
        _ = self.running.clone().changed().await;
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.driver.abort();
        lock(&self.sandbox.stack).close();
    }
}

impl fmt::Debug for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Link").field("id", &self.sandbox.id).finish_non_exhaustive()
    }
}

/// What a link's tasks share.
pub struct Sandbox {
    id: String,
    stack: Arc<Mutex<Stack>>,
    journal: Mutex<Option<Journal>>,
    pub gateway: Gateway,
    pub access: watch::Sender<Arc<Access>>,
    pub names: Mutex<Names>,
    pub lookup_permits: Arc<Semaphore>,
    pub upstream_permits: Arc<Semaphore>,
    // Grants and denials have separate budgets, so that neither can crowd out the other.
    grant_budget: Mutex<AuditBudget>,
    denial_budget: Mutex<AuditBudget>,
}

/// A rate limit on audit records.
struct AuditBudget {
    rate: Rate,
    omitted: u64,
}

impl AuditBudget {
    fn new(records_per_second: u64) -> Self {
        Self { rate: Rate::new(records_per_second, Duration::from_secs(60)), omitted: 0 }
    }

    /// `None` if this record must be omitted, or else how many were omitted since the last one written.
    fn admit(&mut self) -> Option<u64> {
        if !self.rate.admit(Instant::now()) {
            self.omitted += 1;
            return None;
        }
        Some(std::mem::take(&mut self.omitted))
    }
}

impl Sandbox {
    fn save(&self) -> Saved {
        let names = lock(&self.names).clone();
        Saved::new(names, lock(&self.stack).connections())
    }

    /// Call it before the name gets its address, and hold no lock of the names or the stack.
    pub fn journal_name(&self, name: &str) -> io::Result<()> {
        match &mut *lock(&self.journal) {
            Some(journal) => journal.add(&Entry::Name(name.into()), || self.save()),
            None => Ok(()),
        }
    }

    /// Call it once the stack has the connection, and hold no lock of the names or the stack.
    pub fn journal_connection(&self, opened: Connections) -> io::Result<()> {
        let mut journal = lock(&self.journal);
        let Some(journal) = &mut *journal else { return Ok(()) };
        journal.opened += 1;
        if journal.opened < self.gateway.settings().limits.connections {
            return journal.add(&Entry::Opened(opened), || self.save());
        }
        // Only so many connections are reset, and those that have closed must not crowd out one that is open.
        journal.opened = 0;
        let open = lock(&self.stack).connections();
        journal.add(&Entry::Open(open), || self.save())
    }

    pub fn access(&self) -> Arc<Access> {
        self.access.borrow().clone()
    }

    pub fn decide(&self, query: &Query) -> Decision {
        self.access().policy.decide_under(self.gateway.settings().ceiling.as_ref(), query)
    }

    /// Whether the sandbox's policy or the ceiling has a deny rule for a name.
    pub fn denies_names(&self) -> bool {
        let ceiling = self.gateway.settings().ceiling.as_ref();
        ceiling.is_some_and(Policy::denies_names) || self.access().policy.denies_names()
    }

    pub fn audit(&self, query: &Query, allowed: bool, reason: impl fmt::Display) {
        self.audit_with(query, allowed, reason, |_| ());
    }

    pub fn audit_with(
        &self,
        query: &Query,
        allowed: bool,
        reason: impl fmt::Display,
        edit: impl FnOnce(&mut AuditRecord),
    ) {
        let Some(auditor) = &self.gateway.settings().auditor else { return };
        let budget = if allowed { &self.grant_budget } else { &self.denial_budget };
        let Some(omitted) = lock(budget).admit() else { return };
        let mut record = AuditRecord::new(&self.id, query, allowed, &reason.to_string());
        record.omitted = (omitted > 0).then_some(omitted);
        edit(&mut record);
        auditor(&record);
    }
}
