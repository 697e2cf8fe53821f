//! Requests: each is parsed, checked and written anew, so the server sees only what was checked.

use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::header::{CONNECTION, CONTENT_TYPE, HOST, HeaderValue};
use hyper::http::request::Parts;
use hyper::rt::Executor;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode, Uri, Version};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};

use super::dial::{Failure, Socket};
use super::mask::{Mask, Masked};
use super::upstream::Upstream;
use super::{Claim, Flow, headers};
use crate::access::Injected;
use crate::policy::{Path, Query, Use, normal_name, split_port};

pub const MAX_HEAD: u32 = 256 << 10;
pub const MAX_HEADERS: usize = 256;
const MAX_STREAMS: u32 = 128;
const MAX_METHOD_OVERRIDES: usize = 4;

/// What the guest speaks on a connection.
#[derive(Clone, Copy)]
pub struct Protocol {
    pub tls: bool,
    pub http2: bool,
}

impl Protocol {
    /// HTTP/1 without TLS.
    pub const PLAIN: Self = Self { tls: false, http2: false };
}

type Reply = Response<Either<Masked, Full<Bytes>>>;

struct Refusal {
    status: StatusCode,
    reason: String,
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Denied(reason) => forbidden(reason),
            Failure::Unreachable(reason) => Self { status: StatusCode::BAD_GATEWAY, reason },
        }
    }
}

fn forbidden(reason: String) -> Refusal {
    Refusal { status: StatusCode::FORBIDDEN, reason }
}

fn malformed(reason: &str) -> Refusal {
    let reason = format!("denied: the request cannot be passed on, as {reason}");
    Refusal { status: StatusCode::BAD_REQUEST, reason }
}

struct Proxy {
    flow: Arc<Flow>,
    query: Query,
    tls: bool,
    upstream: Upstream,
}

pub async fn serve(
    flow: Arc<Flow>,
    query: Query,
    first_socket: Option<Socket>,
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    protocol: Protocol,
) {
    let Protocol { tls, http2 } = protocol;
    let upstream = Upstream::new(flow.clone(), query.clone(), first_socket, protocol);
    let proxy = Arc::new(Proxy { flow: flow.clone(), query: query.clone(), tls, upstream });
    let service = service_fn(move |request| {
        let proxy = proxy.clone();
        async move { Ok::<_, Infallible>(proxy.answer(request).await) }
    });
    let stream = TokioIo::new(stream);
    let served = if http2 {
        let mut server = http2::Builder::new(flow.tasks.clone());
        server.auto_date_header(false).max_concurrent_streams(MAX_STREAMS).max_header_list_size(MAX_HEAD);
        server.serve_connection(stream, service).await
    } else {
        let mut server = http1::Builder::new();
        server.auto_date_header(false).preserve_header_case(true).max_headers(MAX_HEADERS);
        // `nc` closes its half after the request. In TLS that means the client has left.
        server.half_close(!tls);
        server.max_buf_size(MAX_HEAD as usize).serve_connection(stream, service).with_upgrades().await
    };
    if let Err(error) = served
        && error.is_parse()
    {
        let advice = format!("other protocols need the rule `tcp://{}:{}`", query.host(), query.port);
        flow.sandbox.audit(&query, false, format_args!("denied: not valid HTTP: {error}; {advice}"));
    }
}

/// The request's path, without dot segments, and its query string.
fn target_to_send(head: &Parts, path: &Path) -> Result<Uri, Refusal> {
    let path = path.rewritten().unwrap_or(head.uri.path());
    let is_server_wide = path == "*" && head.method == Method::OPTIONS;
    if !path.starts_with('/') && !is_server_wide {
        return Err(malformed("its target is not a path"));
    }
    let target = match head.uri.query() {
        Some(query_string) => format!("{path}?{query_string}"),
        None => path.to_owned(),
    };
    target.parse().map_err(|_| malformed("its path is invalid"))
}

impl Proxy {
    async fn answer(&self, request: Request<Incoming>) -> Reply {
        let method = request.method().to_string();
        let path = Path::new(request.uri().path());
        let mut query = self.query.with(Use::Request { tls: self.tls, method, path: path.clone() });
        let version = request.version();
        let is_head = request.method() == Method::HEAD;
        let Refusal { status, reason } = match self.forward(&mut query, &path, request).await {
            Ok(reply) => return reply,
            Err(refusal) => refusal,
        };
        self.flow.sandbox.audit(&query, false, &reason);
        // hyper drops the body of an answer to HEAD only in HTTP/1.
        let text = if is_head { String::new() } else { format!("egressd: {reason}\n") };
        let mut reply = Response::new(Either::Right(Full::from(text)));
        *reply.status_mut() = status;
        reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
        if status == StatusCode::BAD_REQUEST && version != Version::HTTP_2 {
            reply.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        reply
    }

    /// Checks that every authority in the request is the one dialled, and returns the `Host` to send.
    fn host(&self, head: &Parts, query: &mut Query) -> Result<HeaderValue, Refusal> {
        let authorities = headers::authorities(head).map_err(malformed)?;
        if authorities.is_empty() && head.version == Version::HTTP_10 {
            return query.host().parse().map_err(|_| malformed("its host is invalid"));
        }
        let first = *authorities.first().ok_or_else(|| malformed("it names no host"))?;
        let Some(name) = &query.name else {
            // A bare address was allowed whatever it serves, except for names that are denied.
            let (host, _) = split_port(first).ok_or_else(|| malformed("its host is invalid"))?;
            query.claimed = normal_name(host);
            if query.claimed.is_none() && host.parse::<std::net::IpAddr>().is_err() {
                return Err(malformed("its host is invalid"));
            }
            return first.parse().map_err(|_| malformed("its host is invalid"));
        };
        for authority in authorities {
            let same = |(host, port): (&str, Option<u16>)| {
                normal_name(host).as_ref() == Some(name) && port.is_none_or(|port| port == query.port)
            };
            if !split_port(authority).is_some_and(same) {
                let reason = format!(
                    "denied: the request is for {authority}, but the connection is to {name}:{}",
                    query.port
                );
                return Err(forbidden(reason));
            }
        }
        // A signature may cover the port as the guest wrote it.
        let host = if first.contains(':') { format!("{name}:{}", query.port) } else { name.clone() };
        host.parse().map_err(|_| malformed("its host is invalid"))
    }

    async fn forward(
        &self,
        query: &mut Query,
        path: &Path,
        request: Request<Incoming>,
    ) -> Result<Reply, Refusal> {
        let (mut head, body) = request.into_parts();
        if head.method.as_str().eq_ignore_ascii_case("CONNECT") {
            return Err(forbidden("denied: CONNECT is not carried; connect to the host itself".into()));
        }
        if !headers::has_plain_framing(&head.headers) {
            return Err(malformed("its length is ambiguous"));
        }
        let host = self.host(&head, query)?;
        head.uri = target_to_send(&head, path)?;

        let (claim, decision) = self.flow.claim(query.clone()).map_err(forbidden)?;
        for (index, method) in headers::method_overrides(&head.headers).enumerate() {
            if index >= MAX_METHOD_OVERRIDES {
                return Err(malformed("it overrides its method more than four times"));
            }
            let other = query.with(Use::Request { tls: self.tls, method, path: path.clone() });
            self.flow.claim(other).map_err(forbidden)?;
        }
        let websocket = head.method == Method::GET && headers::is_websocket(&head.headers);
        let upgrade = head.extensions.remove::<OnUpgrade>().filter(|_| websocket);
        headers::clean_request(&mut head.headers);
        head.headers.insert(HOST, host);
        if upgrade.is_some() {
            headers::set_websocket(&mut head.headers);
        }

        let sender = self.upstream.sender().await?;
        let carries_secrets =
            self.tls && decision.grant().is_some_and(|rule| rule.is_inspected() || rule.is_public());
        let Injected { names, masked } = match query.name.as_ref().filter(|_| carries_secrets) {
            Some(name) => self.flow.sandbox.access().inject(name, &mut head).map_err(malformed)?,
            None => Injected::default(),
        };
        self.flow.sandbox.audit_with(query, true, decision, |record| record.secrets = names);
        let response = self.upstream.send(sender, Request::from_parts(head, body)).await?;
        let (mut head, body) = response.into_parts();

        let mask = Mask::new(&masked);
        headers::clean_response(&mut head.headers);
        mask.headers(&mut head.headers);
        if !masked.is_empty() {
            head.extensions.remove::<hyper::ext::ReasonPhrase>();
        }
        head.version = Version::HTTP_11;
        if head.status == StatusCode::SWITCHING_PROTOCOLS {
            let server_upgrade = head.extensions.remove::<OnUpgrade>();
            let Some((guest, server)) = upgrade.zip(server_upgrade) else {
                return Err(Failure::Unreachable("the server switched protocols unasked".into()).into());
            };
            self.splice(guest, server, claim.clone());
            headers::set_websocket(&mut head.headers);
        }
        Ok(Response::from_parts(head, Either::Left(Masked::new(body, mask, claim))))
    }

    /// Copies a WebSocket's bytes both ways, once both sides have upgraded.
    fn splice(&self, guest: OnUpgrade, server: OnUpgrade, claim: Claim) {
        self.flow.tasks.execute(async move {
            let _claim = claim;
            if let Ok((guest, server)) = tokio::try_join!(guest, server) {
                _ = tokio::io::copy_bidirectional(&mut TokioIo::new(guest), &mut TokioIo::new(server)).await;
            }
        });
    }
}
