//! What a VM uses of its host. The host's kernel and the gateway count it, so an idle guest stays asleep, and no guest
//! can lie about it.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;

use super::Sandbox;
use crate::lock;

/// `None` stands for what cannot be measured: a VM on threads of this process has no CPU time or memory of its own.
#[derive(Clone, Copy, Default)]
pub(crate) struct Consumption {
    /// Since the VM started.
    pub cpu_time: Option<Duration>,
    /// The memory that no other VM shares.
    pub memory_bytes: Option<u64>,
    /// The space that the VM's writes to its disk take.
    pub disk_bytes: Option<u64>,
    /// The frames that the gateway has sent to the guest.
    pub received_bytes: u64,
    /// The frames that the guest has sent to the gateway.
    pub sent_bytes: u64,
}

impl Sandbox {
    /// Without the file, the disk goes unmeasured.
    pub(super) fn watch_scratch_file(&self, file: Option<File>) {
        *lock(&self.scratch_file) = file.map(Arc::new);
    }

    /// Waits neither for the guest nor for its worker.
    pub(crate) fn consumption(&self) -> Consumption {
        let process = self.worker.process_usage();
        let scratch = lock(&self.scratch_file).as_ref().and_then(|file| file.metadata().ok());
        let traffic = self.link.traffic();
        Consumption {
            cpu_time: process.map(|process| process.cpu_time),
            memory_bytes: process.map(|process| process.private_bytes),
            disk_bytes: scratch.map(|metadata| metadata.blocks() * 512),
            received_bytes: traffic.to_guest,
            sent_bytes: traffic.from_guest,
        }
    }
}
