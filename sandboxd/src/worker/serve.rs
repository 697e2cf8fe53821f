//! The worker's own side: serves one VM over a socket until the socket closes and no other daemon comes.
//! A worker opens no path.

use std::fs::File;
use std::io;
use std::net::Shutdown;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use snapshot::{Sink, Snapshot, Space};
use vmm::worker::Plan;
use vmm::{Protection, Vm};

use super::orphan::{Adopter, Rendezvous};
use super::wire::{self, Change, Reply, Request};
use crate::text;

/// Scattered pages are sent together, in messages of about this size.
const BATCH_BYTES: usize = 128 << 10;
const MAX_CHANGES_PER_BATCH: usize = 4096;

/// `missing` lists the protections that the worker's own jail lacks.
pub(super) fn serve(socket: UnixStream, pagemap: &File, missing: Vec<Protection>) -> io::Result<()> {
    let Some(vm) = start_vm(&socket, missing)? else { return Ok(()) };
    let mut server = Server { socket, vm, pagemap, rendezvous: None, held: Vec::new() };
    loop {
        if server.serve_request().is_err() {
            server.wait_for_daemon()?;
        }
    }
}

/// Returns `None` once it has reported a failure.
fn start_vm(socket: &UnixStream, missing: Vec<Protection>) -> io::Result<Option<Vm>> {
    let exit_notifier = wire::receive::<()>(socket, &mut Vec::new())?.fds.pop();
    send_reply(socket, &Reply::Jailed(missing))?;
    let vm = match Vm::start(receive_plan(socket)?) {
        Ok(vm) => vm,
        Err(error) => return send_failure(socket, error).map(|()| None),
    };
    if let Some(exit_notifier) = exit_notifier {
        vm.close_on_exit(exit_notifier);
    }
    send_reply(socket, &Reply::Jailed(vm.missing_protections()))?;
    Ok(Some(vm))
}

fn receive_plan(socket: &UnixStream) -> io::Result<Plan> {
    let mut buffer = Vec::new();
    let message = wire::receive::<Request>(socket, &mut buffer)?;
    Plan::from_message(message.bytes, message.fds.into_iter().map(File::from).collect())
}

struct Server<'a> {
    socket: UnixStream,
    vm: Vm,
    pagemap: &'a File,
    /// `None` if the worker is to end with its connection.
    rendezvous: Option<Rendezvous>,
    /// What the next daemon needs, and cannot open by name.
    held: Vec<OwnedFd>,
}

impl Server<'_> {
    fn wait_for_daemon(&mut self) -> io::Result<()> {
        let Some(rendezvous) = &mut self.rendezvous else { return Err(io::ErrorKind::NotConnected.into()) };
        // If the last daemon still lives, it must not wait for a reply.
        let _ = self.socket.shutdown(Shutdown::Both);
        let Adopter { socket, exit_notifier } = rendezvous.wait_for_daemon()?;
        self.socket = socket;
        if let Some(exit_notifier) = exit_notifier {
            self.vm.close_on_exit(exit_notifier);
        }
        let held: Vec<_> = self.held.iter().map(AsFd::as_fd).collect();
        if let Err(error) = wire::send(&self.socket, &Reply::Done, &[], &held) {
            // If this daemon has ended too, the next read shows that.
            let _ = send_reply(&self.socket, &Reply::Failed(error.to_string()));
        }
        Ok(())
    }

    fn serve_request(&mut self) -> io::Result<()> {
        let Self { socket, vm, pagemap, .. } = self;
        let mut buffer = Vec::new();
        let mut message = wire::receive(socket, &mut buffer)?;
        match message.head {
            Request::Start | Request::Adopt(_) => Err(io::Error::other("the request is out of turn")),
            Request::ReserveDisk { bytes } => {
                vm.set_disk_reserve(bytes);
                Ok(())
            }
            Request::Outlive(terms) => {
                self.rendezvous =
                    message.fds.pop().map(|listener| Rendezvous { listener: listener.into(), terms });
                Ok(())
            }
            Request::Hold => {
                self.held = message.fds;
                Ok(())
            }
            Request::Attach { port } => {
                if let Some(stream) = message.fds.pop() {
                    // A failure closes the stream, which is how the other end learns of it.
                    let _ = vm.attach(port, stream.into());
                }
                Ok(())
            }
            Request::Status => {
                let exit = vm.wait_timeout(Duration::ZERO);
                send_reply(socket, &Reply::Status { exit, console: vm.console_tail() })
            }
            Request::Accept { port, timeout } => match vm.accept(port, timeout) {
                Ok(stream) => wire::send(socket, &Reply::Done, &[], &[stream.as_fd()]),
                Err(error) => send_failure(socket, error),
            },
            Request::Pause => send_outcome(socket, vm.pause()),
            Request::Resume => send_outcome(socket, vm.resume()),
            Request::ShareMemory => send_outcome(socket, share_memory(vm, message.fds)),
            Request::Capture { generations, with_memory } => {
                let mut batch = Batch { socket, with_memory, changes: Vec::new(), bytes: Vec::new() };
                let captured = vm.capture(generations, pagemap, &mut batch);
                batch.flush()?;
                match captured {
                    Ok(state) => wire::send(socket, &Reply::Done, &state, &[]),
                    Err(error) => send_failure(socket, error),
                }
            }
        }
    }
}

fn share_memory(vm: &Vm, fds: Vec<OwnedFd>) -> Result<(), vmm::Error> {
    let mut files = fds.into_iter().map(File::from);
    let snapshot =
        Snapshot::load("fork".as_ref(), &mut |_| files.next().ok_or(io::ErrorKind::NotFound.into()))?;
    vm.share_memory(&snapshot)
}

fn send_reply(socket: &UnixStream, reply: &Reply) -> io::Result<()> {
    wire::send(socket, reply, &[], &[])
}

fn send_outcome(socket: &UnixStream, outcome: Result<(), vmm::Error>) -> io::Result<()> {
    match outcome {
        Ok(()) => send_reply(socket, &Reply::Done),
        Err(error) => send_failure(socket, error),
    }
}

fn send_failure(socket: &UnixStream, error: vmm::Error) -> io::Result<()> {
    let reply = match error {
        vmm::Error::Incompatible(why) => Reply::Incompatible(why),
        other => Reply::Failed(text::explain(&other)),
    };
    send_reply(socket, &reply)
}

/// A sink that collects a capture's changes, and sends them as [`Reply::Changes`].
struct Batch<'a> {
    socket: &'a UnixStream,
    with_memory: bool,
    changes: Vec<Change>,
    bytes: Vec<u8>,
}

impl Batch<'_> {
    fn add(&mut self, change: Change, bytes: &[u8]) -> io::Result<()> {
        if bytes.len() >= BATCH_BYTES / 2 {
            // A change this large is sent alone, straight from the guest's memory.
            self.flush()?;
            return wire::send(self.socket, &Reply::Changes(vec![change]), bytes, &[]);
        }
        self.changes.push(change);
        self.bytes.extend_from_slice(bytes);
        if self.bytes.len() >= BATCH_BYTES || self.changes.len() >= MAX_CHANGES_PER_BATCH {
            self.flush()?;
        }
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.changes.is_empty() {
            return Ok(());
        }
        let changes = std::mem::take(&mut self.changes);
        wire::send(self.socket, &Reply::Changes(changes), &self.bytes, &[])?;
        self.bytes.clear();
        Ok(())
    }
}

impl Sink for Batch<'_> {
    fn wants_memory(&self) -> bool {
        self.with_memory
    }

    fn data(&mut self, space: Space, mut offset: u64, bytes: &[u8]) -> io::Result<()> {
        for chunk in bytes.chunks(BATCH_BYTES) {
            let end = offset + chunk.len() as u64;
            self.add(Change { space, range: offset..end, has_data: true }, chunk)?;
            offset = end;
        }
        Ok(())
    }

    fn zeros(&mut self, space: Space, range: Range<u64>) -> io::Result<()> {
        self.add(Change { space, range, has_data: false }, &[])
    }
}
