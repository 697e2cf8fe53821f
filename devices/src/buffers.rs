//! Guest buffers as one run of bytes, wherever the driver put the descriptor boundaries.

use smallvec::SmallVec;
use vm_memory::VolatileSlice;

#[derive(Default)]
pub(crate) struct Buffers<'a> {
    /// Most chains have one piece, and a large frame takes dozens of chains.
    slices: SmallVec<[VolatileSlice<'a>; 1]>,
    len: usize,
}

impl<'a> Buffers<'a> {
    pub fn push(&mut self, slice: VolatileSlice<'a>) {
        self.len += slice.len();
        self.slices.push(slice);
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn slices(&self) -> &[VolatileSlice<'a>] {
        &self.slices
    }

    /// Up to `len` bytes from `offset` on.
    pub fn range(&self, offset: usize, len: usize) -> impl Iterator<Item = VolatileSlice<'a>> {
        range(&self.slices, offset, len)
    }

    /// Copies bytes from `offset` on to `into`, until either ends. Returns the number copied.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> usize {
        let mut done = 0;
        for slice in self.range(offset, into.len()) {
            done += slice.copy_to(&mut into[done..]);
        }
        done
    }

    /// The `N` bytes at `offset`, copied so that the guest cannot change them after they are checked.
    pub fn array<const N: usize>(&self, offset: usize) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        (self.read(offset, &mut bytes) == N).then_some(bytes)
    }

    /// Writes as much of `from` as fits from `offset` on. Returns the number of bytes written.
    pub fn write(&self, offset: usize, from: &[u8]) -> usize {
        let mut done = 0;
        for slice in self.range(offset, from.len()) {
            slice.copy_from(&from[done..]);
            done += slice.len();
        }
        done
    }
}

/// Up to `len` bytes of `slices` from `offset` on, without empty pieces.
pub(crate) fn range<'a>(
    slices: &[VolatileSlice<'a>],
    mut offset: usize,
    mut len: usize,
) -> impl Iterator<Item = VolatileSlice<'a>> {
    slices.iter().filter_map(move |slice| {
        let start = offset.min(slice.len());
        let count = len.min(slice.len() - start);
        offset -= start;
        len -= count;
        (count > 0).then(|| slice.subslice(start, count).expect("the piece was clamped to the slice"))
    })
}
