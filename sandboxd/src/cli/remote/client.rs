//! The CLI's side of the HTTP API.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::{Request, Response, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::runtime::{Builder, Runtime};

use crate::cli::Failure;
use crate::cli::serve::{DEFAULT_ADDRESS, URL_FILE, default_data_dir};
use crate::daemon::KEY_FILE;
use crate::text;

const MAX_LINE: usize = 32 << 20;

/// Keeps what a user typed within one part of a URL.
pub(super) fn escape(text: &str) -> String {
    utf8_percent_encode(text.trim(), NON_ALPHANUMERIC).to_string()
}

pub(super) struct Client {
    pub url: Uri,
    pub key: String,
    runtime: Runtime,
}

impl Client {
    /// From the environment, or else from what a daemon on this machine left in its data folder.
    pub(super) fn new() -> Result<Self, Failure> {
        let variable = |name| {
            std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
        };
        let local = |name| {
            std::fs::read_to_string(default_data_dir().join(name)).ok().map(|text| text.trim().to_owned())
        };
        let url =
            variable("SANDBOXD_URL").or_else(|| local(URL_FILE)).unwrap_or_else(|| DEFAULT_ADDRESS.into());
        let url = if url.contains("://") { url } else { format!("http://{url}") };
        let url: Uri = url.parse().map_err(|error| format!("SANDBOXD_URL is not a URL: {error}"))?;
        // This machine's key is not for a daemon elsewhere.
        let is_local = matches!(url.host(), Some("127.0.0.1" | "localhost" | "[::1]"))
            || variable("SANDBOXD_URL").is_none();
        let key = variable("SANDBOXD_API_KEY").or_else(|| local(KEY_FILE).filter(|_| is_local));
        let key = key.ok_or(
            "there is no API key: start `sandboxd serve`, or set SANDBOXD_API_KEY or SANDBOXD_DATA_DIR",
        )?;
        Self::at(url, key)
    }

    pub(super) fn at(url: Uri, key: String) -> Result<Self, Failure> {
        Ok(Self { url, key, runtime: Builder::new_multi_thread().worker_threads(1).enable_all().build()? })
    }

    /// `line` is a method and a path.
    pub(super) fn call(&self, line: &str, body: Option<Value>) -> Result<Value, Failure> {
        Ok(self.fetch(line, body)?.0)
    }

    /// Every page of a list. `path` ends ready for another parameter.
    pub(super) fn list(&self, path: &str) -> Result<Vec<Value>, Failure> {
        let (mut all, mut token) = (Vec::new(), Some(String::new()));
        while let Some(next) = token {
            let page;
            (page, token) =
                self.fetch(&format!("GET {path}order=asc&limit=1000&nextToken={}", escape(&next)), None)?;
            all.extend(page.as_array().into_iter().flatten().cloned());
        }
        Ok(all)
    }

    fn fetch(&self, line: &str, body: Option<Value>) -> Result<(Value, Option<String>), Failure> {
        self.runtime.block_on(async {
            let response = self.send(line, &[], body).await?;
            let token = response
                .headers()
                .get("x-next-token")
                .and_then(|token| token.to_str().ok())
                .map(String::from);
            Ok((read(response).await?, token))
        })
    }

    /// Calls `each` with every line of JSON in the answer. Returns whether that ended within `limit`.
    pub(super) fn stream(
        &self,
        line: &str,
        headers: &[(&str, String)],
        body: Value,
        limit: Duration,
        mut each: impl FnMut(Value),
    ) -> Result<bool, Failure> {
        let listen = async {
            let (mut response, mut partial) = (self.send(line, headers, Some(body)).await?, Vec::new());
            if !response.status().is_success() {
                return read(response).await.map(drop);
            }
            while let Some(frame) = response.frame().await {
                for piece in frame?.into_data().unwrap_or_default().split_inclusive(|&byte| byte == b'\n') {
                    partial.extend(piece);
                    if partial.len() > MAX_LINE {
                        return Err("a result is over the limit of 32 MiB".into());
                    } else if piece.ends_with(b"\n") {
                        each(serde_json::from_slice(&std::mem::take(&mut partial))?);
                    }
                }
            }
            Ok(())
        };
        self.runtime.block_on(async {
            tokio::time::timeout(limit, listen).await.map_or(Ok(false), |it| it.map(|()| true))
        })
    }

    /// A connection to a sandbox's agent.
    pub(super) fn agent(&self, id: &str) -> Result<UnixStream, Failure> {
        self.runtime.block_on(async {
            let upgrade = [("connection", "upgrade".into()), ("upgrade", "sandboxd-agent".into())];
            let response = self.send(&format!("GET /sandboxes/{}/agent", escape(id)), &upgrade, None).await?;
            if response.status() != StatusCode::SWITCHING_PROTOCOLS {
                return read(response).await.and(Err("the daemon did not upgrade the connection".into()));
            }
            let (far, (ours, near)) =
                (TokioIo::new(hyper::upgrade::on(response).await?), UnixStream::pair()?);
            near.set_nonblocking(true)?;
            tokio::spawn(cluster::splice(far, tokio::net::UnixStream::from_std(near)?));
            Ok(ours)
        })
    }

    async fn send(
        &self,
        line: &str,
        headers: &[(&str, String)],
        body: Option<Value>,
    ) -> Result<Response<Incoming>, Failure> {
        let (method, path) = line.split_once(' ').unwrap_or_default();
        let mut request = Request::builder()
            .method(method)
            .uri(format!("{}{path}", self.url.path().trim_end_matches('/')))
            .header("host", self.url.authority().map_or("", |authority| authority.as_str()))
            .header("x-api-key", &self.key)
            .header("content-type", "application/json");
        request = headers.iter().fold(request, |request, (name, value)| request.header(*name, value));
        let request = request.body(Full::from(body.map(|body| body.to_string()).unwrap_or_default()))?;
        let (host, secure) = (
            self.url.host().unwrap_or_default().trim_matches(['[', ']']),
            self.url.scheme_str() == Some("https"),
        );
        let stream =
            TcpStream::connect((host, self.url.port_u16().unwrap_or(if secure { 443 } else { 80 }))).await;
        let stream = stream
            .map_err(|error| format!("cannot reach {}: {error}; is `sandboxd serve` running?", self.url))?;
        stream.set_nodelay(true)?;
        if !secure {
            return exchange(stream, request).await;
        }
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        let config = rustls::ClientConfig::builder_with_provider(egressd::flags::cryptography());
        let config =
            config.with_safe_default_protocol_versions()?.with_root_certificates(roots).with_no_client_auth();
        let stream = tokio_rustls::TlsConnector::from(Arc::new(config))
            .connect(host.to_owned().try_into()?, stream)
            .await;
        exchange(
            stream.map_err(|error| {
                format!("cannot trust {}: {error}; SSL_CERT_FILE names other authorities", self.url)
            })?,
            request,
        )
        .await
    }
}

async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    request: Request<Full<Bytes>>,
) -> Result<Response<Incoming>, Failure> {
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection.with_upgrades());
    Ok(sender.send_request(request).await?)
}

async fn read(response: Response<Incoming>) -> Result<Value, Failure> {
    let status = response.status();
    let body: Value =
        serde_json::from_slice(&response.into_body().collect().await?.to_bytes()).unwrap_or_default();
    if status.is_success() {
        return Ok(body);
    }
    Err(body["message"]
        .as_str()
        .map_or_else(|| format!("the daemon answered {status}"), |why| text::last_lines(why, 40))
        .into())
}
