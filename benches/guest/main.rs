//! Benchmarks of real guests. If `FIRECRACKER` names a Firecracker binary, that VMM is measured too.

mod api;
mod cold_boot;
mod crowd;
mod daemon;
mod diff;
mod firecracker;
mod flood;
mod fork;
mod inputs;
mod large;
mod large_firecracker;
mod mounts;
mod programs;
mod restore;
mod taps;
mod throughput;

fn main() {
    assert_eq!(emulator::probe_kvm(), emulator::Kvm::Usable, "this host needs ./dev bench");
    let mut suite = benchmarks::Suite::new("wall");
    let inputs = inputs::Inputs::load();
    cold_boot::measure(&mut suite, &inputs);
    restore::measure(&mut suite, &inputs);
    diff::measure(&mut suite, &inputs);
    fork::measure(&mut suite, &inputs);
    throughput::measure(&mut suite, &inputs);
    api::measure(&mut suite);
    large::measure(&suite, &inputs);
    large_firecracker::measure(&suite, &inputs);
    programs::measure(&suite, &inputs);
    mounts::measure(&suite);
    flood::measure(&suite);
    crowd::measure(&suite, &inputs);
}
