//! Makes RAM a copy-on-write mapping of a snapshot's layers.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::ops::Range;

use devices::GuestRam;
use rangemap::{RangeMap, RangeSet};
use rustix::mm::{Advice, MapFlags, ProtFlags};
use snapshot::{Piece, Stack};

use super::{advise, length, slices, to_usize};
use crate::x86_64;

/// Mappings cost time, each can split an earlier mapping in two, and a process can have only so many.
const MAX_MAPPED_EXTENTS: usize = 250;
/// Beyond those, extents that show this much are mapped too, up to a second limit: copies of them would cost more.
const LARGE_EXTENT: u64 = 256 << 10;
const MAX_MAPPED_LARGE_EXTENTS: usize = 1000;
/// RAM that is in use is replaced in parts of this size, which bounds the buffer for their copied pieces.
const WINDOW: u64 = 32 << 20;
// A window lies in one region of RAM, and so one call replaces it.
const _: () = assert!(x86_64::HOLE.start.is_multiple_of(WINDOW));

/// The index of a layer in its stack, and of an extent in that layer.
type ExtentId = (usize, usize);

/// A range of RAM offsets that has one mapping.
pub(super) struct Segment {
    pub range: Range<u64>,
    /// What the range is mapped from. `None` means anonymous memory.
    pub extent: Option<ExtentId>,
}

/// How RAM shows a stack: the extents that show the most are mapped, and what shows of the others is copied.
pub(super) struct Layout<'a> {
    stack: &'a Stack,
    /// The extent that each range is mapped from. The rest of RAM is anonymous.
    mapped: RangeMap<u64, ExtentId>,
}

impl<'a> Layout<'a> {
    pub(super) fn of(stack: &'a Stack) -> Self {
        let mut mapped = RangeMap::new();
        // The set is ordered by layer, so a newer extent covers an older extent.
        for (layer, index) in choose_extents(stack) {
            let extent = &stack.layers()[layer].extents()[index];
            match extent.offset {
                Some(_) => mapped.insert(extent.range.clone(), (layer, index)),
                None => mapped.remove(extent.range.clone()),
            }
        }
        Self { stack, mapped }
    }

    /// The anonymous ranges that hold no data.
    pub(super) fn empty_ranges(&self) -> RangeSet<u64> {
        let mut empty: RangeSet<u64> = self.mapped.gaps(&(0..self.stack.size())).collect();
        for gap in self.mapped.gaps(&(0..self.stack.size())) {
            for piece in self.copied_pieces(gap, None) {
                empty.remove(piece.range);
            }
        }
        empty
    }

    /// How much of a segment each VM has its own copy of.
    pub(super) fn copied_bytes(&self, segment: &Segment) -> u64 {
        self.copied_pieces(segment.range.clone(), segment.extent).map(|piece| length(&piece.range)).sum()
    }

    /// Fills RAM that is still untouched and anonymous.
    pub(super) fn fill(&self, ram: &GuestRam) -> io::Result<()> {
        for Segment { range, extent } in self.segments() {
            if extent.is_some() {
                // SAFETY: nothing refers to the RAM, or runs on it, yet.
                unsafe { self.map(ram, range.clone(), extent) }?;
            }
            for piece in self.copied_pieces(range, extent) {
                // SAFETY: likewise.
                unsafe { copy_piece(ram, &piece) }?;
            }
        }
        Ok(())
    }

    /// Replaces a segment of RAM that equals the stack, and so frees its private pages. Each step leaves the content as it
    /// was, so a failure loses nothing.
    ///
    /// # Safety
    ///
    /// Neither the guest nor a device may run meanwhile.
    pub(super) unsafe fn replace(&self, ram: &GuestRam, segment: &Segment) -> io::Result<()> {
        let Segment { ref range, extent } = *segment;
        let mut start = range.start;
        while start < range.end {
            // Aligned, so that no huge page is cut in two.
            let window = start..(start + 1).next_multiple_of(WINDOW).min(range.end);
            start = window.end;
            let mut copies = Vec::new();
            for piece in self.copied_pieces(window.clone(), extent) {
                let mut bytes = vec![0; to_usize(length(&piece.range))];
                self.stack.read_at(piece.range.start, &mut bytes)?;
                copies.push((piece.range, bytes));
            }
            // SAFETY: the caller ensures that nothing uses the RAM.
            unsafe { self.map(ram, window, extent) }?;
            for (range, bytes) in copies {
                for (offset, slice) in slices(ram, range.clone()) {
                    slice.copy_from(&bytes[to_usize(offset - range.start)..]);
                }
            }
        }
        Ok(())
    }

    /// All of RAM.
    pub(super) fn segments(&self) -> Vec<Segment> {
        let all = 0..self.stack.size();
        let mapped =
            self.mapped.iter().map(|(range, &id)| Segment { range: range.clone(), extent: Some(id) });
        mapped.chain(self.mapped.gaps(&all).map(|range| Segment { range, extent: None })).collect()
    }

    /// The pieces in a segment that its mapping does not show.
    fn copied_pieces(&self, range: Range<u64>, extent: Option<ExtentId>) -> impl Iterator<Item = Piece<'a>> {
        self.stack.pieces(range).filter(move |piece| match extent {
            Some(extent) => piece.extent != extent,
            None => piece.data.is_some(),
        })
    }

    /// The file of an extent that has data, and where in that file the RAM offset `start` lies.
    fn locate(&self, (layer, index): ExtentId, start: u64) -> Option<(&File, u64)> {
        let layer = &self.stack.layers()[layer];
        let extent = &layer.extents()[index];
        Some((layer.file(), extent.offset? + (start - extent.range.start)))
    }

    /// # Safety
    ///
    /// Nothing may use the RAM meanwhile.
    unsafe fn map(&self, ram: &GuestRam, range: Range<u64>, extent: Option<ExtentId>) -> io::Result<()> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
        for (start, slice) in slices(ram, range.clone()) {
            let address = slice.ptr_guard_mut().as_ptr().cast();
            // SAFETY: this replaces whole pages within the guest's RAM, which the caller ensures are not in use.
            unsafe {
                match extent.and_then(|extent| self.locate(extent, start)) {
                    Some((file, offset)) => {
                        rustix::mm::mmap(address, slice.len(), access, flags, file, offset)?
                    }
                    None => rustix::mm::mmap_anonymous(address, slice.len(), access, flags)?,
                };
            }
        }
        if extent.is_none() {
            // A few copied pages must not each bring a huge page. This fails on a host that has none.
            let _ = advise(ram, range, Advice::LinuxNoHugepage);
        }
        Ok(())
    }
}

/// The extents of which the most shows.
fn choose_extents(stack: &Stack) -> BTreeSet<ExtentId> {
    let mut shown: Vec<_> = stack.layers().iter().map(|layer| vec![0; layer.extents().len()]).collect();
    for piece in stack.pieces(0..u64::MAX) {
        let (layer, index) = piece.extent;
        shown[layer][index] += length(&piece.range);
    }
    let mut ranked = Vec::new();
    for (layer, extents) in shown.iter().enumerate() {
        let visible = extents.iter().enumerate().filter(|(_, bytes)| **bytes > 0);
        ranked.extend(visible.map(|(index, &bytes)| (Reverse(bytes), (layer, index))));
    }
    let large = ranked.iter().filter(|(Reverse(bytes), _)| *bytes >= LARGE_EXTENT).count();
    let count = large.clamp(MAX_MAPPED_EXTENTS, MAX_MAPPED_LARGE_EXTENTS);
    if ranked.len() > count {
        ranked.select_nth_unstable(count);
        ranked.truncate(count);
    }
    ranked.into_iter().map(|(_, id)| id).collect()
}

/// # Safety
///
/// Nothing may use the RAM meanwhile.
unsafe fn copy_piece(ram: &GuestRam, piece: &Piece<'_>) -> io::Result<()> {
    for (start, slice) in slices(ram, piece.range.clone()) {
        match piece.data {
            Some((file, offset)) => {
                devices::read_exact_at(file, offset + (start - piece.range.start), &[slice])?
            }
            // SAFETY: the slice lies within the guest's RAM, which the caller ensures is not in use.
            None => unsafe { slice.ptr_guard_mut().as_ptr().write_bytes(0, slice.len()) },
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use snapshot::{BLOCK, Contents, Draft, Sink, Space};
    use vm_memory::{Bytes, GuestAddress};

    use super::*;

    const PAGES: u64 = 2048;

    /// For each layer, runs of (pages to skip, pages to change, their byte). They are too many to map them all.
    fn layers() -> impl Strategy<Value = Vec<Vec<(u64, u64, u8)>>> {
        let length = prop_oneof![30 => 1..3_u64, 1 => 1..300_u64];
        prop::collection::vec(prop::collection::vec((0..3_u64, length, 0..4_u8), 0..400), 1..5)
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 24, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
        })]
        #[test]
        fn ram_shows_its_stack_whether_it_was_filled_or_replaced(layers in layers()) {
            let dir = tempfile::tempdir().unwrap();
            let size = to_usize(PAGES * BLOCK);
            // Two regions, as on either side of the hole.
            let regions = [(GuestAddress(0), size / 2), (GuestAddress(PAGES * BLOCK / 2), size / 2)];
            let replaced = GuestRam::from_ranges(&regions).unwrap();
            let mut contents = Contents::blank(PAGES * BLOCK, Vec::new());
            let mut expected = vec![0; size];
            for runs in layers {
                let mut draft = Draft::new(dir.path().join("fork"), contents).unwrap().transient();
                let mut end = 0;
                for (gap, count, byte) in runs {
                    let start = (end + gap * BLOCK).min(PAGES * BLOCK);
                    end = (start + count * BLOCK).min(PAGES * BLOCK);
                    let bytes = &mut expected[to_usize(start)..to_usize(end)];
                    bytes.fill(byte);
                    draft.data(Space::Memory, start, bytes).unwrap();
                }
                contents = draft.publish(Vec::new(), Vec::new()).unwrap().contents().clone();

                let layout = Layout::of(&contents.memory);
                let filled = GuestRam::from_ranges(&regions).unwrap();
                layout.fill(&filled).unwrap();
                for segment in layout.segments() {
                    // SAFETY: there is no guest.
                    unsafe { layout.replace(&replaced, &segment) }.unwrap();
                }
                for ram in [&filled, &replaced] {
                    let mut found = vec![0; size];
                    ram.read_slice(&mut found, GuestAddress(0)).unwrap();
                    prop_assert!(found == expected);
                }
                for range in layout.empty_ranges() {
                    prop_assert!(expected[to_usize(range.start)..to_usize(range.end)].iter().all(|&byte| byte == 0));
                }
            }
        }
    }
}
