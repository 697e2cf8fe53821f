//! Lets a session call the daemon that it is in, as any client with its key would. So its calls meet the same checks,
//! quotas and turns, and in a cluster reach the sandbox's node.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Body;
use axum::http::header::HOST;
use axum::http::{HeaderValue, Request, Response};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::{client, server};
use hyper_util::rt::TokioIo;

use crate::api::{Api, Dispatcher, routes};
use crate::mcp::{Failure, Transport};

const PIPE_BYTES: usize = 64 << 10;

pub(super) struct OwnApi {
    dispatcher: Dispatcher,
    key: String,
}

impl OwnApi {
    pub(super) fn new(api: &Arc<Api>, key: String) -> Self {
        let dispatcher =
            Dispatcher { api: Arc::clone(api), control_plane: routes::router(api), serves_nodes: false };
        Self { dispatcher, key }
    }
}

impl Transport for OwnApi {
    /// An upgrade needs a connection, so each request gets one in memory.
    fn send(&self, mut request: Request<Bytes>) -> BoxFuture<'_, Result<Response<Body>, Failure>> {
        Box::pin(async move {
            let (clients_end, servers_end) = tokio::io::duplex(PIPE_BYTES);
            let dispatcher = self.dispatcher.clone();
            let service = hyper::service::service_fn(move |request: Request<Incoming>| {
                let answer = dispatcher.clone().answer(request.map(Body::new));
                async move { Ok::<_, Infallible>(answer.await) }
            });
            let serving =
                server::conn::http1::Builder::new().serve_connection(TokioIo::new(servers_end), service);
            tokio::spawn(serving.with_upgrades());

            let (mut sender, connection) = client::conn::http1::handshake(TokioIo::new(clients_end)).await?;
            tokio::spawn(connection.with_upgrades());
            request.headers_mut().insert(HOST, HeaderValue::from_static("localhost"));
            request.headers_mut().insert("x-api-key", self.key.parse()?);
            let response = sender.send_request(request.map(Full::new)).await?;
            Ok(response.map(Body::new))
        })
    }
}
