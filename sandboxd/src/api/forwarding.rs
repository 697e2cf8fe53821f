//! In a cluster, takes each request to the node that can answer it. That node checks the caller's rights.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use cluster::{Node, PlacementRequest, Revision};
use futures_util::StreamExt;
use futures_util::future::try_join_all;
use futures_util::stream::FuturesUnordered;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::Semaphore;

use super::access::authenticate;
use super::extract::{header, parse_json, parse_query, parse_timestamp, percent_decode, read_body};
use super::paging::{Page, sort_key};
use super::scope::acting_tenant;
use super::target::Target;
use super::{Dispatcher, guest, nodes};
use crate::daemon::{CHANGES_PATH, Cluster, Kind, Location, Refusal, Replication, Result, not_a_cluster};
use crate::schema::{NEXT_TOKEN, Paging, TENANT_HEADER};

/// How many nodes have forwarded a request. A node's request without this header is that node's own.
pub(super) const HOPS_HEADER: &str = "sandboxd-hops";
/// The change of the ledger that made the sender take the receiver for a sandbox's owner.
const REVISION_HEADER: &str = "sandboxd-mark";
const MAX_HOPS: u8 = 4;
/// How long another node has to answer a list, or a search for a signed URL's sandbox.
pub(super) const NODE_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_PAGE_BYTES: usize = 256 << 20;
/// Limits concurrent searches for a signed URL's sandbox: a search needs no API key, and asks every node.
static SIGNER_SEARCHES: Semaphore = Semaphore::const_new(16);

/// What a request is about, which decides the node that answers it.
enum Subject {
    /// Traffic for the sandbox with this id. The body is streamed, so it can be sent only once.
    Traffic(String),
    Call(SandboxCall),
    Create,
    List,
    /// Each node has a part of the history.
    History,
    /// A signed URL names no sandbox.
    SignedUrl,
    /// A build's state is in the memory of one node.
    Build,
    /// Something that one node has. `None` means this node.
    Node(Option<Arc<Node>>),
}

/// A call of the control plane about one sandbox. The body is small, so it can be kept and sent again.
struct SandboxCall {
    id: String,
    is_resume: bool,
}

impl Subject {
    fn of(cluster: &Cluster, request: &Request) -> Self {
        if let Some(target) = Target::of(request) {
            return Self::Traffic(target.sandbox);
        }
        let path = request.uri().path();
        let segments: Vec<&str> =
            path.split('/').skip(1).skip_while(|it| ["v2", "v3"].contains(it)).collect();
        match (request.method(), segments.as_slice()) {
            (&Method::POST, ["sandboxes"]) => Self::Create,
            (&Method::GET, ["sandboxes" | "stats"]) => Self::List,
            (&Method::GET, ["events"] | ["sandboxes", _, "history"]) => Self::History,
            (&Method::POST, ["sandboxes", id, "connect" | "resume"]) => {
                Self::Call(SandboxCall { id: percent_decode(id), is_resume: true })
            }
            (_, ["sandboxes", id, "agent" | "terminal"]) => Self::Traffic(percent_decode(id)),
            (_, ["sandboxes", id, ..]) => {
                Self::Call(SandboxCall { id: percent_decode(id), is_resume: false })
            }
            (_, ["files"]) => Self::SignedUrl,
            (&Method::POST, ["templates"]) | (_, ["templates", _, "files" | "builds", _, ..]) => Self::Build,
            (_, ["uploads", token]) => Self::Node(cluster.members().creator_of(token)),
            (_, ["nodes", node, ..]) => Self::Node(nodes::find(cluster, &percent_decode(node))),
            _ => Self::Node(None),
        }
    }
}

/// What the node that forwarded a request has added to it. A client's request has the default.
#[derive(Default)]
struct Forwarded {
    hops: u8,
    revision: Option<Revision>,
}

impl Forwarded {
    /// Removes the forwarding headers, and returns what they said if they were there.
    fn take_from(headers: &mut HeaderMap) -> Option<Self> {
        let hops = headers.remove(HOPS_HEADER);
        let revision = headers.remove(REVISION_HEADER);
        let hops: u8 = hops?.to_str().ok()?.parse().ok()?;
        let revision = revision.and_then(|json| serde_json::from_slice(json.as_bytes()).ok());
        Some(Self { hops: hops.min(MAX_HOPS), revision })
    }
}

/// Marks a request that has made `hops` hops as making one more.
pub(super) fn add_hop(mut request: Request, hops: u8) -> Request {
    request.headers_mut().insert(HOPS_HEADER, u16::from(hops + 1).into());
    request
}

/// Another node that owns a sandbox.
struct Owner {
    node: Arc<Node>,
    /// The change of the ledger that says so.
    revision: Option<Revision>,
}

fn sandbox_is_moving() -> Refusal {
    Kind::Outage.because("the sandbox is moving between nodes; try again")
}

impl Dispatcher {
    pub(super) async fn answer_in_cluster(
        &self,
        cluster: &Cluster,
        mut request: Request,
    ) -> Result<Response> {
        let forwarded = match Forwarded::take_from(request.headers_mut()) {
            Some(forwarded) if self.serves_nodes => forwarded,
            None if self.serves_nodes => return self.answer_node(request).await,
            // A client's forwarding headers are not trusted.
            _ => Forwarded::default(),
        };
        let node = match Subject::of(cluster, &request) {
            Subject::Traffic(id) => return self.send_to_owner(cluster, &id, request, forwarded).await,
            Subject::Call(call) => return self.call_sandbox(cluster, call, request, forwarded).await,
            // The node that forwarded the request has already chosen this node.
            _ if forwarded.hops > 0 => None,
            Subject::Create => return self.place_sandbox(cluster, request).await,
            Subject::List => return self.list_all_nodes(cluster, request).await,
            Subject::History => return self.history_of_all_nodes(cluster, request).await,
            Subject::SignedUrl => {
                let method = request.method().clone();
                let uri = request.uri().clone();
                self.find_signer(cluster, &method, &uri).await
            }
            Subject::Build => {
                // All of a tenant's builds go to the same node.
                let caller = authenticate(&self.api, &request)?;
                let tenant = acting_tenant(&caller, &request)?;
                let placement = PlacementRequest { key: Some(tenant), ..PlacementRequest::default() };
                cluster.members().rank(&placement).into_iter().next()
            }
            Subject::Node(node) => node,
        };
        match node.filter(|node| node.id != cluster.members().me()) {
            Some(node) => Ok(cluster.mesh.send(&node.id, add_hop(request, forwarded.hops)).await?),
            None => Ok(self.answer_here(request).await),
        }
    }

    fn replication(&self) -> Result<&Arc<Replication>> {
        self.api.daemon.replication.as_ref().ok_or_else(not_a_cluster)
    }

    /// Answers another node's own request.
    async fn answer_node(&self, request: Request) -> Result<Response> {
        let (head, body) = request.into_parts();
        let path = head.uri.path();
        if path == CHANGES_PATH {
            let body = read_body(body).await?;
            self.replication()?.apply_change(parse_json(&body)?).await?;
        } else if path == "/files" && guest::signer_of(&self.api, &head.method, &head.uri).await.is_none() {
            return Ok(StatusCode::NOT_FOUND.into_response());
        }
        // Any other path is a check that this node is alive.
        Ok(StatusCode::NO_CONTENT.into_response())
    }

    /// Finds a sandbox's owner, after waiting for any move to end. `None` means this node.
    async fn find_owner(&self, id: &str, revision: Option<Revision>) -> Result<Option<Owner>> {
        let replication = self.replication()?;
        replication.ownership.wait_for_move(id).await;
        if let Some(revision) = revision
            && self.api.daemon.sandboxes.get(id).is_none()
        {
            replication.catch_up(&revision).await;
        }
        match replication.ownership.locate_or_take_in(id).await {
            Location::Here => Ok(None),
            Location::There { node, revision } => Ok(Some(Owner { node, revision })),
            Location::Undecided => {
                Err(Kind::Outage.because("the sandbox's node has gone, and no other has taken it yet"))
            }
        }
    }

    async fn send_to_owner(
        &self,
        cluster: &Cluster,
        id: &str,
        mut request: Request,
        forwarded: Forwarded,
    ) -> Result<Response> {
        let Some(owner) = self.find_owner(id, forwarded.revision).await? else {
            let response = self.answer_here(request).await;
            if self.failed_because_moved(id, &response) {
                return Err(sandbox_is_moving());
            }
            return Ok(response);
        };
        if forwarded.hops >= MAX_HOPS {
            return Err(sandbox_is_moving());
        }
        if let Some(revision) = &owner.revision
            && let Ok(json) = serde_json::to_string(revision)
            && let Ok(value) = HeaderValue::try_from(json)
        {
            request.headers_mut().insert(REVISION_HEADER, value);
        }
        Ok(cluster.mesh.send(&owner.node.id, add_hop(request, forwarded.hops)).await?)
    }

    /// Whether a request failed here, and its sandbox has meanwhile left this node.
    fn failed_because_moved(&self, id: &str, response: &Response) -> bool {
        let Ok(replication) = self.replication() else { return false };
        !response.status().is_success() && !matches!(replication.ownership.locate(id), Location::Here)
    }

    /// Makes a call on the sandbox's owner, and repeats it on the next owner if the sandbox moves meanwhile.
    async fn call_sandbox(
        &self,
        cluster: &Cluster,
        call: SandboxCall,
        request: Request,
        forwarded: Forwarded,
    ) -> Result<Response> {
        authenticate(&self.api, &request)?;
        let (head, body) = request.into_parts();
        let body = read_body(body).await?;
        let copy_request = || Request::from_parts(head.clone(), Body::from(body.clone()));

        if self.find_owner(&call.id, forwarded.revision).await?.is_none() {
            let response = self.answer_here(copy_request()).await;
            let cannot_run_here =
                matches!(response.extensions().get(), Some(Kind::Capacity | Kind::Conflict));
            if call.is_resume && cannot_run_here && forwarded.hops <= 1 {
                // Another node may be able to resume the sandbox. If none takes it, our own refusal stands.
                let _ = self.replication()?.ownership.pass_on(&call.id).await;
            }
            if !self.failed_because_moved(&call.id, &response) {
                return Ok(response);
            }
        }
        let forwarded = Forwarded { hops: forwarded.hops, revision: None };
        self.send_to_owner(cluster, &call.id, copy_request(), forwarded).await
    }

    async fn place_sandbox(&self, cluster: &Cluster, request: Request) -> Result<Response> {
        let caller = authenticate(&self.api, &request)?;
        let tenant = acting_tenant(&caller, &request)?;
        let (head, body) = add_hop(request, 0).into_parts();
        let body = read_body(body).await?;

        // The chosen node checks the request. Here, a field that makes no sense counts as absent.
        let fields: Value = parse_json(&body)?;
        let template = fields["templateID"].as_str().unwrap_or("base");
        // Only a sandbox's own node has its checkpoints.
        if let Some(id) = crate::daemon::sandbox_of_checkpoint(template) {
            let request = Request::from_parts(head, Body::from(body));
            return self.send_to_owner(cluster, id, request, Forwarded::default()).await;
        }
        let memory_mib = fields["memoryMB"].as_u64().and_then(|mib| mib.try_into().ok());

        let mut placement = self.replication()?.placement(&tenant, template, memory_mib);
        // A repeated request must reach the node that had the first.
        placement.key = header(&head.headers, "idempotency-key").map(|key| format!("{tenant}/{key}"));
        Ok(cluster
            .mesh
            .place_request(&placement, Request::from_parts(head, body), |request| self.answer_here(request))
            .await?)
    }

    /// Merges the same page from every node. A node that does not answer fails the whole list, or else the
    /// caller would take that node's sandboxes to be gone.
    async fn list_all_nodes(&self, cluster: &Cluster, request: Request) -> Result<Response> {
        let (head, _) = request.into_parts();
        let copy_request = || Request::from_parts(head.clone(), Body::empty());
        let own_response = self.answer_here(copy_request()).await;
        if !own_response.status().is_success() {
            return Ok(own_response);
        }
        let scope = own_response.headers().get(TENANT_HEADER).cloned();
        let others = cluster.members().others();
        let fetches = others.into_iter().map(|node| fetch_page(cluster, node, copy_request()));
        let mut node_pages = try_join_all(fetches).await?;
        node_pages.push(read_page(own_response).await?);

        let a_node_has_more = node_pages.iter().any(|page| page.has_more);
        // A sandbox that is moving may be in two nodes' pages.
        let mut by_id = BTreeMap::new();
        for sandbox in node_pages.into_iter().flat_map(|page| page.sandboxes) {
            by_id.insert(sandbox.id.clone(), sandbox);
        }
        let paging: Paging = parse_query(&head.uri)?;
        let mut page = Page::select(by_id.into_values().collect(), &paging, ListedSandbox::sort_key);
        page.has_more |= a_node_has_more;
        let mut response = page.respond(|sandbox| sandbox);
        if let Some(scope) = scope {
            response.headers_mut().insert(TENANT_HEADER, scope);
        }
        Ok(response)
    }

    /// Finds the other node, if any, that has the sandbox whose token signed this URL.
    async fn find_signer(&self, cluster: &Cluster, method: &Method, uri: &Uri) -> Option<Arc<Node>> {
        if !uri.query()?.contains("signature=") || guest::signer_of(&self.api, method, uri).await.is_some() {
            return None;
        }
        let _permit = SIGNER_SEARCHES.acquire().await;
        let ask = async |node: Arc<Node>| {
            let request = Request::builder().method(method).uri(uri).body(Body::empty()).ok()?;
            let outcome = tokio::time::timeout(NODE_TIMEOUT, cluster.mesh.send(&node.id, request)).await;
            match outcome {
                Ok(Ok(response)) if response.status().is_success() => Some(node),
                _ => None,
            }
        };
        let answers = FuturesUnordered::from_iter(cluster.members().others().into_iter().map(ask));
        answers.filter_map(std::future::ready).next().await
    }
}

/// One node's page of a list of sandboxes.
struct NodePage {
    sandboxes: Vec<ListedSandbox>,
    has_more: bool,
}

/// A sandbox in a node's list. The node may run another release, so all but the sort key passes through unread.
#[derive(Serialize, Deserialize)]
struct ListedSandbox {
    #[serde(rename = "sandboxID")]
    id: String,
    #[serde(rename = "startedAt")]
    started_at: String,
    #[serde(flatten)]
    other_fields: BTreeMap<String, Value>,
}

impl ListedSandbox {
    fn sort_key(&self) -> String {
        sort_key(parse_timestamp(&self.started_at).unwrap_or(0), &self.id)
    }
}

async fn fetch_page(cluster: &Cluster, node: Arc<Node>, request: Request) -> Result<NodePage> {
    let fetch = async {
        let response = cluster.mesh.send(&node.id, add_hop(request, 0)).await?;
        read_page(response).await
    };
    match tokio::time::timeout(NODE_TIMEOUT, fetch).await {
        Ok(page) => page,
        Err(_) => {
            Err(Kind::Unreachable.because(format!("the node {} does not answer", node.announcement().name)))
        }
    }
}

async fn read_page(response: Response) -> Result<NodePage> {
    let (head, body) = response.into_parts();
    let body = axum::body::to_bytes(body, MAX_PAGE_BYTES).await.map_err(unreadable_list)?;
    let sandboxes = serde_json::from_slice(&body).map_err(|_| unreadable_list(head.status))?;
    Ok(NodePage { sandboxes, has_more: head.headers.contains_key(NEXT_TOKEN) })
}

fn unreadable_list(cause: impl Display) -> Refusal {
    Kind::Unreachable.because(format!("cannot read a node's list: {cause}"))
}
