//! A diff snapshot, synced to storage, of a guest that has written 16 MiB of random bytes to scattered pages.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use benchmarks::{Sample, Suite};
use guest_kernel::{Command, Output};

use crate::firecracker::Firecracker;
use crate::inputs::Inputs;
use crate::restore::firecracker_template;

/// Each time its FIFO is read, fills a quarter of the pages of 64 MiB, chosen at random, with new bytes.
/// It goes on in the background, as Firecracker's snapshots end every connection.
const SCRIBBLER: &str = "import mmap, os, random, time
os.mkfifo('/dev/shm/turn')
if os.fork(): os._exit(0)
memory = mmap.mmap(-1, 64 << 20, mmap.MAP_PRIVATE)
for page in range(16384): memory[page * 4096] = 0
pages, source = random.sample(range(16384), 4096), open('/dev/urandom', 'rb', buffering=0)
while True:
    with open('/dev/shm/turn', 'w'):
        for page in pages: source.readinto(memoryview(memory)[page * 4096:(page + 1) * 4096])
    time.sleep(0.01)";

fn start_scribbler(run: impl Fn(Command) -> Output) {
    assert!(run(Command::new("python3").args(["-IS", "-c", SCRIBBLER])).status.success());
    dirty_16_mib(run);
}

fn dirty_16_mib(run: impl Fn(Command) -> Output) {
    assert!(run(Command::new("cat").arg("/dev/shm/turn")).status.success());
}

/// The disk space of the files that are not hard links into an earlier snapshot.
#[expect(clippy::cast_precision_loss, reason = "a size on disk is far below 2^52")]
fn new_mib(dir: &Path) -> f64 {
    let files = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().metadata().unwrap());
    files.filter(|file| file.nlink() == 1).map(|file| file.blocks()).sum::<u64>() as f64 / 2048.0
}

pub fn measure(suite: &mut Suite, inputs: &Inputs) {
    for (name, memory_mib) in [("diff_snapshot", 256), ("diff_snapshot_4g", 4096)] {
        suite.measure(name, || {
            let sandbox = inputs.sandbox(memory_mib);
            let dir = tempfile::tempdir().unwrap();
            start_scribbler(|command| sandbox.output(command).unwrap());
            sandbox.snapshot(dir.path().join("0")).unwrap();
            let mut count = 0;
            move || {
                count += 1;
                dirty_16_mib(|command| sandbox.output(command).unwrap());
                let sample = Sample::start();
                let snapshot = sandbox.snapshot(dir.path().join(count.to_string())).unwrap();
                let mut sample = sample.stop();
                sample.note("stored", new_mib(snapshot.dir()), "MiB");
                sample
            }
        });
    }
    if inputs.firecracker.is_some() {
        suite.measure("diff_snapshot_firecracker", || {
            let template = firecracker_template(inputs, 256);
            let mut firecracker = Firecracker::new(inputs, 256);
            firecracker.restore(template.path(), true);
            start_scribbler(|command| command.output(firecracker.agent()).unwrap());
            firecracker.snapshot("Diff", tempfile::tempdir().unwrap().path());
            move || {
                // The closure owns the template, whose memory file Firecracker has mapped.
                let _template = &template;
                let dir = tempfile::tempdir().unwrap();
                dirty_16_mib(|command| command.output(firecracker.agent()).unwrap());
                let sample = Sample::start();
                firecracker.snapshot("Diff", dir.path());
                let mut sample = sample.stop();
                sample.note("stored", new_mib(dir.path()), "MiB");
                sample
            }
        });
    }
}
