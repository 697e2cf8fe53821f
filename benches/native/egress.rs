//! The gateway, on one thread, between a frame-level client and an origin on the loopback interface.
//! `_per_core` divides by the CPU time of the proxy alone; `_wall` by the time that client, proxy and origin
//! take together.

use std::any::Any;
use std::fs;
use std::io::{BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use benchmarks::{Sample, Suite};
use egressd::{Access, Authority, Gateway, Link, Policy, Saved, Secret, Settings};
use tokio::runtime::{Builder, Runtime};

use crate::egress_servers::{NAME, Nginx, Origin, read_message, write_message};
use crate::frame_client::{Guest, tls};

const BULK: usize = 32 << 20;
const REQUESTS: u32 = 100;
const PLACEHOLDER: &str = "placeholder-for-the-benchmark";

trait Stream: Read + Write {}
impl<S: Read + Write> Stream for S {}

/// A kept-alive connection to the origin.
struct Route {
    stream: BufReader<Box<dyn Stream>>,
    /// The folder in `/proc` of the thread that proxies.
    proxy: PathBuf,
    /// Whatever must live as long as the connection.
    _keep: Box<dyn Any>,
}

impl Route {
    fn new(stream: impl Stream + 'static, proxy: PathBuf, keep: impl Any) -> Self {
        Self { stream: BufReader::with_capacity(1 << 16, Box::new(stream)), proxy, _keep: Box::new(keep) }
    }

    /// Sends `up` bytes, and receives `down` bytes.
    fn fetch(&mut self, up: usize, down: usize) {
        let head = format!("POST /{down} HTTP/1.1\r\nHost: {NAME}\r\nAuthorization: {PLACEHOLDER}");
        write_message(self.stream.get_mut(), &head, up).unwrap();
        let response = read_message(&mut self.stream).unwrap();
        assert!(response.head.starts_with("HTTP/1.1 200") && response.body_size == down, "{}", response.head);
    }

    fn cpu_time(&self) -> Duration {
        Duration::from_nanos(first_number(&fs::read_to_string(self.proxy.join("schedstat")).unwrap()))
    }

    fn microseconds_a_request(&mut self) -> f64 {
        let start = Instant::now();
        for _ in 0..REQUESTS {
            self.fetch(0, 0);
        }
        (start.elapsed() / REQUESTS).as_secs_f64() * 1e6
    }
}

fn first_number(text: &str) -> u64 {
    text.split_whitespace().next().unwrap().parse().unwrap()
}

/// A gateway, and the one thread that it runs on.
struct Rig {
    gateway: Gateway,
    runtime: Runtime,
}

impl Rig {
    fn new(origin: &Origin) -> Self {
        let settings = Settings::new()
            .allow_private("127.0.0.1".parse().unwrap())
            .resolve(NAME, Ipv4Addr::LOCALHOST)
            .upstream_ca_pem(&*origin.certificate);
        let gateway = Gateway::new(Authority::generate().unwrap(), settings).unwrap();
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        Self { gateway, runtime }
    }

    fn attach(&self, rule: &str) -> (Link, Guest) {
        let secret = Secret::new("TOKEN", "the-real-value-6c1f0b7e", [NAME.parse().unwrap()]).unwrap();
        let access = Access::new(Policy::default().allow(rule.parse().unwrap()))
            .secret(secret.with_placeholder(PLACEHOLDER).unwrap());
        let _context = self.runtime.enter();
        let (ours, theirs) = egressd::socket_pair().unwrap();
        let link = self.gateway.attach("bench", ours, access, Saved::default()).unwrap();
        (link, Guest::new(theirs))
    }

    /// The folder in `/proc` of the gateway's thread.
    fn thread(&self) -> PathBuf {
        let task = self.runtime.spawn(async { fs::read_link("/proc/thread-self").unwrap() });
        Path::new("/proc").join(self.runtime.block_on(task).unwrap())
    }
}

/// Through the gateway, which passes TCP on unread.
fn relayed(origin: &Origin) -> Route {
    let rig = Rig::new(origin);
    let (link, guest) = rig.attach(&format!("tcp://{NAME}:{}", origin.port));
    Route::new(guest.connect(NAME, origin.port).unwrap(), rig.thread(), (link, rig))
}

/// Through the gateway, which terminates TLS and puts the secret into each request.
fn inspected(origin: &Origin) -> Route {
    let rig = Rig::new(origin);
    let (link, guest) = rig.attach(&format!("{NAME}:{}", origin.port));
    let tcp = guest.connect(NAME, origin.port).unwrap();
    let stream = tls(tcp, NAME, rig.gateway.authority().certificate_pem());
    Route::new(stream, rig.thread(), (link, rig))
}

fn over_loopback(origin: &Origin, port: u16) -> impl Stream + use<> {
    let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap();
    stream.set_nodelay(true).unwrap();
    tls(stream, NAME, &origin.certificate)
}

fn nginx(origin: &Origin) -> Route {
    let nginx = Nginx::start(origin);
    Route::new(over_loopback(origin, nginx.port), format!("/proc/{}", nginx.process.id()).into(), nginx)
}

fn resident_kib() -> f64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let (_, rest) = status.split_once("VmRSS:").unwrap();
    first_number(rest) as f64
}

/// The time to attach a sandbox, and the memory that each holds once it has made a request and fallen idle.
fn measure_attach(suite: &mut Suite, origin: &Origin) {
    suite.measure("egress_attach", || {
        let rig = Rig::new(origin);
        let rule = format!("{NAME}:{}", origin.port);
        let mut idle = Vec::new();
        let before = resident_kib();
        move || {
            let sample = Sample::start();
            let (link, guest) = rig.attach(&rule);
            let mut sample = sample.stop();
            let tcp = guest.connect(NAME, origin.port).unwrap();
            let mut stream = BufReader::new(tls(tcp, NAME, rig.gateway.authority().certificate_pem()));
            let head = format!("POST /200000 HTTP/1.1\r\nHost: {NAME}");
            write_message(stream.get_mut(), &head, 200_000).unwrap();
            assert_eq!(read_message(&mut stream).unwrap().body_size, 200_000);
            stream.get_mut().sock.emit(crate::frame_client::RST, &[], &[]);
            // Once this is answered, the gateway has seen the reset.
            guest.lookup(NAME).unwrap();
            idle.push((link, guest));
            sample.note("idle_memory", (resident_kib() - before) / idle.len() as f64, "KiB");
            sample
        }
    });
}

/// The rate of one large body in each direction.
fn measure_bulk(suite: &mut Suite, name: &str, connect: impl Fn() -> Route) {
    let gigabits = BULK as f64 * 8e-9;
    for (direction, up, down) in [("down", 0, BULK), ("up", BULK, 0)] {
        suite.measure(&format!("egress_{name}_{direction}"), || {
            let mut route = connect();
            move || {
                let cpu_before = route.cpu_time();
                let start = Instant::now();
                let sample = Sample::start();
                route.fetch(up, down);
                let mut sample = sample.stop();
                sample.note("wall", gigabits / start.elapsed().as_secs_f64(), "Gbit/s");
                sample.note("per_core", gigabits / (route.cpu_time() - cpu_before).as_secs_f64(), "Gbit/s");
                sample
            }
        });
    }
}

/// What a proxy adds to an empty request, over a direct connection to the origin.
fn measure_requests(suite: &mut Suite, name: &str, origin: &Origin, connect: fn(&Origin) -> Route) {
    suite.measure(&format!("egress_{name}_requests"), || {
        let mut route = connect(origin);
        let mut direct = Route::new(over_loopback(origin, origin.port), PathBuf::new(), ());
        move || {
            let baseline = direct.microseconds_a_request();
            let sample = Sample::start();
            let each = route.microseconds_a_request();
            let mut sample = sample.stop();
            sample.note("added_each", each - baseline, "µs");
            sample
        }
    });
}

pub fn measure(suite: &mut Suite) {
    let origin = Origin::start();
    // First, while the heap has little freed memory to hide growth in.
    measure_attach(suite, &origin);
    measure_bulk(suite, "relayed", || relayed(&origin));
    measure_bulk(suite, "tls", || inspected(&origin));
    measure_bulk(suite, "nginx_tls", || nginx(&origin));
    measure_requests(suite, "tls", &origin, inspected);
    measure_requests(suite, "nginx_tls", &origin, nginx);
}
