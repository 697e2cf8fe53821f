//! Lets the command listen on an address of the real machine.
//!
//! The command asks the inner half of the relay, over a Unix socket, and the outer half listens until that socket closes.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

use crate::forward::Forwards;
use crate::link::Link;
use crate::wire::Message;

/// Takes a line with an address and an inner port. Answers with a line that is an address, or else an error.
const SOCKET: &str = "/dev/publish";

/// A listener for an address of the real machine, whether or not this process is on the emulated host.
#[derive(Debug)]
pub struct Published {
    /// Where the connections arrive.
    pub listener: TcpListener,
    /// The address that clients connect to, with the port that was picked for a port of 0.
    pub address: SocketAddr,
    /// Keep it for as long as the address is to be listened on.
    pub lease: Option<UnixStream>,
}

impl Published {
    /// On an emulated host that may not publish, the address is one of that host's own.
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        if std::env::var_os("SANDBOXD_EMULATED").is_none() || !Path::new(SOCKET).exists() {
            let listener = TcpListener::bind(address)?;
            return Ok(Self { address: listener.local_addr()?, listener, lease: None });
        }
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let mut lease = UnixStream::connect(SOCKET)?;
        writeln!(lease, "{address} {}", listener.local_addr()?.port())?;
        let answer = read_line(&lease)?;
        let address = answer.parse().map_err(|_| io::Error::new(io::ErrorKind::AddrInUse, answer))?;
        Ok(Self { listener, address, lease: Some(lease) })
    }
}

fn read_line(stream: &UnixStream) -> io::Result<String> {
    BufReader::new(stream).lines().next().unwrap_or_else(|| Err(io::ErrorKind::UnexpectedEof.into()))
}

/// The inner half, which passes the command's requests on.
#[derive(Clone, Default)]
pub(crate) struct Desk {
    /// The clients that wait for an answer.
    waiting: Arc<Mutex<BTreeMap<u32, UnixStream>>>,
}

impl Desk {
    pub(crate) fn open(link: &Arc<Link>) -> io::Result<Self> {
        let listener = UnixListener::bind(SOCKET)?;
        fs::set_permissions(SOCKET, Permissions::from_mode(0o666))?;
        let desk = Self::default();
        let serving = desk.clone();
        let link = Arc::clone(link);
        thread::Builder::new().spawn(move || {
            for (id, client) in (1..).zip(listener.incoming().flatten()) {
                let desk = serving.clone();
                let link = Arc::clone(&link);
                thread::spawn(move || desk.serve(&link, id, &client));
            }
        })?;
        Ok(desk)
    }

    fn serve(&self, link: &Link, id: u32, mut client: &UnixStream) -> Option<()> {
        let request = read_line(client).ok()?;
        let (address, inner_port) = request.split_once(' ')?;
        let message =
            Message::Publish { id, address: address.parse().ok()?, inner_port: inner_port.parse().ok()? };
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner).insert(id, client.try_clone().ok()?);
        link.send(message);
        // Returns when the client hangs up.
        let _ = client.read(&mut [0]);
        link.send(Message::Unpublish(id));
        Some(())
    }

    pub(crate) fn answer(&self, id: u32, outcome: &Result<SocketAddr, String>) {
        let line = outcome.as_ref().map_or_else(String::clone, SocketAddr::to_string);
        if let Some(mut client) = self.waiting.lock().unwrap_or_else(PoisonError::into_inner).remove(&id) {
            // The client may have gone.
            let _ = writeln!(client, "{line}");
        }
    }
}

/// The outer half, which listens.
#[derive(Default)]
pub(crate) struct Listeners(BTreeMap<u32, Forwards>);

impl Listeners {
    pub(crate) fn add(&mut self, link: &Arc<Link>, id: u32, address: SocketAddr, inner_port: u16) {
        let mut listen = || {
            let socket = TcpListener::bind(address)?;
            let bound = socket.local_addr()?;
            let forwards = Forwards::of(socket, inner_port);
            // Each listener numbers its streams in a range of its own.
            forwards.serve(link, u64::from(id) << 32);
            self.0.insert(id, forwards);
            io::Result::Ok(bound)
        };
        link.send(Message::Published(id, listen().map_err(|error| error.to_string())));
    }

    pub(crate) fn remove(&mut self, id: u32) {
        self.0.remove(&id);
    }
}
