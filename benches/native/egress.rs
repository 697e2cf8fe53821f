//! The gateway, on one thread, between a frame-level client and an origin on the loopback interface.
//! `_per_core` divides by the CPU time of the proxy alone; `_wall` has all three share the machine.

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
    _keep: Box<dyn Any>,
}

impl Route {
    fn new(stream: impl Stream + 'static, proxy: PathBuf, keep: impl Any) -> Self {
        Self { stream: BufReader::with_capacity(1 << 16, Box::new(stream)), proxy, _keep: Box::new(keep) }
    }

    fn fetch(&mut self, up: usize, down: usize) {
        let head = format!("POST /{down} HTTP/1.1\r\nHost: {NAME}\r\nAuthorization: {PLACEHOLDER}");
        write_message(self.stream.get_mut(), &head, up).unwrap();
        let (head, size) = read_message(&mut self.stream).unwrap();
        assert!(head.starts_with("HTTP/1.1 200") && size == down, "{head}");
    }

    fn cpu_time(&self) -> Duration {
        Duration::from_nanos(first_number(&fs::read_to_string(self.proxy.join("schedstat")).unwrap()))
    }

    fn microseconds_a_request(&mut self) -> f64 {
        let start = Instant::now();
        (0..REQUESTS).for_each(|_| self.fetch(0, 0));
        (start.elapsed() / REQUESTS).as_secs_f64() * 1e6
    }
}

fn first_number(text: &str) -> u64 {
    text.split_whitespace().next().unwrap().parse().unwrap()
}

struct Rig {
    gateway: Gateway,
    runtime: Runtime,
}

impl Rig {
    fn new(origin: &Origin) -> Self {
        let settings =
            Settings::new().allow_private("127.0.0.1".parse().unwrap()).resolve(NAME, Ipv4Addr::LOCALHOST);
        let gateway =
            Gateway::new(Authority::generate().unwrap(), settings.upstream_ca_pem(&*origin.certificate));
        Self {
            gateway: gateway.unwrap(),
            runtime: Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap(),
        }
    }

    fn attach(&self, rule: &str) -> (Link, Guest) {
        let secret = Secret::new("TOKEN", "the-real-value-6c1f0b7e", [NAME.parse().unwrap()]).unwrap();
        let access = Access::new(Policy::default().allow(rule.parse().unwrap()))
            .secret(secret.with_placeholder(PLACEHOLDER).unwrap());
        let (_context, (ours, theirs)) = (self.runtime.enter(), egressd::socket_pair().unwrap());
        (self.gateway.attach("bench", ours, access, Saved::default()).unwrap(), Guest::new(theirs))
    }

    fn thread(&self) -> PathBuf {
        let task = self.runtime.spawn(async { fs::read_link("/proc/thread-self").unwrap() });
        Path::new("/proc").join(self.runtime.block_on(task).unwrap())
    }
}

fn relayed(origin: &Origin) -> Route {
    let rig = Rig::new(origin);
    let (link, guest) = rig.attach(&format!("tcp://{NAME}:{}", origin.port));
    Route::new(guest.connect(NAME, origin.port).unwrap(), rig.thread(), (link, rig))
}

fn ended(origin: &Origin) -> Route {
    let rig = Rig::new(origin);
    let (link, guest) = rig.attach(&format!("{NAME}:{}", origin.port));
    let stream =
        tls(guest.connect(NAME, origin.port).unwrap(), NAME, rig.gateway.authority().certificate_pem());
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
    first_number(fs::read_to_string("/proc/self/status").unwrap().split_once("VmRSS:").unwrap().1) as f64
}

pub fn measure(suite: &mut Suite) {
    let origin = &Origin::start();
    // First, while the heap has little freed memory to hide growth in. Each sandbox has made a request.
    suite.measure("egress_attach", || {
        let (rig, rule, mut idle) = (Rig::new(origin), format!("{NAME}:{}", origin.port), Vec::new());
        let before = resident_kib();
        move || {
            let sample = Sample::start();
            let (link, guest) = rig.attach(&rule);
            let mut sample = sample.stop();
            let tcp = guest.connect(NAME, origin.port).unwrap();
            let mut stream = BufReader::new(tls(tcp, NAME, rig.gateway.authority().certificate_pem()));
            write_message(stream.get_mut(), &format!("POST /200000 HTTP/1.1\r\nHost: {NAME}"), 200_000)
                .unwrap();
            assert_eq!(read_message(&mut stream).unwrap().1, 200_000);
            stream.get_mut().sock.emit(crate::frame_client::RST, &[], &[]);
            guest.lookup(NAME).unwrap();
            idle.push((link, guest));
            sample.note("idle_memory", (resident_kib() - before) / idle.len() as f64, "KiB");
            sample
        }
    });
    let routes = [("relayed", relayed as fn(&Origin) -> Route), ("tls", ended), ("nginx_tls", nginx)];
    for (name, route) in routes {
        for (direction, up, down) in [("down", 0, BULK), ("up", BULK, 0)] {
            suite.measure(&format!("egress_{name}_{direction}"), || {
                let mut route = route(origin);
                move || {
                    let (cpu, start, sample) = (route.cpu_time(), Instant::now(), Sample::start());
                    route.fetch(up, down);
                    let (mut sample, gigabits) = (sample.stop(), BULK as f64 * 8e-9);
                    sample.note("wall", gigabits / start.elapsed().as_secs_f64(), "Gbit/s");
                    sample.note("per_core", gigabits / (route.cpu_time() - cpu).as_secs_f64(), "Gbit/s");
                    sample
                }
            });
        }
    }
    for (name, route) in &routes[1..] {
        suite.measure(&format!("egress_{name}_requests"), || {
            let (mut route, mut direct) =
                (route(origin), Route::new(over_loopback(origin, origin.port), PathBuf::new(), ()));
            move || {
                let (baseline, sample) = (direct.microseconds_a_request(), Sample::start());
                let each = route.microseconds_a_request();
                let mut sample = sample.stop();
                sample.note("added_each", each - baseline, "µs");
                sample
            }
        });
    }
}
