//! Merges layers of a stack into one.

use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::layer::{CHUNK, LayerWriter};
use crate::{Space, Stack, to_usize};

/// Memory's bottom layer stores gaps up to this long as data, as each extent costs a mapping.
const SHORT_GAP: u64 = 128 << 10;

/// A merge for space must free at least this much more than it copies.
const MIN_GAIN: u64 = 8 << 20;

/// The lowest layer of the merge that frees the most space beyond what it copies, if there is such a merge.
/// That merge ends below the top layer.
///
/// So a stack takes at most about twice what it shows, and all merges together copy no more than was written.
pub(crate) fn first_wasteful_layer(stack: &Stack, visible: &[u64]) -> Option<usize> {
    let mut copied = 0;
    let mut freed = 0;
    let mut best = None;
    let mut best_gain = MIN_GAIN;
    for (level, layer) in stack.layers().iter().enumerate().rev().skip(1) {
        copied += visible[level];
        freed += layer.data_length - visible[level];
        let gain = freed.saturating_sub(copied);
        if gain > best_gain {
            best = Some(level);
            best_gain = gain;
        }
    }
    best
}

/// The lowest layer of a merge that shortens a stack of three layers or more.
///
/// It leaves the bottom layers that each hold over a third as much as all those on top of them. So a byte is copied
/// again only into a layer four times as large, and a guest's small steps do not cost a copy of all that it holds.
pub(crate) fn first_small_layer(visible: &[u64]) -> usize {
    let is_small = |&level: &usize| 3 * visible[level] <= visible[level + 1..].iter().sum::<u64>();
    let below_top = visible.len() - 2;
    // The bottom layer is usually a template's, and worth sharing.
    (1..below_top).find(is_small).unwrap_or(below_top)
}

/// For each layer, the data that no later layer covers, which is what a merge copies.
pub(crate) fn visible_bytes(stack: &Stack) -> Vec<u64> {
    let mut visible = vec![0; stack.layers().len()];
    for piece in stack.pieces(0..u64::MAX).filter(|piece| piece.data.is_some()) {
        let (layer, _) = piece.extent;
        visible[layer] += piece.range.end - piece.range.start;
    }
    visible
}

/// Writes what shows of the layers at `levels` into a new layer at `path`.
pub(crate) fn write_merged(
    stack: &Stack,
    space: Space,
    levels: &Range<usize>,
    path: &Path,
    reserve: u64,
) -> io::Result<LayerWriter> {
    // Memory under the bottom layer reads as zeros, so that layer need not record zeros.
    let on_zeros = space == Space::Memory && levels.start == 0;
    let mut merged = LayerWriter::create(path, reserve)?;
    let mut buffer = vec![0; CHUNK];
    for piece in stack.pieces(0..u64::MAX) {
        let (layer, _) = piece.extent;
        if !levels.contains(&layer) {
            continue;
        }
        let Some((file, file_offset)) = piece.data else {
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
            file.read_exact_at(chunk, file_offset + (offset - piece.range.start))?;
            merged.data(offset, chunk)?;
        }
    }
    Ok(merged)
}
