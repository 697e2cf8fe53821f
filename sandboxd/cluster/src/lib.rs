//! What many hosts share: which nodes are alive, which node owns what, the stored layers, and connections between
//! nodes.
//!
//! This crate knows nothing of VMs. It is an internal part of `sandboxd`, and its API may change; `docs/cluster.md`
//! explains the design. Calls that are not `async` block, and need a tokio runtime that runs on other threads.
//!
//! ```
//! use cluster::{Announcement, Members, PlacementRequest};
//!
//! let members = Members::new("aaaaa");
//! members.announce("bbbbb", Announcement { room_mib: 1024, ..Announcement::default() });
//! let ranked = members.rank(&PlacementRequest { memory_mib: 512, ..PlacementRequest::default() });
//! assert_eq!(ranked[0].id, "bbbbb");
//! ```

mod aliases;
mod bucket;
mod error;
mod key;
mod kubernetes;
mod ledger;
mod members;
mod membership;
#[doc(hidden)]
pub mod memory;
mod mesh;
mod splice;
mod store;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

pub use aliases::{Depot, Mark, Wish};
pub use bucket::Bucket;
pub use error::{Error, Result};
pub use key::SharedKey;
pub use kubernetes::Kubernetes;
pub use ledger::{Entry, EntryKey, Ledger, Owner, Revision};
pub use members::{Announcement, Members, NODE_ID_LENGTH, Node, PlacementRequest, TenantUsage};
pub use membership::Membership;
pub use mesh::{Mesh, Undelivered};
use ring::rand::{SecureRandom, SystemRandom};
use rustls::crypto::CryptoProvider;
pub use splice::{join_upgrades, splice};
pub use store::SharedStore;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The Unix time, in seconds.
fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).expect("Linux has getrandom");
    bytes
}

/// Returns our TLS provider, and makes it the process's default, which the S3 and Kubernetes clients use.
#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds in seconds")]
fn install_crypto_provider() -> Arc<CryptoProvider> {
    let provider = rustls::crypto::ring::default_provider();
    let _ = provider.clone().install_default();
    provider.into()
}
