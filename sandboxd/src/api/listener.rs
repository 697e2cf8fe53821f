//! Accepts connections, with or without TLS.

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;

use super::Dispatcher;

/// More wait to be accepted.
const MAX_CONNECTIONS: usize = 16_384;
/// For a handshake, and for the next request's head. Longer than any SDK keeps an idle connection.
const PATIENCE: Duration = Duration::from_secs(620);

pub(crate) fn tls_acceptor(certificate: &Path, key: &Path) -> Result<TlsAcceptor, String> {
    let blame = |path: &Path, error: &dyn std::fmt::Display| {
        format!("cannot use {} for TLS: {error}", path.display())
    };
    let chain = CertificateDer::pem_file_iter(certificate)
        .and_then(Iterator::collect)
        .map_err(|e| blame(certificate, &e))?;
    let secret = PrivateKeyDer::from_pem_file(key).map_err(|error| blame(key, &error))?;
    let config = rustls::ServerConfig::builder_with_provider(egressd::flags::cryptography())
        .with_safe_default_protocol_versions();
    let config =
        config.map_err(|error| error.to_string())?.with_no_client_auth().with_single_cert(chain, secret);
    Ok(Arc::new(config.map_err(|error| blame(certificate, &error))?).into())
}

pub(crate) async fn listen(listener: TcpListener, tls: Option<TlsAcceptor>, dispatcher: Dispatcher) {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(place) = Arc::clone(&places).acquire_owned().await {
        let stream = match listener.accept().await {
            Ok((stream, _)) => stream,
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(Duration::from_millis(200)).await;
                continue;
            }
        };
        // Only slower without.
        let _ = stream.set_nodelay(true);
        let (tls, dispatcher) = (tls.clone(), dispatcher.clone());
        tokio::spawn(async move {
            let _place = place;
            let Some(tls) = tls else { return converse(stream, dispatcher).await };
            if let Ok(Ok(stream)) = tokio::time::timeout(PATIENCE, tls.accept(stream)).await {
                converse(stream, dispatcher).await;
            }
        });
    }
}

async fn converse(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, dispatcher: Dispatcher) {
    let service = hyper::service::service_fn(move |request: hyper::Request<_>| {
        let dispatcher = dispatcher.clone();
        async move { Ok::<_, Infallible>(dispatcher.answer(request.map(Body::new)).await) }
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(PATIENCE);
    // A client that hangs up or speaks nonsense is its own affair.
    let _ = builder.serve_connection(TokioIo::new(stream), service).with_upgrades().await;
}
