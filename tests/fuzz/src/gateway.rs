//! A guest that sends the gateway any frames, DNS queries, segments and TLS hellos.
//!
//! Only two names are allowed, both of which are an echo server of our own on loopback.

use std::net::Ipv4Addr;
use std::os::unix::net::UnixDatagram;
use std::sync::LazyLock;

use arbitrary::Arbitrary;
use egressd::{
    Access, Authority, GATEWAY_ADDRESS, GUEST_ADDRESS, Gateway, Link, Policy, Saved, Secret, Settings,
};
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Runtime};

/// The first is inspected, and the second relayed.
const NAMES: [&str; 2] = ["a.test", "b.test"];
const SYN: u8 = 2;
const ACK: u8 = 16;

static WORLD: LazyLock<(Runtime, Gateway, u16)> = LazyLock::new(|| {
    let runtime = Builder::new_current_thread().enable_all().build().unwrap();
    let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let port = listener.local_addr().unwrap().port();
    runtime.spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            // Closing at once leaves no port waiting.
            rustix::net::sockopt::set_socket_linger(&stream, Some(std::time::Duration::ZERO)).unwrap();
            tokio::spawn(async move {
                let (mut from, mut to) = stream.split();
                tokio::io::copy(&mut from, &mut to).await
            });
        }
    });
    let settings =
        NAMES.iter().fold(Settings::new(), |settings, name| settings.resolve(name, Ipv4Addr::LOCALHOST));
    let settings =
        settings.allow_private("127.0.0.1".parse().unwrap()).resolver(|name| panic!("{name} was resolved"));
    let audit = |record: &egressd::AuditRecord| {
        assert!(!serde_json::to_string(record).unwrap().contains("the-secret"))
    };
    (runtime, Gateway::new(Authority::generate().unwrap(), settings.on_audit(audit)).unwrap(), port)
});

#[derive(Arbitrary)]
enum Step<'a> {
    Frame(&'a [u8]),
    Arp(&'a [u8]),
    Packet {
        protocol: u8,
        to: [u8; 4],
        payload: &'a [u8],
    },
    Dns(&'a [u8]),
    Lookup(&'a [u8], u8),
    /// Its numbers are offsets from those that come next.
    Segment {
        connection: u8,
        flags: u8,
        numbers: Option<[(i8, u8); 2]>,
        window: u16,
        options: &'a [u8],
        data: &'a [u8],
    },
    Connect(u8),
    Send(u8, &'a [u8]),
    Forbid,
}

struct Guest {
    socket: UnixDatagram,
    link: Link,
    /// Each connection's next sequence number, and the next that it expects.
    connections: [[u32; 2]; 4],
}

/// The internet checksum.
fn checksum(bytes: &[u8]) -> [u8; 2] {
    let sum: u64 =
        bytes.chunks(2).map(|pair| u64::from(pair[0]) << 8 | u64::from(*pair.get(1).unwrap_or(&0))).sum();
    (!u16::try_from((sum + 0xfffe) % 0xffff + 1).unwrap()).to_be_bytes()
}

fn length_of(bytes: &[u8], more: usize) -> [u8; 2] {
    u16::try_from(bytes.len() + more).unwrap_or(u16::MAX).to_be_bytes()
}

impl Guest {
    fn new() -> Self {
        let ((_, gateway, port), (ours, theirs)) = (&*WORLD, egressd::socket_pair().unwrap());
        let rules = [format!("GET {}:{port}/path", NAMES[0]), format!("tcp://{}:{port}", NAMES[1])];
        let policy = rules.iter().fold(Policy::default(), |policy, rule| policy.allow(rule.parse().unwrap()));
        let access = Access::new(policy)
            .secret(Secret::new("KEY", "the-secret", [NAMES[0].parse().unwrap()]).unwrap());
        let saved: Saved = serde_json::from_value(serde_json::json!({ "names": NAMES })).unwrap();
        let (socket, link) =
            (UnixDatagram::from(theirs), gateway.attach("fuzzed", ours, access, saved).unwrap());
        socket.set_nonblocking(true).unwrap();
        Self { socket, link, connections: Default::default() }
    }

    async fn frame(&mut self, kind: &[u8], payload: &[u8]) {
        let _ = self.socket.send(&[&[2; 12], kind, payload].concat());
        let mut frame = [0; 128];
        for _ in 0..4 {
            tokio::task::yield_now().await;
        }
        while let Ok(length) = self.socket.recv(&mut frame) {
            if length >= 54 && frame[12..14] == [8, 0] && frame[23] == 6 && frame[36] == 4 {
                let carried = u32::from(u16::from_be_bytes([frame[16], frame[17]]))
                    - 20
                    - u32::from(frame[46] >> 4) * 4;
                let first = u32::from_be_bytes(*frame[38..].first_chunk().unwrap());
                self.connections[usize::from(frame[37] % 4)][1] =
                    first.wrapping_add(carried + u32::from(frame[47] & 3 != 0));
            }
        }
    }

    async fn packet(&mut self, protocol: u8, to: [u8; 4], payload: &[u8]) {
        let start = [&[0x45, 0][..], &length_of(payload, 20), &[0, 0, 0, 0, 64, protocol]].concat();
        let addresses = [GUEST_ADDRESS.octets(), to].concat();
        let sum = checksum(&[&start[..], &addresses].concat());
        self.frame(&[8, 0], &[&start[..], &sum, &addresses, payload].concat()).await;
    }

    async fn dns(&mut self, query: &[u8]) {
        self.packet(
            17,
            GATEWAY_ADDRESS.octets(),
            &[&[4, 0, 0, 53][..], &length_of(query, 8), &[0, 0], query].concat(),
        )
        .await;
    }

    async fn segment(
        &mut self,
        connection: u8,
        flags: u8,
        (offsets, window): ([i32; 2], u16),
        [options, data]: [&[u8]; 2],
    ) {
        let (numbers, options) =
            (&mut self.connections[usize::from(connection % 4)], &options[..options.len().min(40) & !3]);
        let [sequence, expected] =
            [0, 1].map(|index| numbers[index].wrapping_add_signed(offsets[index]).to_be_bytes());
        if offsets[0] == 0 {
            numbers[0] =
                numbers[0].wrapping_add(u32::try_from(data.len()).unwrap() + u32::from(flags & 3 != 0));
        }
        let (ports, words) = (
            [[4, connection % 4], WORLD.2.to_be_bytes()].concat(),
            u8::try_from(5 + options.len() / 4).unwrap(),
        );
        let mut tcp = [
            &ports[..],
            &sequence,
            &expected,
            &[words << 4, flags],
            &window.to_be_bytes(),
            &[0; 4],
            options,
            data,
        ]
        .concat();
        let to = [198, 18, 0, 1 + connection % 2];
        let sum = checksum(&[&GUEST_ADDRESS.octets()[..], &to, &[0, 6], &length_of(&tcp, 0), &tcp].concat());
        tcp[16..18].copy_from_slice(&sum);
        self.packet(6, to, &tcp).await;
    }

    async fn take(&mut self, step: Step<'_>) {
        let plain = ([0; 2], u16::MAX);
        match step {
            Step::Frame(bytes) => self.frame(&[], bytes).await,
            Step::Arp(bytes) => self.frame(&[8, 6], bytes).await,
            Step::Packet { protocol, to, payload } => self.packet(protocol, to, payload).await,
            Step::Dns(query) => self.dns(query).await,
            Step::Lookup(label, kind) => {
                let (head, length) = ([0, 7, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0], length_of(label, 0));
                self.dns(&[&head[..], &length[1..], label, b"\x04test\0\0", &[kind, 0, 1]].concat()).await;
            }
            Step::Segment { connection, flags, numbers, window, options, data } => {
                let offsets =
                    numbers.unwrap_or_default().map(|(digits, shift)| i32::from(digits) << (shift % 25));
                self.segment(connection, flags, (offsets, window), [options, data]).await;
            }
            Step::Connect(connection) => {
                self.segment(connection, SYN, plain, [&[], &[]]).await;
                // The answer waits for the echo server.
                self.frame(&[], &[]).await;
                self.segment(connection, ACK, plain, [&[], &[]]).await;
            }
            Step::Send(connection, data) => self.segment(connection, ACK, plain, [&[], data]).await,
            Step::Forbid => self.link.update(Access::default()),
        }
    }
}

/// No other name is ever given an address or resolved.
fn play<'a>(steps: impl Iterator<Item = Step<'a>>) {
    WORLD.0.block_on(async {
        let mut guest = Guest::new();
        for step in steps {
            guest.take(step).await;
        }
        assert_eq!(serde_json::json!(guest.link.save())["names"], serde_json::json!(NAMES));
    });
}

pub fn frames(bytes: &[u8]) {
    play(crate::steps(bytes, 24));
}

/// The first byte chooses the name and where the stream is cut. The rest is a TLS hello, HTTP or anything else.
pub fn hello(bytes: &[u8]) {
    let Some((&first, stream)) = bytes.split_first() else { return };
    let (head, tail) = stream.split_at(usize::from(first / 2).min(stream.len()));
    let port = WORLD.2.to_string();
    let tail = tail.split(|&byte| byte == b'~').collect::<Vec<_>>();
    // A request must name the port, which differs from run to run.
    let tail = if stream.first() == Some(&0x16) { tail.join(&b'~') } else { tail.join(port.as_bytes()) };
    play(
        [Step::Connect(first), Step::Send(first, head), Step::Send(first, &tail), Step::Frame(&[])]
            .into_iter(),
    );
}
