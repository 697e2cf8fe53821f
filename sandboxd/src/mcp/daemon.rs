//! Calls the daemon's API.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::header::RETRY_AFTER;
use axum::http::{Request, Response, StatusCode, request};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Failure;
use crate::text;

const MAX_ANSWER_BYTES: usize = 4 << 20;
/// One tool makes several calls, so it waits out its key's rate limit, up to this many times for each call.
const MAX_RETRIES: u32 = 10;
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// The way to the daemon.
pub(crate) trait Transport: Send + Sync {
    /// Sends a request, whose URI is only a path, with the API key. The answer may be an upgrade.
    fn send(&self, request: Request<Bytes>) -> BoxFuture<'_, Result<Response<Body>, Failure>>;
}

/// An answer that is neither a success nor an upgrade.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct Refused {
    status: StatusCode,
    message: String,
}

#[derive(Deserialize)]
struct ErrorBody {
    message: String,
    /// The message without the words that only E2B's SDKs need.
    detail: Option<String>,
}

impl Refused {
    async fn read(response: Response<Body>) -> Self {
        let status = response.status();
        let message = match parse::<ErrorBody>(response).await {
            Ok(error) => text::last_lines(&error.detail.unwrap_or(error.message), 40),
            Err(_) => format!("the daemon answered {status}"),
        };
        Self { status, message }
    }
}

pub(super) fn is_not_found(failure: &Failure) -> bool {
    failure.downcast_ref::<Refused>().is_some_and(|refused| refused.status == StatusCode::NOT_FOUND)
}

#[derive(Clone)]
pub(super) struct Daemon(pub Arc<dyn Transport>);

impl Daemon {
    pub(super) async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, Failure> {
        let response = self.send(Request::get(path).body(Bytes::new())?).await?;
        parse(response).await
    }

    pub(super) async fn post<T: DeserializeOwned>(
        &self,
        path: &str,
        body: &impl Serialize,
    ) -> Result<T, Failure> {
        let response = self.send(with_json(Request::post(path), body)?).await?;
        parse(response).await
    }

    /// A POST of which only success or failure matters.
    pub(super) async fn act(&self, path: &str, body: &impl Serialize) -> Result<(), Failure> {
        self.send(with_json(Request::post(path), body)?).await?;
        Ok(())
    }

    pub(super) async fn delete(&self, path: &str) -> Result<(), Failure> {
        self.send(Request::delete(path).body(Bytes::new())?).await?;
        Ok(())
    }

    /// A refusal becomes an error with the daemon's message.
    pub(super) async fn send(&self, request: Request<Bytes>) -> Result<Response<Body>, Failure> {
        let mut retries = 0;
        loop {
            let response = self.0.send(request.clone()).await?;
            let status = response.status();
            if status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS {
                return Ok(response);
            }
            let is_busy =
                status == StatusCode::TOO_MANY_REQUESTS && response.headers().contains_key(RETRY_AFTER);
            if !is_busy || retries == MAX_RETRIES {
                return Err(Refused::read(response).await.into());
            }
            retries += 1;
            tokio::time::sleep(RETRY_DELAY).await;
        }
    }
}

pub(super) fn with_json(head: request::Builder, body: &impl Serialize) -> Result<Request<Bytes>, Failure> {
    let json = serde_json::to_vec(body)?;
    Ok(head.header("content-type", "application/json").body(json.into())?)
}

async fn parse<T: DeserializeOwned>(response: Response<Body>) -> Result<T, Failure> {
    let body = axum::body::to_bytes(response.into_body(), MAX_ANSWER_BYTES).await?;
    serde_json::from_slice(&body).map_err(|error| {
        let why = text::last_lines(&error.to_string(), 1);
        format!("cannot understand the daemon's answer: {why}").into()
    })
}
