//! The stored history of each sandbox: its changes of state, its commands and cells, and the gateway's decisions.
//!
//! Whoever adds an entry only puts it in a bounded `queue`. One task writes the queue to the `store` in batches, and
//! a read writes the queue first, so that a caller always finds what it has just done.

mod queue;
mod runs;
mod states;
mod store;
#[cfg(test)]
mod tests;
mod wording;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use egressd::AuditRecord;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::{sleep, timeout};

use self::queue::{Pending, Queue};
pub(crate) use self::runs::{Ending, RunRecorder};
use self::store::Store;
pub(crate) use self::store::{EndedQuery, Selection};
pub(crate) use self::wording::describe_cause;
use super::clock::now;
use super::lifecycle::{Event, Listener, SandboxRecord};
use super::metrics::CommandTimes;
use super::refusal::{Kind, Result};
use super::tasks::blocking;
use crate::lock;
use crate::schema::history::{Details, Ended, Entry, Page};
use crate::schema::network::AuditEntry;

/// How long an entry waits for others to be written with. A crash of the daemon loses the entries that wait.
const BATCH_DELAY: Duration = Duration::from_millis(250);
/// The least time between two batches.
const BATCH_PAUSE: Duration = Duration::from_millis(20);
const RETRY_DELAY: Duration = Duration::from_secs(5);
const EXPIRY_INTERVAL: Duration = Duration::from_secs(3600);
/// The requests of one tenant that may wait for new entries at once.
const MAX_FOLLOWERS: usize = 256;

/// The operator's choices.
#[derive(Clone, Copy)]
pub(crate) struct JournalSettings {
    /// Whether the text of commands and cells is stored.
    pub keeps_text: bool,
    pub max_age: Duration,
    pub max_bytes: u64,
}

pub(crate) struct Journal {
    keeps_text: bool,
    pub(super) command_times: CommandTimes,
    queue: Mutex<Queue>,
    /// Its lock is fair, and no thread waits for it.
    writer: Arc<tokio::sync::Mutex<Writer>>,
    has_entries: Notify,
    /// A sandbox's end is written with no delay, as no later entry could make up for its loss.
    has_end: Notify,
    /// Changes with each batch that is written.
    written: watch::Sender<()>,
    /// By tenant.
    readers: Mutex<BTreeMap<String, Readers>>,
}

#[derive(Clone)]
struct Readers {
    /// One read at a time, so that a tenant's many reads delay neither the writes nor another tenant's reads.
    turn: Arc<Semaphore>,
    followers: Arc<Semaphore>,
}

struct Writer {
    dir: PathBuf,
    settings: JournalSettings,
    /// `None` until the file could be opened. The daemon serves without it.
    store: Option<Store>,
    /// The batch that could not be written yet. Meanwhile the queue fills up to its limits.
    unwritten: Vec<Pending>,
    is_failing: bool,
}

impl Writer {
    fn store(&mut self) -> Result<&mut Store> {
        let store = match self.store.take() {
            Some(store) => store,
            None => Store::open(&self.dir, self.settings.max_bytes)?,
        };
        Ok(self.store.insert(store))
    }

    fn write_unwritten(&mut self) -> Result<()> {
        let batch = std::mem::take(&mut self.unwritten);
        let written = self.store().and_then(|store| store.append(&batch));
        if let Err(error) = &written {
            if !self.is_failing {
                tracing::warn!(%error, "cannot write the history; will try again");
            }
            self.unwritten = batch;
        }
        self.is_failing = written.is_err();
        written
    }
}

/// Tells a request that waits for entries when there may be new ones.
pub(crate) struct Follower {
    written: watch::Receiver<()>,
    _permit: OwnedSemaphorePermit,
}

impl Follower {
    pub(crate) async fn wait(&mut self) {
        // The sender lasts as long as the daemon.
        let _ = self.written.changed().await;
        sleep(BATCH_PAUSE).await;
    }
}

/// Writing.
impl Journal {
    /// Opens the history in the data directory `dir`. It blocks, and needs the context of a tokio runtime.
    pub(crate) fn start(dir: &Path, settings: JournalSettings) -> Arc<Self> {
        let mut writer =
            Writer { dir: dir.into(), settings, store: None, unwritten: Vec::new(), is_failing: false };
        if let Err(error) = writer.store() {
            tracing::warn!(%error, "cannot open the history; will try again");
        }
        let journal = Arc::new(Self {
            keeps_text: settings.keeps_text,
            command_times: CommandTimes::new(),
            queue: Mutex::default(),
            writer: Arc::new(tokio::sync::Mutex::new(writer)),
            has_entries: Notify::new(),
            has_end: Notify::new(),
            written: watch::Sender::new(()),
            readers: Mutex::default(),
        });
        tokio::spawn(Arc::clone(&journal).write_forever());
        tokio::spawn(Arc::clone(&journal).expire_forever(settings.max_age));
        journal
    }

    async fn write_forever(self: Arc<Self>) {
        loop {
            self.has_entries.notified().await;
            let _ = timeout(BATCH_DELAY, self.has_end.notified()).await;
            while self.flush().await.is_err() {
                sleep(RETRY_DELAY).await;
            }
            sleep(BATCH_PAUSE).await;
        }
    }

    async fn expire_forever(self: Arc<Self>, max_age: Duration) {
        let max_age = i64::try_from(max_age.as_millis()).unwrap_or(i64::MAX);
        loop {
            let expire = move |_: &Self, writer: &mut Writer| writer.store()?.expire(now() - max_age);
            if let Err(error) = self.with_writer(expire).await {
                tracing::warn!(%error, "cannot remove the history's old entries");
            }
            sleep(EXPIRY_INTERVAL).await;
        }
    }

    async fn with_writer<T: Send + 'static>(
        self: &Arc<Self>,
        call: impl FnOnce(&Self, &mut Writer) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let mut writer = Arc::clone(&self.writer).lock_owned().await;
        let journal = Arc::clone(self);
        blocking(move || call(&journal, &mut writer)).await
    }

    /// Writes all that waits. A failure has been logged.
    pub(super) async fn flush(self: &Arc<Self>) -> Result<()> {
        self.with_writer(Self::write_queue).await
    }

    fn write_queue(&self, writer: &mut Writer) -> Result<()> {
        let is_retry = !writer.unwritten.is_empty();
        if is_retry {
            writer.write_unwritten()?;
        }
        writer.unwritten = lock(&self.queue).take();
        if !writer.unwritten.is_empty() {
            writer.write_unwritten()?;
        } else if !is_retry {
            return Ok(());
        }
        self.written.send_replace(());
        Ok(())
    }

    fn add(&self, entry: Pending) {
        self.command_times.observe(&entry.details);
        lock(&self.queue).push(entry);
        self.has_entries.notify_one();
    }

    pub(super) fn add_snapshot(&self, sandbox: &SandboxRecord, snapshot: &str) {
        self.add(states::entry_of_snapshot(sandbox, snapshot));
    }

    pub(crate) fn add_decision(&self, record: &AuditRecord) {
        let mut queue = lock(&self.queue);
        let Some(admitted) = queue.admit_decision(&record.sandbox, Instant::now()) else { return };
        drop(queue);
        let mut decision = AuditEntry::of(record);
        if admitted.omitted > 0 {
            *decision.omitted.get_or_insert(0) += admitted.omitted;
        }
        self.add(Pending::new(&admitted.tenant, &record.sandbox, Details::Network { decision }));
    }
}

impl Listener for Journal {
    fn on_event(&self, event: &Event) {
        let record = &event.record;
        if !record.state.is_gone() {
            lock(&self.queue).enrol(&record.id, &record.tenant);
        }
        if let Some(entry) = states::entry_of(event) {
            let is_end = entry.ended.is_some() || record.state.is_lost();
            self.add(entry);
            if is_end {
                self.has_end.notify_one();
            }
        }
        if record.state.is_gone() {
            lock(&self.queue).forget(&record.id);
        }
    }
}

/// Reading. `reader` is the tenant whose turn a read takes.
impl Journal {
    fn readers_of(&self, tenant: &str) -> Readers {
        let new = || Readers {
            turn: Arc::new(Semaphore::new(1)),
            followers: Arc::new(Semaphore::new(MAX_FOLLOWERS)),
        };
        lock(&self.readers).entry(tenant.into()).or_insert_with(new).clone()
    }

    /// The answer covers all that has happened so far.
    async fn read<T: Send + 'static>(
        self: &Arc<Self>,
        reader: &str,
        query: impl FnOnce(&Store) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let _turn = self.readers_of(reader).turn.acquire_owned().await;
        self.with_writer(|journal, writer| {
            // On a full disk, what has been stored can still be read.
            let _ = journal.write_queue(writer);
            query(writer.store()?)
        })
        .await
    }

    /// Leaves out the entries that wait, so that followers do not break up the batches.
    pub(crate) async fn written_entries(
        self: &Arc<Self>,
        reader: &str,
        selection: Selection,
    ) -> Result<Page<Entry>> {
        let _turn = self.readers_of(reader).turn.acquire_owned().await;
        self.with_writer(move |_, writer| writer.store()?.entries(&selection)).await
    }

    /// Call it before the first read, so that no batch goes unnoticed.
    pub(crate) fn follow(&self, reader: &str) -> Result<Follower> {
        let Ok(permit) = self.readers_of(reader).followers.try_acquire_owned() else {
            let why =
                format!("{MAX_FOLLOWERS} calls of this tenant wait for events already; try again later");
            return Err(Kind::Busy.because(why));
        };
        Ok(Follower { written: self.written.subscribe(), _permit: permit })
    }

    pub(crate) async fn entries(self: &Arc<Self>, reader: &str, selection: Selection) -> Result<Page<Entry>> {
        self.read(reader, move |store| store.entries(&selection)).await
    }

    /// The tenant of a sandbox that has any entry.
    pub(crate) async fn tenant_of(self: &Arc<Self>, reader: &str, id: &str) -> Result<Option<String>> {
        let id = id.to_owned();
        self.read(reader, move |store| store.tenant_of(&id)).await
    }

    /// The tenant's sandbox with this id, if it has ended.
    pub(crate) async fn end_of(self: &Arc<Self>, tenant: &str, id: &str) -> Result<Option<Ended>> {
        let id = id.to_owned();
        let ended = self.read(tenant, move |store| store.end_of(&id)).await?;
        Ok(ended.filter(|ended| ended.tenant == tenant))
    }

    /// The first ended sandboxes that `query` selects and `is_wanted` accepts.
    pub(crate) async fn ended(
        self: &Arc<Self>,
        reader: &str,
        query: EndedQuery,
        is_wanted: impl Fn(&Ended) -> bool + Send + 'static,
    ) -> Result<Vec<Ended>> {
        self.read(reader, move |store| store.ended(&query, is_wanted)).await
    }
}
