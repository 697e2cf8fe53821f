//! What many hosts share: who is alive, who owns what, the stored layers, and the way to one another.
//!
//! It knows nothing of VMs. It is a part of `sandboxd`, with no promise of its own; `docs/cluster.md` explains
//! the whole. Calls that are not `async` block, and need a tokio runtime that runs on other threads.
//!
//! ```
//! use cluster::{Announcement, Members, Wish};
//!
//! let members = Members::new("aaaaa");
//! members.announce("bbbbb", Announcement { room_mib: 1024, ..Announcement::default() });
//! let ranked = members.rank(&Wish { memory_mib: 512, ..Wish::default() });
//! assert_eq!(ranked[0].id, "bbbbb");
//! ```

mod bucket;
mod collection;
mod depot;
mod error;
mod key;
mod kubernetes;
mod leases;
mod ledger;
mod members;
mod mesh;
mod placement;
mod splice;

pub use bucket::Bucket;
pub use depot::Depot;
pub use error::{Error, Result};
pub use key::SharedKey;
pub use kubernetes::Kubernetes;
pub use leases::Membership;
pub use ledger::{Entry, Ledger, Mark, Owner};
pub use members::{Announcement, Members, NODE_ID_LENGTH, Node};
pub use mesh::{Mesh, Undelivered};
pub use placement::Wish;
pub use splice::{join_upgrades, splice};

fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// In seconds since 1970.
fn now() -> u64 {
    std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    ring::rand::SecureRandom::fill(&ring::rand::SystemRandom::new(), &mut bytes)
        .expect("Linux has getrandom");
    bytes
}

/// Also makes it the process's own, which is where the clients of both services look.
#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds in seconds")]
fn cryptography() -> std::sync::Arc<rustls::crypto::CryptoProvider> {
    let provider = rustls::crypto::ring::default_provider();
    let _ = provider.clone().install_default();
    provider.into()
}
