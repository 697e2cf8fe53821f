//! Acts for each sandbox when its time runs out, a checkpoint is due or its VM dies. Nothing is polled.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;

use super::record::Live;
use super::refusal::Result;
use super::store::Survive;
use super::{Daemon, SandboxRecord, State, now};
use crate::{lock, text};

const RETRY: Duration = Duration::from_secs(30);
/// A timer does not follow the wall clock when that is set, so a long wait is taken in steps.
const LONGEST_WAIT_MS: i64 = 3_600_000;

fn next_checkpoint(record: &SandboxRecord, live: &Live) -> Option<i64> {
    let seconds = record.checkpoint_seconds.filter(|_| record.state == State::Running)?;
    Some(live.last_checkpoint.load(Ordering::Relaxed) + i64::from(seconds) * 1000)
}

async fn death_of(live: &Live) {
    let bell = live.vm().and_then(|vm| vm.exit_notifier().and_then(UnixStream::from_std).ok());
    match bell {
        Some(mut bell) => drop(bell.read_u8().await),
        None => std::future::pending().await,
    }
}

impl Daemon {
    pub(super) fn supervise(&self, id: &str, live: Arc<Live>) {
        lock(&self.live).insert(id.into(), Arc::clone(&live));
        let (Some(daemon), id) = (self.myself.upgrade(), id.to_owned()) else { return };
        self.runtime.spawn(async move {
            while let Some(record) = daemon.sandboxes.get(&id).filter(|_| daemon.is_looking_after(&live)) {
                let deadlines = [record.in_memory().then_some(record.ends), record.expires(), next_checkpoint(&record, &live)];
                let wait = deadlines.into_iter().flatten().min().map(|time| (time - now()).clamp(0, LONGEST_WAIT_MS));
                tokio::select! {
                    () = live.changed.notified() => continue,
                    () = death_of(&live) => {}
                    () = tokio::time::sleep(Duration::from_millis(wait.unwrap_or(0).unsigned_abs())), if wait.is_some() => {}
                }
                let subject = Arc::clone(&live);
                if let Err(error) = daemon.blocking(move |daemon| daemon.attend(&record.id, &subject).map(|()| daemon.touch(&record.id))).await {
                    tracing::warn!(sandbox = id, %error, "will try again");
                    tokio::time::sleep(RETRY).await;
                }
            }
        });
    }

    fn is_looking_after(&self, live: &Live) -> bool {
        !self.stopping.load(Ordering::SeqCst) && !live.is_retired()
    }

    fn attend(&self, id: &str, live: &Live) -> Result<()> {
        let _alone = lock(&live.operation);
        let Some(record) = self.sandboxes.get(id).filter(|_| self.is_looking_after(live)) else {
            return Ok(());
        };
        let due = |time: Option<i64>| time.is_some_and(|time| time <= now());
        if let Some(end) = live.vm().and_then(|vm| vm.ended()) {
            let why = text::explain(&end);
            tracing::warn!(sandbox = id, why, "its VM has ended");
            self.sandboxes.update(id, Survive::DaemonCrash, |record| record.lose_vm(why))?;
            live.replace_vm(None);
            Ok(())
        } else if record.in_memory() && due(Some(record.ends)) {
            if record.auto_pause {
                self.suspend_locked(&record, live, None)
            } else {
                self.kill_locked(&record, live, false)
            }
        } else if due(record.expires()) {
            self.kill_locked(&record, live, false)
        } else if due(next_checkpoint(&record, live)) {
            // Its time-out must not wait for a retry.
            self.checkpoint_locked(&record, live)
                .unwrap_or_else(|error| tracing::warn!(sandbox = id, %error, "no checkpoint"));
            Ok(())
        } else {
            Ok(())
        }
    }
}
