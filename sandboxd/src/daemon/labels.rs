//! The maps of text that callers attach to sandboxes and secrets.

use std::collections::BTreeMap;

use super::refusal::{Kind, Result};

const MAX_BYTES: usize = 1 << 20;

pub(super) type Labels = BTreeMap<String, String>;

/// `field` is the map's name in the request.
pub(super) fn check_labels(field: &str, labels: &Labels) -> Result<()> {
    let bytes: usize = labels.iter().map(|(key, value)| key.len() + value.len() + 1).sum();
    if bytes > MAX_BYTES {
        return Err(Kind::Invalid.because(format!("{field} may hold at most 1 MiB")));
    }
    Ok(())
}
