//! Passes TCP connections of this machine on to a sandbox's ports.

use std::io;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::thread;

use super::{Failure, say};
use crate::sandbox::ports::dial;
use crate::text;

/// Serves until the listener fails. `connect` opens a connection to the guest's agent.
pub(super) fn forward(
    listener: &TcpListener,
    port: u16,
    connect: &(impl Fn() -> Result<UnixStream, Failure> + Sync),
) -> io::Result<()> {
    thread::scope(|scope| {
        for caller in listener.incoming() {
            let caller = caller?;
            scope.spawn(move || {
                if let Err(error) = dial(connect, port).and_then(|guest| relay(&guest, &caller)) {
                    say(&text::explain(&*error));
                }
            });
        }
        Ok(())
    })
}

/// Copies between `caller` and the sandbox's port, until both directions have ended.
fn relay(mut agent: &UnixStream, mut caller: &TcpStream) -> Result<(), Failure> {
    caller.set_nodelay(true)?;
    // Either side may hang up at any time, which is not worth a message.
    thread::scope(|scope| {
        scope.spawn(move || {
            let _ = io::copy(&mut caller, &mut agent);
            let _ = agent.shutdown(Shutdown::Write);
        });
        let _ = io::copy(&mut agent, &mut caller);
        let _ = caller.shutdown(Shutdown::Write);
    });
    Ok(())
}
