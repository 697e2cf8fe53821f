//! What a restored VM gets from its new host.

use std::path::PathBuf;

use crate::Net;

/// What a restored VM gets from its new host. Its size and devices come from the snapshot.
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
    /// The guest's disk writes go to nameless files in `scratch_dir`. The VM is jailed.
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

    /// As [`Config::listen`](crate::Config::listen).
    pub fn listen(mut self, port: u32) -> Self {
        self.listeners.push(port);
        self
    }

    /// As [`Disk::limit_mib`](crate::Disk::limit_mib), for each disk. Changes in the snapshot count too.
    pub fn disk_limit_mib(mut self, mib: u32) -> Self {
        self.disk_limit = u64::from(mib) << 20;
        self
    }

    /// Runs of pages, by number and length, that the guest will soon write to. Copying them now spares each
    /// the fault of its first read, and most of the work of the next.
    #[doc(hidden)]
    pub fn hot_pages(mut self, runs: Vec<(u32, u16)>) -> Self {
        self.hot_pages = runs;
        self
    }

    /// As [`Config::jail`](crate::Config::jail).
    pub fn jail(mut self, on: bool) -> Self {
        self.jail = on;
        self
    }
}
