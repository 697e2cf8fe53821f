//! An object store and a Kubernetes API server in memory, for tests that run several nodes in one process.
//!
//! Only the two servers are stand-ins. The ledger, the watches and the leases run the same code as in production.

mod api_server;
mod store;

use std::sync::Arc;

use object_store::memory::InMemory;
use tokio::sync::watch;

use self::api_server::ApiServer;
use self::store::FaultyStore;
use crate::{Bucket, Kubernetes};

/// How one node's requests to one server fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Every request succeeds.
    None,
    /// Every request fails at once. Open watches stall, and catch up when the fault ends.
    Unreachable,
    /// Writes fail and have no effect. Reads and watches work.
    WritesFail,
    /// Writes take effect, but the node gets an error. Reads and watches work.
    RepliesLost,
}

impl Fault {
    fn stops_request(self, is_write: bool) -> bool {
        self == Self::Unreachable || (is_write && self == Self::WritesFail)
    }

    fn loses_reply(self, is_write: bool) -> bool {
        is_write && self == Self::RepliesLost
    }
}

/// The servers that all nodes of one test share.
#[derive(Clone, Default)]
pub struct Servers {
    store: Arc<InMemory>,
    api_server: Arc<ApiServer>,
}

impl Servers {
    /// A new node's connection to both servers, with no fault.
    pub fn connect(&self) -> Connection {
        Connection {
            servers: self.clone(),
            store_fault: watch::Sender::new(Fault::None),
            api_fault: watch::Sender::new(Fault::None),
        }
    }
}

/// One node's connection to the servers. Clones share their faults.
#[derive(Clone)]
pub struct Connection {
    servers: Servers,
    store_fault: watch::Sender<Fault>,
    api_fault: watch::Sender<Fault>,
}

impl Connection {
    /// Takes the place of [`Bucket::connect`]. Call it in the context of a tokio runtime.
    pub fn bucket(&self) -> Bucket {
        let store = FaultyStore::new(Arc::clone(&self.servers.store), self.store_fault.subscribe());
        Bucket::new(Arc::new(store), "test".into())
    }

    /// Takes the place of [`Kubernetes::connect`]. Call it in the context of a tokio runtime.
    pub fn kubernetes(&self) -> Kubernetes {
        let server = Arc::clone(&self.servers.api_server);
        let fault = self.api_fault.subscribe();
        let service = tower::service_fn(move |request| Arc::clone(&server).serve(request, fault.clone()));
        Kubernetes::new(kube::Client::new(service, "default"), "test".into())
    }

    /// Sets how this node's requests to the object store fail from now on.
    pub fn set_store_fault(&self, fault: Fault) {
        self.store_fault.send_replace(fault);
    }

    /// Sets how this node's requests to the API server fail from now on.
    pub fn set_api_fault(&self, fault: Fault) {
        self.api_fault.send_replace(fault);
    }
}
