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
use tokio::time::{Instant, sleep, sleep_until};

const NODES: usize = 100;
/// Those that clients talk to. Each has a connection to every other node, whose both ends are in this process.
const ENTRIES: usize = 20;
const PER_SECOND: u32 = 1000;
/// In seconds.
const WARM_UP: u32 = 30;
const MEASURED: u32 = 30;
const SANDBOX_MIB: u64 = 512;
/// With the rate and the lifetime, the cluster is 78% full.
const NODE_MIB: u64 = 64 << 10;
const LIFETIME: Duration = Duration::from_secs(10);
/// What `api_first_command` takes.
const CREATING: Duration = Duration::from_millis(17);
/// As with the default lease.
const ANNOUNCING: Duration = Duration::from_secs(5);

struct Node {
    mesh: Mesh,
    api: SocketAddr,
    address: SocketAddr,
    used_mib: AtomicU64,
    refusals: AtomicU64,
}

impl Node {
    async fn answer_here(&self, request: Request) -> Response {
        let (head, body) = request.into_parts();
        to_bytes(body, usize::MAX).await.unwrap();
        if head.method == Method::DELETE {
            assert!(head.uri.path().ends_with(self.mesh.members.me()), "a kill went astray");
            self.used_mib.fetch_sub(SANDBOX_MIB, Relaxed);
            return StatusCode::NO_CONTENT.into_response();
        }
        let admit = |used| Some(used + SANDBOX_MIB).filter(|&used| used <= NODE_MIB);
        if self.used_mib.fetch_update(Relaxed, Relaxed, admit).is_err() {
            self.refusals.fetch_add(1, Relaxed);
            return StatusCode::SERVICE_UNAVAILABLE.into_response();
        }
        sleep(CREATING).await;
        (StatusCode::CREATED, self.mesh.members.me().to_owned()).into_response()
    }

    async fn route(&self, request: Request) -> Response {
        let answer = match request.uri().path().strip_prefix("/sandboxes/") {
            Some(id) => match self.mesh.members.maker_of(id).filter(|it| it.id != self.mesh.members.me()) {
                Some(owner) => self.mesh.send(&owner.id, request).await,
                None => Ok(self.answer_here(request).await),
            },
            None => {
                let ((head, body), wish) =
                    (request.into_parts(), Wish { memory_mib: SANDBOX_MIB, ..Wish::default() });
                let request = (head, to_bytes(body, usize::MAX).await.unwrap());
                self.mesh.place(&wish, request, |request| self.answer_here(request)).await
            }
        };
        answer.unwrap()
    }

    async fn converse(self: Arc<Self>, stream: impl AsyncRead + AsyncWrite + Unpin, is_node: bool) {
        let service = hyper::service::service_fn(|request: hyper::Request<_>| async {
            let request = request.map(Body::new);
            Ok::<_, Infallible>(if is_node {
                self.answer_here(request).await
            } else {
                self.route(request).await
            })
        });
        let _ =
            hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(stream), service).await;
    }

    async fn start(number: usize, key: &SharedKey) -> Arc<Self> {
        let bind = async || TcpListener::bind("127.0.0.1:0").await.unwrap();
        let listeners = [bind().await, bind().await];
        let [api, address] = listeners.each_ref().map(|listener| listener.local_addr().unwrap());
        let mesh = Mesh::new(key, Members::new(&format!("n{number:04}"))).unwrap();
        let node = Arc::new(Self { mesh, api, address, used_mib: 0.into(), refusals: 0.into() });
        for (listener, is_node) in listeners.into_iter().zip([false, true]) {
            let node = Arc::clone(&node);
            tokio::spawn(async move {
                loop {
                    let (node, (stream, _)) = (Arc::clone(&node), listener.accept().await.unwrap());
                    stream.set_nodelay(true).unwrap();
                    tokio::spawn(async move {
                        if !is_node {
                            node.converse(stream, false).await;
                        } else if let Ok(stream) = node.mesh.acceptor.accept(stream).await {
                            node.converse(stream, true).await;
                        }
                    });
                }
            });
        }
        node
    }

    /// Stands in for the API server's watch.
    fn announce(&self, nodes: &[Arc<Self>]) {
        let (used_mib, address) = (self.used_mib.load(Relaxed), self.address.to_string());
        let said = Announcement {
            address,
            used_mib,
            room_mib: NODE_MIB - used_mib,
            capacity_mib: NODE_MIB,
            ..Announcement::default()
        };
        nodes.iter().for_each(|node| node.mesh.members.announce(self.mesh.members.me(), said.clone()));
    }
}

/// Returns when its create was answered, unless it was refused.
async fn live(client: Client<HttpConnector, Body>, [first, second]: [SocketAddr; 2]) -> Option<Instant> {
    let create = Request::post(format!("http://{first}/sandboxes")).body(r#"{"templateID": "base"}"#.into());
    let response = client.request(create.unwrap()).await.unwrap();
    let (status, id) = (response.status(), to_bytes(Body::new(response.into_body()), 64).await.unwrap());
    let answered = Some(Instant::now()).filter(|_| status == StatusCode::CREATED)?;
    sleep(LIFETIME).await;
    let kill =
        Request::delete(format!("http://{second}/sandboxes/{}", id.escape_ascii())).body(Body::empty());
    assert_eq!(client.request(kill.unwrap()).await.unwrap().status(), StatusCode::NO_CONTENT);
    Some(answered)
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap()
}

async fn run(suite: &Suite) {
    let key = SharedKey::new("a key for this benchmark and no other use").unwrap();
    let mut nodes = Vec::new();
    for number in 0..NODES {
        nodes.push(Node::start(number, &key).await);
    }
    nodes.iter().for_each(|node| node.announce(&nodes));
    let announcers = nodes.clone();
    tokio::spawn(async move {
        let mut ticks = tokio::time::interval(ANNOUNCING / u32::try_from(NODES).unwrap());
        for node in announcers.iter().cycle() {
            ticks.tick().await;
            node.announce(&announcers);
        }
    });
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    let (client, start) = (Client::builder(TokioExecutor::new()).build(connector), Instant::now());
    let refusals = || nodes.iter().map(|node| node.refusals.load(Relaxed)).sum::<u64>();
    let (mut lives, mut before, mut fullest) = (Vec::new(), (Duration::ZERO, 0), 0);
    for (number, index) in (0..(WARM_UP + MEASURED) * PER_SECOND).zip(0..) {
        // Times are from when a create was due, so a generator that falls behind hides nothing.
        let due = start + Duration::from_secs(number.into()) / PER_SECOND;
        sleep_until(due).await;
        // The rate rises over the first ten seconds, while the nodes make their connections.
        if number % 11 > number / PER_SECOND {
            continue;
        }
        let life =
            tokio::spawn(live(client.clone(), [index, index * 37 + 1].map(|it| nodes[it % ENTRIES].api)));
        if number < WARM_UP * PER_SECOND {
            before = (cpu_time(), refusals());
        } else {
            fullest = nodes.iter().map(|node| node.used_mib.load(Relaxed)).fold(fullest, u64::max);
            lives.push((due, life));
        }
    }
    let (cpu, offered, first_due) = (cpu_time() - before.0, lives.len() as f64, lives[0].0);
    let (mut added, mut last) = (Vec::new(), start);
    for (due, life) in lives {
        if let Some(answered) = life.await.unwrap() {
            added.push(milliseconds(answered - due - CREATING));
            last = last.max(answered);
        }
    }
    suite.report("cluster_rate", added.len() as f64 / (last - first_due).as_secs_f64(), "creates/s");
    suite.report("cluster_added_median", quantile(&added, 0.5), "ms");
    suite.report("cluster_added_p99", quantile(&added, 0.99), "ms");
    suite.report("cluster_cpu_each", milliseconds(cpu) / offered, "ms");
    suite.report("cluster_second_tries", (refusals() - before.1) as f64, "count");
    suite.report("cluster_refused", offered - added.len() as f64, "count");
    suite.report("cluster_fullest_node", fullest as f64 * 100.0 / NODE_MIB as f64, "%");
}

pub fn measure(suite: &Suite) {
    if suite.wants("cluster") {
        let most = rustix::process::getrlimit(Resource::Nofile).maximum;
        assert!(most.is_none_or(|most| most >= 16_384), "this needs `ulimit -Hn` to be 16384 or more");
        rustix::process::setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
        tokio::runtime::Runtime::new().unwrap().block_on(run(suite));
    }
}
