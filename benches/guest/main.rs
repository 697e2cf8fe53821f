//! Benchmarks of real guests. With `FIRECRACKER` set to its binary, it is measured beside us.

mod cold_boot;
mod firecracker;
mod inputs;

fn main() {
    assert_eq!(emulator::probe_kvm(), emulator::Kvm::Usable, "this host needs ./dev bench");
    let mut suite = benchmarks::Suite::new("wall");
    let inputs = inputs::Inputs::load();
    cold_boot::measure(&mut suite, &inputs);
}
