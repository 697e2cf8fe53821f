//! One call of a tool: its sandbox, its cancellation and its progress.

use std::sync::Arc;
use std::time::Duration;

use rmcp::RoleServer;
use rmcp::model::{CallToolResult, ContentBlock, ProgressNotificationParam};
use rmcp::service::RequestContext;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::agent::Agent;
use super::{Failure, Session};
use crate::schema::sandboxes::Connection;
use crate::text;

pub(super) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);
const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);
/// A progress message comes from this many of the last bytes of output.
const PROGRESS_BYTES: usize = 200;

pub(super) type Outcome = Result<CallToolResult, Failure>;

/// Why work was left unfinished.
pub(super) enum Stop {
    TimedOut,
    /// The client has cancelled the call, or the session has ended.
    Cancelled,
}

pub(super) struct Call {
    pub session: Arc<Session>,
    /// A sandbox of the session, which has just been resumed.
    pub sandbox: Connection,
    context: RequestContext<RoleServer>,
    last_line: watch::Sender<Option<String>>,
}

impl Call {
    /// Runs `tool` on the named sandbox. A failure becomes the tool's result, so that the model can read it.
    pub(super) async fn run<F: Future<Output = Outcome> + Send>(
        session: Arc<Session>,
        sandbox: Option<String>,
        context: RequestContext<RoleServer>,
        tool: impl FnOnce(Self) -> F + Send + 'static,
    ) -> CallToolResult {
        let (last_line, lines) = watch::channel(None);
        let progress = report_progress(context.clone(), lines);
        // A task is never dropped halfway, so the session learns of all that a cancelled call has made.
        let task = tokio::spawn(async move {
            let _under_way = session.admit_call()?;
            let sandbox = session.running_sandbox(sandbox.as_deref()).await?;
            if context.ct.is_cancelled() {
                return Err(cancelled());
            }
            tool(Self { session, sandbox, context, last_line }).await
        });
        let failure: Failure = tokio::select! {
            outcome = task => match outcome {
                Ok(Ok(result)) => return result,
                Ok(Err(failure)) => failure,
                Err(panic) => panic.into(),
            },
            () = progress => cancelled(),
        };
        CallToolResult::error(vec![ContentBlock::text(text::explain(&*failure))])
    }

    pub(super) async fn agent(&self) -> Result<Agent, Failure> {
        Agent::connect(&self.session.daemon, &self.sandbox.id).await
    }

    /// Drops `work` at the timeout, or when the call is cancelled.
    pub(super) async fn within<T>(
        &self,
        timeout: Duration,
        work: impl Future<Output = T>,
    ) -> Result<T, Stop> {
        tokio::select! {
            biased;
            () = self.context.ct.cancelled() => Err(Stop::Cancelled),
            () = self.session.closed() => Err(Stop::Cancelled),
            () = sleep(timeout) => Err(Stop::TimedOut),
            output = work => Ok(output),
        }
    }

    /// Like `within`, for work that waits only for the agent, and has nothing to report if it is stopped.
    pub(super) async fn with_agent<T>(
        &self,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        match self.within(DEFAULT_TIMEOUT, work).await {
            Ok(outcome) => outcome,
            Err(Stop::TimedOut) => Err(silent_agent()),
            Err(Stop::Cancelled) => Err(cancelled()),
        }
    }

    /// Makes the last line of this output the message of the next progress notification.
    pub(super) fn show(&self, output: &[u8]) {
        let end = &output[output.len().saturating_sub(PROGRESS_BYTES)..];
        // A progress bar redraws itself after a carriage return.
        let line = text::last_lines(&String::from_utf8_lossy(end).replace('\r', "\n"), 1);
        if !line.is_empty() {
            self.last_line.send_replace(Some(line));
        }
    }
}

/// Reports the seconds that have passed, if the client has asked for progress. Returns when the call is cancelled.
async fn report_progress(context: RequestContext<RoleServer>, last_line: watch::Receiver<Option<String>>) {
    let Some(token) = context.meta.get_progress_token() else { return context.ct.cancelled().await };
    let started = Instant::now();
    while context.ct.run_until_cancelled(sleep(PROGRESS_INTERVAL)).await.is_some() {
        let mut progress =
            ProgressNotificationParam::new(token.clone(), started.elapsed().as_secs_f64().floor());
        progress.message = last_line.borrow().clone();
        // A client that has lost its connection may come back while the call runs.
        let _ = context.peer.notify_progress(progress).await;
    }
}

/// Zero counts as absent.
pub(super) fn timeout_or(seconds: Option<u32>, default: Duration) -> Duration {
    match seconds {
        None | Some(0) => default,
        Some(seconds) => Duration::from_secs(seconds.into()),
    }
}

pub(super) fn cancelled() -> Failure {
    "the call was cancelled".into()
}

pub(super) fn silent_agent() -> Failure {
    "the sandbox's agent does not answer".into()
}
