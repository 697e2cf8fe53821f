//! The names and signatures of release 0.1, which stay so that its users' code compiles.

use std::sync::{Arc, mpsc};

use axum::extract::Request;
use axum::http::request::Parts;
use axum::response::Response;
use bytes::Bytes;

use crate::{
    Announcement, Entry, EntryKey, Kubernetes, Ledger, Members, Membership, Mesh, Node, PlacementRequest,
    Result, Revision, SharedKey, SharedStore, Undelivered,
};

/// Another name for [`SharedStore`].
pub type Depot = SharedStore;
/// Another name for [`Revision`].
pub type Mark = Revision;
/// Another name for [`PlacementRequest`].
pub type Wish = PlacementRequest;

impl Ledger {
    /// [`watch`](Self::watch), with a channel that receives the kind and the id of each entry that changes.
    pub async fn in_kubernetes(
        api: Kubernetes,
        key: SharedKey,
    ) -> Result<(Self, mpsc::Receiver<(String, String)>)> {
        let (sender, changes) = mpsc::channel();
        let on_change = move |changed: EntryKey| {
            let _ = sender.send((changed.kind, changed.id));
        };
        let ledger = Self::watch(api, key, on_change).await?;
        Ok((ledger, changes))
    }

    /// Another name for [`cached`](Self::cached).
    pub fn seen(&self, kind: &str, id: &str) -> Option<Arc<Entry>> {
        self.cached(kind, id)
    }

    /// Another name for [`all_cached`](Self::all_cached).
    pub fn all_seen(&self, kind: &str) -> Vec<Arc<Entry>> {
        self.all_cached(kind)
    }
}

impl Revision {
    /// [`of_removal`](Self::of_removal) if `removed`, and otherwise [`of_write`](Self::of_write).
    pub fn of(entry: &Entry, removed: bool) -> Self {
        if removed { Self::of_removal(entry) } else { Self::of_write(entry) }
    }
}

impl Members {
    /// Another name for [`creator_of`](Self::creator_of).
    pub fn maker_of(&self, id: &str) -> Option<Arc<Node>> {
        self.creator_of(id)
    }
}

impl Node {
    /// Another name for [`reserve`](Self::reserve).
    pub fn expect(&self, memory_mib: u64) {
        self.reserve(memory_mib);
    }
}

impl Membership {
    /// Another name for [`keep_renewing`](Self::keep_renewing).
    pub async fn keep(self: Arc<Self>, announce: impl Fn() -> Announcement) {
        self.keep_renewing(announce).await;
    }
}

impl Mesh {
    /// [`place_request`](Self::place_request), for a request that is split into its head and its body.
    pub async fn place<F: Future<Output = Response>>(
        &self,
        placement: &PlacementRequest,
        (head, body): (Parts, Bytes),
        answer_here: impl Fn(Request) -> F,
    ) -> Result<Response, Undelivered> {
        self.place_request(placement, Request::from_parts(head, body), answer_here).await
    }
}
