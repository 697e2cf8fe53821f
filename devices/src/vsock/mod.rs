//! The socket device (virtio 1.2, section 5.10): the table of connections, and whose turn it is.

mod connection;
mod credit;
mod handle;
mod packet;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::ops::Bound;
use std::os::fd::RawFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use event_manager::{EventOps, Events};
use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;

use self::connection::{Connection, Phase, Sent, Verdict};
pub use self::handle::VsockHandle;
use self::handle::{MAX_CONNECTIONS, Shared};
use self::packet::{GUEST_CID, Header, ToGuest, op};
use crate::GuestRam;
use crate::buffers::Buffers;
use crate::device::{Device, Fault, Identity, Model, Turn};
use crate::state::{ModelState, Ports, StateError, VsockState};
use crate::virtqueue::Virtqueue;

const RECEIVE_QUEUE: usize = 0;
const TRANSMIT_QUEUE: usize = 1;
/// The third queue is for events, and the device sends none.
const QUEUES: usize = 3;

/// The host's ports for the connections that it opens. Port `u32::MAX` means "any".
const EPHEMERAL_PORTS: std::ops::Range<u32> = 1 << 30..u32::MAX;
/// While this many resets wait for receive buffers, the guest's packets wait too.
const MAX_PENDING_RESETS: usize = MAX_CONNECTIONS;
const MAX_SAVED_CONNECTIONS: usize = 4 * MAX_CONNECTIONS;
const STEPS_PER_TURN: usize = 64;

/// Stream sockets between the guest, whose CID is 3, and Unix sockets on the host.
pub struct Vsock {
    shared: Arc<Shared>,
    /// Keyed by the host's socket, as a draining connection has already given up its ports.
    connections: BTreeMap<RawFd, Connection>,
    by_ports: BTreeMap<Ports, RawFd>,
    /// Connections that may have something for the guest, served round-robin from `last_served`.
    runnable: BTreeSet<RawFd>,
    last_served: RawFd,
    resets: VecDeque<Ports>,
    next_host_port: u32,
}

impl Vsock {
    /// A device, and the handle through which the host opens connections.
    pub fn new() -> io::Result<(Self, VsockHandle)> {
        let (shared, handle) = Shared::new()?;
        let vsock = Self {
            shared,
            connections: BTreeMap::new(),
            by_ports: BTreeMap::new(),
            runnable: BTreeSet::new(),
            last_served: 0,
            resets: VecDeque::new(),
            next_host_port: EPHEMERAL_PORTS.start,
        };
        Ok((vsock, handle))
    }

    /// Adds a connection that `Endpoints::reserve` has counted, or closes it if its socket cannot be watched.
    fn insert(&mut self, connection: Connection, ops: &mut EventOps<'_>) -> Option<RawFd> {
        let interest = connection.interest();
        if ops.add(interest).is_err() {
            self.shared.endpoints().release();
            return None;
        }
        self.by_ports.insert(connection.ports, interest.fd());
        self.connections.insert(interest.fd(), connection);
        self.runnable.insert(interest.fd());
        Some(interest.fd())
    }

    /// Changes a connection, then watches what it now needs, or closes it if it is finished.
    fn update<T>(
        &mut self,
        fd: RawFd,
        ops: &mut EventOps<'_>,
        change: impl FnOnce(&mut Connection) -> T,
    ) -> Option<T> {
        let connection = self.connections.get_mut(&fd)?;
        let before = connection.interest();
        let outcome = change(connection);
        let after = connection.interest();
        if connection.is_finished() {
            self.remove(fd, ops);
            return Some(outcome);
        }
        if after != before {
            // Changing a watch allocates nothing, so it fails only for a socket that is not watched.
            let _ = ops.modify(after);
        }
        self.runnable.insert(fd);
        Some(outcome)
    }

    fn remove(&mut self, fd: RawFd, ops: &mut EventOps<'_>) {
        let Some(connection) = self.connections.remove(&fd) else { return };
        if self.by_ports.get(&connection.ports) == Some(&fd) {
            self.by_ports.remove(&connection.ports);
        }
        self.runnable.remove(&fd);
        let _ = ops.remove(connection.interest());
        self.shared.endpoints().release();
        connection.close();
    }

    fn on_guest_closed(&mut self, ports: Ports, ops: &mut EventOps<'_>) {
        if let Some(fd) = self.by_ports.remove(&ports) {
            self.update(fd, ops, Connection::on_guest_closed);
        }
    }

    /// Ports count upwards, so a port is reused only after three billion connections.
    fn unused_ports(&mut self, guest: u32) -> Ports {
        loop {
            let ports = Ports { host: self.next_host_port, guest };
            self.next_host_port += 1;
            if self.next_host_port == EPHEMERAL_PORTS.end {
                self.next_host_port = EPHEMERAL_PORTS.start;
            }
            if !self.by_ports.contains_key(&ports) && !self.resets.contains(&ports) {
                return ports;
            }
        }
    }

    fn take_connect_requests(&mut self, ops: &mut EventOps<'_>) -> Turn {
        for _ in 0..STEPS_PER_TURN {
            let Some(request) = self.shared.endpoints().requests.pop_front() else { return Turn::Idle };
            let ports = self.unused_ports(request.guest_port);
            self.insert(Connection::new(ports, request.socket, Phase::Connecting), ops);
        }
        Turn::Unfinished
    }

    /// Hands a guest's new connection to the listener on its port. Returns `None` to refuse the connection.
    fn accept(&mut self, ports: Ports, ops: &mut EventOps<'_>) -> Option<RawFd> {
        let listener = self.shared.endpoints().listeners.get(&ports.host)?.clone();
        let (ours, theirs) = UnixStream::pair().ok()?;
        self.shared.endpoints().reserve().ok()?;
        let fd = self.insert(Connection::new(ports, ours, Phase::Accepting), ops)?;
        if listener.try_send(theirs).is_err() {
            self.remove(fd, ops);
            return None;
        }
        if let Some(arrivals) = &self.shared.endpoints().arrivals {
            arrivals.raise();
        }
        Some(fd)
    }

    fn route(&mut self, header: &Header, packet: &Buffers<'_>, ops: &mut EventOps<'_>) {
        let fd = match self.by_ports.get(&header.ports) {
            None if header.op == op::REQUEST => self.accept(header.ports, ops),
            known => known.copied(),
        };
        let verdict = match fd {
            Some(fd) => self.update(fd, ops, |connection| connection.on_guest_packet(header, packet)),
            None => None,
        };
        match verdict {
            Some(Verdict::Continue) => {}
            Some(Verdict::Forget) => self.on_guest_closed(header.ports, ops),
            // Answering a reset with a reset would never end.
            None if header.op == op::RST => {}
            Some(Verdict::Reset) | None => {
                self.on_guest_closed(header.ports, ops);
                self.resets.push_back(header.ports);
            }
        }
    }

    fn serve_transmit_queue(
        &mut self,
        queue: &mut Virtqueue,
        ram: &GuestRam,
        ops: &mut EventOps<'_>,
    ) -> Result<Turn, Fault> {
        for _ in 0..STEPS_PER_TURN {
            if self.resets.len() >= MAX_PENDING_RESETS {
                return Ok(Turn::Idle);
            }
            let Some((head, packet)) = queue.pop_readable(ram)? else { return Ok(Turn::Idle) };
            if let Some(header) = Header::parse(&packet)? {
                self.route(&header, &packet, ops);
            }
            queue.complete(ram, head, 0)?;
        }
        Ok(Turn::Unfinished)
    }

    fn next_runnable(&self) -> Option<RawFd> {
        let mut later = self.runnable.range((Bound::Excluded(self.last_served), Bound::Unbounded));
        later.next().or(self.runnable.first()).copied()
    }

    fn serve_receive_queue(
        &mut self,
        mut guest: ToGuest<'_, '_>,
        ops: &mut EventOps<'_>,
    ) -> Result<Turn, Fault> {
        for _ in 0..STEPS_PER_TURN {
            // Resets go first, so that none can hit a later connection on the same ports.
            if let Some(&ports) = self.resets.front() {
                if !guest.send(Header::new(ports, op::RST))? {
                    return Ok(Turn::Idle);
                }
                self.resets.pop_front();
                continue;
            }
            let Some(fd) = self.next_runnable() else { return Ok(Turn::Idle) };
            match self.update(fd, ops, |connection| connection.send_to_guest(&mut guest)).transpose()? {
                Some(Sent::Progress) => {}
                Some(Sent::NoBuffers) => return Ok(Turn::Idle),
                Some(Sent::Nothing) | None => {
                    self.runnable.remove(&fd);
                }
            }
            self.last_served = fd;
        }
        Ok(Turn::Unfinished)
    }
}

impl From<Vsock> for Device {
    fn from(vsock: Vsock) -> Self {
        Self(Box::new(vsock))
    }
}

impl Model for Vsock {
    fn identity(&self) -> Identity {
        Identity {
            device_type: VIRTIO_ID_VSOCK,
            features: 0,
            queues: QUEUES,
            config: GUEST_CID.to_le_bytes().into(),
        }
    }

    fn source(&self) -> Option<Events> {
        Some(self.shared.wakeup.edges())
    }

    fn on_event(&mut self, events: Events, ops: &mut EventOps<'_>) {
        self.update(events.fd(), ops, |connection| connection.on_host_event(events.event_set()));
    }

    fn serve(
        &mut self,
        queues: &mut [Virtqueue],
        ram: &GuestRam,
        ops: &mut EventOps<'_>,
    ) -> Result<Turn, Fault> {
        let connected = self.take_connect_requests(ops);
        let transmitted = self.serve_transmit_queue(&mut queues[TRANSMIT_QUEUE], ram, ops)?;
        let was_stalled = self.resets.len() >= MAX_PENDING_RESETS;
        let received = self.serve_receive_queue(ToGuest { queue: &mut queues[RECEIVE_QUEUE], ram }, ops)?;
        if was_stalled && self.resets.len() < MAX_PENDING_RESETS {
            return Ok(Turn::Unfinished);
        }
        Ok(connected.max(transmitted).max(received))
    }

    fn stop(&mut self, ops: &mut EventOps<'_>) {
        self.resets.clear();
        for fd in std::mem::take(&mut self.by_ports).into_values() {
            self.update(fd, ops, Connection::on_guest_closed);
        }
    }

    fn save(&self) -> ModelState {
        let connections =
            self.by_ports.keys().chain(&self.resets).take(MAX_SAVED_CONNECTIONS).copied().collect();
        ModelState::Vsock(VsockState { connections, next_host_port: self.next_host_port })
    }

    /// The host's sockets are gone, so each connection is reset. A transport reset event would reset all
    /// at once, but the guest may handle it late and so reset new connections too.
    fn restore(&mut self, state: &ModelState) -> Result<(), StateError> {
        let ModelState::Vsock(state) = state else { return Err(StateError::Invalid("no vsock state")) };
        if state.connections.len() > MAX_SAVED_CONNECTIONS {
            return Err(StateError::Invalid("too many vsock connections"));
        }
        if !EPHEMERAL_PORTS.contains(&state.next_host_port) {
            return Err(StateError::Invalid("the next vsock port is out of range"));
        }
        self.resets = state.connections.iter().copied().collect();
        self.next_host_port = state.next_host_port;
        Ok(())
    }
}
