//! The daemon's placement and mesh, over loopback sockets, among simulated nodes that start no VM.
//!
//! Creates come at a fixed rate, each to a node drawn in turn. Each is killed later through another node.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use axum::body::{Body, to_bytes};
use axum::extract::Request;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use benchmarks::{Suite, milliseconds, quantile};
use cluster::{Announcement, Members, Mesh, SharedKey, Wish};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustix::process::{Resource, Rlimit};
use rustix::time::{ClockId, clock_gettime};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, sleep_until};

const NODES: usize = 100;
/// The nodes that clients talk to. Each has a connection to every other node, with both ends in this process.
const ENTRY_NODES: usize = 20;
const PER_SECOND: u32 = 1000;
const WARM_UP_SECONDS: u32 = 30;
const MEASURED_SECONDS: u32 = 30;
const SANDBOX_MIB: u64 = 512;
/// With the rate and the lifetime, the cluster is 78% full.
const NODE_MIB: u64 = 64 << 10;
const LIFETIME: Duration = Duration::from_secs(10);
/// What `api_first_command` takes.
const CREATE_TIME: Duration = Duration::from_millis(17);
/// How often each node announces its load, as with the default lease.
const ANNOUNCE_INTERVAL: Duration = Duration::from_secs(5);

/// Who connects to a listener.
#[derive(Clone, Copy)]
enum Caller {
    Client,
    Node,
}

struct Node {
    mesh: Mesh,
    /// Where clients connect.
    api: SocketAddr,
    /// Where other nodes connect.
    address: SocketAddr,
    used_mib: AtomicU64,
    refusals: AtomicU64,
}

impl Node {
    /// A sandbox's id is the name of the node that created it.
    async fn answer_here(&self, request: Request) -> Response {
        let (head, body) = request.into_parts();
        to_bytes(body, usize::MAX).await.unwrap();
        if head.method == Method::DELETE {
            assert!(head.uri.path().ends_with(self.mesh.members.me()), "a kill went astray");
            self.used_mib.fetch_sub(SANDBOX_MIB, Relaxed);
            return StatusCode::NO_CONTENT.into_response();
        }
        let admit = |used| (used + SANDBOX_MIB <= NODE_MIB).then_some(used + SANDBOX_MIB);
        if self.used_mib.fetch_update(Relaxed, Relaxed, admit).is_err() {
            self.refusals.fetch_add(1, Relaxed);
            return StatusCode::SERVICE_UNAVAILABLE.into_response();
        }
        sleep(CREATE_TIME).await;
        (StatusCode::CREATED, self.mesh.members.me().to_owned()).into_response()
    }

    async fn route(&self, request: Request) -> Response {
        let answer = match request.uri().path().strip_prefix("/sandboxes/") {
            Some(id) => match self.mesh.members.maker_of(id).filter(|node| node.id != self.mesh.members.me())
            {
                Some(owner) => self.mesh.send(&owner.id, request).await,
                None => Ok(self.answer_here(request).await),
            },
            None => {
                let (head, body) = request.into_parts();
                let placement = Wish { memory_mib: SANDBOX_MIB, ..Wish::default() };
                let request = (head, to_bytes(body, usize::MAX).await.unwrap());
                self.mesh.place(&placement, request, |request| self.answer_here(request)).await
            }
        };
        answer.unwrap()
    }

    async fn serve_http(self: Arc<Self>, stream: impl AsyncRead + AsyncWrite + Unpin, caller: Caller) {
        let service = hyper::service::service_fn(|request: hyper::Request<_>| async {
            let request = request.map(Body::new);
            let response = match caller {
                Caller::Client => self.route(request).await,
                Caller::Node => self.answer_here(request).await,
            };
            Ok::<_, Infallible>(response)
        });
        // Connections break as the benchmark ends.
        let _ =
            hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(stream), service).await;
    }

    async fn listen(self: Arc<Self>, listener: TcpListener, caller: Caller) {
        loop {
            let (stream, _address) = listener.accept().await.unwrap();
            stream.set_nodelay(true).unwrap();
            let node = Arc::clone(&self);
            tokio::spawn(async move {
                match caller {
                    Caller::Client => node.serve_http(stream, caller).await,
                    Caller::Node => {
                        if let Ok(stream) = node.mesh.acceptor.accept(stream).await {
                            node.serve_http(stream, caller).await;
                        }
                    }
                }
            });
        }
    }

    async fn start(number: usize, key: &SharedKey) -> Arc<Self> {
        let for_clients = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let for_nodes = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let node = Arc::new(Self {
            mesh: Mesh::new(key, Members::new(&format!("n{number:04}"))).unwrap(),
            api: for_clients.local_addr().unwrap(),
            address: for_nodes.local_addr().unwrap(),
            used_mib: AtomicU64::new(0),
            refusals: AtomicU64::new(0),
        });
        tokio::spawn(Arc::clone(&node).listen(for_clients, Caller::Client));
        tokio::spawn(Arc::clone(&node).listen(for_nodes, Caller::Node));
        node
    }

    /// Stands in for the API server's watch.
    fn announce(&self, nodes: &[Arc<Self>]) {
        let used_mib = self.used_mib.load(Relaxed);
        let announcement = Announcement {
            address: self.address.to_string(),
            used_mib,
            room_mib: NODE_MIB - used_mib,
            capacity_mib: NODE_MIB,
            ..Announcement::default()
        };
        for node in nodes {
            node.mesh.members.announce(self.mesh.members.me(), announcement.clone());
        }
    }
}

/// Returns nodes that know one another, and go on announcing their load in turn.
async fn start_cluster() -> Vec<Arc<Node>> {
    let key = SharedKey::new("a key for this benchmark and no other use").unwrap();
    let mut nodes = Vec::new();
    for number in 0..NODES {
        nodes.push(Node::start(number, &key).await);
    }
    for node in &nodes {
        node.announce(&nodes);
    }
    let announcers = nodes.clone();
    tokio::spawn(async move {
        let mut ticks = tokio::time::interval(ANNOUNCE_INTERVAL / u32::try_from(NODES).unwrap());
        for node in announcers.iter().cycle() {
            ticks.tick().await;
            node.announce(&announcers);
        }
    });
    nodes
}

/// Creates a sandbox and later kills it. Returns when the create was answered, unless it was refused.
async fn create_and_kill(
    client: Client<HttpConnector, Body>,
    create_at: SocketAddr,
    kill_at: SocketAddr,
) -> Option<Instant> {
    let create =
        Request::post(format!("http://{create_at}/sandboxes")).body(r#"{"templateID": "base"}"#.into());
    let response = client.request(create.unwrap()).await.unwrap();
    let status = response.status();
    let id = to_bytes(Body::new(response.into_body()), 64).await.unwrap();
    let answered = Instant::now();
    if status != StatusCode::CREATED {
        return None;
    }
    sleep(LIFETIME).await;
    let kill =
        Request::delete(format!("http://{kill_at}/sandboxes/{}", id.escape_ascii())).body(Body::empty());
    assert_eq!(client.request(kill.unwrap()).await.unwrap().status(), StatusCode::NO_CONTENT);
    Some(answered)
}

/// A create that was sent after the warm-up.
struct Measured {
    due: Instant,
    answered: JoinHandle<Option<Instant>>,
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap()
}

async fn run(suite: &Suite) {
    let nodes = start_cluster().await;
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    let client = Client::builder(TokioExecutor::new()).build(connector);
    let start = Instant::now();
    let refusals = || nodes.iter().map(|node| node.refusals.load(Relaxed)).sum::<u64>();
    let mut creates = Vec::new();
    let mut cpu_at_warm_up = Duration::ZERO;
    let mut refusals_at_warm_up = 0;
    let mut fullest_mib = 0;
    for (index, number) in (0..(WARM_UP_SECONDS + MEASURED_SECONDS) * PER_SECOND).enumerate() {
        // Times are from when a create was due, so a generator that falls behind hides nothing.
        let due = start + Duration::from_secs(number.into()) / PER_SECOND;
        sleep_until(due).await;
        // The rate rises over the first ten seconds, while the nodes make their connections.
        if number % 11 > number / PER_SECOND {
            continue;
        }
        let create_at = nodes[index % ENTRY_NODES].api;
        let kill_at = nodes[(index * 37 + 1) % ENTRY_NODES].api;
        let answered = tokio::spawn(create_and_kill(client.clone(), create_at, kill_at));
        if number < WARM_UP_SECONDS * PER_SECOND {
            cpu_at_warm_up = cpu_time();
            refusals_at_warm_up = refusals();
        } else {
            fullest_mib = nodes.iter().map(|node| node.used_mib.load(Relaxed)).fold(fullest_mib, u64::max);
            creates.push(Measured { due, answered });
        }
    }
    let cpu = cpu_time() - cpu_at_warm_up;
    let offered = creates.len() as f64;
    let first_due = creates[0].due;
    let mut added = Vec::new();
    let mut last_answered = start;
    for create in creates {
        if let Some(answered) = create.answered.await.unwrap() {
            added.push(milliseconds(answered - create.due - CREATE_TIME));
            last_answered = last_answered.max(answered);
        }
    }
    let succeeded = added.len() as f64;
    suite.report("cluster_rate", succeeded / (last_answered - first_due).as_secs_f64(), "creates/s");
    suite.report("cluster_added_median", quantile(&added, 0.5), "ms");
    suite.report("cluster_added_p99", quantile(&added, 0.99), "ms");
    suite.report("cluster_cpu_each", milliseconds(cpu) / offered, "ms");
    suite.report("cluster_second_tries", (refusals() - refusals_at_warm_up) as f64, "count");
    suite.report("cluster_refused", offered - succeeded, "count");
    suite.report("cluster_fullest_node", fullest_mib as f64 * 100.0 / NODE_MIB as f64, "%");
}

pub fn measure(suite: &Suite) {
    if !suite.wants("cluster") {
        return;
    }
    let hard_limit = rustix::process::getrlimit(Resource::Nofile).maximum;
    assert!(hard_limit.is_none_or(|limit| limit >= 16_384), "this needs `ulimit -Hn` to be 16384 or more");
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: hard_limit, maximum: hard_limit })
        .unwrap();
    tokio::runtime::Runtime::new().unwrap().block_on(run(suite));
}
