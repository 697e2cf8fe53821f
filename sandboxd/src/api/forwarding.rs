//! In a cluster, takes each request to the node that can answer it. That node checks the caller's rights.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::{HeaderValue, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use cluster::{Mark, Node, Wish};
use futures_util::StreamExt;
use futures_util::future::try_join_all;
use futures_util::stream::FuturesUnordered;
use serde_json::Value;
use tokio::sync::Semaphore;

use super::exchange::{NEXT_TOKEN, Paging, Query, header, parse, parse_timestamp, read_body};
use super::routes::authenticate;
use super::{Dispatcher, addressee, guest, nodes};
use crate::daemon::{Cluster, Kind, NEWS_PATH, Result, Whereabouts};

/// How many nodes have passed a request on. One without it is a node's own.
const HOPS: &str = "sandboxd-hops";
/// The change by which the sender takes the receiver to be the owner.
const MARK: &str = "sandboxd-mark";
const MAX_HOPS: u8 = 4;
/// For each node's part of a list.
const PATIENCE: Duration = Duration::from_secs(30);
const MAX_PAGE_BYTES: usize = 256 << 20;
/// A signed URL needs no key and names no sandbox, so every node is asked. Only this many are at once.
static SEARCHES: Semaphore = Semaphore::const_new(16);

enum Subject {
    Sandbox(String),
    /// A call with a small body, which can be made again. With whether it is a resume.
    Call(String, bool),
    Create,
    List,
    SignedUrl,
    /// A build's state is in the memory of one node.
    Build,
    Node(Option<Arc<Node>>),
}

fn subject(cluster: &Cluster, request: &Request) -> Subject {
    if let Some((id, _)) = addressee(request) {
        return Subject::Sandbox(id);
    }
    let decode = |part| percent_encoding::percent_decode_str(part).decode_utf8_lossy().into_owned();
    let parts = Vec::from_iter(
        request.uri().path().split('/').skip(1).skip_while(|part| ["v2", "v3"].contains(part)),
    );
    match (request.method(), &parts[..]) {
        (&Method::POST, ["sandboxes"]) => Subject::Create,
        (&Method::GET, ["sandboxes"]) => Subject::List,
        (&Method::POST, ["sandboxes", id, "connect" | "resume"]) => Subject::Call(decode(id), true),
        (_, ["sandboxes", id, "agent"]) => Subject::Sandbox(decode(id)),
        (_, ["sandboxes", id, ..]) => Subject::Call(decode(id), false),
        (_, ["files"]) => Subject::SignedUrl,
        (&Method::POST, ["templates"]) | (_, ["templates", _, "files" | "builds", _, ..]) => Subject::Build,
        (_, ["uploads", token]) => Subject::Node(cluster.members().maker_of(token)),
        (_, ["nodes", node, ..]) => Subject::Node(nodes::called(cluster, &decode(node))),
        _ => Subject::Node(None),
    }
}

async fn buffer(request: Request) -> Result<(Parts, Bytes)> {
    let (head, body) = request.into_parts();
    Ok((head, read_body(body).await?))
}

/// With another hop to its name.
fn onward(mut request: Request, hops: u8) -> Request {
    request.headers_mut().insert(HOPS, u16::from(hops + 1).into());
    request
}

impl Dispatcher {
    pub(super) async fn route(&self, cluster: &Cluster, mut request: Request) -> Result<Response> {
        let [hops, mark] =
            [HOPS, MARK].map(|name| request.headers_mut().remove(name).filter(|_| self.is_for_nodes));
        let hops = match hops.and_then(|hops| hops.to_str().ok()?.parse::<u8>().ok()) {
            None if self.is_for_nodes => return self.answer_node(request).await,
            hops => hops.unwrap_or(0).min(MAX_HOPS),
        };
        let mark = mark.and_then(|mark| serde_json::from_slice(mark.as_bytes()).ok());
        let node = match subject(cluster, &request) {
            Subject::Sandbox(id) => return self.pass_to_owner(cluster, &id, request, (hops, mark)).await,
            Subject::Call(id, resumes) => {
                return self.call(cluster, (&id, resumes), request, (hops, mark)).await;
            }
            _ if hops > 0 => None,
            Subject::Create => return self.create(cluster, request).await,
            Subject::List => return self.list(cluster, request).await,
            Subject::SignedUrl => {
                self.find_signer(cluster, &request.method().clone(), request.uri().clone()).await
            }
            Subject::Build => {
                let key = Some(authenticate(&self.api, request.headers())?.tenant.clone());
                cluster.members().rank(&Wish { key, ..Wish::default() }).into_iter().next()
            }
            Subject::Node(node) => node,
        };
        match node.filter(|node| node.id != cluster.members().me()) {
            Some(node) => Ok(cluster.mesh.send(&node.id, onward(request, hops)).await?),
            None => Ok(self.answer_here(request).await),
        }
    }

    /// Anything else is a node that wants to know whether we are alive.
    async fn answer_node(&self, request: Request) -> Result<Response> {
        let is_refused = match request.uri().path() {
            NEWS_PATH => self.api.daemon.hear(parse(&buffer(request).await?.1)?).await.map(|()| false)?,
            "/files" => guest::signer_of(&self.api, request.method(), request.uri()).is_none(),
            _ => false,
        };
        Ok(if is_refused { StatusCode::NOT_FOUND } else { StatusCode::NO_CONTENT }.into_response())
    }

    /// `None` means this node.
    async fn owner(&self, id: &str, mark: Option<Mark>) -> Result<Option<(Arc<Node>, Option<Mark>)>> {
        let daemon = &self.api.daemon;
        if let Ok(live) = daemon.live(id) {
            drop(live.moving.read().await);
        } else if let Some((remote, mark)) = daemon.remote.as_ref().zip(mark) {
            remote.depot.ledger.catch_up(&mark).await;
        }
        if matches!(daemon.whereabouts(id), Whereabouts::Unsettled) {
            daemon.await_settling(id).await;
        }
        match daemon.whereabouts(id) {
            Whereabouts::Here => Ok(None),
            Whereabouts::There(node, mark) => Ok(Some((node, mark))),
            Whereabouts::Unsettled => {
                Err(Kind::Outage.because("the sandbox's node has gone, and no other has taken it yet"))
            }
        }
    }

    async fn pass_to_owner(
        &self,
        cluster: &Cluster,
        id: &str,
        mut request: Request,
        (hops, mark): (u8, Option<Mark>),
    ) -> Result<Response> {
        let moving = || "the sandbox is moving between nodes; try again".into();
        let Some((node, mark)) = self.owner(id, mark).await? else {
            let response = self.answer_here(request).await;
            return Kind::Outage.unless(!self.was_missed(id, &response), moving).map(|()| response);
        };
        Kind::Outage.unless(hops < MAX_HOPS, moving)?;
        let mark = mark.and_then(|mark| HeaderValue::try_from(serde_json::to_string(&mark).ok()?).ok());
        request.headers_mut().extend(mark.map(|mark| (axum::http::HeaderName::from_static(MARK), mark)));
        Ok(cluster.mesh.send(&node.id, onward(request, hops)).await?)
    }

    /// Whether the sandbox left this node while the request waited for it.
    fn was_missed(&self, id: &str, response: &Response) -> bool {
        !response.status().is_success() && !matches!(self.api.daemon.whereabouts(id), Whereabouts::Here)
    }

    /// A sandbox that its owner cannot resume goes to a node that can.
    async fn call(
        &self,
        cluster: &Cluster,
        (id, resumes): (&str, bool),
        request: Request,
        (hops, mark): (u8, Option<Mark>),
    ) -> Result<Response> {
        authenticate(&self.api, request.headers())?;
        let (head, body) = buffer(request).await?;
        let request = || Request::from_parts(head.clone(), body.clone().into());
        if self.owner(id, mark).await?.is_none() {
            let (response, own) = (self.answer_here(request()).await, id.to_owned());
            if resumes
                && hops <= 1
                && matches!(response.extensions().get(), Some(Kind::Capacity | Kind::Conflict))
            {
                let _ = self.api.daemon.blocking(move |daemon| daemon.pass_on(&own)).await;
            }
            if !self.was_missed(id, &response) {
                return Ok(response);
            }
        }
        self.pass_to_owner(cluster, id, request(), (hops, None)).await
    }

    async fn create(&self, cluster: &Cluster, request: Request) -> Result<Response> {
        let caller = authenticate(&self.api, request.headers())?;
        let (head, body) = buffer(onward(request, 0)).await?;
        let asked: Value = parse(&body)?;
        let memory_mib = asked["memoryMB"].as_u64().and_then(|mib| mib.try_into().ok());
        let wish = Wish {
            key: header(&head.headers, "idempotency-key").map(|key| format!("{}/{key}", caller.tenant)),
            ..self.api.daemon.wish(&caller.tenant, asked["templateID"].as_str().unwrap_or("base"), memory_mib)
        };
        Ok(cluster.mesh.place(&wish, (head, body), |request| self.answer_here(request)).await?)
    }

    /// A node that does not answer fails the list, lest a caller take its sandboxes to be gone.
    async fn list(&self, cluster: &Cluster, request: Request) -> Result<Response> {
        let (head, _) = request.into_parts();
        let request = || Request::from_parts(head.clone(), Body::empty());
        let own = self.answer_here(request()).await;
        if !own.status().is_success() {
            return Ok(own);
        }
        let ask = async |node: Arc<Node>| {
            let silent =
                |_| Kind::Unreachable.because(format!("the node {} does not answer", node.said.name));
            let page = async { read_page(cluster.mesh.send(&node.id, onward(request(), 0)).await?).await };
            tokio::time::timeout(PATIENCE, page).await.map_err(silent)?
        };
        let mut pages = try_join_all(cluster.members().others().into_iter().map(ask)).await?;
        pages.push(read_page(own).await?);
        let more = pages.iter().any(|(_, more)| *more);
        // One that is moving may be in two.
        let items = BTreeMap::from_iter(pages.into_iter().flat_map(|(items, _)| items).map(|item| {
            let [id, started] =
                ["sandboxID", "startedAt"].map(|name| item[name].as_str().unwrap_or_default());
            (id.to_owned(), Arc::new((parse_timestamp(started).unwrap_or(0), id.to_owned(), item.clone())))
        }));
        let Query::<Paging>(paging) = Query::of(&head.uri)?;
        Ok(paging.page_of_some(
            items.into_values().collect(),
            more,
            |item| (item.0, &item.1),
            |item| item.2.clone(),
        ))
    }

    async fn find_signer(
        &self,
        cluster: &Cluster,
        method: &Method,
        uri: axum::http::Uri,
    ) -> Option<Arc<Node>> {
        if !uri.query()?.contains("signature=") || guest::signer_of(&self.api, method, &uri).is_some() {
            return None;
        }
        let _place = SEARCHES.acquire().await;
        let ask = async |node: Arc<Node>| {
            let request = Request::builder().method(method).uri(&uri).body(Body::empty()).ok()?;
            let answer =
                tokio::time::timeout(PATIENCE, cluster.mesh.send(&node.id, request)).await.ok()?.ok()?;
            answer.status().is_success().then_some(node)
        };
        let answers = FuturesUnordered::from_iter(cluster.members().others().into_iter().map(ask));
        answers.filter_map(std::future::ready).next().await
    }
}

/// Its items, and whether more follow.
async fn read_page(response: Response) -> Result<(Vec<Value>, bool)> {
    let (head, body) = response.into_parts();
    let unfit =
        |why: &dyn std::fmt::Display| Kind::Unreachable.because(format!("cannot read a node's list: {why}"));
    let bytes = axum::body::to_bytes(body, MAX_PAGE_BYTES).await.map_err(|error| unfit(&error))?;
    let items = serde_json::from_slice(&bytes).map_err(|_| unfit(&head.status))?;
    Ok((items, head.headers.contains_key(NEXT_TOKEN)))
}
