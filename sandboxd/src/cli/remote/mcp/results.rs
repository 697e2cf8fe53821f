//! Turns a sandbox's output into tool results that fit a model's context.

use std::collections::VecDeque;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rmcp::model::{CallToolResult, ContentBlock};
use serde::Deserialize;
use serde_json::Value;

use crate::Status;

/// The bytes that are kept of a long stream's start, and as many of its end.
const KEPT: usize = 32 << 10;
/// The most bytes of a file that one result holds.
const MAX_FILE_PART: usize = 128 << 10;
const MAX_IMAGES: usize = 16;

pub(super) fn text_result(text: impl Into<String>) -> CallToolResult {
    CallToolResult::success(vec![ContentBlock::text(text)])
}

fn result(failed: bool, content: Vec<ContentBlock>) -> CallToolResult {
    if failed { CallToolResult::error(content) } else { CallToolResult::success(content) }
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

    fn text(self) -> String {
        let mut bytes = self.start;
        if self.left_out > 0 {
            bytes.extend(format!("\n[{} bytes left out]\n", self.left_out).bytes());
        }
        bytes.extend(self.end);
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

#[derive(Default)]
pub(super) struct CommandOutput {
    pub stdout: Clipped,
    pub stderr: Clipped,
}

impl CommandOutput {
    pub(super) fn exited(self, status: Status) -> CallToolResult {
        let heading = match status {
            Status::OutOfMemory => "killed: the sandbox ran out of memory".into(),
            _ => format!("exit code {}", status.code()),
        };
        result(!status.success(), vec![self.under(heading)])
    }

    pub(super) fn timed_out(self, timeout: Duration) -> CallToolResult {
        CallToolResult::error(vec![self.under(format!("killed after {timeout:?}"))])
    }

    /// `heading`, and then each stream that is not empty.
    fn under(self, heading: String) -> ContentBlock {
        let mut text = heading;
        for (name, stream) in [("stdout", self.stdout.text()), ("stderr", self.stderr.text())] {
            if !stream.is_empty() {
                text += &format!("\n{name}:\n{stream}");
            }
        }
        ContentBlock::text(text)
    }
}

/// A whole file as an image; `None` if the file is not a PNG, a JPEG or a GIF.
pub(super) fn image_file(bytes: &[u8]) -> Option<CallToolResult> {
    let media_type = if bytes.starts_with(b"\x89PNG") {
        "image/png"
    } else if bytes.starts_with(b"\xff\xd8\xff") {
        "image/jpeg"
    } else if bytes.starts_with(b"GIF8") {
        "image/gif"
    } else {
        return None;
    };
    Some(CallToolResult::success(vec![ContentBlock::image(BASE64_STANDARD.encode(bytes), media_type)]))
}

/// The start of `bytes`, which were read from `offset` on, as text or else as base64.
pub(super) fn file_part(bytes: &[u8], offset: u64) -> CallToolResult {
    let mut part = &bytes[..bytes.len().min(MAX_FILE_PART)];
    // If the cut has split a character, that character goes to the next part.
    if part.len() < bytes.len()
        && let Err(error) = str::from_utf8(part)
        && error.error_len().is_none()
    {
        part = &part[..error.valid_up_to()];
    }
    let text = match str::from_utf8(part) {
        Ok(text) => text.to_owned(),
        Err(_) => format!("base64:\n{}", BASE64_STANDARD.encode(part)),
    };
    let mut content = vec![ContentBlock::text(text)];
    if part.len() < bytes.len() {
        let next_offset = offset.saturating_add(part.len() as u64);
        content.push(ContentBlock::text(format!("[more follows, from offset {next_offset}]")));
    }
    CallToolResult::success(content)
}

/// A string in an event. The cell's code can put any JSON there, and anything but a string counts as absent.
#[derive(Default, Deserialize)]
#[serde(from = "Value")]
struct Text(Option<String>);

impl From<Value> for Text {
    fn from(value: Value) -> Self {
        match value {
            Value::String(text) => Self(Some(text)),
            _ => Self(None),
        }
    }
}

impl Text {
    fn as_str(&self) -> &str {
        self.0.as_deref().unwrap_or_default()
    }
}

/// One line of the interpreter's answer.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct CellEvent {
    /// `stdout`, `stderr`, `result` or `error`. Other events are ignored.
    #[serde(rename = "type")]
    kind: Text,
    text: Text,
    // A result's images, in base64.
    png: Text,
    jpeg: Text,
    gif: Text,
    // An error's parts.
    name: Text,
    value: Text,
    traceback: Text,
}

impl CellEvent {
    fn image(&self) -> Option<ContentBlock> {
        for (media_type, data) in
            [("image/png", &self.png), ("image/jpeg", &self.jpeg), ("image/gif", &self.gif)]
        {
            if let Text(Some(data)) = data {
                return Some(ContentBlock::image(data.trim(), media_type));
            }
        }
        None
    }
}

/// The output of one run of code in the interpreter.
#[derive(Default)]
pub(super) struct Cell {
    text: Clipped,
    images: Vec<ContentBlock>,
    failed: bool,
}

impl Cell {
    pub(super) fn add(&mut self, event: CellEvent) {
        match event.kind.as_str() {
            "stdout" | "stderr" => self.print(event.text.as_str()),
            "result" => match event.image() {
                Some(image) if self.images.len() < MAX_IMAGES => self.images.push(image),
                _ => self.print(&format!("{}\n", event.text.as_str())),
            },
            "error" => {
                self.failed = true;
                let traceback = event.traceback.as_str();
                self.print(&format!("{traceback}\n{}: {}\n", event.name.as_str(), event.value.as_str()));
            }
            _ => {}
        }
    }

    fn print(&mut self, text: &str) {
        self.text.add(text.as_bytes());
    }

    pub(super) fn timed_out(mut self, timeout: Duration) -> CallToolResult {
        self.failed = true;
        self.print(&format!("interrupted after {timeout:?}"));
        self.finished()
    }

    pub(super) fn finished(self) -> CallToolResult {
        let text = self.text.text();
        let mut content = Vec::new();
        if !text.is_empty() {
            content.push(ContentBlock::text(text));
        }
        content.extend(self.images);
        if content.is_empty() {
            content.push(ContentBlock::text("done, with no output"));
        }
        result(self.failed, content)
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

    #[test]
    fn a_part_of_a_file_ends_between_characters() {
        let start = "x".repeat(MAX_FILE_PART - 1);
        let more = format!("[more follows, from offset {}]", 10 + start.len());
        let expected = CallToolResult::success(vec![ContentBlock::text(&start), ContentBlock::text(more)]);
        assert_eq!(file_part(format!("{start}é").as_bytes(), 10), expected);
    }

    #[test]
    fn a_cell_keeps_text_and_images_and_ignores_what_is_neither() {
        let mut cell = Cell::default();
        for line in [
            r#"{"type": "stdout", "text": "a"}"#,
            r#"{"type": "result", "text": "figure", "png": "AAAA\n"}"#,
            r#"{"type": "result", "text": "42", "png": {"not": "an image"}, "is_main_result": true}"#,
            r#"{"type": "end_of_execution"}"#,
        ] {
            cell.add(serde_json::from_str(line).unwrap());
        }
        let expected = vec![ContentBlock::text("a42\n"), ContentBlock::image("AAAA", "image/png")];
        assert_eq!(cell.finished(), CallToolResult::success(expected));
    }
}
