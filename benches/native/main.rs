//! Benchmarks that need no Linux guest, and so run at the machine's real speed.

mod vmm_setup;

fn main() {
    let mut suite = benchmarks::Suite::new("native");
    vmm_setup::measure(&mut suite);
}
