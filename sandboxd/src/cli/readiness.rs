//! Tells systemd that the daemon serves, for a unit of `Type=notify`.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::thread;
use std::time::Duration;

use sd_notify::NotifyState;

const RETRY_DELAY: Duration = Duration::from_millis(250);

/// Does nothing unless the service manager has asked to be told.
pub(super) fn notify() {
    if let Err(error) = sd_notify::notify(&[NotifyState::Ready]) {
        tracing::warn!(%error, "cannot tell the service manager that the daemon is ready");
    }
}

/// For a daemon on an emulated host, from where it cannot reach the service manager itself.
pub(super) fn notify_once_served(address: SocketAddr) {
    if std::env::var_os("NOTIFY_SOCKET").is_none() {
        return;
    }
    thread::spawn(move || {
        while ask(address).is_err() {
            thread::sleep(RETRY_DELAY);
        }
        notify();
    });
}

/// Any byte will do as an answer, as a daemon that wants TLS sends an alert.
fn ask(address: SocketAddr) -> std::io::Result<()> {
    let mut stream = TcpStream::connect(address)?;
    stream.write_all(b"GET /health HTTP/1.0\r\n\r\n")?;
    stream.read_exact(&mut [0])
}
