//! The worker's own side: serves one VM over a socket until the socket closes. A worker opens no path.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use snapshot::{Sink, Space};
use vmm::worker::Plan;
use vmm::{Protection, Vm};

use super::wire::{self, Change, Reply, Request};
use crate::text;

/// Scattered pages are sent together, in messages of about this size.
const BATCH_BYTES: usize = 128 << 10;
const MAX_CHANGES_PER_BATCH: usize = 4096;

/// `missing` lists the protections that the worker's own jail lacks.
pub(super) fn serve(socket: &UnixStream, pagemap: &File, missing: Vec<Protection>) -> io::Result<()> {
    let exit_notifier = wire::receive::<()>(socket, &mut Vec::new())?.fds.pop();
    send_reply(socket, &Reply::Jailed(missing))?;
    let vm = match Vm::start(receive_plan(socket)?) {
        Ok(vm) => vm,
        Err(error) => return send_failure(socket, error),
    };
    if let Some(exit_notifier) = exit_notifier {
        vm.close_on_exit(exit_notifier);
    }
    send_reply(socket, &Reply::Jailed(vm.missing_protections()))?;
    loop {
        serve_request(socket, &vm, pagemap)?;
    }
}

fn receive_plan(socket: &UnixStream) -> io::Result<Plan> {
    let mut buffer = Vec::new();
    let message = wire::receive::<Request>(socket, &mut buffer)?;
    Plan::from_message(message.bytes, message.fds.into_iter().map(File::from).collect())
}

fn serve_request(socket: &UnixStream, vm: &Vm, pagemap: &File) -> io::Result<()> {
    let mut buffer = Vec::new();
    let mut message = wire::receive(socket, &mut buffer)?;
    match message.head {
        Request::Start => Err(io::Error::other("a worker serves only one VM")),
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
