//! A copy-on-write disk: reads fall through to an image, and writes stay in a scratch file.

use std::fs::File;
use std::io;
use std::ops::Range;

use rangemap::RangeSet;
use rustix::fs::FallocateFlags;
use vm_memory::VolatileSlice;

/// Changes are tracked in blocks of this size, which bounds the table that a guest can grow.
const BLOCK: u64 = 4096;

pub(crate) struct Overlay {
    image: File,
    size: u64,
    /// Sparse, with each changed block at its own offset.
    scratch: File,
    changed: RangeSet<u64>,
}

impl Overlay {
    pub(crate) fn new(image: File, size: u64, scratch: File) -> Self {
        Self { image, size, scratch, changed: RangeSet::new() }
    }

    /// Brings the block around `offset` into the scratch file, before a write to only a part of it.
    fn copy_up(&mut self, offset: u64) -> io::Result<()> {
        let start = offset - offset % BLOCK;
        if offset == start || offset == self.size || self.changed.contains(&start) {
            return Ok(());
        }
        let range = start..self.size.min(start + BLOCK);
        let mut bytes = vec![0; length(&range)];
        let block = [VolatileSlice::from(bytes.as_mut_slice())];
        devices::read_exact_at(&self.image, start, &block)?;
        devices::write_all_at(&self.scratch, start, &block)?;
        self.changed.insert(range);
        Ok(())
    }
}

impl devices::Disk for Overlay {
    fn size(&self) -> u64 {
        self.size
    }

    fn is_read_only(&self) -> bool {
        false
    }

    fn read_at(&mut self, offset: u64, into: &[VolatileSlice<'_>]) -> io::Result<()> {
        let whole = offset..offset + total(into);
        let changed = self.changed.overlapping(&whole).map(|range| (&self.scratch, range.clone()));
        for (file, range) in self.changed.gaps(&whole).map(|gap| (&self.image, gap)).chain(changed) {
            let range = range.start.max(whole.start)..range.end.min(whole.end);
            devices::read_exact_at(
                file,
                range.start,
                &window(into, range.start - offset..range.end - offset)?,
            )?;
        }
        Ok(())
    }

    fn write_at(&mut self, offset: u64, from: &[VolatileSlice<'_>]) -> io::Result<()> {
        let range = offset..offset + total(from);
        if !range.is_empty() {
            self.copy_up(range.start)?;
            self.copy_up(range.end)?;
            devices::write_all_at(&self.scratch, offset, from)?;
            self.changed.insert(range);
        }
        Ok(())
    }

    /// The scratch file ends with the VM, so there is nothing to make durable.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }

    fn discard(&mut self, offset: u64, len: u64) -> io::Result<()> {
        let range = offset.next_multiple_of(BLOCK)..(offset + len) / BLOCK * BLOCK;
        if !range.is_empty() {
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            rustix::fs::fallocate(&self.scratch, punch, range.start, range.end - range.start)?;
            self.changed.remove(range);
        }
        Ok(())
    }
}

fn total(slices: &[VolatileSlice<'_>]) -> u64 {
    slices.iter().map(|slice| slice.len() as u64).sum()
}

fn length(range: &Range<u64>) -> usize {
    crate::ram::to_usize(range.end - range.start)
}

/// The part of a scattered buffer that lies in `range`.
fn window<'a>(slices: &[VolatileSlice<'a>], range: Range<u64>) -> io::Result<Vec<VolatileSlice<'a>>> {
    let mut parts = Vec::new();
    let mut position = 0;
    for slice in slices {
        let end = position + slice.len() as u64;
        let part = range.start.max(position)..range.end.min(end);
        if !part.is_empty() {
            parts.push(
                slice.subslice(length(&(position..part.start)), length(&part)).map_err(io::Error::other)?,
            );
        }
        position = end;
    }
    Ok(parts)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use devices::Disk;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const SECTORS: usize = 61;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
        })]
        #[test]
        fn writes_read_back_and_never_reach_the_image(
            writes in prop::collection::vec((0..SECTORS, 1..20usize, any::<u8>()), 0..12)
        ) {
            let original: Vec<u8> = (0..=250).cycle().take(SECTORS * 512).collect();
            let image = tempfile::tempfile().unwrap();
            image.write_all_at(&original, 0).unwrap();
            let scratch = tempfile::tempfile().unwrap();
            let mut disk = Overlay::new(image.try_clone().unwrap(), original.len() as u64, scratch);
            let mut model = original.clone();
            for (sector, count, byte) in writes {
                let part = &mut model[sector * 512..(sector + count).min(SECTORS) * 512];
                part.fill(byte);
                disk.write_at(sector as u64 * 512, &[part.into()]).unwrap();
            }
            let mut seen = vec![0; model.len()];
            let (head, tail) = seen.split_at_mut(5000);
            disk.read_at(0, &[head.into(), tail.into()]).unwrap();
            prop_assert_eq!(&seen, &model);
            image.read_exact_at(&mut seen, 0).unwrap();
            prop_assert_eq!(seen, original);
        }
    }
}
