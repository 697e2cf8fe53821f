//! `sandboxd detach`: stops the daemon alone, and leaves its sandboxes running for the next daemon.
//!
//! The request is a connection to a socket in the data directory. A signal would not do: it would kill a daemon of a
//! release that cannot leave its sandboxes running.

use std::fs;
use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::Failure;
use super::serve::DataDirFlag;
use crate::daemon::WORKERS;
use crate::error::Doing;
use crate::sandbox::WorkersDir;
use crate::{Error, text};

const SOCKET: &str = "detach";
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(200);

/// Returns once the daemon has ended.
pub(super) fn detach(data_dir: &DataDirFlag) -> Result<u8, Failure> {
    let dir = data_dir.path()?;
    let no_daemon = || {
        format!(
            "no daemon that can leave its sandboxes running serves from {}; SIGTERM suspends them instead",
            dir.display()
        )
    };
    if !dir.join(WORKERS).join(SOCKET).try_exists().on("read", &dir)? {
        return Err(no_daemon().into());
    }
    let workers = WorkersDir::open(&dir.join(WORKERS))?;
    let mut connection = UnixStream::connect(workers.socket_path(SOCKET)).map_err(|_| no_daemon())?;
    // A reset means that the daemon ended for another reason, before it took the request.
    connection.read(&mut [0]).map_err(|_| no_daemon())?;
    Ok(0)
}

/// The daemon's end. It takes no request if the daemon's sandboxes cannot outlive the daemon.
pub(super) struct DetachSocket {
    listening: Option<Listening>,
}

struct Listening {
    workers: Arc<WorkersDir>,
    listener: tokio::net::UnixListener,
}

impl DetachSocket {
    /// Needs the context of a tokio runtime. A failure is only logged, since the daemon can serve all the same.
    pub(super) fn open(data_dir: &Path, can_detach: bool) -> Self {
        let listening = can_detach.then(|| listen(data_dir)).transpose().unwrap_or_else(|error| {
            tracing::warn!(error = text::explain(&error), "`sandboxd detach` will not work");
            None
        });
        Self { listening }
    }

    pub(super) async fn wait_for_request(&self) -> UnixStream {
        let Some(Listening { listener, .. }) = &self.listening else { return std::future::pending().await };
        loop {
            match listener.accept().await.and_then(|(connection, _)| connection.into_std()) {
                Ok(connection) => return connection,
                // The daemon is out of descriptors, for now.
                Err(_) => tokio::time::sleep(ACCEPT_RETRY_DELAY).await,
            }
        }
    }
}

fn listen(data_dir: &Path) -> Result<Listening, Error> {
    let workers = WorkersDir::open(&data_dir.join(WORKERS))?;
    let path = workers.socket_path(SOCKET);
    let bind = || -> io::Result<_> {
        // A crash leaves the socket's file.
        let _ = fs::remove_file(&path);
        tokio::net::UnixListener::bind(&path)
    };
    let listener = bind().on("listen in", data_dir)?;
    Ok(Listening { workers, listener })
}

impl Drop for Listening {
    fn drop(&mut self) {
        let _ = fs::remove_file(self.workers.socket_path(SOCKET));
    }
}
