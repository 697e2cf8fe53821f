//! Counts what a copy carries, to show its progress or to limit its size.

use std::cell::Cell;
use std::io::{self, Read};

use guest_kernel::files::Packed;
use guest_kernel::tree::Visit;

/// What each file counts for beside its bytes, so that the number of files has a limit too.
const BYTES_PER_FILE: u64 = 4096;

/// An error from any of these ends the copy.
pub(crate) trait Meter {
    /// `size` is only what the sender claims.
    fn start_file(&self, path: &[u8], size: u64) -> io::Result<()>;
    /// For a socket or a device.
    fn leave_out(&self, path: &[u8]) -> io::Result<()>;
    fn add_bytes(&self, count: u64) -> io::Result<()>;
}

pub(super) struct Metered<'a> {
    pub contents: &'a mut dyn Read,
    pub meter: &'a dyn Meter,
}

impl Read for Metered<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.contents.read(buffer)?;
        self.meter.add_bytes(count as u64)?;
        Ok(count)
    }
}

/// Tells `meter` of each file, and passes on those that are not left out.
pub(super) fn metering<'a>(
    meter: &'a dyn Meter,
    visit: &'a mut Visit<'_>,
) -> impl FnMut(Packed, &mut dyn Read) -> io::Result<()> + 'a {
    move |packed, contents| match &packed {
        Packed::LeftOut(path) => meter.leave_out(path),
        Packed::Item { item, size, .. } => {
            meter.start_file(&item.path, *size)?;
            visit(packed, &mut Metered { contents, meter })
        }
    }
}

/// A guest may send more than it claims, or claim more than it sends, which an archive pads. So both are limited.
pub(super) struct Limit {
    mib: u32,
    claimed: Cell<u64>,
    carried: Cell<u64>,
}

impl Limit {
    pub(super) fn new(mib: u32) -> Self {
        Self { mib, claimed: Cell::new(0), carried: Cell::new(0) }
    }

    fn charge(&self, total: &Cell<u64>, bytes: u64) -> io::Result<()> {
        total.set(total.get().saturating_add(bytes));
        if total.get() > u64::from(self.mib) << 20 {
            let why = format!("the copy is over its limit of {} MiB; raise CopyOptions::limit_mib", self.mib);
            return Err(io::Error::other(why));
        }
        Ok(())
    }
}

impl Meter for Limit {
    fn start_file(&self, path: &[u8], size: u64) -> io::Result<()> {
        self.charge(&self.claimed, size.saturating_add(BYTES_PER_FILE).saturating_add(path.len() as u64))
    }

    fn leave_out(&self, path: &[u8]) -> io::Result<()> {
        self.start_file(path, 0)
    }

    fn add_bytes(&self, count: u64) -> io::Result<()> {
        self.charge(&self.carried, count)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use guest_kernel::files::{Body, Item};

    use super::*;

    fn copy_within_1_mib(files: usize, claimed: u64, sent: u64) -> io::Result<()> {
        let limit = Limit::new(1);
        let mut discard =
            |_: Packed, contents: &mut dyn Read| io::copy(contents, &mut io::sink()).map(|_| ());
        let mut visit = metering(&limit, &mut discard);
        for _ in 0..files {
            let item = Item { path: "a".into(), mode: 0o644, modified: Duration::ZERO, body: Body::File };
            visit(Packed::Item { item, size: claimed, uid: 0, gid: 0 }, &mut io::repeat(0).take(sent))?;
        }
        Ok(())
    }

    #[test]
    fn a_limit_holds_against_a_false_size_and_against_countless_files() {
        copy_within_1_mib(10, 50_000, 50_000).unwrap();
        assert!(copy_within_1_mib(1, 0, u64::MAX).is_err());
        assert!(copy_within_1_mib(1, u64::MAX, 0).is_err());
        assert!(copy_within_1_mib(300, 0, 0).is_err());
    }
}
