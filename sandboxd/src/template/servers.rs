//! Starts a template's servers, and waits until they are ready.

use std::net::Shutdown;
use std::thread;
use std::time::{Duration, Instant};

use super::Template;
use super::commands::{Outcome, follow_with_progress, run_with_progress};
use crate::error::Doing;
use crate::{Command, Error, Sandbox};

pub(super) const READY_TIMEOUT: Duration = Duration::from_secs(20 * 60);
/// Each run of the ready command gets this long, however little time is left.
const MIN_ATTEMPT_TIMEOUT: Duration = Duration::from_secs(60);
/// Also how long a start command is given when there is no ready command.
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(2);

impl Template {
    /// Runs the start command, and returns once the ready command succeeds. Later output is discarded.
    pub(super) fn start_servers(&self, sandbox: &Sandbox, timeout: Duration) -> Result<(), Error> {
        let spec = self.spec();
        if spec.start.is_empty() && spec.ready.is_empty() {
            return Ok(());
        }
        if spec.start.is_empty() {
            return self.wait_until_ready(sandbox, timeout, || Ok(()));
        }
        let cache = self.cache();
        cache.report("starting the template's servers");
        let spawn = |agent| Command::default().args(&spec.start).spawn_server(agent);
        let agent = sandbox.agent()?;
        let connection = agent.try_clone().doing("share a socket")?;
        thread::scope(|scope| {
            let mut server = Some(scope.spawn(|| follow_with_progress(cache, spawn, agent, 2 * timeout)));
            let check_server = || {
                let Some(finished) = server.take_if(|thread| thread.is_finished()) else {
                    return Ok(());
                };
                match finished.join() {
                    Ok(Ok(Outcome::Failed(how))) => Err(Error::Build(format!("the start command {how}"))),
                    Ok(Err(error)) => Err(sandbox.explain(error)),
                    Ok(Ok(Outcome::Succeeded)) | Err(_) => Ok(()),
                }
            };
            let ready = self.wait_until_ready(sandbox, timeout, check_server);
            // This ends the thread, and leaves the command running. It fails only if the command has ended.
            let _ = connection.shutdown(Shutdown::Both);
            ready
        })
    }

    /// Repeats the ready command until it succeeds, or until `check_server` fails.
    fn wait_until_ready(
        &self,
        sandbox: &Sandbox,
        timeout: Duration,
        mut check_server: impl FnMut() -> Result<(), Error>,
    ) -> Result<(), Error> {
        let ready = &self.spec().ready;
        if ready.is_empty() {
            thread::sleep(MAX_POLL_INTERVAL);
            return check_server();
        }
        let silent_cache = self.cache().clone().on_progress(|_| {});
        let start = Instant::now();
        loop {
            thread::sleep((start.elapsed() / 8).min(MAX_POLL_INTERVAL));
            let left = timeout.saturating_sub(start.elapsed()).max(MIN_ATTEMPT_TIMEOUT);
            let command = Command::default().args(ready);
            let outcome = run_with_progress(&silent_cache, command, sandbox.agent()?, left)
                .map_err(|error| sandbox.explain(error))?;
            check_server()?;
            let Outcome::Failed(how) = outcome else {
                return Ok(());
            };
            if start.elapsed() > timeout {
                let minutes = timeout.as_secs() / 60;
                return Err(Error::Build(format!("after {minutes} minutes, the ready command {how}")));
            }
        }
    }
}
