//! From the call until `/bin/true` has finished in a restored guest, with its clock set and its entropy fresh.

use std::time::SystemTime;

use benchmarks::{Sample, Suite};
use guest_kernel::{Command, Setup};
use tempfile::TempDir;

use crate::firecracker::Firecracker;
use crate::inputs::{Inputs, run_true};

/// A snapshot of a guest that has run a command, as a template's is.
pub fn firecracker_template(inputs: &Inputs, memory_mib: u32) -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    let mut firecracker = Firecracker::new(inputs, memory_mib);
    run_true(firecracker.boot_with_api());
    run_true(firecracker.agent());
    firecracker.snapshot("Full", dir.path());
    dir
}

pub fn measure(suite: &mut Suite, inputs: &Inputs) {
    for (name, memory_mib) in [("restore_first_command", 128), ("restore_first_command_4g", 4096)] {
        suite.measure(name, || {
            move || {
                let mut sample = Sample::start();
                let sandbox = inputs.sandbox(memory_mib);
                sample.phase("create");
                assert!(sandbox.output(Command::new("/bin/true")).unwrap().status.success());
                sample.phase("command");
                sample.count_exits();
                sample
            }
        });
    }
    if inputs.firecracker.is_some() {
        suite.measure("restore_first_command_firecracker", || {
            let template = firecracker_template(inputs, 128);
            move || {
                let mut firecracker = Firecracker::new(inputs, 128);
                let mut sample = Sample::start();
                firecracker.restore(template.path(), false);
                let agent = firecracker.agent();
                Setup::new().entropy([7; 32]).clock(SystemTime::now()).apply(&agent).unwrap();
                sample.phase("create");
                run_true(agent);
                sample.phase("command");
                sample.count_exits();
                sample
            }
        });
    }
}
