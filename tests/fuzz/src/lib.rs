//! What each fuzz target does with its bytes. A target fails by a panic, on any thread or task.

mod agent;
mod connect;
mod gateway;
mod image;
mod policy;
mod stored;
mod virtio;

use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};

use self::virtio::Kind;

/// A target's name and its body.
pub type Target = (&'static str, fn(&[u8]));

/// Each device's target also covers the MMIO registers, the rings and the saved state.
pub const TARGETS: [Target; 12] = [
    ("agent", agent::run),
    ("balloon", |bytes| virtio::run(Kind::Balloon, bytes)),
    ("block", |bytes| virtio::run(Kind::Block, bytes)),
    ("connect", connect::run),
    ("frames", gateway::frames),
    ("hello", gateway::hello),
    ("image", image::run),
    ("net", |bytes| virtio::run(Kind::Net, bytes)),
    ("policy", policy::run),
    ("rng", |bytes| virtio::run(Kind::Rng, bytes)),
    ("snapshot", stored::run),
    ("vsock", |bytes| virtio::run(Kind::Vsock, bytes)),
];

/// Runs one input of one target.
pub fn run(name: &str, bytes: &[u8]) {
    static WATCH: Once = Once::new();
    static PANICKED: AtomicBool = AtomicBool::new(false);
    WATCH.call_once(|| {
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            PANICKED.store(true, Ordering::SeqCst);
            report(panic);
        }));
    });
    let (_, target) = TARGETS.iter().find(|(its, _)| *its == name).expect("a target of this name");
    target(bytes);
    // tokio and the gateway catch panics, which are findings all the same.
    assert!(!PANICKED.swap(false, Ordering::SeqCst), "something panicked, and was caught");
}

/// As many as the bytes make.
fn steps<'a, T: arbitrary::Arbitrary<'a>>(bytes: &'a [u8], most: usize) -> impl Iterator<Item = T> {
    let mut rest = arbitrary::Unstructured::new(bytes);
    std::iter::from_fn(move || if rest.is_empty() { None } else { rest.arbitrary().ok() }).take(most)
}
