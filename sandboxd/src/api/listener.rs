//! Accepts connections, with or without TLS.

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use axum::http::HeaderValue;
use axum::http::header::{CONNECTION, EXPECT};
use axum::response::Response;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use rustls::server::WantsServerCert;
use rustls::{ConfigBuilder, ServerConfig};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;

use super::access::Peer;
use super::request_body::drained_on_drop;
use super::tls_files::TlsFiles;
use super::{AutoTls, Dispatcher};

/// Further connections wait in the listen queue.
const MAX_CONNECTIONS: usize = 16_384;
/// The timeout of a TLS handshake, and of the wait for the next request's headers. It is longer than any SDK
/// keeps an idle connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(620);
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(200);
/// How every TLS connection begins, and no HTTP request does.
const TLS_HANDSHAKE_BYTE: u8 = 22;

/// How a listener speaks TLS.
#[derive(Clone)]
pub(crate) enum Tls {
    Never,
    Always(TlsAcceptor),
    /// One port takes both HTTP and HTTPS.
    IfAsked(TlsAcceptor),
}

pub(crate) fn auto_tls_acceptor(tls: Arc<AutoTls>) -> Result<TlsAcceptor, String> {
    Ok(TlsAcceptor::from(Arc::new(server_config()?.with_cert_resolver(tls))))
}

fn server_config() -> Result<ConfigBuilder<ServerConfig, WantsServerCert>, String> {
    let builder = ServerConfig::builder_with_provider(egressd::flags::cryptography());
    Ok(builder
        .with_safe_default_protocol_versions()
        .map_err(|error| error.to_string())?
        .with_no_client_auth())
}

pub(crate) fn tls_acceptor(certificate: &Path, key: &Path) -> Result<TlsAcceptor, String> {
    let files = TlsFiles::open(certificate, key)?;
    Ok(TlsAcceptor::from(Arc::new(server_config()?.with_cert_resolver(Arc::new(files)))))
}

pub(crate) async fn listen(listener: TcpListener, tls: Tls, dispatcher: Dispatcher) {
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(permit) = Arc::clone(&permits).acquire_owned().await {
        let (stream, address) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                continue;
            }
        };
        let tls = tls.clone();
        let dispatcher = dispatcher.clone();
        tokio::spawn(async move {
            serve_connection(stream, Peer(address.ip()), tls, dispatcher).await;
            drop(permit);
        });
    }
}

async fn serve_connection(stream: TcpStream, peer: Peer, tls: Tls, dispatcher: Dispatcher) {
    // If this fails, the connection is only slower.
    let _ = stream.set_nodelay(true);
    let acceptor = match tls {
        Tls::Always(acceptor) => Some(acceptor),
        Tls::IfAsked(acceptor) if begins_with_tls(&stream).await => Some(acceptor),
        Tls::IfAsked(_) | Tls::Never => None,
    };
    match acceptor {
        Some(tls) => {
            if let Ok(Ok(stream)) = tokio::time::timeout(IDLE_TIMEOUT, tls.accept(stream)).await {
                serve_http(stream, peer, dispatcher).await;
            }
        }
        None => serve_http(stream, peer, dispatcher).await,
    }
}

async fn begins_with_tls(stream: &TcpStream) -> bool {
    let mut first = [0];
    // After a failure, HTTP finds the connection closed or times out.
    let _ = tokio::time::timeout(IDLE_TIMEOUT, stream.peek(&mut first)).await;
    first == [TLS_HANDSHAKE_BYTE]
}

async fn serve_http(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    peer: Peer,
    dispatcher: Dispatcher,
) {
    let service = hyper::service::service_fn(move |request| answer(dispatcher.clone(), peer, request));
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT);
    // An error means that the client hung up or sent invalid HTTP, which is not worth a line of the log.
    let _ = builder.serve_connection(TokioIo::new(stream), service).with_upgrades().await;
}

async fn answer(
    dispatcher: Dispatcher,
    peer: Peer,
    mut request: hyper::Request<Incoming>,
) -> Result<Response, Infallible> {
    // A node is not to blame for the requests that it forwards.
    if !dispatcher.serves_nodes {
        request.extensions_mut().insert(peer);
    }
    let waits_to_send_body = request.headers().contains_key(EXPECT);
    let mut response = dispatcher.answer(request.map(drained_on_drop)).await;
    // Such a client may now leave its body out, and its next request would be taken for that body.
    if waits_to_send_body && !response.status().is_informational() {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    Ok(response)
}
