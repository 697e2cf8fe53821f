//! Connects to a guest's TCP ports.

use std::os::unix::net::UnixStream;

use guest_kernel::wire::{self, Reply, Request};

use super::exchange::set_timeouts;
use super::{Connect, Failure, Sandbox};
use crate::Error;

impl Sandbox {
    /// Connects to a TCP port on the guest's loopback. The stream carries that connection's bytes, and each direction
    /// can be shut down alone. [`Error::NotFound`] means that nothing listens there.
    pub fn connect(&self, port: u16) -> Result<UnixStream, Error> {
        self.exchange(|connect| dial(connect, port))
    }
}

pub(crate) fn dial(connect: Connect<'_>, port: u16) -> Result<UnixStream, Failure> {
    let agent = connect()?;
    wire::send(&agent, &Request::Dial { port })?;
    if !matches!(wire::receive(&agent)?, Reply::Done) {
        return Err(Error::NotFound(format!("nothing listens on port {port} in the sandbox")).into());
    }
    set_timeouts(&agent, None)?;
    Ok(agent)
}
