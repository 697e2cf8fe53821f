//! The value of `--reserve-disk`.

use std::path::Path;
use std::str::FromStr;

use super::Failure;
use crate::error::Doing;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum DiskReserve {
    Mib(u64),
    /// A share of the disk's size, which is how the kubelet states when it evicts pods.
    Percent(u8),
}

impl FromStr for DiskReserve {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let reserve = match text.trim().strip_suffix('%') {
            Some(number) => number.trim().parse().ok().filter(|percent| *percent <= 100).map(Self::Percent),
            None => text.trim().parse().ok().map(Self::Mib),
        };
        reserve.ok_or("give whole MiB, such as 1024, or a share of the disk from 0% to 100%")
    }
}

impl DiskReserve {
    /// The reserve on the disk that holds `dir`.
    pub(super) fn mib_at(self, dir: &Path) -> Result<u64, Failure> {
        match self {
            Self::Mib(mib) => Ok(mib),
            Self::Percent(percent) => {
                let disk = rustix::fs::statvfs(dir).on("measure", dir)?;
                let size_mib = disk.f_blocks.saturating_mul(disk.f_frsize) >> 20;
                Ok(size_mib * u64::from(percent) / 100)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reserve_is_mib_or_a_share_of_the_disk() {
        assert_eq!("1024".parse(), Ok(DiskReserve::Mib(1024)));
        assert_eq!(" 20 % ".parse(), Ok(DiskReserve::Percent(20)));
        for text in ["", "%", "101%", "-1", "1.5%", "1G"] {
            assert!(text.parse::<DiskReserve>().is_err(), "{text}");
        }
    }
}
