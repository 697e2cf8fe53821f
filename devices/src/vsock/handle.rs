//! How other threads reach the vsock device.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use vmm_sys_util::eventfd::EventFd;

use crate::signal::Signal;

pub(super) const MAX_CONNECTIONS: usize = 1024;
const MAX_LISTENERS: usize = 1024;
const LISTEN_BACKLOG: usize = 64;

/// What the device shares with its handles. Only the device owns it, so its sockets close with the device.
pub(super) struct Shared {
    /// Wakes the device thread for a new connection request.
    pub wakeup: Signal,
    endpoints: Mutex<Endpoints>,
}

#[derive(Default)]
pub(super) struct Endpoints {
    /// The host's requests that the device has not yet taken.
    pub requests: VecDeque<ConnectRequest>,
    pub listeners: BTreeMap<u32, SyncSender<UnixStream>>,
    /// Raised for each connection that a listener gets. `None` until somebody waits for that.
    pub arrivals: Option<Signal>,
    /// The number of connections and waiting requests.
    in_use: usize,
}

pub(super) struct ConnectRequest {
    pub guest_port: u32,
    pub socket: UnixStream,
}

impl Endpoints {
    /// Counts one more connection, or fails at the limit.
    pub fn reserve(&mut self) -> io::Result<()> {
        if self.in_use == MAX_CONNECTIONS {
            let message = format!("the guest already has {MAX_CONNECTIONS} vsock connections; close some");
            return Err(io::Error::new(ErrorKind::QuotaExceeded, message));
        }
        self.in_use += 1;
        Ok(())
    }

    pub fn release(&mut self) {
        self.in_use -= 1;
    }
}

impl Shared {
    pub fn new() -> io::Result<(Arc<Self>, VsockHandle)> {
        let shared = Arc::new(Self { wakeup: Signal::new()?, endpoints: Mutex::default() });
        let handle = VsockHandle(Arc::downgrade(&shared));
        Ok((shared, handle))
    }

    pub fn endpoints(&self) -> MutexGuard<'_, Endpoints> {
        self.endpoints.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Opens connections to and from the guest of a [`Vsock`](crate::Vsock). It does not keep the device
/// alive: once the device is dropped, its methods fail with [`ErrorKind::NotConnected`].
#[derive(Clone, Debug)]
pub struct VsockHandle(Weak<Shared>);

impl VsockHandle {
    /// Connects `stream` to the guest's `port` as soon as the driver is up, without blocking.
    ///
    /// The stream's peer may write at once. If the guest refuses, the peer reads end of file. Fails with
    /// [`ErrorKind::QuotaExceeded`] when 1024 connections are open or waiting.
    pub fn attach(&self, port: u32, stream: UnixStream) -> io::Result<()> {
        let shared = self.shared()?;
        let mut endpoints = shared.endpoints();
        endpoints.reserve()?;
        endpoints.requests.push_back(ConnectRequest { guest_port: port, socket: stream });
        drop(endpoints);
        shared.wakeup.raise();
        Ok(())
    }

    /// Accepts the guest's connections to the host's `port`, in place of any earlier listener there.
    ///
    /// The guest is refused while 64 connections wait in the channel, or once the receiver is dropped.
    /// At most 1024 ports can have listeners.
    pub fn listen(&self, port: u32) -> io::Result<Receiver<UnixStream>> {
        let shared = self.shared()?;
        let mut endpoints = shared.endpoints();
        let listeners = &mut endpoints.listeners;
        if listeners.len() == MAX_LISTENERS && !listeners.contains_key(&port) {
            let message = format!("{MAX_LISTENERS} vsock ports already have listeners; reuse one");
            return Err(io::Error::new(ErrorKind::QuotaExceeded, message));
        }
        let (sender, receiver) = sync_channel(LISTEN_BACKLOG);
        listeners.insert(port, sender);
        Ok(receiver)
    }

    /// An eventfd that is written to after any listener has got a connection. Watch its edges, and never read it.
    pub fn arrivals(&self) -> io::Result<EventFd> {
        let shared = self.shared()?;
        let mut endpoints = shared.endpoints();
        let arrivals = match &mut endpoints.arrivals {
            Some(arrivals) => arrivals,
            empty => empty.insert(Signal::new()?),
        };
        arrivals.eventfd().try_clone()
    }

    fn shared(&self) -> io::Result<Arc<Shared>> {
        self.0.upgrade().ok_or_else(|| io::Error::new(ErrorKind::NotConnected, "the vsock device is gone"))
    }
}
