//! Lends one machine's network to a gateway that has none, as on the emulated host. It is no part of the API.
//!
//! Each connection to the exit carries one request and its answer, a line each. After a successful `connect` it
//! carries that connection's bytes. Both ends are one program, so nothing is versioned.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io, thread};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, Semaphore};
use tokio::time::timeout;

use crate::head::read_until;
use crate::resolver::Resolver;
use crate::route::is_local;

/// Holds an [`Exit`], for the program that is to use it.
pub const VARIABLE: &str = "SANDBOXD_EXIT";
/// For a request to arrive, for its work, and for a server's silence once its client has stopped sending.
const TIMEOUT: Duration = Duration::from_secs(60);
/// Further ones wait, so that guests cannot take all of this process's descriptors.
const MAX_CONNECTIONS: usize = 4096;

/// Where an exit listens on loopback, and the token that keeps other users, and guests, from using it.
#[derive(Clone)]
pub struct Exit {
    /// The port of 127.0.0.1.
    pub port: u16,
    token: String,
}

#[derive(Serialize, Deserialize)]
enum Request {
    Resolve(String),
    /// Asks which of these addresses are the machine's own.
    FindLocal(Vec<IpAddr>),
    Connect(SocketAddr),
}

type Answer = Result<Vec<IpAddr>, String>;

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.port, self.token)
    }
}

impl FromStr for Exit {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parsed = text.split_once(':').and_then(|(port, token)| Some((port.parse().ok()?, token.into())));
        let (port, token) = parsed.ok_or_else(|| format!("{VARIABLE} is sandboxd's own; unset it"))?;
        Ok(Self { port, token })
    }
}

impl Exit {
    /// Serves on a thread of its own, until this process ends.
    pub fn start() -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        listener.set_nonblocking(true)?;
        let token = crate::hex(&crate::random::<32>().map_err(io::Error::other)?);
        let exit = Self { port: listener.local_addr()?.port(), token: token.clone() };
        let listener = {
            let _context = runtime.enter();
            TcpListener::from_std(listener)?
        };
        thread::Builder::new()
            .name("exit".into())
            .spawn(move || runtime.block_on(accept(listener, token)))?;
        Ok(exit)
    }

    pub(crate) async fn resolve(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        Ok(self.ask(Request::Resolve(name.into())).await?.0)
    }

    pub(crate) async fn find_local(&self, addresses: Vec<IpAddr>) -> io::Result<Vec<IpAddr>> {
        Ok(self.ask(Request::FindLocal(addresses)).await?.0)
    }

    pub(crate) async fn connect(&self, target: SocketAddr) -> io::Result<TcpStream> {
        Ok(self.ask(Request::Connect(target)).await?.1)
    }

    async fn ask(&self, request: Request) -> io::Result<(Vec<IpAddr>, TcpStream)> {
        let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)).await?;
        send(&mut stream, &(&self.token, request)).await?;
        let answer: Answer = receive(&mut stream).await?;
        Ok((answer.map_err(io::Error::other)?, stream))
    }
}

async fn send(stream: &mut TcpStream, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    stream.write_all(&line).await
}

async fn receive<T: DeserializeOwned>(stream: &mut TcpStream) -> io::Result<T> {
    Ok(serde_json::from_slice(&read_until(stream, b"\n").await?)?)
}

async fn accept(listener: TcpListener, token: String) {
    let shared = Arc::new((token, Resolver::default()));
    let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(permit) = Arc::clone(&room).acquire_owned().await {
        let Ok((client, _)) = listener.accept().await else {
            // Out of descriptors, most likely, until another connection ends.
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        let shared = Arc::clone(&shared);
        tokio::spawn(async move {
            let _permit = permit;
            let (token, resolver) = &*shared;
            // After a failure, the client sees its connection close.
            let _ = serve(client, token, resolver).await;
        });
    }
}

async fn serve(mut client: TcpStream, token: &str, resolver: &Resolver) -> io::Result<()> {
    let (given, request): (String, Request) = timeout(TIMEOUT, receive(&mut client)).await??;
    // The time that comparing hashes takes tells nothing of the token.
    let hash = |text: &str| ring::digest::digest(&ring::digest::SHA256, text.as_bytes());
    if hash(&given).as_ref() != hash(token).as_ref() {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let mut server = None;
    let work = async {
        match request {
            Request::Resolve(name) => resolver.look_up(&name, &resolver.new_permits()).await,
            Request::FindLocal(addresses) => Ok(addresses.into_iter().filter(|&ip| is_local(ip)).collect()),
            Request::Connect(target) => {
                server = Some(TcpStream::connect(target).await?);
                Ok(Vec::new())
            }
        }
    };
    let answer: Answer = tokio::select! {
        outcome = timeout(TIMEOUT, work) => outcome?.map_err(|error| error.to_string()),
        // A client that waits for its answer sends nothing, so it has given up.
        _ = client.read_u8() => return Ok(()),
    };
    send(&mut client, &answer).await?;
    let Some(server) = server else { return Ok(()) };
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    rustix::net::sockopt::set_socket_keepalive(&server, true)?;
    relay(client, server).await
}

/// A reset of the gateway's arrives here as a mere end of its bytes. So a server that is silent after that is given up.
async fn relay(mut client: TcpStream, mut server: TcpStream) -> io::Result<()> {
    let (mut from_client, mut to_client) = client.split();
    let (mut from_server, mut to_server) = server.split();
    let heard = Notify::new();
    let inward = async {
        let mut buffer = vec![0; 64 << 10];
        while let count @ 1.. = from_server.read(&mut buffer).await? {
            to_client.write_all(&buffer[..count]).await?;
            heard.notify_one();
        }
        to_client.shutdown().await
    };
    let outward = async {
        tokio::io::copy(&mut from_client, &mut to_server).await?;
        to_server.shutdown().await
    };
    tokio::pin!(inward, outward);
    tokio::select! {
        ended = &mut inward => {
            ended?;
            return outward.await;
        }
        ended = &mut outward => ended?,
    }
    let silence = async { while timeout(TIMEOUT, heard.notified()).await.is_ok() {} };
    tokio::select! {
        ended = inward => ended,
        () = silence => Ok(()),
    }
}
