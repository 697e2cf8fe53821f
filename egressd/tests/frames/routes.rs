//! Connections that leave through a proxy, or through another machine's exit.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::mpsc::{self, Receiver};
use std::thread;

use egressd::exit::Exit;
use egressd::{Access, Authority, Gateway, Proxy, Saved, Settings};

use crate::client::read_until;
use crate::rig::*;

const LOGIN: &str = "Proxy-Authorization: Basic bWU6cEBzcw==\r\n";

/// Leads every tunnel to the same port of 127.0.0.1. Returns its port, and the heads of its requests.
fn start_proxy() -> (u16, Receiver<String>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let (sender, heads) = mpsc::channel();
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let head = read_until(&mut client, "\r\n\r\n").unwrap();
            sender.send(head.clone()).unwrap();
            if !head.contains(LOGIN) {
                write!(client, "HTTP/1.1 407 {head}").unwrap();
                continue;
            }
            let port = head.split(' ').nth(1).unwrap().rsplit(':').next().unwrap().parse().unwrap();
            let server = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap();
            client.write_all(b"HTTP/1.0 200 OK\r\nVia: test\r\n\r\n").unwrap();
            for (from, to) in [(&client, &server), (&server, &client)] {
                let [mut from, mut to] = [from, to].map(|stream| stream.try_clone().unwrap());
                thread::spawn(move || {
                    io::copy(&mut from, &mut to).and_then(|_| to.shutdown(Shutdown::Write))
                });
            }
        }
    });
    (port, heads)
}

fn proxy(login: &str, port: u16) -> Proxy {
    format!(" http://{login}@127.0.0.1:{port}/ ").parse().unwrap()
}

#[test]
fn the_proxy_is_asked_only_for_an_address_that_has_passed_every_check() {
    let (port, heads) = start_proxy();
    let rig = Rig::with(&["a.test:PORT", "tcp://b.test:PORT", "tcp://private.test:PORT"], |settings| {
        settings.upstream_proxy(proxy("me:p%40ss", port)).resolve("private.test", [127, 0, 0, 2])
    });
    assert!(rig.guest.connect("private.test", rig.mock.port).is_err());
    assert!(rig.guest.connect("a.test", 1).is_err());
    assert!(heads.try_recv().is_err());

    let echo = get(&mut rig.https("a.test"), "a.test", "/", "").unwrap();
    assert!(echo.starts_with("200") && !echo.to_lowercase().contains("proxy"), "{echo}");
    assert_contains(heads.recv().unwrap(), &format!("CONNECT 127.0.0.1:{} HTTP/1.1", rig.mock.port));
    assert_contains(rig.relayed("b.test", "b.test").unwrap(), "200");
    let mut greeted = rig.raw_server("tcp://", |mut stream| stream.write_all(b"hello\n").unwrap());
    assert_eq!(read_until(&mut greeted, "\n").unwrap(), "hello\n");
}

#[test]
fn a_trusted_proxy_resolves_names_but_bare_addresses_are_still_guarded() {
    let (port, heads) = start_proxy();
    let rig = Rig::with(&["a.test:PORT", "127.0.0.2"], |settings| {
        settings.upstream_proxy(proxy("me:p%40ss", port).resolving_names())
    });
    assert!(rig.guest.connect("127.0.0.2", rig.mock.port).is_err());
    assert_contains(get(&mut rig.https("a.test"), "a.test", "/", "").unwrap(), "200");
    assert_contains(heads.recv().unwrap(), "CONNECT a.test:");
    assert!(rig.resolved.lock().unwrap().is_empty());
}

#[test]
fn no_error_shows_the_proxys_login() {
    let (port, _heads) = start_proxy();
    let rig = Rig::with(&["a.test:PORT"], |settings| settings.upstream_proxy(proxy("me:wrong", port)));
    assert!(rig.guest.connect("a.test", rig.mock.port).is_err());
    rig.wait_for("407");
    assert!(
        rig.last_reason().ends_with("the upstream proxy failed: it answered 407, and wants another login")
    );
    for url in [
        "socks5://me:secret@a.test:1",
        "https://me:secret@a.test",
        "http://me:secret@a b",
        "http://me:secret/x@a.test",
        "",
    ] {
        let error = url.parse::<Proxy>().unwrap_err().to_string();
        assert!(error.contains("write http://") && !error.contains("secret"), "{error}");
    }
}

#[test]
fn an_exit_resolves_and_connects_for_whoever_has_its_token_and_the_guards_hold() {
    let exit = Exit::start().unwrap();
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = server.local_addr().unwrap().port();
    let connect = |exit: &str, settings: Settings| {
        let gateway =
            Gateway::new(Authority::generate().unwrap(), settings.exit(exit.parse().unwrap())).unwrap();
        let (link, guest) = attach(&gateway, Access::new(policy(&["public"], 0)), Saved::default());
        guest.connect("localhost", port).map(|stream| (link, guest, stream))
    };
    let open = || Settings::new().allow_private("127.0.0.1".parse().unwrap());
    assert!(connect(&exit.to_string(), Settings::new()).is_err());
    assert!(connect(&exit.to_string(), open().own_address(server.local_addr().unwrap())).is_err());
    assert!(connect(&format!("{}:wrong", exit.port), open()).is_err());

    let (_link, _guest, mut stream) = connect(&exit.to_string(), open()).unwrap();
    server.accept().unwrap().0.write_all(b"hello").unwrap();
    let mut greeting = String::new();
    stream.read_to_string(&mut greeting).unwrap();
    assert_eq!(greeting, "hello");
}

#[test]
fn a_pull_takes_the_proxy_under_the_ceiling_and_the_guards() {
    let (proxy_port, heads) = start_proxy();
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = server.local_addr().unwrap().port();
    let settings = Settings::new()
        .upstream_proxy(proxy("me:p%40ss", proxy_port).resolving_names())
        .ceiling(policy(&["a.test:PORT", "127.0.0.1"], port));
    let gateway = Gateway::new(Authority::generate().unwrap(), settings).unwrap();
    for refused in ["b.test", "127.0.0.1"] {
        assert_eq!(gateway.dial_for_pull(refused, port).unwrap_err().kind(), io::ErrorKind::PermissionDenied);
    }
    assert!(heads.try_recv().is_err());

    let mut stream = gateway.dial_for_pull("a.test", port).unwrap();
    assert_contains(heads.recv().unwrap(), "CONNECT a.test:");
    server.accept().unwrap().0.write_all(b"hello\n").unwrap();
    assert_eq!(read_until(&mut stream, "\n").unwrap(), "hello\n");
    gateway.dial_unguarded("127.0.0.1", port).unwrap();
}
