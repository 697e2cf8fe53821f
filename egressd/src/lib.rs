//! A sandbox's only network: Ethernet frames come in, and connections that a [`Policy`] allows go out.
//!
//! The gateway terminates TCP in user space and answers DNS itself, so no packet of the guest's reaches the
//! host's network, and the guest never chooses the address behind a name. It can put a [`Secret`] that
//! the guest never holds into requests.
//!
//! ```
//! use egressd::{Access, Authority, Gateway, Policy, Saved, Secret, Settings};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let policy = Policy::default().allow("GET api.example.com/v1".parse()?);
//! assert!(!policy.explain("https://api.example.com/admin", "GET")?.is_allowed());
//!
//! let secret = Secret::new("TOKEN", "the real value", ["api.example.com".parse()?])?;
//! println!("the guest gets TOKEN={}", secret.placeholder());
//!
//! let gateway = Gateway::new(Authority::generate()?, Settings::default())?;
//! let (gateway_end, _vm_end) = egressd::socket_pair()?;
//! let link = gateway.attach("first", gateway_end, Access::new(policy).secret(secret), Saved::default())?;
//! link.update(Access::default());
//! # Ok(())
//! # }
//! ```
#![forbid(unsafe_code)]

// Lets the unit tests include the integration tests' guest, which names this crate.
#[cfg(test)]
extern crate self as egressd;

mod access;
mod audit;
#[cfg(feature = "cli")]
mod audit_log;
mod authority;
mod destination;
mod error;
#[doc(hidden)]
pub mod exit;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod flags;
mod flow;
mod gateway;
mod head;
mod journal;
mod link;
mod net;
mod policy;
mod proxy;
mod pull;
mod rate;
mod resolver;
mod route;
mod runtime;
mod saved;
mod settings;
mod socks;
#[doc(hidden)]
pub mod suggest;
#[doc(hidden)]
pub mod text_file;
mod tls;

pub use access::{Access, HeaderRule, Secret, ValuePart};
pub use audit::{AuditKind, AuditRecord};
pub use authority::Authority;
#[doc(hidden)]
pub use destination::Destination;
pub use error::Error;
pub use gateway::Gateway;
pub use link::Link;
pub use net::{GATEWAY_ADDRESS, GUEST_ADDRESS, MTU, PREFIX, socket_pair};
pub use policy::{Cidr, Decision, HostPattern, Policy, Rule};
pub use proxy::Proxy;
#[doc(hidden)]
pub use rate::Rate;
pub use saved::Saved;
pub use settings::{Limits, Settings};
#[doc(hidden)]
pub use socks::Socks5;

/// Ignores poisoning, as a panic in one task must not end a sandbox's network.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Up to 32 random bytes.
fn random<const N: usize>() -> Result<[u8; N], Error> {
    let bytes = ring::rand::generate(&ring::rand::SystemRandom::new()).map_err(|_| Error::Random)?;
    let bytes: [u8; 32] = bytes.expose();
    Ok(std::array::from_fn(|index| bytes[index]))
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
