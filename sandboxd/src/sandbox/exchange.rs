//! Exchanges with a guest's agent that are the same for a sandbox of this process and for one in a daemon.

use std::io;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::time::Duration;

use guest_kernel::wire::{self, Fault, Reply};
use rustix::event::{PollFd, PollFlags, Timespec};

use super::{EXIT_GRACE, Sandbox};
use crate::error::Doing;
use crate::{AgentError, Error, lock, text};

/// The longest that a guest may neither send nor take a byte.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(600);
const CANCELLED: &str = "the call was cancelled";

/// Any error. The CLI prints it, and the library makes an [`Error`] of it.
pub(crate) type Failure = Box<dyn std::error::Error + Send + Sync>;

/// Opens a new connection to the guest's agent.
pub(crate) type Connect<'a> = &'a dyn Fn() -> Result<UnixStream, Failure>;

/// Lets another thread end an exchange, by cutting its connections.
#[derive(Default)]
pub(crate) struct Canceller(Mutex<Watched>);

#[derive(Default)]
struct Watched {
    connections: Vec<UnixStream>,
    is_cancelled: bool,
}

impl Canceller {
    pub(crate) fn cancel(&self) {
        let mut watched = lock(&self.0);
        watched.is_cancelled = true;
        for connection in watched.connections.drain(..) {
            // The guest may have hung up already.
            let _ = connection.shutdown(Shutdown::Both);
        }
    }

    fn is_cancelled(&self) -> bool {
        lock(&self.0).is_cancelled
    }

    fn watch(&self, connection: &UnixStream) -> Result<(), Failure> {
        let duplicate = connection.try_clone().doing("share a socket")?;
        let mut watched = lock(&self.0);
        if watched.is_cancelled {
            return Err(CANCELLED.into());
        }
        // A copy from the first release's agent takes a connection for each file.
        watched.connections.retain(|earlier| !has_hung_up(earlier));
        watched.connections.push(duplicate);
        Ok(())
    }
}

fn has_hung_up(connection: &UnixStream) -> bool {
    let mut polled = [PollFd::new(connection, PollFlags::empty())];
    rustix::event::poll(&mut polled, Some(&Timespec::default())).is_ok_and(|count| count > 0)
}

impl Sandbox {
    /// Runs `work`, which makes its own connections to the agent.
    pub(super) fn exchange<T>(
        &self,
        work: impl FnOnce(Connect<'_>) -> Result<T, Failure>,
    ) -> Result<T, Error> {
        let connect = || -> Result<UnixStream, Failure> { Ok(self.agent_with_timeouts()?) };
        work(&connect).map_err(|failure| self.explain_failure(failure))
    }

    /// Like [`exchange`](Self::exchange), until `canceller` ends it.
    pub(crate) fn exchange_until<T>(
        &self,
        canceller: &Canceller,
        work: impl FnOnce(Connect<'_>) -> Result<T, Failure>,
    ) -> Result<T, Error> {
        let connect = || -> Result<UnixStream, Failure> {
            let agent = self.agent_with_timeouts()?;
            canceller.watch(&agent)?;
            Ok(agent)
        };
        work(&connect).map_err(|failure| {
            // Nobody waits for the reason.
            if canceller.is_cancelled() {
                Error::Transfer(CANCELLED.into())
            } else {
                self.explain_failure(failure)
            }
        })
    }

    fn agent_with_timeouts(&self) -> Result<UnixStream, Error> {
        let agent = self.agent()?;
        set_timeouts(&agent, Some(SILENCE_TIMEOUT))?;
        Ok(agent)
    }

    /// If the guest has stopped, returns why. Otherwise returns the closest kind of error.
    fn explain_failure(&self, failure: Failure) -> Error {
        let grace = if is_cut_off(&*failure) { EXIT_GRACE } else { Duration::ZERO };
        if let Some(end) = self.worker.wait_for_exit(grace) {
            return end;
        }
        let failure = match failure.downcast::<Error>() {
            Ok(error) => return *error,
            Err(other) => other,
        };
        match failure.downcast::<AgentError>() {
            Ok(error) => Error::Agent(*error),
            Err(other) => Error::Transfer(text::explain(&*other)),
        }
    }
}

fn is_cut_off(error: &(dyn std::error::Error + 'static)) -> bool {
    let is_end = |error: &io::Error| wire::is_hang_up(error) || error.kind() == io::ErrorKind::UnexpectedEof;
    std::iter::successors(Some(error), |error| (*error).source())
        .any(|cause| cause.downcast_ref().is_some_and(is_end))
}

pub(super) fn set_timeouts(agent: &UnixStream, timeout: Option<Duration>) -> Result<(), Error> {
    agent.set_read_timeout(timeout).doing("set a timeout")?;
    agent.set_write_timeout(timeout).doing("set a timeout")
}

pub(crate) fn receive_reply(agent: &UnixStream) -> Result<Reply, Failure> {
    check_reply(wire::receive(agent).doing("hear from the sandbox")?)
}

/// Turns a refusal or a failure into an error.
pub(super) fn check_reply(reply: Reply) -> Result<Reply, Failure> {
    match reply {
        // Making a directory that already exists counts as a success.
        Reply::Refused { fault: Fault::Exists, .. } => Ok(Reply::Done),
        Reply::Refused { fault: Fault::NotFound, .. } => {
            Err(Error::NotFound(AgentError::from(reply).to_string()).into())
        }
        Reply::Refused { .. } | Reply::Failed(_) => Err(AgentError::from(reply).into()),
        _ => Ok(reply),
    }
}
