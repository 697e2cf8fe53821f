//! Firecracker with the sandbox of `large`. A fork is a diff snapshot and a restore.
//!
//! Each diff goes into the one memory file, which is Firecracker's quickest way to a snapshot that it can restore.
//! That overwrites the earlier snapshot, and so a child must end before the next snapshot is taken.

use std::time::Instant;

use benchmarks::{Suite, milliseconds};
use tempfile::TempDir;

use crate::crowd::free_mib;
use crate::firecracker::Firecracker;
use crate::inputs::Inputs;
use crate::large::{CHANGE, FILL, MEMORY_MIB, RUNS, SETTLE, report_times};

struct Large<'a> {
    inputs: &'a Inputs,
    guest: Firecracker<'a>,
    dir: TempDir,
}

impl<'a> Large<'a> {
    /// Makes the change, and then times `operation`. What that returns is dropped afterwards.
    fn time<T>(&mut self, operation: impl FnOnce(&mut Self) -> T) -> f64 {
        self.guest.run(&["sh", "-ec", CHANGE]);
        let start = Instant::now();
        let _outcome = operation(self);
        milliseconds(start.elapsed())
    }

    fn snapshot(&mut self) {
        self.guest.snapshot("Diff", self.dir.path());
    }

    /// Returns once the new guest has run a command.
    fn restore(&self) -> Firecracker<'a> {
        let guest = Firecracker::wake(self.inputs, self.dir.path());
        guest.run(&["/bin/true"]);
        guest
    }

    fn fork(&mut self) -> Firecracker<'a> {
        self.snapshot();
        self.restore()
    }

    /// Returns the guest that is replaced.
    fn roll_back(&mut self) -> Firecracker<'a> {
        let restored = self.restore();
        self.guest.kill();
        std::mem::replace(&mut self.guest, restored)
    }

    /// The MiB of the host's memory that two children of one snapshot take, with that snapshot.
    fn measure_two_forks(&mut self) -> f64 {
        std::thread::sleep(SETTLE);
        let before = free_mib();
        let _children = [self.fork(), self.restore()];
        std::thread::sleep(SETTLE);
        before - free_mib()
    }
}

pub fn measure(suite: &Suite, inputs: &Inputs) {
    if inputs.firecracker.is_none() || !suite.wants("large_firecracker") {
        return;
    }
    let guest = Firecracker::boot_tracked(inputs, MEMORY_MIB);
    guest.run(&["sh", "-ec", FILL]);
    let mut large = Large { inputs, guest, dir: tempfile::tempdir().unwrap() };

    let before = free_mib();
    let mut children = Vec::new();
    let first = large.time(|large| children.push(large.fork()));
    children.push(large.restore());
    std::thread::sleep(SETTLE);
    suite.report("large_unsaved_fork_memory_firecracker", before - free_mib(), "MiB");
    children.clear();
    suite.report("large_unsaved_first_fork_firecracker", first, "ms");
    suite.report("large_unsaved_second_fork_firecracker", large.time(Large::fork), "ms");

    report_times(
        suite,
        "large_saved_snapshot_firecracker",
        &[(); RUNS].map(|()| large.time(Large::snapshot)),
    );
    report_times(suite, "large_saved_fork_firecracker", &[(); RUNS].map(|()| large.time(Large::fork)));
    suite.report("large_saved_fork_memory_firecracker", large.measure_two_forks(), "MiB");
    report_times(suite, "large_rollback_firecracker", &[(); RUNS].map(|()| large.time(Large::roll_back)));
}
