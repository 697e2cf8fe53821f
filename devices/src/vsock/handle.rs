//! How other threads reach the vsock device.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use crate::signal::Signal;

pub(super) const MAX_CONNECTIONS: usize = 1024;
const MAX_LISTENERS: usize = 1024;
const LISTEN_BACKLOG: usize = 64;

/// Owned by the device alone, so that all of it closes with the device.
pub(super) struct Switchboard {
    pub bell: Signal,
    lines: Mutex<Lines>,
}

#[derive(Default)]
pub(super) struct Lines {
    /// Calls to guest ports that the device has not picked up.
    pub calls: VecDeque<(u32, UnixStream)>,
    pub listeners: BTreeMap<u32, SyncSender<UnixStream>>,
    /// Connections and waiting calls together.
    in_use: usize,
}

impl Lines {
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

impl Switchboard {
    pub fn new() -> io::Result<(Arc<Self>, VsockHandle)> {
        let switchboard = Arc::new(Self { bell: Signal::new()?, lines: Mutex::default() });
        let handle = VsockHandle(Arc::downgrade(&switchboard));
        Ok((switchboard, handle))
    }

    pub fn lines(&self) -> MutexGuard<'_, Lines> {
        self.lines.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Opens connections to and from the guest of a [`Vsock`](crate::Vsock). It does not keep the device
/// alive: once that is dropped, calls fail with [`ErrorKind::NotConnected`].
#[derive(Clone, Debug)]
pub struct VsockHandle(Weak<Switchboard>);

impl VsockHandle {
    /// Connects `stream` to the guest's `port` as soon as the driver is up, without blocking.
    ///
    /// The stream's peer may write at once. If the guest refuses, the peer reads end of file. Fails with
    /// [`ErrorKind::QuotaExceeded`] when 1024 connections are open or waiting.
    pub fn attach(&self, port: u32, stream: UnixStream) -> io::Result<()> {
        let switchboard = self.switchboard()?;
        let mut lines = switchboard.lines();
        lines.reserve()?;
        lines.calls.push_back((port, stream));
        drop(lines);
        switchboard.bell.raise();
        Ok(())
    }

    /// Accepts the guest's connections to the host's `port`, in place of any earlier listener there.
    ///
    /// The guest is refused while 64 connections wait in the channel, or once the receiver is dropped.
    /// At most 1024 ports can have listeners.
    pub fn listen(&self, port: u32) -> io::Result<Receiver<UnixStream>> {
        let switchboard = self.switchboard()?;
        let listeners = &mut switchboard.lines().listeners;
        if listeners.len() == MAX_LISTENERS && !listeners.contains_key(&port) {
            let message = format!("{MAX_LISTENERS} vsock ports already have listeners; reuse one");
            return Err(io::Error::new(ErrorKind::QuotaExceeded, message));
        }
        let (sender, receiver) = sync_channel(LISTEN_BACKLOG);
        listeners.insert(port, sender);
        Ok(receiver)
    }

    fn switchboard(&self) -> io::Result<Arc<Switchboard>> {
        self.0.upgrade().ok_or_else(|| io::Error::new(ErrorKind::NotConnected, "the vsock device is gone"))
    }
}
