//! A link's table of TCP connections.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::OwnedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use smoltcp::socket::tcp::State;
use smoltcp::wire::TcpPacket;
use tokio::sync::{Notify, oneshot};

use super::connection::{Connection, Next, Tcp};
use super::packet::{self, Key};
use super::wire::{Traffic, Wire};
use crate::Limits;
use crate::rate::Rate;

/// The connections that a guest had when it was saved.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Connections {
    guest_mac: [u8; 6],
    keys: Vec<Key>,
}

impl Connections {
    pub(super) fn one(guest_mac: [u8; 6], key: Key) -> Self {
        Self { guest_mac, keys: vec![key] }
    }

    /// The newer come first, as only so many are reset.
    pub fn add_newer(&mut self, newer: Self) {
        self.guest_mac = newer.guest_mac;
        self.keys.splice(..0, newer.keys);
    }
}

/// What came of a TCP segment.
pub enum Arrival {
    Handled,
    /// The segment opens a connection. `gone` resolves when the connection leaves the table.
    New {
        id: u64,
        gone: oneshot::Receiver<()>,
    },
    /// The connection was refused, because of the limit that this text describes.
    OverLimit(String),
}

pub struct Stack {
    pub(super) wire: Wire,
    pub(super) bandwidth: Rate,
    /// Wakes the driver.
    pub(super) work: Arc<Notify>,
    table: HashMap<Key, Connection>,
    /// Connections that may have something to send, in turn.
    due: VecDeque<Key>,
    /// Connections whose reset a paused guest may not have read.
    recently_reset: VecDeque<Key>,
    /// The earliest timeout of any connection.
    timer: Option<Instant>,
    epoch: Instant,
    last_id: u64,
    connection_rate: Rate,
    limits: Limits,
}

impl Stack {
    pub fn new(socket: OwnedFd, limits: Limits) -> io::Result<Self> {
        Ok(Self {
            wire: Wire::new(socket)?,
            bandwidth: Rate::new(limits.bytes_per_second, Duration::from_millis(100)),
            work: Arc::default(),
            table: HashMap::new(),
            due: VecDeque::new(),
            recently_reset: VecDeque::new(),
            timer: None,
            epoch: Instant::now(),
            last_id: 0,
            connection_rate: Rate::new(limits.connections_per_second, Duration::from_secs(2)),
            limits,
        })
    }

    pub fn traffic(&self) -> Traffic {
        self.wire.traffic
    }

    fn now(&self) -> smoltcp::time::Instant {
        smoltcp::time::Instant::ZERO + self.epoch.elapsed().into()
    }

    pub(super) fn get(&mut self, key: Key, id: u64) -> Option<&mut Connection> {
        self.table.get_mut(&key).filter(|connection| connection.id == id)
    }

    pub(super) fn is_idle(&self) -> bool {
        self.table.is_empty()
    }

    fn enqueue(&mut self, key: Key) {
        if !self.due.contains(&key) {
            self.due.push_back(key);
        }
    }

    /// Asks the driver to look at a connection.
    pub(super) fn schedule(&mut self, key: Key) {
        self.enqueue(key);
        self.work.notify_one();
    }

    pub(super) fn receive(&mut self, key: Key, packet: &[u8], segment: &TcpPacket<&[u8]>) -> Arrival {
        let now = self.now();
        let sequence = segment.seq_number();
        let is_syn = segment.syn() && !segment.ack() && !segment.rst();
        match self.table.get_mut(&key) {
            // A retransmitted SYN.
            Some(known) if is_syn && known.syn_sequence == sequence => {}
            _ if is_syn => return self.open(key, packet, segment),
            Some(Connection { tcp: Some(tcp), .. }) => {
                let panicked = catch_panic(|| tcp.receive(packet, sequence, &mut self.wire, now)).is_none();
                if panicked
                    || (segment.rst() && matches!(tcp.socket().state(), State::Closed | State::Listen))
                {
                    self.forget(key);
                } else {
                    self.enqueue(key);
                }
            }
            _ if segment.rst() => self.forget(key),
            _ if segment.ack() => self.wire.send_ip(&packet::reset(key, segment.ack_number())),
            _ => {}
        }
        Arrival::Handled
    }

    fn open(&mut self, key: Key, packet: &[u8], segment: &TcpPacket<&[u8]>) -> Arrival {
        self.forget(key);
        let syn_sequence = segment.seq_number();
        if let Err(limit) = self.admit_connection() {
            self.wire.send_ip(&packet::refusal(key, syn_sequence));
            return Arrival::OverLimit(limit);
        }
        self.last_id += 1;
        let (alive, gone) = oneshot::channel();
        let connection = Connection {
            id: self.last_id,
            syn_sequence,
            syn: packet.to_vec(),
            tcp: None,
            orphaned: false,
            reader: None,
            writer: None,
            _alive: alive,
        };
        self.table.insert(key, connection);
        Arrival::New { id: self.last_id, gone }
    }

    /// The error describes the limit that a new connection would exceed.
    fn admit_connection(&mut self) -> Result<(), String> {
        if self.table.len() >= self.limits.connections {
            return Err(format!("{} open connections", self.limits.connections));
        }
        if !self.connection_rate.admit(Instant::now()) {
            return Err(format!("{} new connections a second", self.limits.connections_per_second));
        }
        Ok(())
    }

    fn forget(&mut self, key: Key) {
        if self.table.remove(&key).is_some() {
            self.due.retain(|due| *due != key);
        }
    }

    pub(super) fn accept(&mut self, key: Key, id: u64) {
        let now = self.now();
        let Some(connection) = self.table.get_mut(&key).filter(|connection| connection.id == id) else {
            return;
        };
        let syn = std::mem::take(&mut connection.syn);
        connection.tcp = Tcp::accept(key, &syn, connection.syn_sequence, &mut self.wire, now);
        if connection.tcp.is_some() { self.schedule(key) } else { self.abort(key) }
    }

    pub(super) fn abort(&mut self, key: Key) {
        let now = self.now();
        match self.table.get_mut(&key) {
            Some(Connection { tcp: Some(tcp), .. }) => {
                catch_panic(|| tcp.abort(&mut self.wire, now));
            }
            Some(unanswered) => self.wire.send_ip(&packet::refusal(key, unanswered.syn_sequence)),
            None => return,
        }
        self.retire(key);
        self.work.notify_one();
    }

    /// Removes a connection from the table, but remembers it for `connections`.
    fn retire(&mut self, key: Key) {
        self.forget(key);
        self.recently_reset.push_front(key);
        self.recently_reset.truncate(self.limits.connections);
    }

    /// Lets the connections that are due send, and returns when the next timeout is.
    pub(super) fn transmit(&mut self) -> Option<Instant> {
        if self.timer.take_if(|timer| *timer <= Instant::now()).is_some() {
            self.due = self.table.keys().copied().collect();
        }
        let now = self.now();
        for _ in 0..self.due.len() {
            let Some(key) = self.due.pop_front() else { break };
            let Some(connection) = self.table.get_mut(&key) else { continue };
            let Some(tcp) = &mut connection.tcp else { continue };
            let was_blocked = self.wire.is_blocked();
            match catch_panic(|| tcp.transmit(connection.orphaned, &mut self.wire, now)) {
                Some(Next::Wait(until)) => {
                    connection.wake();
                    if let Some(until) = until {
                        let since_epoch = Duration::from_micros(until.total_micros().try_into().unwrap_or(0));
                        let deadline = self.epoch + since_epoch;
                        self.timer = Some(self.timer.map_or(deadline, |timer| timer.min(deadline)));
                    }
                    if self.wire.is_blocked() {
                        self.due.push_back(key);
                        // Stopping here leaves the connection that filled the wire last in line.
                        if !was_blocked {
                            break;
                        }
                    }
                }
                Some(Next::Forget) | None => self.retire(key),
            }
        }
        if self.is_idle() {
            self.timer = None;
            self.wire.release_buffer();
        }
        self.timer
    }

    pub fn connections(&self) -> Connections {
        let unread = self.recently_reset.iter().filter(|key| !self.table.contains_key(key));
        Connections {
            guest_mac: self.wire.guest_mac,
            keys: self.table.keys().chain(unread).copied().collect(),
        }
    }

    /// Challenges each connection of a restored guest. The guest's answer gets a reset in `receive`.
    pub fn reset_saved(&mut self, old: Connections) {
        for key in old.keys.into_iter().take(self.limits.connections.saturating_mul(2)) {
            self.wire.guest_mac = old.guest_mac;
            // The guest may have made a new connection from the same port by now, which must not be reset.
            if !self.table.contains_key(&key) {
                self.wire.send_ip(&packet::challenge(key));
                self.retire(key);
            }
        }
        self.work.notify_one();
    }

    pub fn clone_socket(&self) -> io::Result<OwnedFd> {
        self.wire.socket.as_ref().ok_or(io::ErrorKind::NotConnected)?.get_ref().try_clone()
    }

    pub fn close(&mut self) {
        for key in self.table.keys().copied().collect::<Vec<_>>() {
            self.abort(key);
        }
        self.wire.socket = None;
    }
}

/// smoltcp asserts its invariants. Should a guest break one, it loses that connection and no more.
fn catch_panic<T>(call: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(call)).ok()
}
