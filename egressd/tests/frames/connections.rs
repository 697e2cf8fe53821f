//! DNS, TCP, relays, limits and restores.

use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::time::{Duration, Instant};

use egressd::{GATEWAY_ADDRESS, Limits, Saved, Secret};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::TestRunner;
use smoltcp::wire::IpProtocol;

use crate::client::{ACK, DNS_HEADER, PAYLOAD_START, RST, read_until};
use crate::policy::seeded;
use crate::rig::*;

fn failure<T>(result: io::Result<T>) -> Option<ErrorKind> {
    result.err().map(|error| error.kind())
}

fn limited(rules: &[&str], edit: impl FnOnce(&mut Limits)) -> Rig {
    let mut limits = Limits::default();
    edit(&mut limits);
    Rig::with(rules, |settings| settings.limits(limits))
}

#[test]
fn a_name_is_resolved_only_for_an_allowed_connection() {
    let rig = Rig::new(&["*.a.test:PORT", "!y.a.test"]);
    assert_eq!(rig.guest.lookup("b.test"), None);
    assert_contains(rig.last_reason(), "add `b.test`");
    assert_eq!(rig.guest.lookup("y.a.test"), None);
    assert_eq!(rig.guest.lookup("X.a.test"), rig.guest.lookup("x.a.test"));
    for (name, port) in [("x.a.test", 1), ("127.0.0.1", rig.mock.port)] {
        assert_eq!(failure(rig.guest.connect(name, port)), Some(ErrorKind::ConnectionRefused));
    }
    assert!(rig.resolved.lock().unwrap().is_empty());
    rig.tcp("x.a.test");
    assert_eq!(*rig.resolved.lock().unwrap(), ["x.a.test"]);
}

#[test]
fn a_dns_reply_echoes_the_question_and_odd_questions_get_no_address() {
    const FORMAT_ERROR: u8 = 1;
    const NO_SUCH_NAME: u8 = 3;
    let rig = Rig::new(&["*.test"]);
    let ask = |question: &[u8]| rig.guest.ask_dns(&[&DNS_HEADER, question].concat());
    let reply_header =
        |code, questions, answers| [0, 7, 0x81, 0x80 | code, 0, questions, 0, answers, 0, 0, 0, 0];

    let question = b"\x01A\x04tEst\0\0\x01\0\x01";
    let record = [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4, 198, 18, 0, 1];
    assert_eq!(ask(question), [&reply_header(0, 1, 1)[..], question, &record].concat());

    let unknown_type_and_class = b"\x01a\x04test\0\xfe\xdc\xfe\xdc";
    assert_eq!(ask(unknown_type_and_class), [&reply_header(0, 1, 0)[..], unknown_type_and_class].concat());

    let dot_in_a_label = b"\x06a.test\0\0\x01\0\x01";
    assert_eq!(ask(dot_in_a_label), [&reply_header(NO_SUCH_NAME, 1, 0)[..], dot_in_a_label].concat());

    for offset in [0, 2, 4, 12, 20] {
        let with_pointer = [b"\x01a\xc0", &[offset][..], b"\0\x01\0\x01\x04test\0"].concat();
        assert_eq!(ask(&with_pointer), reply_header(FORMAT_ERROR, 0, 0));
    }
    assert_eq!(ask(b"\x01a\x04test\0\0\x01"), reply_header(FORMAT_ERROR, 0, 0));
}

#[test]
fn a_relay_lets_the_server_speak_first_and_carries_each_half_close() {
    let rig = Rig::new(&[]);
    let mut stream = rig.raw_server("tcp://", |mut server| {
        let mut all = Vec::new();
        server.write_all(b"hello\n").unwrap();
        server.read_to_end(&mut all).unwrap();
        server.write_all(&all).unwrap();
        server.shutdown(Shutdown::Write).unwrap();
    });
    read_until(&mut stream, "hello\n").unwrap();
    let data: Vec<_> = (0..2 << 20).flat_map(u32::to_le_bytes).collect();
    let mut back = Vec::new();
    stream.write_all(&data).unwrap();
    stream.shutdown();
    stream.read_to_end(&mut back).unwrap();
    assert!(back == data);
}

#[test]
fn a_window_that_was_offered_is_honoured_when_the_sandbox_is_slowed() {
    let rig = limited(&[], |limits| limits.bytes_per_second = 4 << 20);
    let mut stream = rig.raw_server("tcp://", |mut server| {
        let count = io::copy(&mut server, &mut io::sink()).unwrap();
        writeln!(server, "{count}").unwrap();
    });
    // This client never sends anything twice, and these sizes are no multiple of the window's unit.
    for _ in 0..200 {
        stream.write_all(&[0; 10_001]).unwrap();
    }
    stream.shutdown();
    assert_eq!(read_until(&mut stream, "\n").unwrap(), "2000200\n");
}

#[test]
fn a_servers_reset_is_not_taken_for_an_end() {
    let rig = Rig::new(&[]);
    let mut stream = rig.raw_server("tcp://", |server| _ = server.peek(&mut [0]));
    stream.write_all(b"never read").unwrap();
    assert_eq!(failure(stream.read(&mut [0])), Some(ErrorKind::ConnectionReset));
}

#[test]
fn a_tcp_rule_checks_the_server_name() {
    let rig = Rig::new(&["tcp://a.test:PORT"]);
    assert!(rig.relayed("a.test", "b.test").is_err());
    assert!(rig.relayed("a.test", "127.0.0.1").is_err());
    assert!(rig.mock.heads().is_empty());
    assert_contains(rig.relayed("a.test", "a.test").unwrap(), "200 OK");
}

#[test]
fn public_ends_tls_only_for_names_of_concern_and_keeps_denials() {
    let rig = Rig::new(&["public"]);
    assert_contains(rig.relayed("127.0.0.1", "127.0.0.1").unwrap(), "200 OK");
    let secret = Secret::new("TOKEN", "the-value", ["x.a.test".parse().unwrap()]).unwrap();
    rig.link.update(rig.access(&["public", "!b.test", "!y.x.a.test/admin"]).secret(secret));
    for dialled in ["a.test", "127.0.0.1"] {
        assert_contains(rig.relayed(dialled, "a.test").unwrap(), "200 OK");
        assert!(rig.relayed(dialled, "b.test").is_err());
        assert!(rig.relayed(dialled, "127.0.0.1").is_err());
        assert_contains(get(&mut rig.tcp(dialled), "b.test", "/", "").unwrap(), "403");
    }
    assert_contains(get(&mut rig.https("x.a.test"), "x.a.test", "/", "").unwrap(), "200 OK");
    assert_contains(get(&mut rig.https("y.x.a.test"), "y.x.a.test", "/admin", "").unwrap(), "403");
    assert_eq!(rig.mock.heads().len(), 4);
    rig.link.update(rig.access(&["public", "!127.0.0.0/8"]));
    assert_eq!(failure(rig.guest.connect("a.test", rig.mock.port)), Some(ErrorKind::ConnectionRefused));
}

#[test]
fn an_update_or_a_drop_ends_a_waiting_connection() {
    let rig = Rig::new(&["tcp://a.test:PORT"]);
    let mut stream = rig.tcp("a.test");
    get(&mut stream, "a.test", "/", "").unwrap();
    rig.link.update(rig.access(&["a.test:PORT"]));
    assert_eq!(failure(stream.read(&mut [0])), Some(ErrorKind::ConnectionReset));
    let mut stream = rig.tcp("a.test");
    drop(rig.link);
    assert_eq!(failure(stream.read(&mut [0])), Some(ErrorKind::ConnectionReset));
    // A segment of the guest's that crossed the reset gets another reset, so read until the socket ends.
    let end =
        std::iter::repeat_with(|| rig.guest.socket.recv(&mut [0; 99])).find(|read| !matches!(read, Ok(1..)));
    assert!(matches!(failure(end.unwrap()), None | Some(ErrorKind::ConnectionReset)));
}

#[test]
fn a_restored_guest_keeps_its_addresses_and_loses_its_connections() {
    let rig = Rig::new(&["*.test:PORT"]);
    let waiting = rig.tcp("b.test");
    let writing = rig.tcp("b.test");
    let address = rig.guest.lookup("a.test").unwrap();
    let saved = serde_json::from_str(&serde_json::to_string(&rig.link.save()).unwrap()).unwrap();
    let (_link, guest) = attach(&rig.gateway, rig.access(&["*.test:PORT"]), saved);
    assert_eq!(failure(waiting.moved_to(&guest).read(&mut [0])), Some(ErrorKind::ConnectionReset));
    assert_eq!(
        failure(get(&mut writing.moved_to(&guest), "b.test", "/", "")),
        Some(ErrorKind::ConnectionReset)
    );
    assert_contains(
        get(&mut guest.connect(&address.to_string(), rig.mock.port).unwrap(), "a.test", "/", "").unwrap(),
        "200 OK",
    );
    let is_accepted = |text: &str| serde_json::from_str::<Saved>(text).is_ok();
    let connections = r#""connections": {"guest_mac": [2,0,0,0,0,1], "keys": [{"guest_port": 1, "remote": "198.18.0.1:80"}]}"#;
    assert!(is_accepted(&format!(r#"{{"network_format": "1", "names": ["a.test"], {connections}}}"#)));
    assert!(!is_accepted(r#"{"names": ["a.test", "a.test"]}"#));
    assert!(!is_accepted(r#"{"network_format": "2", "names": []}"#));
}

#[test]
fn connections_and_names_are_limited_and_closed_connections_do_not_count() {
    let rig = limited(&["*.test:PORT"], |limits| {
        limits.connections = 2;
        limits.names = 1;
    });
    // A connection's place is freed a moment after its last segment.
    let connect_when_there_is_room = |rig: &Rig| {
        for _ in 0..1000 {
            if let Ok(stream) = rig.guest.connect("a.test", rig.mock.port) {
                return stream;
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        panic!("no connection's place was freed");
    };
    for _ in 0..20 {
        let mut stream = connect_when_there_is_room(&rig);
        get(&mut stream, "a.test", "/", "Connection: close\r\n").unwrap();
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);
        stream.shutdown();
    }
    assert_eq!(rig.guest.lookup("b.test"), None);
    rig.wait_for("limit of 1 names");
    let rig = limited(&["a.test:PORT"], |limits| limits.connections = 2);
    let open = [rig.tcp("a.test"), rig.tcp("a.test")];
    assert_eq!(failure(rig.guest.connect("a.test", rig.mock.port)), Some(ErrorKind::ConnectionRefused));
    rig.wait_for("limit of 2 open connections");
    open[0].emit(RST, &[], &[]);
    connect_when_there_is_room(&rig);
}

#[test]
fn bandwidth_is_limited() {
    let rig = limited(&[], |limits| limits.bytes_per_second = 2 << 20);
    let start = Instant::now();
    let mut stream = rig.raw_server("tcp://", |mut server| server.write_all(&vec![0; 1 << 20]).unwrap());
    assert_eq!(io::copy(&mut stream, &mut io::sink()).unwrap(), 1 << 20);
    assert!(start.elapsed() > Duration::from_millis(300));
}

#[test]
fn a_flood_of_denials_is_cut_short_and_hides_no_grant() {
    let rig = limited(&["a.test"], |limits| limits.audit_records_per_second = 1);
    assert!((0..1000).all(|_| rig.guest.lookup("b.test").is_none()));
    rig.guest.lookup("a.test").unwrap();
    assert!((60..200).contains(&rig.records.lock().unwrap().len()));
    assert_contains(rig.last_reason(), "allowed by");
}

#[test]
fn udp_and_ping_are_refused_at_once() {
    let rig = Rig::new(&["public"]);
    for protocol in [IpProtocol::Udp, IpProtocol::Icmp] {
        rig.guest.send([127, 0, 0, 1].into(), protocol, &[&[8, 0, 1, 187, 0, 8, 0, 0]]);
        assert_eq!(rig.guest.receive(IpProtocol::Icmp)[PAYLOAD_START..][..2], [3, 13]);
    }
}

#[test]
fn the_link_outlives_any_frames() {
    let rig = Rig::new(&["a.test:PORT"]);
    let number = || prop_oneof![Just(0), -70_000..300_000, Just(i32::MIN), any::<i32>()];
    let segment = (number(), number(), prop_oneof![Just(ACK), 0..64_u8], any::<[u8; 8]>(), 0..3000_usize);
    let inputs = (vec(any::<u8>(), 0..90), vec(segment, 0..12));
    let checked = TestRunner::new(seeded(300)).run(&inputs, |(noise, segments)| {
        rig.guest.socket.send(&noise).unwrap();
        for kind in [[8, 0, 0x45], [8, 6, 0]] {
            rig.guest.socket.send(&[&[2; 12][..], &kind, &noise].concat()).unwrap();
        }
        rig.guest.ask_dns(&[&DNS_HEADER[..], &noise].concat());
        rig.guest.send(GATEWAY_ADDRESS, IpProtocol::Tcp, &[&noise]);
        let mut stream = rig.tcp("a.test");
        let next = stream.next.0;
        let expected = stream.expected.0;
        for (ahead, acknowledged, flags, options, length) in segments {
            stream.next.0 = next.wrapping_add(ahead);
            stream.expected.0 = expected.wrapping_add(acknowledged);
            stream.emit(flags, &options[..length % 2 * 8], &vec![0x16; length]);
        }
        Ok(())
    });
    checked.unwrap();
    assert_contains(get(&mut rig.https("a.test"), "a.test", "/", "").unwrap(), "200 OK");
}

#[test]
fn a_journal_gives_the_next_gateway_every_name_and_connection_that_the_guest_knows_of() {
    let dir = tempfile::tempdir().unwrap();
    let folder = dir.path().join("later");
    let path = folder.join("journal");
    let rig = limited(&["*.test:PORT"], |limits| limits.connections = 2);
    rig.link.keep_journal(path.clone());
    assert_eq!(Saved::from_journal(&path).unwrap(), None);
    for _ in 0..2 {
        assert_eq!(rig.guest.lookup("a.test"), None, "the journal cannot be written");
    }

    std::fs::create_dir(folder).unwrap();
    rig.link.write_journal().unwrap();
    let address = rig.guest.lookup("a.test").unwrap();
    let early = rig.tcp("b.test");
    let others = Vec::from_iter((0..5).map(|number| rig.guest.lookup(&format!("n{number}.test"))));
    let late = rig.tcp("b.test");
    let cut_short = std::fs::read_to_string(&path).unwrap() + r#"{"name":"x"#;
    std::fs::write(&path, cut_short).unwrap();

    let saved = Saved::from_journal(&path).unwrap().unwrap();
    // This guest reads for one connection at a time, so each gets a gateway of its own.
    for waiting in [late, early] {
        let (_link, guest) = attach(&rig.gateway, rig.access(&["*.test:PORT"]), saved.clone());
        assert_eq!(failure(waiting.moved_to(&guest).read(&mut [0])), Some(ErrorKind::ConnectionReset));
        assert_eq!(guest.lookup("n4.test"), others[4]);
        assert_eq!(guest.lookup("a.test"), Some(address));
    }
}
