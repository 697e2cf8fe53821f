//! What each fuzz target does with its bytes. A target fails by a panic, on any thread or task.
//!
//! The stored corpus is decoded by the types that derive `Arbitrary`. Adding or reordering their variants or fields
//! changes what each stored input means, so run the fuzzer again after such a change.

mod agent;
mod connect;
mod folder;
mod gateway;
mod image;
mod policy;
mod stored;
mod virtio;

use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};

use arbitrary::{Arbitrary, Unstructured};

use self::virtio::Kind;

/// One fuzz target.
pub struct Target {
    /// The name of its program in `targets/`, and of its corpus.
    pub name: &'static str,
    run: fn(&[u8]),
}

/// Each device's target also covers the MMIO registers, the rings and the saved state.
pub const TARGETS: [Target; 13] = [
    Target { name: "agent", run: agent::run },
    Target { name: "balloon", run: |bytes| virtio::run(Kind::Balloon, bytes) },
    Target { name: "block", run: |bytes| virtio::run(Kind::Block, bytes) },
    Target { name: "connect", run: connect::run },
    Target { name: "folder", run: folder::run },
    Target { name: "frames", run: gateway::frames },
    Target { name: "hello", run: gateway::hello },
    Target { name: "image", run: image::run },
    Target { name: "net", run: |bytes| virtio::run(Kind::Net, bytes) },
    Target { name: "policy", run: policy::run },
    Target { name: "rng", run: |bytes| virtio::run(Kind::Rng, bytes) },
    Target { name: "snapshot", run: stored::run },
    Target { name: "vsock", run: |bytes| virtio::run(Kind::Vsock, bytes) },
];

/// Runs one input of one target.
pub fn run(name: &str, bytes: &[u8]) {
    static INSTALL_HOOK: Once = Once::new();
    static PANICKED: AtomicBool = AtomicBool::new(false);
    INSTALL_HOOK.call_once(|| {
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            PANICKED.store(true, Ordering::SeqCst);
            report(panic);
        }));
    });
    let target = TARGETS.iter().find(|target| target.name == name).expect("a target of this name");
    (target.run)(bytes);
    // tokio and the gateway catch panics, which are findings all the same.
    assert!(!PANICKED.swap(false, Ordering::SeqCst), "a thread or task panicked, and the panic was caught");
}

/// Decodes steps until the bytes run out, up to `limit` of them.
fn steps<'a, T: Arbitrary<'a>>(bytes: &'a [u8], limit: usize) -> Vec<T> {
    let mut rest = Unstructured::new(bytes);
    let mut steps = Vec::new();
    while steps.len() < limit && !rest.is_empty() {
        let Ok(step) = rest.arbitrary() else { break };
        steps.push(step);
    }
    steps
}
