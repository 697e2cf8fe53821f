//! Joins two connections, as after an upgrade.

use std::time::Duration;

use axum::http::header::CONNECTION;
use axum::http::{Response, StatusCode, Version};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{self, AsyncRead, AsyncWrite, AsyncWriteExt};

/// Closing a socket that has unread bytes resets it, and its peer may then lose what we sent last.
const LINGER: Duration = Duration::from_secs(10);

async fn pump(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) {
    let has_failed = io::copy(&mut from, &mut to).await.is_err();
    let _ = to.shutdown().await;
    if has_failed {
        let _ = tokio::time::timeout(LINGER, io::copy(&mut from, &mut io::sink())).await;
    }
}

/// Copies both ways until both have ended. A failure one way loses nothing that is still coming the other.
pub async fn splice(one: impl AsyncRead + AsyncWrite, other: impl AsyncRead + AsyncWrite) {
    let ((from_one, to_one), (from_other, to_other)) = (io::split(one), io::split(other));
    tokio::join!(pump(from_one, to_other), pump(from_other, to_one));
}

/// Readies a server's answer to be passed on to a client, and joins the two if it is an upgrade.
pub fn join_upgrades<B>(clients_side: OnUpgrade, response: &mut Response<B>) {
    *response.version_mut() = Version::HTTP_11;
    if response.status() != StatusCode::SWITCHING_PROTOCOLS {
        // It is about the server's connection, and the client's can serve again.
        response.headers_mut().remove(CONNECTION);
        return;
    }
    let servers_side = hyper::upgrade::on(response);
    tokio::spawn(async move {
        if let (Ok(client), Ok(server)) = tokio::join!(clients_side, servers_side) {
            splice(TokioIo::new(client), TokioIo::new(server)).await;
        }
    });
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, duplex};

    use super::*;

    #[tokio::test]
    async fn the_last_words_of_one_that_has_closed_arrive_though_the_other_still_writes() {
        let ((mut client, near), (far, mut server)) = (duplex(16), duplex(1024));
        client.write_all(b"too late").await.unwrap();
        server.write_all(&[7; 1000]).await.unwrap();
        drop(server);
        tokio::spawn(splice(near, far));
        assert_eq!(client.read_to_end(&mut Vec::new()).await.unwrap(), 1000);
    }
}
