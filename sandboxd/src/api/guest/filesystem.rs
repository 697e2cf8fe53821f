//! E2B's `filesystem.Filesystem` service.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::response::Response;
use guest_kernel::files::{Entry, FileOp};
use guest_kernel::wire::{Reply, Request};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Guest;
use super::channel::{Channel, Frame, out_of_turn};
use super::connect::Call;
use crate::api::exchange::timestamp;
use crate::daemon::{Kind, Result, unsupported};
use crate::{lock, random};

/// Of one list, or of one poll for changes.
const MAX_BYTES: usize = 64 << 20;
const MAX_WATCHERS: usize = 128;
/// Changes that wait in the guest get this long to follow those that have come.
const SETTLE: Duration = Duration::from_millis(5);

/// Watches that are polled, by sandbox and id. Changes wait in the connection, and in the guest.
#[derive(Default)]
pub(in crate::api) struct Watchers(Mutex<BTreeMap<(String, String), Watcher>>);

type Watcher = Arc<tokio::sync::Mutex<(Channel, bool)>>;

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

impl Guest {
    pub(super) async fn file(&self, path: String, op: FileOp) -> Result<(Channel, Reply)> {
        let mut channel = self.channel().await?;
        channel.ask(&Request::File { user: self.user.clone(), path, op }).await.map(|reply| (channel, reply))
    }
}

pub(super) fn only_entry(reply: Reply) -> Result<Entry> {
    match reply {
        Reply::Entries(mut entries) => entries.pop().ok_or_else(out_of_turn),
        _ => Err(out_of_turn()),
    }
}

pub(super) fn name(entry: &Entry) -> &str {
    entry.path.rsplit('/').next().unwrap_or_default()
}

fn describe(entry: &Entry) -> Value {
    let bits = "rwxrwxrwx"
        .chars()
        .zip((0..9).rev())
        .map(|(letter, bit)| if entry.mode >> bit & 1 == 1 { letter } else { '-' });
    let mut described = json!({
        "name": name(entry),
        "type": if entry.is_dir() { "FILE_TYPE_DIRECTORY" } else { "FILE_TYPE_FILE" },
        "path": entry.path,
        "size": entry.size.to_string(),
        "mode": entry.mode & 0o7777,
        "permissions": std::iter::once(if entry.is_dir() { 'd' } else { '-' }).chain(bits).collect::<String>(),
        "owner": entry.owner,
        "group": entry.group,
        "modifiedTime": timestamp(entry.modified.as_millis().try_into().unwrap_or(0)),
        "metadata": entry.metadata.iter().cloned().collect::<BTreeMap<_, _>>(),
    });
    if let Some(target) = &entry.link_target {
        (described["symlinkTarget"], described["isSymlink"]) = (json!(target), json!(true));
    }
    described
}

fn change(frame: Frame, include_entry: bool) -> Result<Value> {
    let Frame::Reply(Reply::Changed { name, change, entry }) = frame else { return Err(out_of_turn()) };
    let mut event = json!({ "name": name, "type": format!("EVENT_TYPE_{change:?}").to_ascii_uppercase() });
    entry.iter().filter(|_| include_entry).for_each(|entry| event["entry"] = describe(entry));
    Ok(event)
}

pub(super) async fn answer(method: &str, mut call: Call) -> Result<Response> {
    let (message, guest): (Message, _) = (call.message().await?, call.guest.clone());
    if method != "WatchDir" {
        let outcome = unary(method, &guest, message).await;
        return call.finish(outcome);
    }
    match guest.file(message.path, FileOp::Watch { recursive: message.recursive }).await {
        Ok((channel, _)) => {
            Ok(call.stream(channel, [json!({ "start": {} }), json!({ "keepalive": {} })], move |frame| {
                Ok((json!({ "filesystem": change(frame, message.include_entry)? }), false))
            }))
        }
        Err(refusal) => call.finish(Err(refusal)),
    }
}

async fn unary(method: &str, guest: &Guest, message: Message) -> Result<Value> {
    let (watchers, key) = (&guest.api.watchers.0, (guest.record.id.clone(), message.watcher_id));
    let no_watcher =
        || Kind::NotFound.because("the watcher was not found; a watch ends when its sandbox is suspended");
    let op = match method {
        "Stat" => FileOp::Stat,
        "MakeDir" => FileOp::MakeDir,
        "Move" => FileOp::Move { to: message.destination },
        "Remove" => return guest.file(message.path, FileOp::Remove).await.map(|_| json!({})),
        "ListDir" => {
            return list(guest.file(message.path, FileOp::List { depth: message.depth }).await?).await;
        }
        "CreateWatcher" => {
            let (channel, _) =
                guest.file(message.path, FileOp::Watch { recursive: message.recursive }).await?;
            let (mut watchers, id) = (lock(watchers), random::id());
            watchers.retain(|(sandbox, _), _| {
                guest.api.daemon.sandboxes.get(sandbox).is_some_and(|record| record.in_memory())
            });
            let held = watchers.keys().filter(|(sandbox, _)| *sandbox == key.0).count();
            Kind::Quota
                .unless(held < MAX_WATCHERS, || format!("a sandbox has at most {MAX_WATCHERS} watchers"))?;
            watchers.insert((key.0, id.clone()), Arc::new((channel, message.include_entry).into()));
            return Ok(json!({ "watcherId": id }));
        }
        "GetWatcherEvents" => {
            let watcher = lock(watchers).get(&key).cloned().ok_or_else(no_watcher)?;
            return poll(&watcher).await.inspect_err(|_| drop(lock(watchers).remove(&key)));
        }
        "RemoveWatcher" => return lock(watchers).remove(&key).map(|_| json!({})).ok_or_else(no_watcher),
        _ => return Err(unsupported(&format!("filesystem.Filesystem/{method}"))),
    };
    Ok(json!({ "entry": describe(&only_entry(guest.file(message.path, op).await?.1)?) }))
}

async fn list((mut channel, mut reply): (Channel, Reply)) -> Result<Value> {
    let (mut all, mut size) = (Vec::new(), 0);
    while let Reply::Entries(entries) = reply {
        for entry in entries.iter().map(describe) {
            size += entry.to_string().len();
            Kind::Quota.unless(size <= MAX_BYTES, || "the list is over 64 MiB; ask for less depth".into())?;
            all.push(entry);
        }
        reply = channel.reply().await?;
    }
    Ok(json!({ "entries": all }))
}

async fn poll(watcher: &Watcher) -> Result<Value> {
    let ((channel, include_entry), mut events, mut size) = (&mut *watcher.lock().await, Vec::new(), 0);
    let give_up = tokio::time::Instant::now() + SETTLE * 100;
    while size < MAX_BYTES && tokio::time::Instant::now() < give_up {
        match tokio::time::timeout(SETTLE, channel.next()).await {
            Ok(Ok(frame)) => events.push(change(frame, *include_entry)?),
            // The next poll meets the end again.
            Ok(Err(refusal)) if events.is_empty() => return Err(refusal),
            _ => break,
        }
        size += events.last().map_or(0, |event| event.to_string().len());
    }
    Ok(json!({ "events": events }))
}
