//! Loopback ports whose connections travel over the relay, so that the host needs no network card.

use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use rustix::net::{Shutdown, shutdown};

use crate::error::{During, Result};
use crate::link::Link;
use crate::wire::{FIRST_CONNECTION, Message};

/// Listening sockets, each with its inner port. Dropping them stops the listening.
pub(crate) struct Forwards(Vec<(Arc<TcpListener>, u16)>);

impl Forwards {
    /// Takes the ports at once, so that a busy one is reported before the boot.
    pub(crate) fn bind(ports: &[(u16, u16)]) -> Result<Self> {
        let bind = |&(outer, inner): &(u16, u16)| {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, outer));
            Ok((Arc::new(listener.during(format!("listen on 127.0.0.1:{outer}"))?), inner))
        };
        ports.iter().map(bind).collect::<Result<_>>().map(Self)
    }

    pub(crate) fn serve(&self, link: &Arc<Link>) {
        let ids = Arc::new(AtomicU64::new(FIRST_CONNECTION));
        for (listener, port) in self.0.iter().cloned() {
            let (link, ids) = (link.clone(), ids.clone());
            thread::spawn(move || accept(&listener, port, &link, &ids));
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
            Err(error) if error.kind() == std::io::ErrorKind::InvalidInput => return,
            // Out of descriptors, most likely, until another connection ends.
            Err(_) => thread::sleep(Duration::from_millis(50)),
        }
    }
}

impl Drop for Forwards {
    fn drop(&mut self) {
        for (listener, _) in &self.0 {
            // Makes a blocked accept fail with EINVAL.
            let _ = shutdown(listener, Shutdown::Read);
        }
    }
}
