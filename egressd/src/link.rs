//! One sandbox's attachment to the gateway.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fmt, io};

use tokio::sync::{Semaphore, watch};

use crate::net::{self, Names, Stack};
use crate::policy::Query;
use crate::rate::Rate;
use crate::{Access, AuditRecord, Decision, Gateway, Saved, lock};

/// Each lookup holds a thread that all sandboxes share.
const MAX_LOOKUPS: usize = 16;

/// A guest's network. Dropping it resets every connection and closes the socket.
pub struct Link {
    sandbox: Arc<Sandbox>,
    stack: Arc<Mutex<Stack>>,
    driver: tokio::task::AbortHandle,
    running: watch::Receiver<()>,
}

impl Link {
    pub(crate) fn start(
        gateway: Gateway,
        id: &str,
        socket: OwnedFd,
        access: Access,
        Saved { names, connections, .. }: Saved,
    ) -> io::Result<Self> {
        let runtime = tokio::runtime::Handle::try_current().map_err(|_| {
            io::Error::other("cannot attach a guest outside a tokio runtime; enter one first")
        })?;
        let limits = gateway.settings().limits;
        let budget = || (Rate::new(limits.audit_records_per_second, Duration::from_secs(60)), 0);
        let sandbox = Arc::new(Sandbox {
            id: id.to_owned(),
            gateway,
            access: watch::Sender::new(Arc::new(access)),
            names: Mutex::new(names),
            lookups: Arc::new(Semaphore::new(MAX_LOOKUPS)),
            upstreams: Arc::new(Semaphore::new(limits.connections.min(1 << 20) * 2)),
            audit_budgets: Mutex::new([budget(), budget()]),
        });
        let stack = Arc::new(Mutex::new(Stack::new(socket, limits)?));
        lock(&stack).provoke(connections);
        let (alive, running) = watch::channel(());
        let driver = net::drive(stack.clone(), sandbox.clone());
        let driver = runtime.spawn(async move {
            driver.await;
            drop(alive);
        });
        Ok(Self { sandbox, stack, driver: driver.abort_handle(), running })
    }

    /// Replaces what the sandbox may do, and resets the connections that are no longer allowed.
    pub fn update(&self, access: Access) {
        self.sandbox.access.send_replace(Arc::new(access));
    }

    /// What to store with the guest, once it is paused.
    pub fn save(&self) -> Saved {
        let names = lock(&self.sandbox.names).clone();
        Saved::new(names, lock(&self.stack).connections())
    }

    /// Waits until the other end of a `SOCK_SEQPACKET` socket has closed.
    pub async fn closed(&self) {
        _ = self.running.clone().changed().await;
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.driver.abort();
        lock(&self.stack).close();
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
    pub gateway: Gateway,
    pub access: watch::Sender<Arc<Access>>,
    pub names: Mutex<Names>,
    pub lookups: Arc<Semaphore>,
    pub upstreams: Arc<Semaphore>,
    /// One for denials and one for grants, so that neither can crowd out the other; and how many each lost.
    audit_budgets: Mutex<[(Rate, u64); 2]>,
}

impl Sandbox {
    pub fn access(&self) -> Arc<Access> {
        self.access.borrow().clone()
    }

    pub fn decide(&self, query: &Query) -> Decision {
        self.access().policy.decide_under(self.gateway.settings().ceiling.as_ref(), query)
    }

    pub fn denies_names(&self) -> bool {
        self.gateway
            .settings()
            .ceiling
            .iter()
            .chain([&self.access().policy])
            .any(|policy| policy.denies_names())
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
        let omitted = {
            let (rate, omitted) = &mut lock(&self.audit_budgets)[usize::from(allowed)];
            if !rate.admit(Instant::now()) {
                return *omitted += 1;
            }
            std::mem::take(omitted)
        };
        let mut record = AuditRecord::new(&self.id, query, allowed, &reason.to_string());
        record.omitted = (omitted > 0).then_some(omitted);
        edit(&mut record);
        auditor(&record);
    }
}
