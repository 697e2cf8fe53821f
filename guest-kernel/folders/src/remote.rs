//! The client's end of a connection to a file server.

use std::fs::File;
use std::io::{self, BufReader, Write};
use std::os::fd::OwnedFd;
use std::sync::mpsc::Receiver;

use crate::protocol::{self, Answer, Reply, Request};
use crate::{Errno, Files, Result};

/// Linux keeps the numbers above this for itself.
const MAX_ERROR_NUMBER: i32 = 511;

/// One connection. Once it is lost, every request fails with `ENOTCONN`.
pub struct Remote {
    stream: BufReader<File>,
    frame: Vec<u8>,
    received: Vec<u8>,
}

impl Remote {
    pub fn new(stream: impl Into<OwnedFd>) -> Self {
        Self { stream: BufReader::new(File::from(stream.into())), frame: Vec::new(), received: Vec::new() }
    }

    /// The outer error is the connection's, and the inner is the request's.
    fn exchange(&mut self, request: Request<'_>) -> io::Result<Result<Reply>> {
        self.frame.clear();
        protocol::encode(&request, &mut self.frame)?;
        self.stream.get_mut().write_all(&self.frame)?;
        if matches!(request, Request::Close(_)) {
            return Ok(Ok(Reply::Done));
        }
        let answer: Answer = protocol::receive(&mut self.stream, &mut self.received)?;
        Ok(answer.map_err(|number| match number {
            1..=MAX_ERROR_NUMBER => Errno::from_raw_os_error(number),
            _ => Errno::IO,
        }))
    }
}

impl Files for Remote {
    fn call(&mut self, request: Request<'_>) -> Result<Reply> {
        self.exchange(request).unwrap_or(Err(Errno::NOTCONN))
    }
}

/// A series of connections. When one is lost, a request waits for the next, and is repeated there.
pub struct Reconnecting {
    /// `None` while the host refuses to serve.
    current: Option<Remote>,
    /// The host's new connections, and a `None` for each of its refusals.
    offers: Receiver<Option<Remote>>,
    servers: u64,
}

impl Reconnecting {
    pub fn new(first: Remote, offers: Receiver<Option<Remote>>) -> Self {
        Self { current: Some(first), offers, servers: 1 }
    }
}

impl Files for Reconnecting {
    fn call(&mut self, request: Request<'_>) -> Result<Reply> {
        loop {
            let offer = match &mut self.current {
                Some(remote) => match remote.exchange(request) {
                    Ok(outcome) => return outcome,
                    // A lost server has closed everything.
                    Err(_) if matches!(request, Request::Close(_)) => return Ok(Reply::Done),
                    Err(_) => self.offers.recv().ok(),
                },
                None => self.offers.try_recv().ok(),
            };
            self.current = offer.ok_or(Errno::STALE)?;
            self.servers += 1;
        }
    }

    fn servers(&self) -> u64 {
        self.servers
    }
}
