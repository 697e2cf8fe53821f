//! The options for restoring a VM from a snapshot.

use std::path::PathBuf;

use crate::Net;

/// The options for restoring a VM. The VM's size and devices come from the snapshot.
#[derive(Debug)]
#[must_use]
pub struct Restore {
    pub(crate) scratch_dir: PathBuf,
    pub(crate) disk_limit: u64,
    pub(crate) net: Option<Net>,
    pub(crate) listeners: Vec<u32>,
    pub(crate) jail: bool,
    pub(crate) hot_pages: Vec<(u32, u16)>,
}

impl Restore {
    /// Options for a jailed VM whose disk writes go to unnamed files in `scratch_dir`.
    pub fn new(scratch_dir: impl Into<PathBuf>) -> Self {
        Self {
            scratch_dir: scratch_dir.into(),
            disk_limit: u64::MAX,
            net: None,
            listeners: Vec::new(),
            jail: true,
            hot_pages: Vec::new(),
        }
    }

    /// Connects the guest's network card, if it has one, to the same kind of back end as before.
    /// The card keeps its address and MTU.
    pub fn net(mut self, net: Net) -> Self {
        self.net = Some(net);
        self
    }

    /// Lets the guest connect to this vsock port of the host, like [`Config::listen`](crate::Config::listen).
    pub fn listen(mut self, port: u32) -> Self {
        self.listeners.push(port);
        self
    }

    /// Limits each disk's changes, like [`Disk::limit_mib`](crate::Disk::limit_mib).
    /// The changes already in the snapshot count too.
    pub fn disk_limit_mib(mut self, mib: u32) -> Self {
        self.disk_limit = u64::from(mib) << 20;
        self
    }

    /// The pages that the guest will soon write to, as runs of (first page, page count). The restore copies
    /// them ahead, which saves each page its read fault and most of the work of its write fault.
    #[doc(hidden)]
    pub fn hot_pages(mut self, runs: Vec<(u32, u16)>) -> Self {
        self.hot_pages = runs;
        self
    }

    /// Turns the thread jail on or off, like [`Config::jail`](crate::Config::jail).
    pub fn jail(mut self, on: bool) -> Self {
        self.jail = on;
        self
    }
}
