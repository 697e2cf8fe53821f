//! Copies bytes between two connections, as a proxy does after an HTTP upgrade.

use std::time::Duration;

use axum::http::header::CONNECTION;
use axum::http::{Response, StatusCode, Version};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{self, AsyncRead, AsyncWrite, AsyncWriteExt};

/// Closing a socket that has unread bytes resets it, and its peer may then lose what we sent last.
const LINGER_TIMEOUT: Duration = Duration::from_secs(10);

async fn pump(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) {
    let has_failed = io::copy(&mut from, &mut to).await.is_err();
    let _ = to.shutdown().await;
    if has_failed {
        let _ = tokio::time::timeout(LINGER_TIMEOUT, io::copy(&mut from, &mut io::sink())).await;
    }
}

/// Copies in both directions until both have ended. A failure in one direction loses no bytes of the other.
pub async fn splice(one: impl AsyncRead + AsyncWrite, other: impl AsyncRead + AsyncWrite) {
    let (from_one, to_one) = io::split(one);
    let (from_other, to_other) = io::split(other);
    tokio::join!(pump(from_one, to_other), pump(from_other, to_one));
}

/// Prepares a server's response to be passed on to a client. If the response is an upgrade, splices the two connections.
pub fn join_upgrades<B>(client_upgrade: OnUpgrade, response: &mut Response<B>) {
    *response.version_mut() = Version::HTTP_11;
    if response.status() != StatusCode::SWITCHING_PROTOCOLS {
        // The header describes the server's connection. The client's connection can be reused.
        response.headers_mut().remove(CONNECTION);
        return;
    }
    let server_upgrade = hyper::upgrade::on(response);
    tokio::spawn(async move {
        if let (Ok(client), Ok(server)) = tokio::join!(client_upgrade, server_upgrade) {
            splice(TokioIo::new(client), TokioIo::new(server)).await;
        }
    });
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, duplex};

    use super::*;

    #[tokio::test]
    async fn a_closed_servers_last_bytes_arrive_though_the_client_still_writes() {
        let (mut client, near) = duplex(16);
        let (far, mut server) = duplex(1024);
        client.write_all(b"too late").await.unwrap();
        server.write_all(&[7; 1000]).await.unwrap();
        drop(server);
        tokio::spawn(splice(near, far));
        assert_eq!(client.read_to_end(&mut Vec::new()).await.unwrap(), 1000);
    }
}
