//! Has a VM give up its own pages for those of a snapshot, which its forks map too.

use std::collections::BTreeSet;
use std::io;
use std::ops::Range;

use devices::GuestRam;
use rangemap::{RangeMap, RangeSet};
use snapshot::{FileId, Stack};

use super::layers::Segment;
use super::{Changes, Layout, huge, length};

/// A guest faults again on each page that is mapped anew. That is not worth it for less than this in all.
const MIN_FREED: u64 = 32 << 20;
/// Nor is one mapping worth it for less than this.
const MIN_FREED_BY_SEGMENT: u64 = 64 << 10;
/// Once this many mappings have been added, all of RAM is replaced, which removes them.
const MAX_ADDED_MAPPINGS: usize = 500;

/// What has been mapped in place of a VM's own pages.
#[derive(Default)]
pub(super) struct Sharing {
    /// The layer's file behind each such range of RAM offsets.
    files: RangeMap<u64, FileId>,
    added_mappings: usize,
}

impl Sharing {
    /// Maps parts of `contents` over RAM that equals it, if that frees enough.
    ///
    /// # Safety
    ///
    /// Neither the guest nor a device may run meanwhile.
    pub(super) unsafe fn share(
        &mut self,
        ram: &GuestRam,
        changes: &Changes,
        contents: &Stack,
    ) -> io::Result<()> {
        let files: Vec<_> =
            contents.layers().iter().map(|layer| FileId::of(layer.file())).collect::<io::Result<_>>()?;
        // A layer that `contents` lacks is a second copy of its pages, and is deleted once nothing maps it.
        let current = BTreeSet::from_iter(&files);
        let outdated = self.files.iter().filter(|(_, file)| !current.contains(file));
        let outdated: RangeSet<u64> = outdated.map(|(range, _)| range.clone()).collect();
        let unshared = &changes.private_pages() | &outdated;
        if bytes_in(&unshared, &(0..contents.size())) < MIN_FREED {
            return Ok(());
        }

        let layout = Layout::of(contents);
        let freed = |segment: &Segment| {
            bytes_in(&unshared, &segment.range).saturating_sub(layout.copied_bytes(segment))
        };
        let mut segments = layout.segments();
        let is_fresh_start = self.added_mappings >= MAX_ADDED_MAPPINGS;
        if !is_fresh_start {
            segments.retain(|segment| {
                outdated.overlaps(&segment.range) || freed(segment) >= MIN_FREED_BY_SEGMENT
            });
        }
        if segments.iter().map(freed).sum::<u64>() < MIN_FREED {
            return Ok(());
        }

        let mut replaced = RangeSet::new();
        for segment in &segments {
            self.added_mappings += 1;
            huge::split_at_edges(ram, segment.range.clone());
            // SAFETY: the caller ensures it.
            unsafe { layout.replace(ram, segment) }?;
            match segment.extent {
                Some((level, _)) => self.files.insert(segment.range.clone(), files[level]),
                None => self.files.remove(segment.range.clone()),
            }
            changes.forget_private_pages(segment.range.clone());
            replaced.insert(segment.range.clone());
        }
        self.added_mappings += huge::use_for_fresh_ram(ram, changes, &layout.empty_ranges() & &replaced, &[]);
        if is_fresh_start {
            self.added_mappings = 0;
        }
        Ok(())
    }
}

fn bytes_in(set: &RangeSet<u64>, range: &Range<u64>) -> u64 {
    set.overlapping(range).map(|part| length(&(part.start.max(range.start)..part.end.min(range.end)))).sum()
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};

    use snapshot::{Contents, Draft};
    use vm_memory::{Bytes, GuestAddress};

    use super::*;
    use crate::lineage::Lineage;
    use crate::ram::mappings;

    const SIZE: usize = 64 << 20;

    #[test]
    fn forks_without_end_leave_few_mappings_and_few_files() {
        let dir = tempfile::tempdir().unwrap();
        let pagemap = File::open("/proc/self/pagemap").unwrap();
        let ram = GuestRam::from_ranges(&[(GuestAddress(0), SIZE)]).unwrap();
        let changes = Changes::new(ram.clone());
        let mut sharing = Sharing::default();
        let mut lineage = Lineage::new(Contents::blank(SIZE as u64, Vec::new()));
        let mut expected = vec![0; SIZE];
        for round in 1..=10_u8 {
            // Runs of 160 KiB, with gaps that move from round to round.
            for start in (usize::from(round) << 12..SIZE - (256 << 10)).step_by(256 << 10) {
                let run = &mut expected[start..start + (160 << 10)];
                run.fill(round);
                ram.write_slice(run, GuestAddress(start as u64)).unwrap();
            }
            let fork = lineage.seal(&dir.path().join("fork"), Draft::transient, |(since, next), draft| {
                // SAFETY: there is no guest.
                unsafe { changes.offer(since, &pagemap, draft) }.unwrap();
                changes.begin_generation(next);
                Ok::<_, snapshot::Error>((Vec::new(), Vec::new()))
            });
            let fork = fork.unwrap();
            // SAFETY: likewise.
            unsafe { sharing.share(&ram, &changes, &fork.contents().memory) }.unwrap();

            let mut found = vec![0; SIZE];
            ram.read_slice(&mut found, GuestAddress(0)).unwrap();
            assert!(found == expected, "round {round}");
            assert!(bytes_in(&changes.private_pages(), &(0..u64::MAX)) < MIN_FREED, "round {round}");
            let addresses = mappings(&ram).next().unwrap();
            let maps = fs::read_to_string("/proc/self/maps").unwrap();
            let start_of = |line: &str| u64::from_str_radix(line.split_once('-').unwrap().0, 16).unwrap();
            let ours: Vec<_> = maps.lines().filter(|line| addresses.contains(&start_of(line))).collect();
            assert!(ours.len() < 1500, "round {round}: {} mappings", ours.len());
            let inodes: BTreeSet<_> = ours.iter().filter_map(|line| line.split_whitespace().nth(4)).collect();
            assert!(inodes.len() <= fork.contents().memory.layers().len() + 1, "round {round}: {inodes:?}");
        }
    }
}
