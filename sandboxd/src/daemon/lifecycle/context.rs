//! What the tasks of all sandboxes share.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::egress::AccessResolver;
use super::handle::Handle;
use super::hooks::{Event, Fence, Listener};
use super::record::SandboxRecord;
use super::vm::Hypervisor;
use crate::daemon::admission::Admission;
use crate::daemon::database::Table;
use crate::daemon::deployment::Deployment;
use crate::daemon::images::Images;
use crate::daemon::metrics::Metrics;
use crate::daemon::mounts::Mounts;
use crate::daemon::tenants::Threads;
use crate::lock;

/// What the lifecycle needs of the rest of the daemon.
pub(in crate::daemon) struct Services {
    /// Holds a folder for each sandbox that has a snapshot.
    pub dir: PathBuf,
    pub table: Table<SandboxRecord>,
    pub deployment: Deployment,
    pub admission: Arc<Admission>,
    pub access: Arc<AccessResolver>,
    pub mounts: Arc<Mounts>,
    pub threads: Arc<Threads>,
    pub images: Arc<Images>,
    pub metrics: Arc<Metrics>,
    pub hypervisor: Arc<dyn Hypervisor>,
}

pub(super) struct Context {
    pub services: Services,
    /// Every sandbox that has a task, by its id.
    pub handles: Mutex<BTreeMap<String, Handle>>,
    pub listeners: Mutex<Vec<Weak<dyn Listener>>>,
    pub fence: OnceLock<Weak<dyn Fence>>,
}

impl Context {
    pub(super) fn new(services: Services) -> Arc<Self> {
        Arc::new(Self {
            services,
            handles: Mutex::default(),
            listeners: Mutex::default(),
            fence: OnceLock::new(),
        })
    }

    pub(super) fn emit(&self, event: &Event) {
        let listeners: Vec<_> = lock(&self.listeners).iter().filter_map(Weak::upgrade).collect();
        for listener in listeners {
            listener.on_event(event);
        }
    }

    pub(super) fn fence(&self) -> Option<Arc<dyn Fence>> {
        self.fence.get()?.upgrade()
    }
}
