//! Lets reqwest use a connection that someone else has made, which it can do only through a Unix socket.

use std::io;
use std::net::TcpStream;
use std::path::PathBuf;
use std::time::Duration;

use ring::rand::{SystemRandom, generate};
use tokio::net::{UnixListener, UnixStream};

use super::runtime::Background;
use crate::digest::hex;

const ACCEPT_TIMEOUT: Duration = Duration::from_secs(60);

/// Returns an abstract socket's name. This process's first connection to it leads to `server`.
pub(super) fn offer(server: TcpStream, runtime: &Background) -> io::Result<PathBuf> {
    let random: [u8; 32] =
        generate(&SystemRandom::new()).map_err(|_| io::Error::other("no random numbers"))?.expose();
    let name = PathBuf::from(format!("\0sandboxd-pull-{}", hex(&random)));
    server.set_nonblocking(true)?;
    runtime.wait_for(async move {
        let listener = UnixListener::bind(&name)?;
        let mut server = tokio::net::TcpStream::from_std(server)?;
        // After a failure, the client sees its connection close.
        tokio::spawn(async move {
            let mut client = tokio::time::timeout(ACCEPT_TIMEOUT, accept_own(listener)).await??;
            tokio::io::copy_bidirectional_with_sizes(&mut client, &mut server, 8 << 10, 256 << 10).await
        });
        Ok(name)
    })?
}

/// Any process may connect to an abstract socket.
async fn accept_own(listener: UnixListener) -> io::Result<UnixStream> {
    loop {
        let (client, _) = listener.accept().await?;
        if client.peer_cred()?.pid() == Some(std::process::id().cast_signed()) {
            return Ok(client);
        }
    }
}
