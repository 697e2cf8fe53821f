//! Forks of a running sandbox that has dirtied 16 MiB, until each child has run a command.

use benchmarks::{Sample, Suite};
use guest_kernel::Command;

use crate::firecracker::Firecracker;
use crate::inputs::Inputs;

const MEMORY_MIB: u32 = 256;
const DIRTY: &str = "head -c 16M /dev/urandom >/dev/shm/data";

pub fn measure(suite: &mut Suite, inputs: &Inputs) {
    for (name, count) in [("fork_1", 1), ("fork_10", 10)] {
        suite.measure(name, || {
            move || {
                let parent = inputs.sandbox(MEMORY_MIB);
                let dirty = Command::new("sh").args(["-c", DIRTY]);
                assert!(parent.output(dirty).unwrap().status.success());
                let mut sample = Sample::start();
                let children = parent.fork(count).unwrap();
                sample.phase("call");
                for child in &children {
                    assert!(child.output(Command::new("/bin/true")).unwrap().status.success());
                }
                sample.phase("commands");
                sample.note("parent_still", benchmarks::milliseconds(parent.last_standstill()), "ms");
                sample
            }
        });
    }
    if inputs.firecracker.is_some() {
        suite.measure("fork_1_firecracker", || {
            || {
                let dir = tempfile::tempdir().unwrap();
                let mut parent = Firecracker::boot_tracked(inputs, MEMORY_MIB);
                parent.snapshot("Diff", dir.path());
                parent.run(&["sh", "-c", DIRTY]);
                let mut sample = Sample::start();
                parent.snapshot("Diff", dir.path());
                let child = Firecracker::wake(inputs, dir.path());
                sample.phase("call");
                child.run(&["/bin/true"]);
                sample.phase("commands");
                sample
            }
        });
    }
}
