//! A copy-on-write disk: an image, a snapshot's layers, and a scratch file that takes the writes.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use rangemap::{RangeMap, RangeSet};
use rustix::fs::FallocateFlags;
use snapshot::{BLOCK, Sink, Space};
use vm_memory::VolatileSlice;

use crate::control::lock;
use crate::ram::to_usize;

const CHUNK: usize = 256 << 10;

/// Changes are tracked in whole blocks, which bounds the table that a guest can grow.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Change {
    /// How many captures came before it.
    generation: u64,
    discarded: bool,
}

pub(crate) struct Overlay {
    below: snapshot::Disk,
    /// Sparse, with each changed block at its own offset. A read-only disk has none.
    scratch: Option<File>,
    changes: RangeMap<u64, Change>,
    generation: u64,
    /// The blocks that hold the guest's data, in the layers or the scratch file, and their bytes.
    held: (RangeSet<u64>, u64),
    limit: u64,
}

impl Overlay {
    pub(crate) fn new(below: snapshot::Disk, scratch: Option<File>, limit: u64) -> Self {
        let with_data = below.changes.pieces(0..u64::MAX).filter(|piece| piece.data.is_some());
        let held: RangeSet<u64> = with_data.map(|piece| piece.range).collect();
        let bytes = held.iter().map(length).sum();
        Self { below, scratch, changes: RangeMap::new(), generation: 0, held: (held, bytes), limit }
    }

    /// Gives `sink` what changed in generation `since` or later.
    pub(crate) fn offer_changes(&self, since: u64, space: Space, sink: &mut dyn Sink) -> io::Result<()> {
        let mut buffer = Vec::new();
        for (range, change) in self.changes.iter().filter(|(_, change)| change.generation >= since) {
            if change.discarded {
                sink.zeros(space, range.clone())?;
                continue;
            }
            for offset in range.clone().step_by(CHUNK) {
                buffer.resize(to_usize(range.end - offset).min(CHUNK), 0);
                self.scratch()?.read_exact_at(&mut buffer, offset)?;
                sink.data(space, offset, &buffer)?;
            }
        }
        Ok(())
    }

    /// Later changes belong to this generation.
    pub(crate) fn begin_generation(&mut self, generation: u64) {
        self.generation = generation;
    }

    fn scratch(&self) -> io::Result<&File> {
        self.scratch.as_ref().ok_or_else(|| io::ErrorKind::ReadOnlyFilesystem.into())
    }

    fn unheld(&self, range: &Range<u64>) -> u64 {
        self.held.0.gaps(range).map(|gap| length(&gap)).sum()
    }

    fn read(&self, offset: u64, into: &[VolatileSlice<'_>]) -> io::Result<()> {
        let whole = offset..offset + total(into);
        let fill = |range: Range<u64>, source: Option<(&File, u64)>| {
            let part = window(into, range.start - offset..range.end - offset)?;
            match source {
                Some((file, at)) => devices::read_exact_at(file, at, &part),
                None => {
                    part.iter().for_each(|slice| slice.copy_from(&vec![0_u8; slice.len()]));
                    Ok(())
                }
            }
        };
        for (range, change) in self.changes.overlapping(&whole) {
            let range = range.start.max(whole.start)..range.end.min(whole.end);
            fill(range.clone(), (!change.discarded).then_some((self.scratch()?, range.start)))?;
        }
        let image = self.below.image.file();
        for gap in self.changes.gaps(&whole) {
            let mut position = gap.start;
            for piece in self.below.changes.pieces(gap.clone()) {
                fill(position..piece.range.start, Some((image, position)))?;
                position = piece.range.end;
                fill(piece.range, piece.data)?;
            }
            fill(position..gap.end, Some((image, position)))?;
        }
        Ok(())
    }

    fn write(&mut self, offset: u64, from: &[VolatileSlice<'_>]) -> io::Result<()> {
        let end = offset + total(from);
        let blocks = offset / BLOCK * BLOCK..end.next_multiple_of(BLOCK);
        let added = self.unheld(&blocks);
        if added > 0 && self.held.1 + added > self.limit {
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        // The rest of a block that is written in part comes along. Past the disk's end, that is zeros.
        for edge in [blocks.start..offset, end..blocks.end].into_iter().filter(|edge| !edge.is_empty()) {
            let mut bytes = vec![0; to_usize(length(&edge))];
            let inside = to_usize(edge.end.min(self.below.image.size()) - edge.start);
            self.read(edge.start, &[bytes[..inside].as_mut().into()])?;
            self.scratch()?.write_all_at(&bytes, edge.start)?;
        }
        devices::write_all_at(self.scratch()?, offset, from)?;
        self.changes.insert(blocks.clone(), Change { generation: self.generation, discarded: false });
        self.held.0.insert(blocks);
        self.held.1 += added;
        Ok(())
    }

    fn discard(&mut self, offset: u64, len: u64) -> io::Result<()> {
        let blocks = offset.next_multiple_of(BLOCK)..(offset + len) / BLOCK * BLOCK;
        if !blocks.is_empty() {
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            // Giving the space back is a courtesy that not every file system has.
            let _ = rustix::fs::fallocate(self.scratch()?, punch, blocks.start, length(&blocks));
            self.changes.insert(blocks.clone(), Change { generation: self.generation, discarded: true });
            self.held.1 -= length(&blocks) - self.unheld(&blocks);
            self.held.0.remove(blocks);
        }
        Ok(())
    }
}

/// The block device's handle on an overlay, which snapshots also reach.
pub(crate) struct Shared(pub(crate) Arc<Mutex<Overlay>>);

impl devices::Disk for Shared {
    fn size(&self) -> u64 {
        lock(&self.0).below.image.size()
    }

    fn is_read_only(&self) -> bool {
        lock(&self.0).scratch.is_none()
    }

    fn read_at(&mut self, offset: u64, into: &[VolatileSlice<'_>]) -> io::Result<()> {
        if total(into) == 0 { Ok(()) } else { lock(&self.0).read(offset, into) }
    }

    fn write_at(&mut self, offset: u64, from: &[VolatileSlice<'_>]) -> io::Result<()> {
        if total(from) == 0 { Ok(()) } else { lock(&self.0).write(offset, from) }
    }

    /// The scratch file ends with the VM: only a snapshot makes it durable.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }

    fn discard(&mut self, offset: u64, len: u64) -> io::Result<()> {
        lock(&self.0).discard(offset, len)
    }
}

fn total(slices: &[VolatileSlice<'_>]) -> u64 {
    slices.iter().map(|slice| slice.len() as u64).sum()
}

fn length(range: &Range<u64>) -> u64 {
    range.end - range.start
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
                slice
                    .subslice(to_usize(part.start - position), to_usize(length(&part)))
                    .map_err(io::Error::other)?,
            );
        }
        position = end;
    }
    Ok(parts)
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use snapshot::{Contents, Draft, Image};

    use super::*;

    /// Not a whole number of blocks.
    const SECTORS: usize = 125;

    #[derive(Clone, Debug)]
    enum Step {
        Write(usize, usize, u8),
        Discard(usize, usize),
        Seal { compact: bool, restore: bool },
        FailToSeal,
    }

    fn steps() -> impl Strategy<Value = Vec<Step>> {
        let step = prop_oneof![
            6 => (0..SECTORS, 1..30usize, 0..5u8).prop_map(|(sector, count, byte)| Step::Write(sector, count, byte)),
            2 => (0..SECTORS, 1..40usize).prop_map(|(sector, count)| Step::Discard(sector, count)),
            5 => (prop::bool::weighted(0.05), prop::bool::weighted(0.3))
                .prop_map(|(compact, restore)| Step::Seal { compact, restore }),
            1 => Just(Step::FailToSeal),
        ];
        prop::collection::vec(step, 0..120)
    }

    fn blank(dir: &Path, bytes: &[u8]) -> Contents {
        let path = dir.join("image");
        std::fs::write(&path, bytes).unwrap();
        Contents::blank(0, vec![Arc::new(Image::new(File::open(&path).unwrap(), &path).unwrap())])
    }

    fn open(contents: &Contents, limit: u64) -> Overlay {
        Overlay::new(contents.disks[0].clone(), Some(tempfile::tempfile().unwrap()), limit)
    }

    fn bytes_of(disk: &Overlay) -> Vec<u8> {
        let mut seen = vec![0xee; SECTORS * 512];
        let (head, tail) = seen.split_at_mut(5000);
        disk.read(0, &[head.into(), tail.into()]).unwrap();
        seen
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
        })]
        #[test]
        fn writes_discards_seals_and_compactions_agree_with_a_byte_array(steps in steps()) {
            let (dir, original) = (tempfile::tempdir().unwrap(), Vec::from_iter((1..=250).cycle().take(SECTORS * 512)));
            let (mut sealed, mut model) = (blank(dir.path(), &original), original.clone());
            let (mut disk, mut since) = (open(&sealed, u64::MAX), 0);
            for (number, step) in (1..).zip(steps) {
                let span = |sector: usize, count: usize| sector * 512..(sector + count).min(SECTORS) * 512;
                match step {
                    Step::Write(sector, count, byte) => {
                        let part = &mut model[span(sector, count)];
                        part.fill(byte);
                        disk.write(sector as u64 * 512, &[part.into()]).unwrap();
                    }
                    Step::Discard(sector, count) => {
                        let span = span(sector, count);
                        disk.discard(span.start as u64, span.len() as u64).unwrap();
                        model.get_mut(span.start.next_multiple_of(4096)..span.end / 4096 * 4096).unwrap_or_default().fill(0);
                    }
                    Step::Seal { .. } | Step::FailToSeal => {
                        let mut draft = Draft::new(dir.path().join(number.to_string()), sealed.clone()).unwrap().transient();
                        disk.offer_changes(since, Space::Disk(0), &mut draft).unwrap();
                        disk.begin_generation(number);
                        if let Step::Seal { compact, restore } = step {
                            let snapshot = if compact { draft.flat() } else { draft }.publish(Vec::new(), Vec::new()).unwrap();
                            (sealed, since) = (snapshot.contents().clone(), number);
                            let restored = open(&sealed, u64::MAX);
                            prop_assert!(bytes_of(&restored) == model);
                            if restore {
                                (disk, since) = (restored, 0);
                            }
                        }
                    }
                }
                prop_assert!(bytes_of(&disk) == model);
                prop_assert_eq!(disk.held.1, disk.held.0.iter().map(length).sum::<u64>());
            }
            prop_assert!(std::fs::read(dir.path().join("image")).unwrap() == original);
        }
    }

    #[test]
    fn the_limit_refuses_only_new_blocks_and_a_discard_makes_room() {
        let dir = tempfile::tempdir().unwrap();
        let mut disk = open(&blank(dir.path(), &[0; SECTORS * 512]), 2 * BLOCK);
        let write = |disk: &mut Overlay, block: u64| {
            disk.write(block * BLOCK, &[[1; 512].as_mut_slice().into()]).is_ok()
        };
        assert_eq!([0, 1, 2, 1].map(|block| write(&mut disk, block)), [true, true, false, true]);
        disk.discard(0, BLOCK).unwrap();
        assert!(write(&mut disk, 2));
    }
}
