//! Forks of a running sandbox that has dirtied 16 MiB, until each child has run a command.

use benchmarks::{Sample, Suite};
use guest_kernel::Command;

use crate::inputs::Inputs;

pub fn measure(suite: &mut Suite, inputs: &Inputs) {
    for (name, count) in [("fork_1", 1), ("fork_10", 10)] {
        suite.measure(name, || {
            move || {
                let parent = inputs.sandbox(256);
                let dirty = Command::new("sh").args(["-c", "head -c 16M /dev/urandom >/dev/shm/data"]);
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
}
