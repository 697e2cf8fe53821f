//! Runs a template's own commands, with their output as progress: a build's steps, and its servers.

use std::collections::VecDeque;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::{Duration, Instant};

use super::Template;
use crate::error::Doing;
use crate::{Cache, Command, Error, Event, Sandbox, Status, text};

const READY_PATIENCE: Duration = Duration::from_secs(20 * 60);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const MAX_LINE: usize = 4096;
const QUOTED_LINES: usize = 10;

/// Returns how it ended, in words and with its last lines, unless it succeeded.
pub(super) fn run_aloud(
    cache: &Cache,
    command: Command,
    agent: UnixStream,
    limit: Duration,
) -> Result<Option<String>, Error> {
    let clock = agent.try_clone().doing("share a socket")?;
    let wait = |time: Duration| {
        clock.set_read_timeout(Some(time.max(Duration::from_nanos(1)))).doing("set a time-out")
    };
    wait(limit)?;
    let (mut process, start) = (command.spawn(agent)?, Instant::now());
    drop(process.input()?);
    let (mut partial, mut last) = ([Vec::new(), Vec::new()], VecDeque::new());
    let mut tell = |line: &mut Vec<u8>| {
        let shown =
            text::last_lines(&String::from_utf8_lossy(&std::mem::take(line)).replace('\t', "    "), 1);
        if !shown.is_empty() {
            cache.report(&shown);
            last.push_back(shown);
            last.drain(..last.len().saturating_sub(QUOTED_LINES));
        }
    };
    let ending = loop {
        wait(limit.saturating_sub(start.elapsed()))?;
        let event = process.next_event();
        if start.elapsed() >= limit {
            break Some(format!("was still running after {} minutes", limit.as_secs() / 60));
        }
        let (line, bytes) = match event? {
            Event::Exit(status) if status.success() => break None,
            Event::Exit(Status::OutOfMemory) => break Some("ran out of memory".into()),
            Event::Exit(status) => break Some(format!("exited with {}", status.code())),
            Event::Stdout(bytes) => (&mut partial[0], bytes),
            Event::Stderr(bytes) => (&mut partial[1], bytes),
            _ => continue,
        };
        for byte in bytes {
            line.push(byte);
            if matches!(byte, b'\n' | b'\r') || line.len() == MAX_LINE {
                tell(line);
            }
        }
    };
    partial.iter_mut().for_each(tell);
    Ok(ending.map(|ending: String| last.iter().fold(ending, |text, line| text + "\n  " + line)))
}

impl Template {
    /// Returns once they are ready. What they print after that is thrown away.
    pub(crate) fn start_servers(&self, sandbox: &Sandbox) -> Result<(), Error> {
        let (cache, start) = (&self.0.cache, &self.spec().start);
        if start.is_empty() {
            return self.await_ready(sandbox, || Ok(()));
        }
        cache.report("starting the template's servers");
        let agent = sandbox.agent()?;
        let cord = agent.try_clone().doing("share a socket")?;
        thread::scope(|scope| {
            let mut server = Some(
                scope.spawn(|| run_aloud(cache, Command::default().args(start), agent, 2 * READY_PATIENCE)),
            );
            let ready = self.await_ready(sandbox, || {
                match server.take_if(|it| it.is_finished()).map(|it| it.join()) {
                    Some(Ok(Ok(Some(ending)))) => Err(Error::Build(format!("the start command {ending}"))),
                    Some(Ok(Err(error))) => Err(sandbox.explain(error)),
                    _ => Ok(()),
                }
            });
            // It fails only if the command has ended.
            let _ = cord.shutdown(Shutdown::Both);
            ready
        })
    }

    fn await_ready(
        &self,
        sandbox: &Sandbox,
        mut check: impl FnMut() -> Result<(), Error>,
    ) -> Result<(), Error> {
        let (ready, start, quiet) =
            (&self.spec().ready, Instant::now(), self.0.cache.clone().on_progress(|_| {}));
        if self.spec().start.is_empty() && ready.is_empty() {
            return Ok(());
        }
        loop {
            thread::sleep(if ready.is_empty() {
                LONGEST_PAUSE
            } else {
                (start.elapsed() / 8).min(LONGEST_PAUSE)
            });
            let left = READY_PATIENCE.saturating_sub(start.elapsed()).max(Duration::from_secs(60));
            let unready = match ready[..] {
                [] => None,
                _ => run_aloud(&quiet, Command::default().args(ready), sandbox.agent()?, left)
                    .map_err(|it| sandbox.explain(it))?,
            };
            match check().map(|()| unready)? {
                None => return Ok(()),
                Some(ending) if start.elapsed() > READY_PATIENCE => {
                    return Err(Error::Build(format!("after 20 minutes, the ready command {ending}")));
                }
                Some(_) => {}
            }
        }
    }
}
