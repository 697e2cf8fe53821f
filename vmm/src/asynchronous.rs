//! Waits for a VM and its connections on a tokio runtime.
//!
//! A VM's threads are jailed, so they must not run a runtime's wakers. They write to eventfds, which the runtime watches.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net;
use std::sync::Mutex;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::Duration;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::UnixStream;

use crate::error::Doing;
use crate::{Error, Exit, Vm};

/// How soon a listener is tried again while another caller has it, as a blocking `accept` does for its whole wait.
const BUSY_LISTENER_INTERVAL: Duration = Duration::from_millis(10);

type Listener = Mutex<Receiver<net::UnixStream>>;

/// These methods need the feature `tokio`, and a runtime with I/O and time enabled. Each is safe to cancel, and holds
/// no thread while it waits.
impl Vm {
    /// Waits for the VM to stop.
    pub async fn wait_async(&self) -> Result<Exit, Error> {
        let notifier = watch(self.exit_notifier()?).doing("wait for the VM's end")?;
        loop {
            if let Some(exit) = self.wait_timeout(Duration::ZERO) {
                return Ok(exit);
            }
            notifier.readable().await.doing("wait for the VM's end")?.clear_ready();
        }
    }

    /// Like [`connect`](Self::connect), for a tokio stream.
    pub async fn connect_async(&self, port: u32) -> Result<UnixStream, Error> {
        into_async(self.connect(port)?)
    }

    /// Waits for the guest to connect to a port that was given to [`Config::listen`](crate::Config::listen), or for
    /// the VM to stop. A guest may do neither, so use `tokio::time::timeout`.
    pub async fn accept_async(&self, port: u32) -> Result<UnixStream, Error> {
        let listener = self.listener(port)?;
        let exit = tokio::select! {
            biased;
            accepted = self.next_connection(listener) => match accepted.doing("wait for the guest to connect")? {
                Some(stream) => return into_async(stream),
                None => self.wait_async().await?,
            },
            exit = self.wait_async() => exit?,
        };
        // The guest may have connected just before it stopped.
        match try_accept(listener) {
            Some(Ok(stream)) => into_async(stream),
            Some(Err(_)) | None => Err(Error::Stopped(exit)),
        }
    }

    /// `None` if the vsock device has gone, as it does when the VM stops.
    async fn next_connection(&self, listener: &Listener) -> io::Result<Option<net::UnixStream>> {
        let arrivals = match self.vsock.arrivals() {
            Err(error) if error.kind() == io::ErrorKind::NotConnected => return Ok(None),
            arrivals => watch(arrivals?)?,
        };
        loop {
            match try_accept(listener) {
                Some(Ok(stream)) => return Ok(Some(stream)),
                Some(Err(TryRecvError::Disconnected)) => return Ok(None),
                Some(Err(TryRecvError::Empty)) => arrivals.readable().await?.clear_ready(),
                None => tokio::time::sleep(BUSY_LISTENER_INTERVAL).await,
            }
        }
    }
}

/// `None` if another caller has the listener.
fn try_accept(listener: &Listener) -> Option<Result<net::UnixStream, TryRecvError>> {
    let queue = listener.try_lock().ok()?;
    Some(queue.try_recv())
}

#[allow(deprecated, reason = "it is sound for a type that owns its descriptor, and its successor is unsafe")]
fn watch<T: AsRawFd>(event: T) -> io::Result<AsyncFd<T>> {
    AsyncFd::with_interest(event, Interest::READABLE)
}

fn into_async(stream: net::UnixStream) -> Result<UnixStream, Error> {
    stream.set_nonblocking(true).doing("use a socket")?;
    UnixStream::from_std(stream).doing("use a socket")
}
