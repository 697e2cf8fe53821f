//! The resolver against name servers on the loopback interface. Each test has an `/etc` of its own.

#[allow(dead_code, reason = "the integration tests use the rest")]
#[path = "../../tests/frames/client.rs"]
mod client;

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, TcpListener, UdpSocket};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};
use std::{fs, thread};

use hickory_resolver::proto::op::{Message, OpCode, ResponseCode};
use hickory_resolver::proto::rr::rdata::CNAME;
use hickory_resolver::proto::rr::{Name, RData, Record, RecordType};
use tempfile::TempDir;
use tokio::runtime::{Builder, Runtime};

use self::client::Guest;
use super::MAX_DNS_LOOKUPS;
use super::files::SystemFiles;
use super::order::{Rank, rank};
use crate::{Access, Authority, Gateway, Link, Policy, Saved, Settings};

/// What a name server does with a query.
enum Answer {
    Addresses(&'static [&'static str]),
    /// The answer is truncated over UDP, so the client must ask again over TCP.
    OnlyOverTcp(&'static [&'static str]),
    /// A CNAME record, followed by the IPv4 address of its target.
    Alias {
        target: &'static str,
        address: &'static str,
    },
    Error(ResponseCode),
    Silence,
}

const NO_SUCH_NAME: Answer = Answer::Error(ResponseCode::NXDomain);

/// Maps a fully qualified name to its answer.
type Zone = fn(&str) -> Answer;

#[derive(Clone)]
struct NameServer {
    zone: Zone,
    /// The names whose IPv4 address was asked for, without retransmissions.
    asked: Arc<Mutex<Vec<String>>>,
}

impl NameServer {
    fn reply(&self, request: &[u8], over_tcp: bool) -> Option<Vec<u8>> {
        let request = Message::from_vec(request).unwrap();
        let question = &request.queries[0];
        let name = question.name().to_string();
        let mut asked = self.asked.lock().unwrap();
        if question.query_type() == RecordType::A && !asked.contains(&name) {
            asked.push(name.clone());
        }
        let mut reply = Message::response(request.metadata.id, OpCode::Query);
        reply.add_query(question.clone());
        match (self.zone)(&name) {
            Answer::Silence => return None,
            Answer::Error(code) => reply.metadata.response_code = code,
            Answer::Alias { target, address } => {
                let target = Name::from_ascii(target).unwrap();
                let alias = RData::CNAME(CNAME(target.clone()));
                reply.add_answer(Record::from_rdata(question.name().clone(), 3600, alias));
                if question.query_type() == RecordType::A {
                    reply.add_answer(Record::from_rdata(target, 3600, RData::from(ip(address))));
                }
            }
            Answer::OnlyOverTcp(_) if !over_tcp => reply.metadata.truncation = true,
            Answer::Addresses(addresses) | Answer::OnlyOverTcp(addresses) => {
                for address in addresses {
                    let data = RData::from(ip(address));
                    if data.record_type() == question.query_type() {
                        reply.add_answer(Record::from_rdata(question.name().clone(), 3600, data));
                    }
                }
            }
        }
        Some(reply.to_vec().unwrap())
    }

    fn serve_udp(self, socket: UdpSocket) {
        let mut request = [0; 1500];
        while let Ok((length, client)) = socket.recv_from(&mut request) {
            if let Some(reply) = self.reply(&request[..length], false) {
                socket.send_to(&reply, client).unwrap();
            }
        }
    }

    fn serve_tcp(self, mut stream: impl Read + Write) -> io::Result<()> {
        loop {
            let mut length = [0; 2];
            stream.read_exact(&mut length)?;
            let mut request = vec![0; u16::from_be_bytes(length).into()];
            stream.read_exact(&mut request)?;
            if let Some(reply) = self.reply(&request, true) {
                stream.write_all(&u16::try_from(reply.len()).unwrap().to_be_bytes())?;
                stream.write_all(&reply)?;
            }
        }
    }

    fn asked(&self) -> Vec<String> {
        self.asked.lock().unwrap().clone()
    }
}

/// A host's `/etc`, and its name servers at 127.0.0.1, 127.0.0.2 and so on.
struct Host {
    etc: TempDir,
    port: u16,
    servers: Vec<NameServer>,
}

impl Host {
    fn new(zones: &[Zone]) -> Self {
        // The port that is free on one address may be taken on another.
        (0..100).find_map(|_| Self::on_a_new_port(zones).ok()).unwrap()
    }

    fn on_a_new_port(zones: &[Zone]) -> io::Result<Self> {
        let mut host = Self { etc: tempfile::tempdir()?, port: 0, servers: Vec::new() };
        for (number, &zone) in (1..).zip(zones) {
            let socket = UdpSocket::bind((Ipv4Addr::new(127, 0, 0, number), host.port))?;
            let listener = TcpListener::bind(socket.local_addr()?)?;
            host.port = socket.local_addr()?.port();
            let server = NameServer { zone, asked: Arc::default() };
            host.servers.push(server.clone());
            let udp_server = server.clone();
            thread::spawn(move || udp_server.serve_udp(socket));
            thread::spawn(move || {
                for stream in listener.incoming().flatten() {
                    let server = server.clone();
                    thread::spawn(move || server.serve_tcp(stream));
                }
            });
        }
        Ok(host)
    }

    fn write(&self, file: &str, contents: impl AsRef<[u8]>) {
        let temporary = self.etc.path().join("temporary");
        fs::write(&temporary, contents).unwrap();
        fs::rename(temporary, self.etc.path().join(file)).unwrap();
    }

    fn gateway_with(&self, mut settings: Settings) -> Gateway {
        settings.resolver.files = Arc::new(SystemFiles::new(self.etc.path(), self.port));
        Gateway::new(Authority::generate().unwrap(), settings).unwrap()
    }

    fn gateway(&self) -> Gateway {
        self.gateway_with(allowing_loopback())
    }
}

fn allowing_loopback() -> Settings {
    Settings::new().allow_private("127.0.0.0/8".parse().unwrap())
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn addresses(gateway: &Gateway, name: &str) -> Vec<String> {
    gateway.vet(name, 443).unwrap().iter().map(|target| target.ip().to_string()).collect()
}

#[track_caller]
fn assert_fails_with(gateway: &Gateway, name: &str, expected: &str) {
    let message = gateway.vet(name, 443).unwrap_err().to_string();
    assert!(message.contains(expected), "{message}");
}

/// A runtime that one blocked thread would stop.
fn small_runtime() -> Runtime {
    Builder::new_multi_thread().worker_threads(1).max_blocking_threads(1).enable_all().build().unwrap()
}

fn attach(gateway: &Gateway, runtime: &Runtime) -> (Link, Guest) {
    let _context = runtime.enter();
    let (gateway_end, guest_end) = crate::socket_pair().unwrap();
    let access = Access::new(Policy::default().allow("public".parse().unwrap()));
    let link = gateway.attach("one", gateway_end, access, Saved::default()).unwrap();
    (link, Guest::new(guest_end))
}

#[test]
fn fixed_addresses_come_before_the_hosts_file_and_that_before_dns() {
    let host = Host::new(&[|_| Answer::Addresses(&["127.0.1.3"])]);
    host.write("hosts", b"# \xff\n127.0.1.2 fixed.test Listed.test my_alias\n127.0.1.4 listed.test\n");
    let gateway = host.gateway_with(allowing_loopback().resolve("fixed.test", ip("127.0.1.1")));
    assert_eq!(addresses(&gateway, "fixed.test"), ["127.0.1.1"]);
    assert_eq!(addresses(&gateway, "LISTED.test."), ["127.0.1.2", "127.0.1.4"]);
    assert_eq!(addresses(&gateway, "my_alias"), ["127.0.1.2"]);
    assert_eq!(addresses(&gateway, "localhost"), ["127.0.0.1"]);
    assert_eq!(addresses(&gateway, "127.0.1.5"), ["127.0.1.5"]);
    assert_eq!(addresses(&gateway, "-odd_name.test"), ["127.0.1.3"]);
    assert_eq!(host.servers[0].asked().len(), 1);
}

#[test]
fn a_missing_empty_or_untidy_resolv_conf_means_the_local_server() {
    let host = Host::new(&[|_| Answer::Addresses(&["127.0.1.1"])]);
    let gateway = host.gateway();
    assert_eq!(addresses(&gateway, "a.test"), ["127.0.1.1"]);
    for contents in ["", "search a.test,b.test\nnameserver\nnonsense\noptions attempts:0 timeout:0"] {
        host.write("resolv.conf", contents);
        assert_eq!(addresses(&gateway, "a.test"), ["127.0.1.1"]);
    }
}

#[test]
fn changes_to_the_files_apply_to_the_next_lookup() {
    let host = Host::new(&[|_| Answer::Addresses(&["127.0.1.1"]), |_| Answer::Addresses(&["127.0.1.2"])]);
    let gateway = host.gateway();
    host.write("resolv.conf", "nameserver 127.0.0.1");
    assert_eq!(addresses(&gateway, "a.test"), ["127.0.1.1"]);
    host.write("resolv.conf", "nameserver 127.0.0.2");
    assert_eq!(addresses(&gateway, "a.test"), ["127.0.1.2"]);
    host.write("hosts", "127.0.1.3 a.test");
    assert_eq!(addresses(&gateway, "a.test"), ["127.0.1.3"]);
    fs::remove_file(host.etc.path().join("hosts")).unwrap();
    assert_eq!(addresses(&gateway, "a.test"), ["127.0.1.2"]);
}

#[test]
fn search_domains_are_tried_before_or_after_the_name_as_ndots_says() {
    let host = Host::new(&[|name| match name {
        "db.one.test." => Answer::Error(ResponseCode::ServFail),
        "db.two.test." => Answer::Addresses(&["127.0.1.1"]),
        _ => NO_SUCH_NAME,
    }]);
    host.write("resolv.conf", "search one.test two.test\noptions ndots:2");
    let gateway = host.gateway();
    assert_eq!(addresses(&gateway, "db"), ["127.0.1.1"]);
    assert_fails_with(&gateway, "a.b", "DNS has no address for a.b");
    assert_fails_with(&gateway, "a.b.c", "DNS has no address for a.b.c");
    assert_eq!(
        host.servers[0].asked().join(" "),
        "db.one.test. db.two.test. a.b.one.test. a.b.two.test. a.b. a.b.c. a.b.c.one.test. a.b.c.two.test."
    );
}

#[test]
fn aliases_are_followed_and_a_clusters_local_names_are_asked_of_dns() {
    let host = Host::new(&[|name| match name {
        "www.a.test." => Answer::Alias { target: "edge.cdn.test.", address: "127.0.1.1" },
        "edge.cdn.test." => Answer::Addresses(&["127.0.1.1"]),
        "db.svc.cluster.local." => Answer::Addresses(&["127.0.1.2"]),
        _ => NO_SUCH_NAME,
    }]);
    host.write("resolv.conf", "nameserver 127.0.0.1\nsearch svc.cluster.local\noptions ndots:5");
    let gateway = host.gateway();
    assert_eq!(addresses(&gateway, "www.a.test"), ["127.0.1.1"]);
    assert_eq!(addresses(&gateway, "db"), ["127.0.1.2"]);
}

#[test]
fn the_next_server_is_asked_only_when_the_first_fails() {
    let first: Zone = |name| match name {
        "silent.test." => Answer::Silence,
        "refused.test." => Answer::Error(ResponseCode::Refused),
        "known.test." => Answer::Addresses(&["127.0.1.1"]),
        _ => NO_SUCH_NAME,
    };
    let host = Host::new(&[first, |_| Answer::Addresses(&["127.0.1.2"])]);
    host.write("resolv.conf", "nameserver 127.0.0.1\nnameserver 127.0.0.2\noptions timeout:2");
    let gateway = host.gateway();
    assert_eq!(addresses(&gateway, "known.test"), ["127.0.1.1"]);
    assert_fails_with(&gateway, "unknown.test", "DNS has no address");
    assert_eq!(addresses(&gateway, "refused.test"), ["127.0.1.2"]);
    assert_eq!(addresses(&gateway, "silent.test"), ["127.0.1.2"]);
    assert_eq!(host.servers[1].asked(), ["refused.test.", "silent.test."]);
}

#[test]
fn a_timeout_names_the_server_and_does_not_fall_back_on_a_search_domain() {
    let host = Host::new(&[|name| match name {
        "a.test." => Answer::Silence,
        _ => Answer::Addresses(&["127.0.1.1"]),
    }]);
    host.write("resolv.conf", "search wildcard.test\noptions timeout:1 attempts:1");
    assert_fails_with(
        &host.gateway(),
        "a.test",
        "the DNS lookup of a.test at 127.0.0.1 failed: request timed out",
    );
}

#[test]
fn a_truncated_answer_is_fetched_over_tcp_and_keeps_its_order() {
    let host = Host::new(&[|_| Answer::OnlyOverTcp(&["127.0.1.3", "127.0.1.1", "127.0.1.2"])]);
    assert_eq!(addresses(&host.gateway(), "a.test"), ["127.0.1.3", "127.0.1.1", "127.0.1.2"]);
}

#[test]
fn ipv6_comes_first_only_where_the_host_can_use_it() {
    let global = ip("2001:db8::1");
    let ranks = [
        rank(global, Some(ip("2001:db8::2"))),
        rank(ip("192.0.2.1"), Some(ip("10.0.0.1"))),
        rank(global, Some(ip("fd00::2"))),
        rank(global, None),
    ];
    assert_eq!(ranks, [Rank::Ipv6, Rank::Ipv4, Rank::Ipv6OfOtherScope, Rank::NoRoute]);
    assert!(ranks.is_sorted());
}

#[test]
fn private_addresses_from_dns_are_refused() {
    let host = Host::new(&[|name| match name {
        "mapped.test." => Answer::Addresses(&["::ffff:127.0.1.1"]),
        _ => Answer::Addresses(&["127.0.0.1"]),
    }]);
    let runtime = small_runtime();
    let gateway = host.gateway_with(Settings::new());
    assert_fails_with(&gateway, "a.test", "--allow-private 127.0.0.1");
    assert_fails_with(&gateway, "mapped.test", "--allow-private 127.0.1.1");

    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let (_link, guest) = attach(&gateway, &runtime);
    let connection = guest.connect("a.test", server.local_addr().unwrap().port());
    assert_eq!(connection.err().unwrap().kind(), ErrorKind::ConnectionRefused);
}

#[test]
fn vet_works_on_any_thread() {
    let host = Host::new(&[|_| Answer::Addresses(&["127.0.1.1"])]);
    let gateway = host.gateway();
    let check = move || assert_eq!(addresses(&gateway, "a.test"), ["127.0.1.1"]);
    check();
    let runtime = small_runtime();
    runtime.block_on(runtime.spawn_blocking(check.clone())).unwrap();
    runtime.block_on(runtime.spawn(async move { check() })).unwrap();
}

#[test]
fn a_lookup_takes_no_blocking_thread() {
    let host = Host::new(&[|_| Answer::Addresses(&["127.0.0.1"])]);
    let runtime = small_runtime();
    let (_release, released) = mpsc::channel::<()>();
    // This holds the runtime's only blocking thread until the test ends.
    runtime.spawn_blocking(move || released.recv());
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let (_link, guest) = attach(&host.gateway(), &runtime);
    guest.connect("a.test", server.local_addr().unwrap().port()).unwrap();
    assert_eq!(host.servers[0].asked(), ["a.test."]);
}

#[test]
fn localhost_and_fixed_names_need_neither_file_nor_a_working_server() {
    let host = Host::new(&[|_| Answer::Silence]);
    let gateway = host.gateway_with(allowing_loopback().resolve("fixed.test", ip("127.0.1.1")));
    let check = || {
        assert_eq!(addresses(&gateway, "localhost"), ["127.0.0.1"]);
        assert_eq!(addresses(&gateway, "fixed.test"), ["127.0.1.1"]);
    };
    check();
    host.write("resolv.conf", b"\xff\0\nnameserver nonsense\ndomain ..\noptions ndots:many");
    check();
    let resolv_conf = host.etc.path().join("resolv.conf");
    fs::remove_file(&resolv_conf).unwrap();
    fs::create_dir(&resolv_conf).unwrap();
    check();
    assert!(host.servers[0].asked().is_empty());
}

#[test]
fn lookups_that_get_no_answer_hold_up_no_other_flow() {
    let host = Host::new(&[|name| match name {
        "good.test." => Answer::Addresses(&["127.0.0.1"]),
        _ => Answer::Silence,
    }]);
    host.write("resolv.conf", "options timeout:30");
    host.write("hosts", "127.0.0.1 listed.test");
    let runtime = small_runtime();
    let gateway = host.gateway();
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = server.local_addr().unwrap().port();

    let start = Instant::now();
    let (_busy_link, busy_guest) = attach(&gateway, &runtime);
    let (_full_link, full_guest) = attach(&gateway, &runtime);
    for number in 0..MAX_DNS_LOOKUPS / 2 {
        busy_guest.send_syn(&format!("busy{number}.test"), port).unwrap();
    }
    for number in 0..MAX_DNS_LOOKUPS + 20 {
        full_guest.send_syn(&format!("full{number}.test"), port).unwrap();
    }
    while host.servers[0].asked().len() < MAX_DNS_LOOKUPS / 2 + MAX_DNS_LOOKUPS {
        assert!(start.elapsed() < Duration::from_secs(20), "the lookups wait for each other");
        thread::sleep(Duration::from_millis(10));
    }

    busy_guest.connect("good.test", port).unwrap();
    full_guest.connect("listed.test", port).unwrap();
    assert_eq!(addresses(&gateway, "good.test"), ["127.0.0.1"]);
    assert!(start.elapsed() < Duration::from_secs(25), "a flow waited for another's timeout");
    let asked = host.servers[0].asked();
    assert_eq!(asked.iter().filter(|name| name.starts_with("full")).count(), MAX_DNS_LOOKUPS);
}
