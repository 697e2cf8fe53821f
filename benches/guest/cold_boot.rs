//! From the call until `/bin/true` from the disk has finished.

use benchmarks::{Sample, Suite};
use guest_kernel::READY_PORT;
use vmm::Vm;

use crate::firecracker::Firecracker;
use crate::inputs::{FOREVER, Inputs, run_true};

const MEMORY_MIB: u32 = 128;

pub fn measure(suite: &mut Suite, inputs: &Inputs) {
    suite.measure("cold_boot", || {
        || {
            let (config, _network) = inputs.config(MEMORY_MIB);
            let mut sample = Sample::start();
            let vm = Vm::boot(config).unwrap();
            sample.phase("vmm");
            let agent = vm.accept(READY_PORT, FOREVER).unwrap();
            sample.phase("guest");
            run_true(agent);
            sample.phase("command");
            sample.count_exits();
            sample
        }
    });
    if inputs.firecracker.is_some() {
        suite.measure("cold_boot_firecracker", || {
            || {
                let mut firecracker = Firecracker::new(inputs, MEMORY_MIB);
                let mut sample = Sample::start();
                let agent = firecracker.boot(&["--no-api"]);
                sample.phase("vmm_and_guest");
                run_true(agent);
                sample.phase("command");
                sample.count_exits();
                sample
            }
        });
    }
}
