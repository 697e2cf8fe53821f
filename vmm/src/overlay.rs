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
use crate::ram::{length, to_usize};

const CHUNK: usize = 256 << 10;

/// The last change to a range. Ranges are whole blocks, which bounds the table that a guest can grow.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Change {
    /// The number of captures before this change.
    generation: u64,
    discarded: bool,
}

pub(crate) struct Overlay {
    base: snapshot::Disk,
    /// Sparse, with each changed block at its own offset. A read-only disk has none.
    scratch: Option<File>,
    changes: RangeMap<u64, Change>,
    generation: u64,
    /// The blocks that hold the guest's data, in the layers or the scratch file.
    allocated: RangeSet<u64>,
    /// The total size of `allocated`, which writes cannot take over `limit`.
    allocated_bytes: u64,
    limit: u64,
    /// Writes that would leave less than this free on the scratch file's disk wait.
    reserve: Option<u64>,
}

impl Overlay {
    pub(crate) fn new(base: snapshot::Disk, scratch: Option<File>, limit: u64) -> Self {
        let with_data = base.changes.pieces(0..u64::MAX).filter(|piece| piece.data.is_some());
        let allocated: RangeSet<u64> = with_data.map(|piece| piece.range).collect();
        let allocated_bytes = allocated.iter().map(length).sum();
        let changes = RangeMap::new();
        Self { base, scratch, changes, generation: 0, allocated, allocated_bytes, limit, reserve: None }
    }

    pub(crate) fn set_reserve(&mut self, bytes: u64) {
        self.reserve = Some(bytes);
    }

    fn has_room_for(&self, offset: u64, len: u64) -> bool {
        let (Some(reserve), Some(scratch)) = (self.reserve, &self.scratch) else { return true };
        let blocks = offset / BLOCK * BLOCK..(offset + len).next_multiple_of(BLOCK);
        let in_scratch = self.changes.overlapping(&blocks).filter(|(_, change)| !change.discarded);
        let rewritten: u64 =
            in_scratch.map(|(range, _)| range.end.min(blocks.end) - range.start.max(blocks.start)).sum();
        let added = length(&blocks) - rewritten;
        if added == 0 {
            return true;
        }
        // If the disk cannot be measured, the write itself will tell.
        let Ok(disk) = rustix::fs::fstatvfs(scratch) else { return true };
        disk.f_bavail.saturating_mul(disk.f_frsize) >= reserve.saturating_add(added)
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

    fn unallocated_bytes(&self, range: &Range<u64>) -> u64 {
        self.allocated.gaps(range).map(|gap| length(&gap)).sum()
    }

    /// Reads each byte from the topmost place that has it: the scratch file, a layer, or the image.
    fn read(&self, offset: u64, into: &[VolatileSlice<'_>]) -> io::Result<()> {
        let whole = offset..offset + total_len(into);
        // Fills the part of `into` for this range of the disk from a file at an offset, or with zeros.
        let fill = |range: Range<u64>, source: Option<(&File, u64)>| {
            let part = subslices(into, range.start - offset..range.end - offset)?;
            if let Some((file, file_offset)) = source {
                return devices::read_exact_at(file, file_offset, &part);
            }
            for slice in &part {
                slice.copy_from(&vec![0_u8; slice.len()]);
            }
            Ok(())
        };
        for (range, change) in self.changes.overlapping(&whole) {
            let range = range.start.max(whole.start)..range.end.min(whole.end);
            let source = if change.discarded { None } else { Some((self.scratch()?, range.start)) };
            fill(range, source)?;
        }
        let image = self.base.image.file();
        for gap in self.changes.gaps(&whole) {
            let mut position = gap.start;
            for piece in self.base.changes.pieces(gap.clone()) {
                fill(position..piece.range.start, Some((image, position)))?;
                position = piece.range.end;
                fill(piece.range, piece.data)?;
            }
            fill(position..gap.end, Some((image, position)))?;
        }
        Ok(())
    }

    fn write(&mut self, offset: u64, from: &[VolatileSlice<'_>]) -> io::Result<()> {
        let end = offset + total_len(from);
        let blocks = offset / BLOCK * BLOCK..end.next_multiple_of(BLOCK);
        let added = self.unallocated_bytes(&blocks);
        if added > 0 && self.allocated_bytes + added > self.limit {
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        // A partly written block is first copied up into the scratch file. Past the disk's end it is zeros.
        for edge in [blocks.start..offset, end..blocks.end].into_iter().filter(|edge| !edge.is_empty()) {
            let mut bytes = vec![0; to_usize(length(&edge))];
            let inside = to_usize(edge.end.min(self.base.image.size()) - edge.start);
            self.read(edge.start, &[bytes[..inside].as_mut().into()])?;
            self.scratch()?.write_all_at(&bytes, edge.start)?;
        }
        devices::write_all_at(self.scratch()?, offset, from)?;
        self.changes.insert(blocks.clone(), Change { generation: self.generation, discarded: false });
        self.allocated.insert(blocks);
        self.allocated_bytes += added;
        Ok(())
    }

    fn discard(&mut self, offset: u64, len: u64) -> io::Result<()> {
        let blocks = offset.next_multiple_of(BLOCK)..(offset + len) / BLOCK * BLOCK;
        if blocks.is_empty() {
            return Ok(());
        }
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        // Not every file system can punch holes. The range reads as zeros either way.
        let _ = rustix::fs::fallocate(self.scratch()?, punch, blocks.start, length(&blocks));
        self.changes.insert(blocks.clone(), Change { generation: self.generation, discarded: true });
        self.allocated_bytes -= length(&blocks) - self.unallocated_bytes(&blocks);
        self.allocated.remove(blocks);
        Ok(())
    }
}

/// The block device's handle on an overlay, which it shares with the code that takes snapshots.
pub(crate) struct SharedOverlay(pub(crate) Arc<Mutex<Overlay>>);

impl devices::Disk for SharedOverlay {
    fn size(&self) -> u64 {
        lock(&self.0).base.image.size()
    }

    fn is_read_only(&self) -> bool {
        lock(&self.0).scratch.is_none()
    }

    fn read_at(&mut self, offset: u64, into: &[VolatileSlice<'_>]) -> io::Result<()> {
        if total_len(into) == 0 { Ok(()) } else { lock(&self.0).read(offset, into) }
    }

    fn write_at(&mut self, offset: u64, from: &[VolatileSlice<'_>]) -> io::Result<()> {
        if total_len(from) == 0 { Ok(()) } else { lock(&self.0).write(offset, from) }
    }

    fn has_room_for(&mut self, offset: u64, len: u64) -> bool {
        len == 0 || lock(&self.0).has_room_for(offset, len)
    }

    /// The scratch file ends with the VM: only a snapshot makes it durable.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }

    fn discard(&mut self, offset: u64, len: u64) -> io::Result<()> {
        lock(&self.0).discard(offset, len)
    }
}

fn total_len(slices: &[VolatileSlice<'_>]) -> u64 {
    slices.iter().map(|slice| slice.len() as u64).sum()
}

/// The part of a scattered buffer that lies in `range`.
fn subslices<'a>(slices: &[VolatileSlice<'a>], range: Range<u64>) -> io::Result<Vec<VolatileSlice<'a>>> {
    let mut parts = Vec::new();
    let mut position = 0;
    for slice in slices {
        let end = position + slice.len() as u64;
        let part = range.start.max(position)..range.end.min(end);
        if !part.is_empty() {
            let piece = slice.subslice(to_usize(part.start - position), to_usize(length(&part)));
            parts.push(piece.map_err(io::Error::other)?);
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
        Write { sector: usize, count: usize, byte: u8 },
        Discard { sector: usize, count: usize },
        Seal { compact: bool, restore: bool },
        FailToSeal,
    }

    fn steps() -> impl Strategy<Value = Vec<Step>> {
        let step = prop_oneof![
            6 => (0..SECTORS, 1..30usize, 0..5u8)
                .prop_map(|(sector, count, byte)| Step::Write { sector, count, byte }),
            2 => (0..SECTORS, 1..40usize).prop_map(|(sector, count)| Step::Discard { sector, count }),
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
            let dir = tempfile::tempdir().unwrap();
            let original: Vec<u8> = (1..=250).cycle().take(SECTORS * 512).collect();
            let mut sealed = blank(dir.path(), &original);
            let mut model = original.clone();
            let mut disk = open(&sealed, u64::MAX);
            let mut since = 0;
            for (number, step) in (1..).zip(steps) {
                let span = |sector: usize, count: usize| sector * 512..(sector + count).min(SECTORS) * 512;
                match step {
                    Step::Write { sector, count, byte } => {
                        let part = &mut model[span(sector, count)];
                        part.fill(byte);
                        disk.write(sector as u64 * 512, &[part.into()]).unwrap();
                    }
                    Step::Discard { sector, count } => {
                        let span = span(sector, count);
                        disk.discard(span.start as u64, span.len() as u64).unwrap();
                        let whole_blocks = span.start.next_multiple_of(4096)..span.end / 4096 * 4096;
                        if !whole_blocks.is_empty() {
                            model[whole_blocks].fill(0);
                        }
                    }
                    Step::Seal { .. } | Step::FailToSeal => {
                        let path = dir.path().join(number.to_string());
                        let mut draft = Draft::new(path, sealed.clone()).unwrap().transient();
                        disk.offer_changes(since, Space::Disk(0), &mut draft).unwrap();
                        disk.begin_generation(number);
                        if let Step::Seal { compact, restore } = step {
                            if compact {
                                draft = draft.flat();
                            }
                            let snapshot = draft.publish(Vec::new(), Vec::new()).unwrap();
                            sealed = snapshot.contents().clone();
                            since = number;
                            let restored = open(&sealed, u64::MAX);
                            prop_assert!(bytes_of(&restored) == model);
                            if restore {
                                disk = restored;
                                since = 0;
                            }
                        }
                    }
                }
                prop_assert!(bytes_of(&disk) == model);
                prop_assert_eq!(disk.allocated_bytes, disk.allocated.iter().map(length).sum::<u64>());
            }
            prop_assert!(std::fs::read(dir.path().join("image")).unwrap() == original);
        }
    }

    #[test]
    fn only_writes_that_need_new_blocks_wait_for_the_reserve() {
        let dir = tempfile::tempdir().unwrap();
        let mut disk = open(&blank(dir.path(), &[0; SECTORS * 512]), u64::MAX);
        disk.write(BLOCK, &[[1; 8192].as_mut_slice().into()]).unwrap();
        disk.discard(2 * BLOCK, BLOCK).unwrap();
        disk.set_reserve(u64::MAX);
        assert_eq!([0, 1, 2].map(|block| disk.has_room_for(block * BLOCK + 512, 512)), [false, true, false]);
        disk.set_reserve(0);
        assert!(disk.has_room_for(0, 3 * BLOCK));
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
