//! The life of one connection: judged, dialled, and then relayed or read request by request.

mod dial;
mod headers;
mod http;
mod mask;
mod opening;
mod upstream;

use std::io;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader, copy_buf};
use tokio::sync::{oneshot, watch};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use self::dial::{Failure, Socket};
use self::opening::Opening;
use crate::link::Sandbox;
use crate::net::Stream;
use crate::policy::{Query, Use};
use crate::{Decision, Rule, lock};

/// For a TLS handshake, on either side.
const HANDSHAKE: Duration = Duration::from_secs(60);
const RELAY_BUFFER: usize = 64 << 10;

/// Starts tasks that end with their flow.
#[derive(Clone)]
struct Tasks(watch::Receiver<()>);

impl<F: Future<Output: Send> + Send + 'static> hyper::rt::Executor<F> for Tasks {
    fn execute(&self, task: F) {
        let mut flow = self.0.clone();
        tokio::spawn(async move {
            tokio::select! {
                biased;
                _ = flow.changed() => {}
                _ = task => {}
            }
        });
    }
}

struct Flow {
    sandbox: Arc<Sandbox>,
    tasks: Tasks,
    /// What is in use, and so must stay allowed.
    claims: Mutex<Vec<Weak<Query>>>,
}

/// Serves `stream` until it is `gone`, or a new policy forbids something that it is doing.
pub fn spawn(sandbox: Arc<Sandbox>, query: Query, stream: Stream, gone: oneshot::Receiver<()>) {
    let mut updates = sandbox.access.subscribe();
    tokio::spawn(async move {
        let (_alive, tasks) = watch::channel(());
        let flow = Arc::new(Flow { sandbox, tasks: Tasks(tasks), claims: Mutex::default() });
        let handle = stream.handle.clone();
        let revoked = async { while updates.changed().await.is_ok() && flow.is_still_allowed() {} };
        let work = async {
            // A WebSocket, or data that the guest has yet to read, outlasts the serving.
            let _claims = flow.serve(query, stream).await;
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
    /// Judges `query` now, and again on every update for as long as the result is kept.
    fn claim(&self, query: Query) -> Result<(Arc<Query>, Decision), String> {
        let query = Arc::new(query);
        let mut claims = lock(&self.claims);
        let decision = self.sandbox.decide(&query);
        if !decision.is_allowed() {
            return Err(decision.to_string());
        }
        claims.retain(|claim| claim.strong_count() > 0);
        claims.push(Arc::downgrade(&query));
        Ok((query, decision))
    }

    fn is_still_allowed(&self) -> bool {
        let claims: Vec<_> = lock(&self.claims).iter().filter_map(Weak::upgrade).collect();
        claims.iter().all(|query| {
            let decision = self.sandbox.decide(query);
            if !decision.is_allowed() {
                self.sandbox.audit(query, false, format_args!("ended by an update: {decision}"));
            }
            decision.is_allowed()
        })
    }

    /// Returns the claim on the connection as a whole.
    async fn serve(self: &Arc<Self>, mut query: Query, stream: Stream) -> Option<Arc<Query>> {
        let mut claim = None;
        if let Err(reason) = self.connect(&mut query, stream, &mut claim).await {
            self.sandbox.audit(&query, false, reason);
        }
        claim
    }

    async fn connect(
        self: &Arc<Self>,
        query: &mut Query,
        mut stream: Stream,
        claim: &mut Option<Arc<Query>>,
    ) -> Result<(), String> {
        *claim = Some(self.claim(query.clone())?.0);
        let mut socket = match dial::dial(&self.sandbox, query).await {
            Ok(socket) => Some(socket),
            // Where requests are expected, a response can tell the guest why.
            Err(Failure::Denied(_)) if self.sandbox.decide(query).grant().is_some_and(Rule::is_inspected) => {
                None
            }
            Err(Failure::Denied(reason) | Failure::Unreachable(reason)) => return Err(reason),
        };
        query.address = socket.as_ref().map(|socket| socket.address).or(query.address);
        let (held, decision) = self.claim(query.clone())?;
        *claim = Some(held);
        stream.accept();

        let may_relay = socket.is_some() && self.sandbox.decide(&query.with(Use::Stream)).is_allowed();
        let wary = self.sandbox.denies_names();
        let mut reader = opening::Reader::new(may_relay && wary);
        let opening = match &socket {
            // In some protocols the server speaks first.
            Some(upstream) if may_relay => tokio::select! {
                biased;
                opening = reader.read(&mut stream) => Some(opening?),
                _ = async { upstream.stream.peek(&mut [0]).await } => None,
            },
            _ => Some(
                timeout(HANDSHAKE, reader.read(&mut stream))
                    .await
                    .map_err(|_| "the guest sent nothing")??,
            ),
        };
        let inspect = match (&opening, &query.name) {
            (Some(Opening::Closed), _) if !may_relay => return stream.shutdown().await.or(Ok(())),
            (Some(Opening::Http), _) => true,
            (Some(Opening::Tls(_)), Some(name)) if may_relay => decision.grant().is_some_and(|rule| {
                rule.is_inspected() || (rule.is_public() && self.sandbox.access().edits_requests_to(name))
            }),
            _ => !may_relay,
        };
        if let Some(socket) = socket.take_if(|_| !inspect) {
            return self.relay(query, stream, socket, reader, claim).await;
        }
        stream.put_back(reader.into_bytes());
        let Some(Opening::Tls(server_name)) = opening else {
            http::serve(self.clone(), query.clone(), socket, stream, false, false).await;
            return Ok(());
        };
        let name =
            query.name.as_ref().ok_or("denied: TLS to a bare address cannot be inspected; use a name")?;
        if server_name.as_ref() != Some(name) {
            return Err(wrong_name(server_name.as_deref(), name));
        }
        let config = self.sandbox.gateway.server_config(name).map_err(|error| error.to_string())?;
        let handshake = async { timeout(HANDSHAKE, TlsAcceptor::from(config).accept(stream)).await? };
        let stream = (handshake.await).map_err(|error| {
            format!("TLS with the guest failed: {error}; it must trust the gateway's authority")
        })?;
        let http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
        http::serve(self.clone(), query.clone(), socket, stream, true, http2).await;
        Ok(())
    }

    /// Copies bytes both ways, though none of the guest's before its opening has been judged.
    async fn relay(
        &self,
        query: &Query,
        stream: Stream,
        mut socket: Socket,
        mut reader: opening::Reader,
        claim: &mut Option<Arc<Query>>,
    ) -> Result<(), String> {
        let (held, decision) = self.claim(query.with(Use::Stream))?;
        *claim = Some(held);
        let (mut from_guest, to_guest) = tokio::io::split(stream);
        let (from_server, mut to_server) = socket.stream.split();
        // An error of `None` is a broken connection, which is no decision.
        let outward = async {
            let opening = reader.read(&mut from_guest).await?;
            let claimed = self.judge_opening(query, &decision, opening)?;
            *claim = Some(self.claim(Query { claimed, ..query.with(Use::Stream) })?.0);
            self.sandbox.audit(query, true, format_args!("{decision}, not inspected"));
            to_server.write_all(&reader.into_bytes()).await.map_err(|_| None)?;
            pour(from_guest, to_server).await.map_err(|_| None::<String>)
        };
        let inward = async { pour(from_server, to_guest).await.map_err(|_| None) };
        tokio::try_join!(outward, inward).err().flatten().map_or(Ok(()), Err)
    }

    /// Returns the name that a relayed connection claims to be for.
    fn judge_opening(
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

async fn pour(from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
    copy_buf(&mut BufReader::with_capacity(RELAY_BUFFER, from), &mut to).await?;
    to.shutdown().await
}
