//! A guest that sends the gateway any frames, DNS queries, segments and TLS hellos.
//!
//! Only two names are allowed, both of which are an echo server of our own on loopback.

mod guest;

use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::sync::LazyLock;
use std::time::Duration;

use arbitrary::Arbitrary;
use egressd::{Access, AuditRecord, Authority, Gateway, Link, Policy, Saved, Secret, Settings};
use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Runtime};

use self::guest::{ACK, ARP, Guest, SYN, Segment};

const INSPECTED: &str = "a.test";
const RELAYED: &str = "b.test";
const SECRET_VALUE: &str = "the-secret";
/// The first byte of a TLS connection.
const TLS_HANDSHAKE: u8 = 0x16;

static HOST: LazyLock<Host> = LazyLock::new(Host::start);

/// What all inputs share.
struct Host {
    runtime: Runtime,
    gateway: Gateway,
    echo_port: u16,
}

/// The part of a link's saved state that lists the names which have been given an address.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct SavedNames {
    names: Vec<String>,
}

#[derive(Arbitrary)]
enum Step<'a> {
    /// All of a frame that follows its Ethernet addresses.
    Frame(&'a [u8]),
    Arp(&'a [u8]),
    Packet {
        protocol: u8,
        to: [u8; 4],
        payload: &'a [u8],
    },
    Dns(&'a [u8]),
    /// A well-formed query for `LABEL.test`.
    Lookup {
        label: &'a [u8],
        record_type: u8,
    },
    Segment(Segment<'a>),
    Connect {
        connection: u8,
    },
    Send {
        connection: u8,
        data: &'a [u8],
    },
    /// Changes the policy to one that allows nothing.
    Forbid,
}

impl Host {
    fn start() -> Self {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let echo_port = listener.local_addr().unwrap().port();
        runtime.spawn(echo(listener));
        let settings = Settings::new()
            .resolve(INSPECTED, Ipv4Addr::LOCALHOST)
            .resolve(RELAYED, Ipv4Addr::LOCALHOST)
            .allow_private("127.0.0.1".parse().unwrap())
            .resolver(|name| panic!("{name} was resolved"))
            .on_audit(assert_holds_no_secret);
        let gateway = Gateway::new(Authority::generate().unwrap(), settings).unwrap();
        Self { runtime, gateway, echo_port }
    }

    /// Attaches a sandbox whose two names already have their addresses.
    fn attach(&self, socket: OwnedFd) -> Link {
        let port = self.echo_port;
        let policy = Policy::default()
            .allow(format!("GET {INSPECTED}:{port}/path").parse().unwrap())
            .allow(format!("tcp://{RELAYED}:{port}").parse().unwrap());
        let secret = Secret::new("KEY", SECRET_VALUE, [INSPECTED.parse().unwrap()]).unwrap();
        let saved = SavedNames::allowed().to_saved();
        self.gateway.attach_here("fuzzed", socket, Access::new(policy).secret(secret), saved).unwrap()
    }
}

impl SavedNames {
    fn allowed() -> Self {
        Self { names: vec![INSPECTED.into(), RELAYED.into()] }
    }

    fn of(saved: &Saved) -> Self {
        serde_json::from_slice(&serde_json::to_vec(saved).unwrap()).unwrap()
    }

    fn to_saved(&self) -> Saved {
        serde_json::from_slice(&serde_json::to_vec(self).unwrap()).unwrap()
    }
}

async fn echo(listener: TcpListener) {
    while let Ok((mut stream, _address)) = listener.accept().await {
        // A close without lingering leaves no port in TIME_WAIT.
        rustix::net::sockopt::set_socket_linger(&stream, Some(Duration::ZERO)).unwrap();
        tokio::spawn(async move {
            let (mut reader, mut writer) = stream.split();
            tokio::io::copy(&mut reader, &mut writer).await
        });
    }
}

fn assert_holds_no_secret(record: &AuditRecord) {
    assert!(!serde_json::to_string(record).unwrap().contains(SECRET_VALUE));
}

async fn take(step: Step<'_>, guest: &mut Guest, link: &Link) {
    match step {
        Step::Frame(bytes) => guest.send_frame(bytes).await,
        Step::Arp(bytes) => guest.send_frame(&[&ARP, bytes].concat()).await,
        Step::Packet { protocol, to, payload } => guest.send_packet(protocol, to, payload).await,
        Step::Dns(query) => guest.send_dns(query).await,
        Step::Lookup { label, record_type } => guest.look_up(label, record_type).await,
        Step::Segment(segment) => guest.send_segment(segment).await,
        Step::Connect { connection } => {
            guest.send_segment(Segment::in_order(connection, SYN, &[])).await;
            // The gateway answers once it has reached the echo server, so give it some more turns.
            guest.send_frame(&[]).await;
            guest.send_segment(Segment::in_order(connection, ACK, &[])).await;
        }
        Step::Send { connection, data } => guest.send_segment(Segment::in_order(connection, ACK, data)).await,
        Step::Forbid => link.update(Access::default()),
    }
}

/// No name but the two allowed ones is ever given an address or resolved.
fn play(steps: Vec<Step<'_>>) {
    HOST.runtime.block_on(async {
        let (gateway_end, guest_end) = egressd::socket_pair().unwrap();
        let link = HOST.attach(gateway_end);
        let mut guest = Guest::new(guest_end, HOST.echo_port);
        for step in steps {
            take(step, &mut guest, &link).await;
        }
        assert_eq!(SavedNames::of(&link.save()), SavedNames::allowed());
    });
}

pub fn frames(bytes: &[u8]) {
    play(crate::steps(bytes, 24));
}

/// The first byte chooses the name and where the stream is cut. The rest is a TLS hello, HTTP or anything else.
pub fn hello(bytes: &[u8]) {
    let Some((&first, stream)) = bytes.split_first() else { return };
    let (head, tail) = stream.split_at(usize::from(first / 2).min(stream.len()));
    let tail = if stream.first() == Some(&TLS_HANDSHAKE) { tail.to_vec() } else { with_port(tail) };
    play(vec![
        Step::Connect { connection: first },
        Step::Send { connection: first, data: head },
        Step::Send { connection: first, data: &tail },
        Step::Frame(&[]),
    ]);
}

/// An HTTP request must name the echo server's port, which differs from run to run. Each `~` stands for that port.
fn with_port(request: &[u8]) -> Vec<u8> {
    let parts: Vec<_> = request.split(|&byte| byte == b'~').collect();
    parts.join(HOST.echo_port.to_string().as_bytes())
}
