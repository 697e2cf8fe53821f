//! Real programs, and a hostile root, behind the gateway.

mod attacks;
mod guest;
#[path = "../../../egressd/tests/frames/mock.rs"]
pub mod mock;
pub mod sandboxes;
mod tools;

fn allow(rules: &[String]) -> egressd::Access {
    let mut policy = egressd::Policy::default();
    for rule in rules {
        policy = policy.allow(rule.parse().unwrap());
    }
    egressd::Access::new(policy)
}
