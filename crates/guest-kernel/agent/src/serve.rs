//! Accepts the host's connections and answers its requests, each connection on its own thread.

use std::fs::File;
use std::time::Duration;
use std::{io, thread};

use guest_protocol::wire::{self, Reply, Request};
use guest_protocol::{AGENT_PORT, READY_PORT};

use crate::{Doing, children, relay, settings, sys};

const STACK_SIZE: usize = 256 * 1024;

fn spawn(body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().stack_size(STACK_SIZE).spawn(body).map(drop)
}

pub fn forever() -> io::Result<()> {
    sys::block_child_signal();
    let listener = sys::listen_on_vsock(AGENT_PORT).doing("listen on vsock")?;
    spawn(|| children::reap_forever())?;
    // A host that does not listen has its own way to know.
    if let Ok(connection) = sys::connect_to_host(READY_PORT) {
        spawn(move || drop(answer(connection.into())))?;
    }
    loop {
        let accepted = sys::accept_from_host(&listener).and_then(|connection| {
            // Whatever ends a connection, the host sees it close.
            connection.map_or(Ok(()), |connection| spawn(move || drop(answer(connection))))
        });
        if accepted.is_err() {
            // Out of memory or descriptors, for now.
            thread::sleep(Duration::from_millis(50));
        }
    }
}

fn answer(host: File) -> io::Result<()> {
    loop {
        let outcome = match wire::receive(&host) {
            Ok(Request::Run(command)) => return relay::run(host, &command),
            Ok(Request::Setup(settings)) => settings.into_iter().try_for_each(settings::apply),
            Ok(Request::Signal { pid, signal }) => children::signal(pid, signal),
            Ok(Request::Resize { pid, size }) => children::resize(pid, size),
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                return wire::send(
                    &host,
                    &Reply::Failed(format!("the agent cannot read the request: {error}")),
                );
            }
            Err(error) => return Err(error),
        };
        wire::send(&host, &outcome.map_or_else(|error| Reply::Failed(error.to_string()), |()| Reply::Done))?;
    }
}
