//! The gateway on its caller's runtime.

use egressd::{Access, Saved};

use crate::client::Guest;
use crate::rig::{Rig, assert_contains, get};

#[test]
fn a_guest_is_served_while_a_blocking_call_holds_the_only_thread_of_the_runtime() {
    let rig = Rig::new(&["a.test:PORT"]);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    // Nothing in this block yields.
    runtime.block_on(async {
        let (gateway_end, guest_end) = egressd::socket_pair().unwrap();
        let access = rig.access(&["a.test:PORT"]);
        let _link = rig.gateway.attach("two", gateway_end, access, Saved::default()).unwrap();
        let guest = Guest::new(guest_end);
        let mut stream = guest.connect("a.test", rig.mock.port).unwrap();
        assert_contains(get(&mut stream, "a.test", "/", "").unwrap(), "200 OK");
    });
}

#[test]
fn outside_any_runtime_a_guest_is_refused_with_the_reason() {
    let rig = Rig::new(&[]);
    let (gateway_end, _guest_end) = egressd::socket_pair().unwrap();
    let refusal = rig.gateway.attach("two", gateway_end, Access::default(), Saved::default()).unwrap_err();
    assert_contains(refusal.to_string(), "outside a tokio runtime");
}
