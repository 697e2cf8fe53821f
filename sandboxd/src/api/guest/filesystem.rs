//! E2B's `filesystem.Filesystem` service: everything about files but their contents.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::response::Response;
use guest_kernel::files::{Change, Entry, FileOp};
use guest_kernel::wire::Reply;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::Guest;
use super::channel::{Frame, unexpected_reply};
use super::connect::{Call, StreamItem};
use super::watch::{Watch, Watcher};
use crate::daemon::{Kind, Result, unsupported};
use crate::schema::timestamp;

/// The most JSON in one directory listing, or in one poll of a watcher.
const MAX_ANSWER_BYTES: usize = 64 << 20;
/// A poll ends after this long, even if changes keep coming.
const POLL_TIMEOUT: Duration = Duration::from_millis(500);

/// The request of any method. Each method reads only its own fields.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Message {
    #[serde(alias = "source")]
    path: String,
    destination: String,
    depth: u32,
    recursive: bool,
    #[serde(alias = "include_entry")]
    include_entry: bool,
    #[serde(alias = "watcher_id")]
    watcher_id: String,
}

/// The answer of any unary method.
#[derive(Serialize)]
#[serde(untagged, rename_all_fields = "camelCase")]
enum Answer {
    Empty {},
    Entry { entry: Box<EntryInfo> },
    Entries { entries: Vec<EntryInfo> },
    Watcher { watcher_id: String },
    Events { events: Vec<ChangeEvent> },
}

/// A message of `WatchDir`'s stream.
#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum WatchMessage {
    Start {},
    Keepalive {},
    Filesystem(ChangeEvent),
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct EntryInfo {
    name: String,
    #[serde(rename = "type")]
    kind: &'static str,
    path: String,
    /// Protobuf's JSON writes a 64-bit number as a string.
    size: String,
    mode: u32,
    permissions: String,
    owner: String,
    group: String,
    modified_time: String,
    metadata: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    symlink_target: Option<String>,
    /// True, or absent.
    #[serde(skip_serializing_if = "Option::is_none")]
    is_symlink: Option<bool>,
}

impl From<Entry> for EntryInfo {
    fn from(entry: Entry) -> Self {
        Self {
            name: file_name(&entry).to_owned(),
            kind: if entry.is_dir() { "FILE_TYPE_DIRECTORY" } else { "FILE_TYPE_FILE" },
            permissions: permissions(&entry),
            path: entry.path,
            size: entry.size.to_string(),
            mode: entry.mode & 0o7777,
            owner: entry.owner,
            group: entry.group,
            modified_time: timestamp(entry.modified.as_millis().try_into().unwrap_or(0)),
            metadata: entry.metadata.into_iter().collect(),
            is_symlink: entry.link_target.is_some().then_some(true),
            symlink_target: entry.link_target,
        }
    }
}

pub(super) fn file_name(entry: &Entry) -> &str {
    entry.path.rsplit('/').next().unwrap_or_default()
}

/// The mode as Go shows it, such as `drwxr-xr-x`.
fn permissions(entry: &Entry) -> String {
    if entry.link_target.is_some() {
        return "Lrwxrwxrwx".into();
    }
    let mut text = String::from(if entry.is_dir() { "d" } else { "-" });
    for (index, letter) in "rwxrwxrwx".chars().enumerate() {
        let is_set = entry.mode & (0o400 >> index) != 0;
        text.push(if is_set { letter } else { '-' });
    }
    text
}

#[derive(Serialize)]
struct ChangeEvent {
    name: String,
    #[serde(rename = "type")]
    kind: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    entry: Option<Box<EntryInfo>>,
}

impl ChangeEvent {
    fn from_frame(frame: Frame, include_entry: bool) -> Result<Self> {
        let Frame::Reply(Reply::Changed { name, change, entry }) = frame else {
            return Err(unexpected_reply());
        };
        let kind = match change {
            Change::Create => "EVENT_TYPE_CREATE",
            Change::Write => "EVENT_TYPE_WRITE",
            Change::Remove => "EVENT_TYPE_REMOVE",
            Change::Rename => "EVENT_TYPE_RENAME",
            Change::Chmod => "EVENT_TYPE_CHMOD",
        };
        let entry = match entry {
            Some(entry) if include_entry => Some(Box::new(entry.into())),
            _ => None,
        };
        Ok(Self { name, kind, entry })
    }
}

pub(super) async fn answer(method: &str, mut call: Call) -> Result<Response> {
    let message: Message = call.message().await?;
    if method == "WatchDir" {
        return watch_dir(call, message).await;
    }
    let outcome = unary(method, &call.guest, message).await;
    call.respond(outcome)
}

async fn unary(method: &str, guest: &Guest, message: Message) -> Result<Answer> {
    match method {
        "Stat" => answer_with_entry(guest, message.path, FileOp::Stat).await,
        "MakeDir" => answer_with_entry(guest, message.path, FileOp::MakeDir).await,
        "Move" => answer_with_entry(guest, message.path, FileOp::Move { to: message.destination }).await,
        "Remove" => {
            guest.start_file_op(message.path, FileOp::Remove).await?;
            Ok(Answer::Empty {})
        }
        "ListDir" => list_dir(guest, message).await,
        "CreateWatcher" => create_watcher(guest, message).await,
        "GetWatcherEvents" => poll_watcher(guest, &message.watcher_id).await,
        "RemoveWatcher" => {
            guest.api.watchers.remove(guest, &message.watcher_id)?;
            Ok(Answer::Empty {})
        }
        _ => Err(unsupported(&format!("filesystem.Filesystem/{method}"))),
    }
}

async fn answer_with_entry(guest: &Guest, path: String, op: FileOp) -> Result<Answer> {
    let entry = guest.file_entry(path, op).await?;
    Ok(Answer::Entry { entry: Box::new(entry.into()) })
}

async fn list_dir(guest: &Guest, message: Message) -> Result<Answer> {
    let (mut channel, mut reply) =
        guest.start_file_op(message.path, FileOp::List { depth: message.depth }).await?;
    let mut entries = Vec::new();
    let mut size = 0;
    while let Reply::Entries(batch) = reply {
        for entry in batch {
            let entry = EntryInfo::from(entry);
            size += json_size(&entry);
            if size > MAX_ANSWER_BYTES {
                return Err(Kind::Quota.because("the list is over 64 MiB; ask for less depth"));
            }
            entries.push(entry);
        }
        reply = channel.reply().await?;
    }
    Ok(Answer::Entries { entries })
}

fn json_size(value: &impl Serialize) -> usize {
    serde_json::to_vec(value).unwrap_or_default().len()
}

async fn watch_dir(call: Call, message: Message) -> Result<Response> {
    let watch = match Watch::begin(&call.guest, message.path, message.recursive).await {
        Ok(watch) => watch,
        Err(refusal) => return call.fail(refusal),
    };
    let frames = watch.into_frames(Arc::clone(&call.guest.api));
    let include_entry = message.include_entry;
    let translate = move |frame| {
        let event = ChangeEvent::from_frame(frame, include_entry)?;
        Ok(StreamItem::More(WatchMessage::Filesystem(event)))
    };
    Ok(call.respond_with_stream(frames, &WatchMessage::Start {}, &WatchMessage::Keepalive {}, translate))
}

async fn create_watcher(guest: &Guest, message: Message) -> Result<Answer> {
    let watch = Watch::begin(guest, message.path, message.recursive).await?;
    let watcher_id =
        guest.api.watchers.add(guest, Watcher { watch, include_entry: message.include_entry })?;
    Ok(Answer::Watcher { watcher_id })
}

async fn poll_watcher(guest: &Guest, watcher_id: &str) -> Result<Answer> {
    let watcher = guest.api.watchers.get(guest, watcher_id)?;
    let Watcher { watch, include_entry } = &mut *watcher.lock().await;
    let deadline = Instant::now() + POLL_TIMEOUT;
    let mut events = Vec::new();
    let mut size = 0;
    while size < MAX_ANSWER_BYTES && Instant::now() < deadline {
        let frame = match watch.waiting_frame(&guest.api).await {
            Ok(Some(frame)) => frame,
            Err(refusal) if events.is_empty() => return Err(refusal),
            // The changes so far are delivered first. The next poll fails in the same way.
            Ok(None) | Err(_) => break,
        };
        let event = ChangeEvent::from_frame(frame, *include_entry)?;
        size += json_size(&event);
        events.push(event);
    }
    Ok(Answer::Events { events })
}
