//! Makes tools' results, which must fit a model's context.

use std::collections::VecDeque;

use rmcp::model::{CallToolResult, ContentBlock};
use serde::Serialize;

use super::call::Outcome;

/// The bytes that are kept of a long stream's start, and as many of its end.
const KEPT: usize = 32 << 10;

/// A result with both forms: `content` for a model, and `structured` for a program.
pub(super) fn result(failed: bool, content: Vec<ContentBlock>, structured: &impl Serialize) -> Outcome {
    let mut result = if failed { CallToolResult::error(content) } else { CallToolResult::success(content) };
    result.structured_content = Some(serde_json::to_value(structured)?);
    Ok(result)
}

pub(super) fn success(text: impl Into<String>, structured: &impl Serialize) -> Outcome {
    result(false, vec![ContentBlock::text(text)], structured)
}

/// A stream's bytes, without the middle if the stream is long.
#[derive(Default)]
pub(super) struct Clipped {
    start: Vec<u8>,
    end: VecDeque<u8>,
    left_out: usize,
}

impl Clipped {
    pub(super) fn add(&mut self, bytes: &[u8]) {
        let room = KEPT - self.start.len();
        let (for_start, for_end) = bytes.split_at(bytes.len().min(room));
        self.start.extend(for_start);
        self.end.extend(for_end);
        let excess = self.end.len().saturating_sub(KEPT);
        self.end.drain(..excess);
        self.left_out += excess;
    }

    pub(super) fn text(self) -> String {
        let mut bytes = self.start;
        if self.left_out > 0 {
            bytes.extend(format!("\n[{} bytes left out]\n", self.left_out).bytes());
        }
        bytes.extend(self.end);
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_stream_keeps_its_start_and_its_end() {
        let mut stream = Clipped::default();
        stream.add(b"first");
        stream.add(&[b'x'; 100_000]);
        stream.add(b"last");
        let text = stream.text();
        assert!(text.starts_with("firstx"));
        assert!(text.ends_with("xlast"));
        assert!(text.contains("[34473 bytes left out]"));
    }
}
