//! Benchmarks that need no Linux guest, and so run at the machine's real speed.

mod egress;
mod egress_servers;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../egressd/tests/frames/client.rs"]
mod frame_client;
mod many_nodes;
mod vmm_setup;

fn main() {
    let mut suite = benchmarks::Suite::new("native");
    vmm_setup::measure(&mut suite);
    egress::measure(&mut suite);
    many_nodes::measure(&suite);
}
