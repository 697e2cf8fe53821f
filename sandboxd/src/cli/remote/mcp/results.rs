//! Fits what a sandbox gave into a model's context.

use std::collections::VecDeque;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rmcp::model::{CallToolResult, ContentBlock};
use serde_json::Value;

use crate::Status;

/// Of each stream's start, and of its end.
const KEPT: usize = 32 << 10;
const MAX_IMAGES: usize = 16;
const IMAGES: [(&str, &[u8]); 3] = [("png", b"\x89PNG"), ("jpeg", b"\xff\xd8\xff"), ("gif", b"GIF8")];

pub(super) fn said(text: impl Into<String>) -> CallToolResult {
    CallToolResult::success(vec![ContentBlock::text(text)])
}

fn result(failed: bool, content: Vec<ContentBlock>) -> CallToolResult {
    if failed { CallToolResult::error(content) } else { CallToolResult::success(content) }
}

/// A stream, without its middle if it is long.
#[derive(Default)]
pub(super) struct Clipped {
    start: Vec<u8>,
    end: VecDeque<u8>,
    left_out: usize,
}

impl Clipped {
    pub(super) fn add(&mut self, bytes: &[u8]) {
        let (first, rest) = bytes.split_at(bytes.len().min(KEPT - self.start.len()));
        self.start.extend(first);
        self.end.extend(rest);
        self.left_out += self.end.drain(..self.end.len().saturating_sub(KEPT)).len();
    }

    fn text(mut self) -> String {
        if self.left_out > 0 {
            self.start.extend(format!("\n[{} bytes left out]\n", self.left_out).bytes());
        }
        self.start.extend(self.end);
        String::from_utf8_lossy(&self.start).into_owned()
    }
}

/// `ending` is the time-out, if that ended it.
pub(super) fn of_command(
    ending: Result<Status, Duration>,
    stdout: Clipped,
    stderr: Clipped,
) -> CallToolResult {
    let mut text = match ending {
        Ok(Status::OutOfMemory) => "killed: the sandbox ran out of memory".into(),
        Ok(status) => format!("exit code {}", status.code()),
        Err(limit) => format!("killed after {limit:?}"),
    };
    for (name, stream) in [("stdout", stdout.text()), ("stderr", stderr.text())] {
        if !stream.is_empty() {
            text += &format!("\n{name}:\n{stream}");
        }
    }
    result(!ending.is_ok_and(Status::success), vec![ContentBlock::text(text)])
}

/// `bytes` start at `offset`, and reach the file's end if `to_the_end`.
pub(super) fn of_file(bytes: &[u8], offset: u64, to_the_end: bool) -> CallToolResult {
    if let Some((kind, _)) =
        IMAGES.iter().find(|(_, magic)| offset == 0 && to_the_end && bytes.starts_with(magic))
    {
        return result(
            false,
            vec![ContentBlock::image(BASE64_STANDARD.encode(bytes), format!("image/{kind}"))],
        );
    }
    let part = &bytes[..bytes.len().min(4 * KEPT)];
    let (text, length) = match str::from_utf8(part) {
        Ok(text) => (text.to_owned(), part.len()),
        // Our own cut may have split a character.
        Err(error) if error.error_len().is_none() && part.len() < bytes.len() => {
            (String::from_utf8_lossy(&part[..error.valid_up_to()]).into_owned(), error.valid_up_to())
        }
        Err(_) => (format!("base64:\n{}", BASE64_STANDARD.encode(part)), part.len()),
    };
    let more = (length < bytes.len())
        .then(|| format!("[more follows, from offset {}]", offset.saturating_add(length as u64)));
    result(false, [text].into_iter().chain(more).map(ContentBlock::text).collect())
}

/// Gathers the interpreter's events.
#[derive(Default)]
pub(super) struct Cell {
    text: Clipped,
    images: Vec<ContentBlock>,
    failed: bool,
}

impl Cell {
    pub(super) fn add(&mut self, event: &Value) {
        let field = |name: &str| event[name].as_str().unwrap_or_default();
        let image = IMAGES.iter().find_map(|(kind, _)| Some((event[kind].as_str()?, kind)));
        let text = match (field("type"), image.filter(|_| self.images.len() < MAX_IMAGES)) {
            ("stdout" | "stderr", _) => field("text").to_owned(),
            ("result", Some((data, kind))) => {
                return self.images.push(ContentBlock::image(data.trim(), format!("image/{kind}")));
            }
            ("result", None) => format!("{}\n", field("text")),
            ("error", _) => {
                self.failed = true;
                format!("{}\n{}: {}\n", field("traceback"), field("name"), field("value"))
            }
            _ => return,
        };
        self.text.add(text.as_bytes());
    }

    pub(super) fn result(mut self, ending: Result<(), Duration>) -> CallToolResult {
        ending.err().inspect(|limit| self.text.add(format!("interrupted after {limit:?}").as_bytes()));
        let text = Some(self.text.text()).filter(|text| !text.is_empty());
        let text = text.or_else(|| self.images.is_empty().then(|| "done, with no output".into()));
        result(
            self.failed || ending.is_err(),
            text.into_iter().map(ContentBlock::text).chain(self.images).collect(),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_stream_keeps_its_start_and_its_end() {
        let mut stream = Clipped::default();
        [&b"first"[..], &[b'x'; 100_000], b"last"].into_iter().for_each(|bytes| stream.add(bytes));
        let text = stream.text();
        assert!(
            text.starts_with("firstx") && text.ends_with("xlast") && text.contains("[34473 bytes left out]")
        );
    }
}
