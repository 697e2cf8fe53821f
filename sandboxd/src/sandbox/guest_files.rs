//! Describes, reads and writes single files of a guest, for a boot or a build.

use std::io::Read;

use guest_kernel::Setup;
use guest_kernel::files::{Entry, FileOp};
use guest_kernel::wire::{self, Reply, Request};

use super::Sandbox;
use super::start::SETUP_TIMEOUT;
use crate::Error;
use crate::packed::Frames;

/// Far more than any bundle of certificates.
const MAX_BYTES: u64 = 3 << 20;
const ROOT: &str = "0";

impl Sandbox {
    /// `None` if the guest cannot describe the path.
    pub(crate) fn stat(
        &self,
        user: Option<String>,
        path: impl Into<Vec<u8>>,
    ) -> Result<Option<Entry>, Error> {
        self.call(Some(SETUP_TIMEOUT), |agent| {
            wire::send(&agent, &Request::File { user, path: path.into(), op: FileOp::Stat })?;
            let Reply::Entries(mut entries) = wire::receive(&agent)? else { return Ok(None) };
            Ok(entries.pop())
        })
    }

    pub(super) fn has_file(&self, path: &str) -> Result<bool, Error> {
        Ok(self.stat(Some(ROOT.into()), path)?.is_some())
    }

    /// The first 3 MiB of a file; `None` if it cannot be opened.
    pub(super) fn read_text(&self, path: &str) -> Result<Option<String>, Error> {
        self.call(Some(SETUP_TIMEOUT), |agent| {
            let op = FileOp::Read { offset: 0 };
            wire::send(&agent, &Request::File { user: Some(ROOT.into()), path: path.into(), op })?;
            let Reply::Entries(_) = wire::receive(&agent)? else { return Ok(None) };
            let mut bytes = Vec::new();
            Frames::new(&agent).take(MAX_BYTES).read_to_end(&mut bytes)?;
            Ok(Some(String::from_utf8_lossy(&bytes).into_owned()))
        })
    }

    pub(super) fn apply_setup(&self, setup: Setup) -> Result<(), Error> {
        self.call(Some(SETUP_TIMEOUT), |agent| setup.apply(&agent))
    }
}
