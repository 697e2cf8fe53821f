//! Loopback ports whose connections travel over the relay, so that the host needs no network card.

use std::io;
use std::net::{Ipv4Addr, SocketAddrV4, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, Shutdown, SocketFlags, SocketType, shutdown};

use crate::error::{During, Result};
use crate::link::Link;
use crate::wire::{Message, StreamId};

/// A loopback port on this side of the relay, and the port on the other side that its connections go to.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Forward {
    pub(crate) local_port: u16,
    pub(crate) remote_port: u16,
}

#[derive(Clone)]
struct Listener {
    socket: Arc<TcpListener>,
    remote_port: u16,
}

/// The listening sockets of forwarded ports. Dropping them stops the listening.
pub(crate) struct Forwards(Vec<Listener>);

impl Forwards {
    /// Binds the ports at once, so that a busy port is reported before the boot.
    pub(crate) fn bind(forwards: impl IntoIterator<Item = Forward>) -> Result<Self> {
        let mut listeners = Vec::new();
        for Forward { local_port, remote_port } in forwards {
            let socket = TcpListener::bind((Ipv4Addr::LOCALHOST, local_port))
                .during(format!("listen on 127.0.0.1:{local_port}"))?;
            listeners.push(Listener { socket: Arc::new(socket), remote_port });
        }
        Ok(Self(listeners))
    }

    pub(crate) fn of(socket: TcpListener, remote_port: u16) -> Self {
        Self(vec![Listener { socket: Arc::new(socket), remote_port }])
    }

    /// Accepts connections in the background, and numbers their streams from `first_id`.
    pub(crate) fn serve(&self, link: &Arc<Link>, first_id: StreamId) {
        let ids = Arc::new(AtomicU64::new(first_id));
        for listener in self.0.iter().cloned() {
            let link = link.clone();
            let ids = ids.clone();
            thread::spawn(move || accept(&listener.socket, listener.remote_port, &link, &ids));
        }
    }
}

fn accept(listener: &TcpListener, port: u16, link: &Arc<Link>, ids: &AtomicU64) {
    for socket in listener.incoming() {
        match socket {
            Ok(socket) => {
                let id = ids.fetch_add(1, Ordering::Relaxed);
                // On failure the client sees its connection close.
                let _ = link.add_connection(id, socket, Some(Message::Connect(id, port)));
            }
            // `Forwards` was dropped, which shut the listener down.
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
            // Out of descriptors, most likely, until another connection ends.
            Err(_) => thread::sleep(Duration::from_millis(50)),
        }
    }
}

/// Joins a connection that the other side has accepted to a port of this side.
pub(crate) fn connect(link: &Arc<Link>, id: StreamId, port: u16) {
    if dial(port).and_then(|socket| link.add_connection(id, socket, None)).is_err() {
        link.reject_connection(id);
    }
}

/// Does not wait, as a server with a full backlog would hold up every stream and signal.
fn dial(port: u16) -> io::Result<TcpStream> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::INET, SocketType::STREAM, flags, None)?;
    match net::connect(&socket, &SocketAddrV4::new(Ipv4Addr::LOCALHOST, port)) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket.into()),
        Err(error) => Err(error.into()),
    }
}

impl Drop for Forwards {
    fn drop(&mut self) {
        for listener in &self.0 {
            // Makes a blocked accept fail with EINVAL.
            let _ = shutdown(&listener.socket, Shutdown::Read);
        }
    }
}
