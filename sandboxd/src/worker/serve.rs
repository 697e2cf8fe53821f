//! The worker itself: serves one VM over a socket until that closes. It opens no path.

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

/// Scattered pages travel together, in messages of about this size.
const BATCH: usize = 128 << 10;
const MAX_CHANGES: usize = 4096;

pub(super) fn serve(socket: &UnixStream, pagemap: &File, missing: Vec<Protection>) -> io::Result<()> {
    let reply = |reply: Reply| wire::send(socket, &reply, &[], &[]);
    let bell = wire::receive::<()>(socket, &mut Vec::new())?.2.pop();
    reply(Reply::Jailed(missing))?;
    let vm = match Vm::start(receive_plan(socket)?) {
        Ok(vm) => vm,
        Err(error) => return reply(refusal(error)),
    };
    bell.into_iter().for_each(|bell| vm.close_on_exit(bell));
    reply(Reply::Jailed(vm.missing_protections()))?;
    loop {
        let mut buffer = Vec::new();
        let (request, _, mut fds) = wire::receive(socket, &mut buffer)?;
        let outcome = match request {
            Request::Start => return Err(io::Error::other("a worker serves only one VM")),
            Request::Attach { port } => {
                drop(fds.pop().map(|stream| vm.attach(port, stream.into())));
                continue;
            }
            Request::Status => {
                reply(Reply::Status { exit: vm.wait_timeout(Duration::ZERO), console: vm.console_tail() })?;
                continue;
            }
            Request::Accept { port, timeout } => {
                vm.accept(port, timeout).map(|stream| (Vec::new(), Some(stream)))
            }
            Request::Pause => vm.pause().map(|()| Default::default()),
            Request::Resume => vm.resume().map(|()| Default::default()),
            Request::Capture { generations, with_memory } => {
                let mut batch = Batch { socket, with_memory, changes: Vec::new(), bytes: Vec::new() };
                let state = vm.capture(generations, pagemap, &mut batch);
                batch.flush()?;
                state.map(|state| (state, None))
            }
        };
        match outcome {
            Ok((bytes, stream)) => {
                wire::send(socket, &Reply::Done, &bytes, stream.as_ref().map(AsFd::as_fd).as_slice())?
            }
            Err(error) => reply(refusal(error))?,
        }
    }
}

fn receive_plan(socket: &UnixStream) -> io::Result<Plan> {
    let mut buffer = Vec::new();
    let (_, bytes, fds) = wire::receive::<Request>(socket, &mut buffer)?;
    Plan::from_message(bytes, fds.into_iter().map(File::from).collect())
}

fn refusal(error: vmm::Error) -> Reply {
    match error {
        vmm::Error::Incompatible(why) => Reply::Incompatible(why),
        other => Reply::Failed(text::explain(&other)),
    }
}

struct Batch<'a> {
    socket: &'a UnixStream,
    with_memory: bool,
    changes: Vec<Change>,
    bytes: Vec<u8>,
}

impl Batch<'_> {
    fn add(&mut self, change: Change, bytes: &[u8]) -> io::Result<()> {
        if bytes.len() >= BATCH / 2 {
            // Large enough to travel alone, straight from the guest's memory.
            return self
                .flush()
                .and_then(|()| wire::send(self.socket, &Reply::Changes(vec![change]), bytes, &[]));
        }
        self.changes.push(change);
        self.bytes.extend_from_slice(bytes);
        if self.bytes.len() < BATCH && self.changes.len() < MAX_CHANGES { Ok(()) } else { self.flush() }
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.changes.is_empty() {
            return Ok(());
        }
        wire::send(self.socket, &Reply::Changes(std::mem::take(&mut self.changes)), &self.bytes, &[])?;
        self.bytes.clear();
        Ok(())
    }
}

impl Sink for Batch<'_> {
    fn wants_memory(&self) -> bool {
        self.with_memory
    }

    fn data(&mut self, space: Space, offset: u64, bytes: &[u8]) -> io::Result<()> {
        (offset..).step_by(BATCH).zip(bytes.chunks(BATCH)).try_for_each(|(offset, chunk)| {
            self.add(Change { space, range: offset..offset + chunk.len() as u64, has_data: true }, chunk)
        })
    }

    fn zeros(&mut self, space: Space, range: Range<u64>) -> io::Result<()> {
        self.add(Change { space, range, has_data: false }, &[])
    }
}
