//! Merges the top layers of a stack into one.

use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use crate::error::{At, Error};
use crate::layer::{CHUNK, LayerWriter};
use crate::{Space, Stack, to_usize};

/// In memory's bottom layer, zeros up to this long are stored, as each extent takes a mapping.
const SHORT_GAP: u64 = 128 << 10;

/// Leaves the bottom `keep` layers as they are, and writes all that the others show to `path`.
pub(crate) fn compact(stack: &Stack, space: Space, keep: usize, path: &Path) -> Result<Stack, Error> {
    let on_zeros = space == Space::Memory && keep == 0;
    let merge = || {
        let (mut merged, mut buffer) = (LayerWriter::create(path)?, vec![0; CHUNK]);
        for piece in stack.pieces(0..u64::MAX).filter(|piece| piece.extent.0 >= keep) {
            let Some((file, at)) = piece.data else {
                if !on_zeros {
                    merged.zeros(piece.range)?;
                }
                continue;
            };
            let gap = piece.range.start - merged.end();
            if on_zeros && (1..=SHORT_GAP).contains(&gap) {
                merged.data(merged.end(), &vec![0; to_usize(gap)])?;
            }
            for offset in piece.range.clone().step_by(CHUNK) {
                let chunk = &mut buffer[..to_usize(piece.range.end - offset).min(CHUNK)];
                file.read_exact_at(chunk, at + (offset - piece.range.start))?;
                merged.data(offset, chunk)?;
            }
        }
        std::io::Result::Ok(merged)
    };
    let merged = Arc::new(merge().at(path)?.finish(true)?);
    Stack::new(stack.size(), stack.layers()[..keep].iter().cloned().chain([merged]))
}
