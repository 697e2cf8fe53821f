//! Real programs, and a hostile root, behind the gateway.

mod attacks;
mod guest;
#[path = "../../../egressd/tests/frames/mock.rs"]
pub mod mock;
pub mod sandboxes;
mod tools;

fn allow(rules: &[String]) -> egressd::Access {
    egressd::Access::new(
        rules.iter().map(|rule| rule.parse().unwrap()).fold(Default::default(), egressd::Policy::allow),
    )
}
