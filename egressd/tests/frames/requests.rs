//! Inspected connections, and secrets.

use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::PermissionsExt;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use egressd::{Authority, Gateway, HeaderRule, Saved, Secret, Settings, ValuePart};

use crate::client::{read_until, tls};
use crate::mock::AUTHORITY;
use crate::rig::*;

const VALUE: &str = "the-real-value-0123";

fn secret(host: &str) -> Secret {
    Secret::new("TOKEN", VALUE, [host.parse().unwrap()]).unwrap()
}

#[test]
fn each_request_of_a_connection_is_checked() {
    let rig = Rig::new(&["GET a.test:PORT/v1", "b.test:PORT"]);
    let mut stream = rig.https("a.test");
    assert_contains(
        get(&mut stream, "A.test.", "/x/../v1/y?z", "X_Forwarded_Host: b.test\r\n").unwrap(),
        "200 OK",
    );
    assert_contains(
        get(&mut stream, "a.test", "/v2", "").unwrap(),
        &format!("add `GET a.test:{}/v2`", rig.mock.port),
    );
    assert_contains(get(&mut stream, "b.test", "/v1", "").unwrap(), "the request is for b.test");
    assert_contains(get(&mut stream, "a.test:1", "/v1", "").unwrap(), "403");
    assert_contains(get(&mut stream, "a.test", "https://b.test/v1", "").unwrap(), "403");
    assert_contains(
        get(&mut stream, "a.test", "/v1", "X-HTTP-Method-Override: DELETE\r\n").unwrap(),
        "`DELETE a.test",
    );
    assert_contains(
        get(&mut stream, "a.test", "/v1", "Upgrade: h2c\r\nConnection: upgrade, host\r\n").unwrap(),
        "200 OK",
    );
    assert_contains(get(&mut stream, "a.test", "/v1", "Host: b.test\r\n").unwrap(), "several Host headers");
    assert_eq!(rig.mock.heads(), ["GET /v1/y?z HTTP/1.1 | host: a.test", "GET /v1 HTTP/1.1 | host: a.test"]);
    assert_eq!(*rig.resolved.lock().unwrap(), ["a.test"]);
}

#[test]
fn a_plain_request_is_answered_after_the_guest_has_closed_its_half() {
    let rig = Rig::new(&[]);
    let (closed, wait) = std::sync::mpsc::channel();
    let mut stream = rig.raw_server("", move |mut server| {
        read_until(&mut server, "\r\n\r\n").unwrap();
        wait.recv().unwrap();
        server.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nlate").unwrap();
    });
    stream.write_all(b"GET / HTTP/1.1\r\nHost: a.test\r\n\r\n").unwrap();
    stream.shutdown();
    // Frames are taken in order, so the gateway has the FIN once it has answered this.
    rig.guest.lookup("a.test").unwrap();
    closed.send(()).unwrap();
    assert_contains(read_until(&mut stream, "late").unwrap(), "200 OK");
}

#[test]
fn tls_needs_the_dialled_name_and_a_verified_server() {
    let rig = Rig::new(&["*.test:PORT"]);
    for (name, reason) in [("b.test", "name is b.test"), ("127.0.0.1", "name is missing")] {
        let mut stream = tls(rig.tcp("a.test"), name, rig.gateway.authority().certificate_pem());
        assert!(get(&mut stream, "a.test", "/", "").is_err());
        rig.wait_for(reason);
    }
    assert_contains(
        get(&mut rig.https("uncertified.test"), "uncertified.test", "/", "").unwrap(),
        "invalid peer certificate",
    );
    assert!(rig.mock.heads().is_empty());
}

#[test]
fn a_secret_that_opts_in_is_filled_in_in_a_query_and_never_shown() {
    let rig = Rig::new(&[]);
    let plain = secret("a.test");
    let opted = Secret::new("KEY", "k+y/=&1", ["a.test".parse().unwrap()]).unwrap().in_query(true);
    rig.link.update(rig.access(&["*.test:PORT"]).secret(plain.clone()).secret(opted.clone()));
    let target = format!("/{0}?key={0}&other={1}", opted.placeholder(), plain.placeholder());

    let response = get(&mut rig.https("a.test"), "a.test", &target, "").unwrap();
    let filled = format!("/{}?key=k%2By%2F%3D%261&other={} ", opted.placeholder(), plain.placeholder());
    assert_contains(&rig.mock.heads()[0], &filled);
    let visible = format!("{response} {:?}", rig.records);
    assert!(visible.contains(r#"secrets: ["KEY"]"#) && !visible.contains("k%2By"), "{visible}");

    get(&mut rig.https("b.test"), "b.test", &target, "").unwrap();
    get(&mut rig.tcp("a.test"), "a.test", &target, "").unwrap();
    assert!(rig.mock.heads()[1..].iter().all(|head| head.contains(&target)));
}

#[test]
fn a_secret_goes_only_to_its_hosts_over_tls_and_its_echo_is_masked() {
    let rig = Rig::new(&[]);
    let secret = secret("a.test");
    let access = rig.access(&["*.test:PORT"]).secret(secret.clone());
    rig.link.update(access.clone());
    let basic = |password| STANDARD.encode(format!("me:{password}"));
    let headers = format!(
        "X-Key: <{0}>\r\nAuthorization: Basic {1}\r\n",
        secret.placeholder(),
        basic(secret.placeholder())
    );
    let response = get(&mut rig.https("a.test"), "a.test", "/?private", &headers).unwrap();
    assert_contains(&rig.mock.heads()[0], &format!("<{VALUE}> | authorization: Basic {} ", basic(VALUE)));
    assert_eq!(response.matches(&format!("<{}>", "*".repeat(VALUE.len()))).count(), 2);
    let visible = format!("{response} {access:?} {:?}", rig.records);
    assert!(!visible.contains(VALUE) && !visible.contains(basic(VALUE).trim_end_matches('=')), "{visible}");
    let record = serde_json::to_string(rig.records.lock().unwrap().last().unwrap()).unwrap();
    assert_contains(&record, r#""sandbox":"one","kind":"request","allowed":true,"host":"a.test""#);
    assert_contains(&record, r#""secrets":["TOKEN"]"#);
    assert!(!record.contains("private"));

    get(&mut rig.https("b.test"), "b.test", "/", &headers).unwrap();
    get(&mut rig.tcp("a.test"), "a.test", "/", &headers).unwrap();
    let (_link, other) =
        attach(&rig.gateway, rig.access(&["a.test:PORT"]).secret(self::secret("a.test")), Saved::default());
    let stream = other.connect("a.test", rig.mock.port).unwrap();
    get(&mut tls(stream, "a.test", rig.gateway.authority().certificate_pem()), "a.test", "/", &headers)
        .unwrap();
    rig.link.update(rig.access(&["tcp://a.test:PORT"]).secret(secret.clone()));
    get(&mut tls(rig.tcp("a.test"), "a.test", &AUTHORITY.pem()), "a.test", "/", &headers).unwrap();
    rig.link.update(rig.access(&["tcp://a.test:PORT", "!a.test/admin"]).secret(secret.clone()));
    get(&mut rig.https("a.test"), "a.test", "/", &headers).unwrap();
    assert_eq!(
        rig.mock.heads().iter().map(|head| head.contains(VALUE)).collect::<Vec<_>>(),
        [true, false, false, false, false, false]
    );

    rig.link.update(rig.access(&[]).secret(secret));
    assert_eq!(rig.guest.lookup("a.test"), None);
}

#[test]
fn the_narrowest_header_rule_wins() {
    let rig = Rig::new(&[]);
    let rule = |host: &str| {
        let parts = [ValuePart::Text(format!("{host} ")), ValuePart::Secret(VALUE.into())];
        HeaderRule::new(host.parse().unwrap(), "X-Key", parts).unwrap()
    };
    let mut access = rig.access(&["public"]);
    for host in ["*.test", "x.a.test", "*.a.test"] {
        access = access.header_rule(rule(host));
    }
    rig.link.update(access);
    for (name, winner) in [("x.a.test", "x.a.test"), ("y.x.a.test", "*.a.test"), ("b.test", "*.test")] {
        assert_contains(
            get(&mut rig.https(name), name, "/", "x-key: mine\r\n").unwrap(),
            &format!("x-key: {winner} ****"),
        );
        assert!(rig.mock.heads().pop().is_some_and(|head| head.contains(VALUE) && !head.contains("mine")));
    }
    assert!(HeaderRule::new("a.test".parse().unwrap(), "Host", [ValuePart::Text("b.test".into())]).is_err());
}

#[test]
fn a_bad_secret_is_refused_without_being_quoted() {
    let error = Secret::new("TOKEN", format!("{VALUE}\r\nX: y"), ["a.test".parse().unwrap()]).unwrap_err();
    assert!(!format!("{error} {error:?}").contains(VALUE));
    assert!(Secret::new("TOKEN", VALUE, ["*".parse().unwrap()]).is_err());
    assert!(secret("a.test").with_placeholder("").is_err());
    assert_eq!(secret("a.test").with_placeholder("as-before").unwrap().placeholder(), "as-before");
}

#[test]
fn large_and_chunked_bodies_arrive_whole() {
    let rig = Rig::new(&["a.test:PORT"]);
    let mut stream = rig.https("a.test");
    let body: String = (0..1 << 20).map(|number: u32| number.to_string()).collect();
    let request = format!("PUT / HTTP/1.1\r\nHost: a.test\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    assert!(exchange(&mut stream, &request).unwrap().ends_with(&body));
    let request =
        "GET / HTTP/1.1\r\nHost: a.test\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nab\r\n1\r\nc\r\n0\r\n\r\n";
    assert!(exchange(&mut stream, request).unwrap().ends_with("\r\n\r\nabc"));
}

#[test]
fn an_event_arrives_before_its_response_ends() {
    let rig = Rig::new(&[]);
    let mut stream = rig.raw_server("", |mut server| {
        read_until(&mut server, "\r\n\r\n").unwrap();
        server.write_all(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: one\n\n").unwrap();
        _ = server.read(&mut [0]);
    });
    stream.write_all(b"GET / HTTP/1.1\r\nHost: a.test\r\n\r\n").unwrap();
    assert_contains(read_until(&mut stream, "data: one\n\n").unwrap(), "text/event-stream");
}

#[test]
fn a_websocket_lasts_until_its_path_is_no_longer_allowed() {
    let rig = Rig::new(&["a.test:PORT"]);
    let mut stream = rig.https("a.test");
    let headers = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Key: a2V5\r\n";
    assert_contains(get(&mut stream, "a.test", "/chat", headers).unwrap(), "101 Switching");
    rig.link.update(rig.access(&["a.test:PORT/chat"]));
    stream.write_all(b"\x01\x82\0\0\0\0hi").unwrap();
    assert_eq!(read_until(&mut stream, "hi").unwrap(), "\x01\x02hi");
    rig.link.update(rig.access(&["a.test:PORT/other"]));
    assert_eq!(stream.read(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionReset);
    assert_contains(rig.last_reason(), "ended by an update");
}

#[test]
fn the_ceiling_and_the_address_guard_explain_themselves() {
    let rig = Rig::with(&["*.test:PORT"], |settings| {
        settings.ceiling(policy(&["public", "!a.test/admin"], 0)).resolve("b.test", [127, 0, 0, 2])
    });
    assert_contains(
        get(&mut rig.https("a.test"), "a.test", "/admin", "").unwrap(),
        "`a.test/admin` in the operator's ceiling",
    );
    assert_contains(get(&mut rig.https("b.test"), "b.test", "/", "").unwrap(), "--allow-private 127.0.0.2");
    assert!(rig.mock.heads().is_empty());
}

#[test]
fn racing_openers_share_one_private_authority_that_lasts() {
    let dir = tempfile::tempdir().unwrap();
    let open = || Authority::open(dir.path()).unwrap().certificate_pem().to_owned();
    let pems =
        std::thread::scope(|scope| [(); 8].map(|()| scope.spawn(open)).map(|thread| thread.join().unwrap()));
    assert!(pems.iter().all(|pem| *pem == pems[0]));
    let file = dir.path().join("authority.pem");
    assert_eq!(dir.path().read_dir().unwrap().count(), 1);
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);

    let rig = Rig::new(&[]);
    let gateway =
        Gateway::new(Authority::open(dir.path()).unwrap(), Settings::new().resolve("a.test", [127, 0, 0, 1]))
            .unwrap();
    let (_link, guest) = attach(&gateway, rig.access(&["a.test:PORT"]), Saved::default());
    let mut stream = tls(guest.connect("a.test", rig.mock.port).unwrap(), "a.test", &pems[0]);
    assert_contains(get(&mut stream, "a.test", "/", "").unwrap(), "403");

    std::fs::write(&file, "egressd authority 2\n").unwrap();
    assert_contains(Authority::open(dir.path()).unwrap_err().to_string(), "later release");
}
