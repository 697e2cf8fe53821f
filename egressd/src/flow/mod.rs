//! The life of one connection: checked, dialled, and then relayed or read request by request.

pub(crate) mod dial;
mod headers;
mod http;
mod mask;
mod opening;
mod upstream;

use std::io;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::{oneshot, watch};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use self::dial::{Failure, Socket};
use self::http::Protocol;
use self::opening::Opening;
use crate::link::Sandbox;
use crate::net::Stream;
use crate::policy::{Query, Use};
use crate::{Decision, Rule, lock};

/// For a TLS handshake, on either side.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(60);
const RELAY_BUFFER: usize = 64 << 10;

/// Starts tasks that end with their flow.
#[derive(Clone)]
struct Tasks {
    flow_alive: watch::Receiver<()>,
}

impl<F: Future<Output: Send> + Send + 'static> hyper::rt::Executor<F> for Tasks {
    fn execute(&self, task: F) {
        let mut flow_alive = self.flow_alive.clone();
        tokio::spawn(async move {
            tokio::select! {
                biased;
                _ = flow_alive.changed() => {}
                _ = task => {}
            }
        });
    }
}

struct Flow {
    sandbox: Arc<Sandbox>,
    tasks: Tasks,
    /// What the flow is doing now, all of which must stay allowed.
    claims: Mutex<Vec<Weak<Query>>>,
}

/// An allowed query. While any clone is kept, a policy update that forbids the query ends the flow.
#[derive(Clone)]
struct Claim {
    query: Arc<Query>,
}

/// Why a relay ended early.
enum RelayError {
    Denied(String),
    /// A connection broke, which is no decision and is not audited.
    Broken,
}

impl From<io::Error> for RelayError {
    fn from(_: io::Error) -> Self {
        Self::Broken
    }
}

/// Serves `stream` until it is `gone`, or a new policy forbids something that it is doing.
pub fn spawn(sandbox: Arc<Sandbox>, query: Query, stream: Stream, gone: oneshot::Receiver<()>) {
    let mut updates = sandbox.access.subscribe();
    tokio::spawn(async move {
        let (_alive, flow_alive) = watch::channel(());
        let flow = Arc::new(Flow { sandbox, tasks: Tasks { flow_alive }, claims: Mutex::default() });
        let handle = stream.handle.clone();
        let revoked = async { while updates.changed().await.is_ok() && flow.is_still_allowed() {} };
        let work = async {
            // A WebSocket, or data that the guest has yet to read, outlasts `serve`.
            let _claim = flow.serve(query, stream).await;
            std::future::pending().await
        };
        tokio::select! {
            biased;
            _ = gone => {}
            () = revoked => handle.abort(),
            () = work => {}
        }
    });
}

impl Flow {
    /// Checks `query` against the policy now, and again on every update for as long as the claim is kept.
    fn claim(&self, query: Query) -> Result<(Claim, Decision), String> {
        let query = Arc::new(query);
        let mut claims = lock(&self.claims);
        let decision = self.sandbox.decide(&query);
        if !decision.is_allowed() {
            return Err(decision.to_string());
        }
        claims.retain(|claim| claim.strong_count() > 0);
        claims.push(Arc::downgrade(&query));
        Ok((Claim { query }, decision))
    }

    fn is_still_allowed(&self) -> bool {
        let claims: Vec<_> = lock(&self.claims).iter().filter_map(Weak::upgrade).collect();
        for query in claims {
            let decision = self.sandbox.decide(&query);
            if !decision.is_allowed() {
                self.sandbox.audit(&query, false, format_args!("ended by an update: {decision}"));
                return false;
            }
        }
        true
    }

    /// Returns the claim on the connection as a whole.
    async fn serve(self: &Arc<Self>, mut query: Query, stream: Stream) -> Option<Claim> {
        let mut claim = None;
        if let Err(reason) = self.connect(&mut query, stream, &mut claim).await {
            self.sandbox.audit(&query, false, reason);
        }
        claim
    }

    /// Claims `query` in place of what `slot` held. A refusal leaves the old claim in force.
    fn replace_claim(&self, slot: &mut Option<Claim>, query: Query) -> Result<Decision, String> {
        let (claim, decision) = self.claim(query)?;
        *slot = Some(claim);
        Ok(decision)
    }

    /// Dials the server, answers the guest's SYN, and then relays or inspects, as the first bytes and the rule ask.
    async fn connect(
        self: &Arc<Self>,
        query: &mut Query,
        mut stream: Stream,
        claim: &mut Option<Claim>,
    ) -> Result<(), String> {
        self.replace_claim(claim, query.clone())?;
        let mut socket = match dial::dial(&self.sandbox, query).await {
            Ok(socket) => Some(socket),
            // Where requests are expected, a response can tell the guest why.
            Err(Failure::Denied(_)) if self.sandbox.decide(query).grant().is_some_and(Rule::is_inspected) => {
                None
            }
            Err(Failure::Denied(reason) | Failure::Unreachable(reason)) => return Err(reason),
        };
        if let Some(socket) = &socket {
            query.address = socket.address;
        }
        let decision = self.replace_claim(claim, query.clone())?;
        stream.accept();

        let may_relay = socket.is_some() && self.sandbox.decide(&query.with(Use::Stream)).is_allowed();
        // Plain HTTP in a relay could name a denied host.
        let find_http = may_relay && self.sandbox.denies_names();
        let mut reader = opening::Reader::new(find_http);
        let opening = match &mut socket {
            // In some protocols the server speaks first.
            Some(upstream) if may_relay => tokio::select! {
                biased;
                opening = reader.read(&mut stream) => Some(opening?),
                _ = upstream.stream.fill_buf() => None,
            },
            _ => match timeout(HANDSHAKE_TIMEOUT, reader.read(&mut stream)).await {
                Ok(opening) => Some(opening?),
                Err(_) => return Err("the guest sent nothing".into()),
            },
        };
        let inspect = match (&opening, &query.name) {
            (Some(Opening::Closed), _) if !may_relay => {
                _ = stream.shutdown().await;
                return Ok(());
            }
            (Some(Opening::Http), _) => true,
            (Some(Opening::Tls(_)), Some(name)) if may_relay => decision.grant().is_some_and(|rule| {
                rule.is_inspected() || (rule.is_public() && self.sandbox.access().edits_requests_to(name))
            }),
            _ => !may_relay,
        };
        if !inspect && let Some(socket) = socket.take() {
            return self.relay(query, stream, socket, reader, claim).await;
        }
        stream.put_back(reader.into_bytes());
        let Some(Opening::Tls(server_name)) = opening else {
            http::serve(self.clone(), query.clone(), socket, stream, Protocol::PLAIN).await;
            return Ok(());
        };
        let name =
            query.name.as_ref().ok_or("denied: TLS to a bare address cannot be inspected; use a name")?;
        if server_name.as_ref() != Some(name) {
            return Err(wrong_name(server_name.as_deref(), name));
        }
        let config = self.sandbox.gateway.guest_tls().config(name).map_err(|error| error.to_string())?;
        let stream =
            within(HANDSHAKE_TIMEOUT, TlsAcceptor::from(config).accept(stream)).await.map_err(|error| {
                format!("TLS with the guest failed: {error}; it must trust the gateway's authority")
            })?;
        let (_, session) = stream.get_ref();
        let http2 = session.alpn_protocol() == Some(b"h2");
        http::serve(self.clone(), query.clone(), socket, stream, Protocol { tls: true, http2 }).await;
        Ok(())
    }

    /// Copies bytes both ways, though none of the guest's before its opening has been checked.
    async fn relay(
        &self,
        query: &Query,
        stream: Stream,
        socket: Socket,
        mut reader: opening::Reader,
        claim: &mut Option<Claim>,
    ) -> Result<(), String> {
        let decision = self.replace_claim(claim, query.with(Use::Stream))?;
        let (mut from_guest, to_guest) = tokio::io::split(stream);
        let (from_server, mut to_server) = tokio::io::split(socket.stream);
        let outward = async {
            let opening = reader.read(&mut from_guest).await.map_err(RelayError::Denied)?;
            let claimed = self.check_opening(query, &decision, opening).map_err(RelayError::Denied)?;
            self.replace_claim(claim, Query { claimed, ..query.with(Use::Stream) })
                .map_err(RelayError::Denied)?;
            self.sandbox.audit(query, true, format_args!("{decision}, not inspected"));
            to_server.write_all(&reader.into_bytes()).await?;
            to_server.flush().await?;
            copy_and_shut_down(from_guest, to_server).await
        };
        let inward = copy_and_shut_down(from_server, to_guest);
        match tokio::try_join!(outward, inward) {
            Err(RelayError::Denied(reason)) => Err(reason),
            Ok(_) | Err(RelayError::Broken) => Ok(()),
        }
    }

    /// Returns the name that a relayed connection claims to be for.
    fn check_opening(
        &self,
        query: &Query,
        decision: &Decision,
        opening: Opening,
    ) -> Result<Option<String>, String> {
        let public = decision.grant().is_some_and(Rule::is_public);
        match (opening, &query.name) {
            (Opening::Tls(None), _) if public && self.sandbox.denies_names() => {
                Err("denied: TLS without a server name could get round the deny rules".into())
            }
            (Opening::Tls(None), _) if public => Ok(None),
            (Opening::Tls(sent), Some(name)) if sent.as_ref() != Some(name) => {
                Err(wrong_name(sent.as_deref(), name))
            }
            (Opening::Tls(sent), _) => Ok(sent),
            (Opening::Http, _) => Err("denied: the server spoke first, so HTTP cannot be inspected".into()),
            _ => Ok(None),
        }
    }
}

fn wrong_name(sent: Option<&str>, dialled: &str) -> String {
    format!(
        "denied: the TLS server name is {}, but the connection is to {dialled}",
        sent.unwrap_or("missing")
    )
}

async fn copy_and_shut_down(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
) -> Result<(), RelayError> {
    let mut buffer = vec![0; RELAY_BUFFER];
    while let count @ 1.. = from.read(&mut buffer).await? {
        to.write_all(&buffer[..count]).await?;
        // TLS to a proxy may hold bytes back.
        to.flush().await?;
    }
    Ok(to.shutdown().await?)
}

/// Runs an I/O operation with a timeout, which becomes an I/O error.
async fn within<T>(limit: Duration, operation: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout(limit, operation).await?
}
