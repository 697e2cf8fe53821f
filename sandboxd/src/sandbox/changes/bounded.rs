//! Fetches a mount's changes in little memory, for a daemon that many guests share.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use guest_kernel::wire;
use shared_folders::protocol::{Reply, Request};
use shared_folders::{Errno, Files, Remote};

use super::Changes;
use super::collect::Store;
use crate::sandbox::{Failure, receive_reply};

const MAX_FILE_BYTES: u64 = 1 << 20;
/// The memory for the files that the guest lists, changed or not.
const MAX_LISTED_BYTES: usize = 64 << 20;
/// About what a listed file takes beside its path.
const BYTES_PER_ENTRY: usize = 320;

/// Fails each listing once the guest has listed too much.
struct Bounded {
    remote: Remote,
    listed_bytes: usize,
    has_overflowed: Arc<AtomicBool>,
}

impl Files for Bounded {
    fn call(&mut self, request: Request<'_>) -> shared_folders::Result<Reply> {
        let dir_length = if let Request::List { path, .. } = &request { path.len() } else { 0 };
        let reply = self.remote.call(request)?;
        if let Reply::Listing { entries, .. } = &reply {
            for entry in entries {
                self.listed_bytes += BYTES_PER_ENTRY + dir_length + entry.name.len();
            }
            if self.listed_bytes > MAX_LISTED_BYTES {
                self.has_overflowed.store(true, Ordering::Relaxed);
                return Err(Errno::OVERFLOW);
            }
        }
        Ok(reply)
    }
}

impl Changes {
    /// Like [`fetch`](Self::fetch) without `.git`. A file of more than 1 MiB is too large for a patch.
    pub(crate) fn fetch_bounded(agent: UnixStream, path: &str) -> Result<Self, Failure> {
        wire::send(&agent, &wire::Request::Changes { path: path.into() })?;
        receive_reply(&agent)?;
        let has_overflowed = Arc::default();
        let files = Bounded {
            remote: Remote::new(agent),
            listed_bytes: 0,
            has_overflowed: Arc::clone(&has_overflowed),
        };
        let mut store = Store::new(files, |_| {});
        store.max_file_bytes = MAX_FILE_BYTES;
        let collected = store.collect(false);
        if has_overflowed.load(Ordering::Relaxed) {
            return Err("too many files have changed to be listed here; `sandboxd diff` takes more".into());
        }
        Ok(Self { path: path.into(), store, changes: collected? })
    }
}
