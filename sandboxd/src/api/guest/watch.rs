//! Watches of directories. The agent keeps each watch, so it outlasts the connection that a suspend ends.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::stream::{self, StreamExt};
use guest_kernel::files::FileOp;
use guest_kernel::wire::Request;

use super::channel::{Channel, Frame, Frames};
use super::{Guest, find_for_traffic};
use crate::api::Api;
use crate::daemon::{Kind, Refusal, Result};
use crate::{lock, random};

const MAX_WATCHERS_PER_SANDBOX: usize = 128;
/// No change is waiting if none comes for this long.
const QUIET_TIME: Duration = Duration::from_millis(5);
/// How often a stream looks whether its sandbox runs again.
const RECONNECT_INTERVAL: Duration = Duration::from_millis(250);

pub(super) struct Watch {
    id: String,
    sandbox: String,
    user: Option<String>,
    path: String,
    recursive: bool,
    /// How many changes have been read. The agent sends again those that a lost connection took with it.
    received: u64,
    /// `None` after the connection was lost.
    channel: Option<Channel>,
    /// Why the agent has ended the watch.
    failure: Option<Refusal>,
}

impl Watch {
    pub(super) async fn begin(guest: &Guest, path: String, recursive: bool) -> Result<Self> {
        let mut watch = Self {
            id: random::id(),
            sandbox: guest.record.id.clone(),
            user: guest.user.clone(),
            path,
            recursive,
            received: 0,
            channel: None,
            failure: None,
        };
        watch.connect(&guest.api).await?;
        Ok(watch)
    }

    async fn connect(&mut self, api: &Api) -> Result<()> {
        let recursive = self.recursive;
        let channel = match self
            .ask(api, FileOp::KeepWatch { id: self.id.clone(), recursive, received: self.received })
            .await
        {
            // The first release's agent keeps no watch, so each connection begins anew.
            Err(refusal) if refusal.kind == Kind::Unsupported => {
                self.ask(api, FileOp::Watch { recursive }).await?
            }
            asked => asked?,
        };
        self.channel = Some(channel);
        Ok(())
    }

    async fn ask(&self, api: &Api, op: FileOp) -> Result<Channel> {
        let mut channel = Channel::open(api, &find_for_traffic(api, &self.sandbox)?).await?;
        channel
            .request(&Request::File { user: self.user.clone(), path: self.path.clone().into(), op })
            .await?;
        Ok(channel)
    }

    /// The next frame, or `None` once the connection is lost. This method is cancel safe.
    async fn read(&mut self) -> Result<Option<Frame>> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        let Some(channel) = &mut self.channel else { return Ok(None) };
        match channel.next_frame().await {
            Ok(frame) => {
                self.received += 1;
                Ok(Some(frame))
            }
            Err(refusal) if refusal.kind == Kind::Unreachable => {
                self.channel = None;
                Ok(None)
            }
            Err(refusal) => Err(self.failure.insert(refusal).clone()),
        }
    }

    /// A frame that is waiting already. A lost connection is made again, which may wake the sandbox.
    pub(super) async fn waiting_frame(&mut self, api: &Api) -> Result<Option<Frame>> {
        let Ok(read) = tokio::time::timeout(QUIET_TIME, self.read()).await else { return Ok(None) };
        if let Some(frame) = read? {
            return Ok(Some(frame));
        }
        self.connect(api).await?;
        tokio::time::timeout(QUIET_TIME, self.read()).await.unwrap_or(Ok(None))
    }

    /// Waits while the sandbox is paused, and does not wake it.
    async fn next_frame(&mut self, api: &Api) -> Result<Frame> {
        loop {
            if let Some(frame) = self.read().await? {
                return Ok(frame);
            }
            while !find_for_traffic(api, &self.sandbox)?.state.is_running() {
                tokio::time::sleep(RECONNECT_INTERVAL).await;
            }
            match self.connect(api).await {
                Err(refusal) if refusal.kind != Kind::Unreachable => return Err(refusal),
                // The pause keeps a guest that always hangs up from keeping the host busy.
                _ => tokio::time::sleep(RECONNECT_INTERVAL).await,
            }
        }
    }

    pub(super) fn into_frames(self, api: Arc<Api>) -> Frames {
        stream::unfold((self, api), async |(mut watch, api)| {
            Some((watch.next_frame(&api).await, (watch, api)))
        })
        .boxed()
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        if let Some(channel) = self.channel.take() {
            channel.say_goodbye();
        }
    }
}

/// A watch that a client polls. Between polls, changes wait in the socket and in the guest.
pub(super) struct Watcher {
    pub watch: Watch,
    pub include_entry: bool,
}

type SharedWatcher = Arc<tokio::sync::Mutex<Watcher>>;

/// Each sandbox's watchers, by their ids.
#[derive(Default)]
pub(in crate::api) struct Watchers(Mutex<BTreeMap<String, BTreeMap<String, SharedWatcher>>>);

impl Watchers {
    /// Returns the watcher's id.
    pub(super) fn add(&self, guest: &Guest, watcher: Watcher) -> Result<String> {
        let mut by_sandbox = lock(&self.0);
        let own = by_sandbox.entry(guest.record.id.clone()).or_default();
        if own.len() >= MAX_WATCHERS_PER_SANDBOX {
            return Err(
                Kind::Quota.because(format!("a sandbox has at most {MAX_WATCHERS_PER_SANDBOX} watchers"))
            );
        }
        let id = watcher.watch.id.clone();
        own.insert(id.clone(), Arc::new(watcher.into()));
        Ok(id)
    }

    pub(super) fn get(&self, guest: &Guest, id: &str) -> Result<SharedWatcher> {
        lock(&self.0).get(&guest.record.id).and_then(|own| own.get(id)).cloned().ok_or_else(|| no_watcher(id))
    }

    pub(super) fn remove(&self, guest: &Guest, id: &str) -> Result<()> {
        lock(&self.0)
            .get_mut(&guest.record.id)
            .and_then(|own| own.remove(id))
            .ok_or_else(|| no_watcher(id))?;
        Ok(())
    }

    /// Closes the connections to a VM that has ended. A watcher that is being polled finds that out by itself.
    pub(in crate::api) fn disconnect(&self, sandbox: &str) {
        for watcher in lock(&self.0).get(sandbox).into_iter().flat_map(BTreeMap::values) {
            if let Ok(mut watcher) = watcher.try_lock() {
                watcher.watch.channel = None;
            }
        }
    }

    pub(in crate::api) fn forget(&self, sandbox: &str) {
        lock(&self.0).remove(sandbox);
    }
}

fn no_watcher(id: &str) -> Refusal {
    Kind::NotFound.because(format!("watcher with id {id:.100} not found"))
}
