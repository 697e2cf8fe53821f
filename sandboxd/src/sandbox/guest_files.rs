//! Reads and writes single files of a guest that has just booted, and so has run nothing of its image's.

use std::io::Read;

use guest_kernel::Setup;
use guest_kernel::files::FileOp;
use guest_kernel::wire::{self, Reply, Request};

use super::Sandbox;
use super::start::SETUP_TIMEOUT;
use crate::Error;
use crate::packed::Frames;

/// Far more than any bundle of certificates.
const MAX_BYTES: u64 = 3 << 20;

fn request(path: &str, op: FileOp) -> Request {
    Request::File { user: Some("0".into()), path: path.into(), op }
}

impl Sandbox {
    pub(super) fn has_file(&self, path: &str) -> Result<bool, Error> {
        self.call(Some(SETUP_TIMEOUT), |agent| {
            wire::send(&agent, &request(path, FileOp::Stat))?;
            Ok(matches!(wire::receive(&agent)?, Reply::Entries(_)))
        })
    }

    /// The first 3 MiB of a file; `None` if it cannot be opened.
    pub(super) fn read_text(&self, path: &str) -> Result<Option<String>, Error> {
        self.call(Some(SETUP_TIMEOUT), |agent| {
            wire::send(&agent, &request(path, FileOp::Read { offset: 0 }))?;
            let Reply::Entries(_) = wire::receive(&agent)? else { return Ok(None) };
            let mut bytes = Vec::new();
            Frames::new(&agent).take(MAX_BYTES).read_to_end(&mut bytes)?;
            Ok(Some(String::from_utf8_lossy(&bytes).into_owned()))
        })
    }

    pub(super) fn apply(&self, setup: Setup) -> Result<(), Error> {
        self.call(Some(SETUP_TIMEOUT), |agent| setup.apply(&agent))
    }
}
