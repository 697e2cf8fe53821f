//! The tools that read, write, edit and list a sandbox's files.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use guest_kernel::files::{Entry, FileOp};
use guest_kernel::wire::{Reply, Request};
use rmcp::model::ContentBlock;
use rustix::fs::FileType;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Failure;
use super::agent::{Agent, Frame, out_of_turn, unexpected};
use super::call::{Call, DEFAULT_TIMEOUT, Outcome, silent_agent};
use super::replace::{MAX_EDITED_BYTES, replace};
use super::results::{result, success};
use crate::text;

/// A read stops after this many bytes, so a larger image is not returned as an image.
const MAX_IMAGE_BYTES: usize = 4 << 20;
/// The most bytes of a file, or of a listing's names, that one result holds.
const MAX_PART_BYTES: usize = 128 << 10;
const MAX_LISTED: usize = 1000;

#[derive(Deserialize, JsonSchema)]
pub(super) struct ReadFile {
    /// A relative path starts from the user's home.
    path: String,
    /// The first byte to read, for a file that is too long for one answer.
    offset: Option<u64>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct ReadResult {
    /// Null for an image, which is in the result's content.
    content: Option<String>,
    /// Whether the content is base64, for bytes that are not UTF-8.
    base64: bool,
    /// An image's media type.
    media_type: Option<&'static str>,
    /// The offset to read from next. Null at the end of the file.
    next_offset: Option<u64>,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct WriteFile {
    /// A relative path starts from the user's home. Missing directories are made.
    path: String,
    content: String,
    /// Whether the content is base64, for a file that is not text.
    base64: Option<bool>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct WriteResult {
    /// How many bytes were written.
    bytes: usize,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct EditFile {
    /// A relative path starts from the user's home.
    path: String,
    /// The exact text to replace, with enough around it to occur only once.
    old_text: String,
    /// The text to put in its place.
    new_text: String,
    /// Whether to replace every occurrence.
    replace_all: Option<bool>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct EditResult {
    /// How many occurrences were replaced.
    replacements: usize,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct ListDirectory {
    /// A relative path starts from the user's home, which is the default.
    path: Option<String>,
    /// How many levels to list: 1 by default. Symlinks are not followed.
    depth: Option<u32>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct ListResult {
    /// The directory's absolute path.
    path: String,
    /// In the order of their names, with each directory before its contents.
    entries: Vec<Listed>,
    /// Whether entries were left out.
    truncated: bool,
}

#[derive(Serialize, JsonSchema)]
#[schemars(inline)]
struct Listed {
    /// The path from the listed directory.
    name: String,
    #[serde(rename = "type")]
    kind: ListedKind,
    /// In bytes.
    size: u64,
    /// Where a symlink points.
    target: Option<String>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
enum ListedKind {
    File,
    Directory,
    Symlink,
    Other,
}

/// Starts an operation as the sandbox's user. Returns the connection that carries the rest, and the file's entry.
async fn open(call: &Call, path: &str, op: FileOp) -> Result<(Agent, Entry), Failure> {
    let mut agent = call.agent().await?;
    match agent.ask(&Request::File { user: call.sandbox.user.clone(), path: path.into(), op }).await? {
        Reply::Entries(mut entries) if entries.len() == 1 => Ok((agent, entries.remove(0))),
        other => Err(unexpected(other)),
    }
}

/// Stops at the file's end, or once it has more than `limit` bytes.
async fn read(call: &Call, path: &str, offset: u64, limit: usize) -> Result<(Entry, Vec<u8>), Failure> {
    let (mut agent, entry) = open(call, path, FileOp::Read { offset }).await?;
    let mut bytes = Vec::new();
    while bytes.len() <= limit {
        match agent.next_frame().await? {
            Frame::Stdout(chunk) if chunk.is_empty() => break,
            Frame::Stdout(chunk) => bytes.extend(chunk),
            Frame::Stderr(_) => return Err(out_of_turn()),
            Frame::Reply(reply) => return Err(unexpected(reply)),
        }
    }
    Ok((entry, bytes))
}

/// The agent changes the file only once all of `bytes` have arrived. A file that exists keeps its mode.
async fn write(
    call: &Call,
    path: &str,
    owner: Option<String>,
    metadata: Vec<(String, String)>,
    bytes: &[u8],
) -> Result<(), Failure> {
    let mut agent = call.agent().await?;
    let op = FileOp::Write { mode: None, metadata };
    match agent.ask(&Request::File { user: owner, path: path.into(), op }).await? {
        Reply::Done => {}
        other => return Err(unexpected(other)),
    }
    // An agent that hangs up has first sent a reply that says why.
    let _ = agent.send_input(bytes).await;
    match agent.reply().await? {
        Reply::Entries(_) => Ok(()),
        other => Err(unexpected(other)),
    }
}

pub(super) async fn read_file(call: Call, arguments: ReadFile) -> Outcome {
    let offset = arguments.offset.unwrap_or(0);
    let (_, bytes) = call.with_agent(read(&call, &arguments.path, offset, MAX_IMAGE_BYTES)).await?;
    let is_whole_file = offset == 0 && bytes.len() <= MAX_IMAGE_BYTES;
    if is_whole_file && let Some(media_type) = image_type(&bytes) {
        let image = ContentBlock::image(BASE64_STANDARD.encode(bytes), media_type);
        let read =
            ReadResult { content: None, base64: false, media_type: Some(media_type), next_offset: None };
        return result(false, vec![image], &read);
    }
    file_part(&bytes, offset)
}

fn image_type(bytes: &[u8]) -> Option<&'static str> {
    match bytes {
        [0x89, b'P', b'N', b'G', ..] => Some("image/png"),
        [0xff, 0xd8, 0xff, ..] => Some("image/jpeg"),
        [b'G', b'I', b'F', b'8', ..] => Some("image/gif"),
        _ => None,
    }
}

/// The start of `bytes`, which were read from `offset` on, as text or else as base64.
fn file_part(bytes: &[u8], offset: u64) -> Outcome {
    let mut part = &bytes[..bytes.len().min(MAX_PART_BYTES)];
    // If the cut has split a character, that character goes to the next part.
    if part.len() < bytes.len()
        && let Err(error) = str::from_utf8(part)
        && error.error_len().is_none()
    {
        part = &part[..error.valid_up_to()];
    }
    let (text, base64) = match str::from_utf8(part) {
        Ok(text) => (text.to_owned(), false),
        Err(_) => (BASE64_STANDARD.encode(part), true),
    };
    let heading = if base64 { "base64:\n" } else { "" };
    let mut content = vec![ContentBlock::text(format!("{heading}{text}"))];
    let next_offset = (part.len() < bytes.len()).then(|| offset.saturating_add(part.len() as u64));
    if let Some(next_offset) = next_offset {
        content.push(ContentBlock::text(format!("[more follows, from offset {next_offset}]")));
    }
    result(false, content, &ReadResult { content: Some(text), base64, media_type: None, next_offset })
}

pub(super) async fn write_file(call: Call, arguments: WriteFile) -> Outcome {
    let bytes = if arguments.base64 == Some(true) {
        BASE64_STANDARD.decode(arguments.content.replace(char::is_whitespace, ""))?
    } else {
        arguments.content.into_bytes()
    };
    let write_alone = async {
        let _alone = call.session.editing.lock().await;
        write(&call, &arguments.path, call.sandbox.user.clone(), Vec::new(), &bytes).await
    };
    call.with_agent(write_alone).await?;
    success(format!("wrote {} bytes", bytes.len()), &WriteResult { bytes: bytes.len() })
}

pub(super) async fn edit_file(call: Call, arguments: EditFile) -> Outcome {
    let replacements = edit(&call, &arguments).await?;
    let noun = if replacements == 1 { "occurrence" } else { "occurrences" };
    success(format!("replaced {replacements} {noun}"), &EditResult { replacements })
}

async fn edit(call: &Call, arguments: &EditFile) -> Result<usize, Failure> {
    let path = &arguments.path;
    let _alone = call.with_agent(async { Ok(call.session.editing.lock().await) }).await?;
    let (entry, before) = call.with_agent(read(call, path, 0, MAX_EDITED_BYTES)).await?;
    if FileType::from_raw_mode(entry.mode) != FileType::RegularFile {
        return Err(format!("{path} is not a regular file").into());
    }
    if before.len() > MAX_EDITED_BYTES {
        return Err(format!("{path} is over the limit of 4 MiB for an edit; use run_command").into());
    }
    let text = str::from_utf8(&before).map_err(|_| format!("{path} is not UTF-8 text; use run_command"))?;
    let edited =
        replace(text, &arguments.old_text, &arguments.new_text, arguments.replace_all == Some(true))?;

    // A cancellation does not stop this, which could leave the file cut short.
    let replaced = overwrite_or_restore(call, &entry, &before, edited.text.as_bytes());
    tokio::time::timeout(DEFAULT_TIMEOUT, replaced).await.map_err(|_| silent_agent())??;
    Ok(edited.count)
}

async fn overwrite_or_restore(call: &Call, file: &Entry, before: &[u8], after: &[u8]) -> Result<(), Failure> {
    let Err(failure) = overwrite(call, file, after).await else { return Ok(()) };
    // A mounted folder can fill up after the old contents have gone, and they are known to fit.
    let is_whole = read(call, &file.path, 0, MAX_EDITED_BYTES).await.is_ok_and(|(_, now)| now == before);
    if !is_whole && overwrite(call, file, before).await.is_err() {
        return Err(format!("{}; {} may now be incomplete", text::explain(&*failure), file.path).into());
    }
    Err(failure)
}

/// Writes in the name of the file's owner, who thereby keeps it.
async fn overwrite(call: &Call, file: &Entry, bytes: &[u8]) -> Result<(), Failure> {
    let owner = format!("{}:{}", file.owner, file.group);
    write(call, &file.path, Some(owner), file.metadata.clone(), bytes).await
}

pub(super) async fn list_directory(call: Call, arguments: ListDirectory) -> Outcome {
    let path = arguments.path.unwrap_or_else(|| "~".into());
    let listing = call.with_agent(list(&call, &path, arguments.depth.unwrap_or(1).max(1))).await?;
    let mut lines: Vec<_> = listing.entries.iter().map(Listed::line).collect();
    if listing.truncated {
        lines.push("[more follows; list a directory further down, or fewer levels]".into());
    } else if lines.is_empty() {
        lines.push("the directory is empty".into());
    }
    success(lines.join("\n"), &listing)
}

async fn list(call: &Call, path: &str, depth: u32) -> Result<ListResult, Failure> {
    let (_, dir) = open(call, path, FileOp::Stat).await?;
    let mut listing =
        ListResult { path: format!("{:.4096}", dir.path), entries: Vec::new(), truncated: false };
    let mut name_bytes = 0;
    let mut agent = call.agent().await?;
    let request =
        Request::File { user: call.sandbox.user.clone(), path: path.into(), op: FileOp::List { depth } };
    let mut reply = agent.ask(&request).await?;
    while let Reply::Entries(entries) = reply {
        for entry in entries {
            let listed = Listed::new(&dir.path, entry);
            name_bytes += listed.name.len() + listed.target.as_ref().map_or(0, String::len);
            if listing.entries.len() == MAX_LISTED || name_bytes > MAX_PART_BYTES {
                return Ok(ListResult { truncated: true, ..listing });
            }
            listing.entries.push(listed);
        }
        reply = agent.reply().await?;
    }
    match reply {
        Reply::Done => Ok(listing),
        other => Err(unexpected(other)),
    }
}

impl Listed {
    fn new(dir: &str, entry: Entry) -> Self {
        let kind = match FileType::from_raw_mode(entry.mode) {
            _ if entry.link_target.is_some() => ListedKind::Symlink,
            FileType::RegularFile => ListedKind::File,
            FileType::Directory => ListedKind::Directory,
            _ => ListedKind::Other,
        };
        let name = entry.path.strip_prefix(dir).unwrap_or(&entry.path).trim_start_matches('/');
        Self { name: name.to_owned(), kind, size: entry.size, target: entry.link_target }
    }

    fn line(&self) -> String {
        let name = &self.name;
        let line = match self.kind {
            ListedKind::File => format!("{name} ({} bytes)", self.size),
            ListedKind::Directory => format!("{name}/"),
            ListedKind::Symlink => format!("{name} -> {}", self.target.as_deref().unwrap_or_default()),
            ListedKind::Other => name.clone(),
        };
        line.replace('\n', "\\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_part_of_a_file_ends_between_characters() {
        let start = "x".repeat(MAX_PART_BYTES - 1);
        let more = format!("[more follows, from offset {}]", 10 + start.len());
        let expected = vec![ContentBlock::text(&start), ContentBlock::text(more)];
        assert_eq!(file_part(format!("{start}é").as_bytes(), 10).unwrap().content, expected);
    }
}
