//! A gateway with one guest and one mock, to which every name resolves.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use egressd::{Access, AuditRecord, Authority, Gateway, Link, Policy, Saved, Settings};

use crate::client::{Guest, Tcp, Tls, content_length, read_until, tls};
use crate::mock::{AUTHORITY, Mock, RUNTIME};

pub struct Rig {
    pub gateway: Gateway,
    pub link: Link,
    pub guest: Guest,
    pub mock: Mock,
    pub resolved: Arc<Mutex<Vec<String>>>,
    pub records: Arc<Mutex<Vec<AuditRecord>>>,
}

/// Rules are allowed, or denied after `!`, or always allowed after `+`.
pub fn policy(rules: &[&str], port: u16) -> Policy {
    let mut policy = Policy::default();
    for rule in rules {
        let parsed = rule.trim_start_matches(['!', '+']).replace("PORT", &port.to_string()).parse().unwrap();
        policy = match &rule[..1] {
            "!" => policy.deny(parsed),
            "+" => policy.always(parsed),
            _ => policy.allow(parsed),
        };
    }
    policy
}

pub fn attach(gateway: &Gateway, access: Access, saved: Saved) -> (Link, Guest) {
    let _context = RUNTIME.enter();
    let (gateway_end, guest_end) = egressd::socket_pair().unwrap();
    let link = gateway.attach("one", gateway_end, access, saved).unwrap();
    (link, Guest::new(guest_end))
}

impl Rig {
    pub fn new(rules: &[&str]) -> Self {
        Self::with(rules, |settings| settings)
    }

    pub fn with(rules: &[&str], edit: impl FnOnce(Settings) -> Settings) -> Self {
        let names = ["a.test", "b.test", "x.a.test", "y.x.a.test", "127.0.0.1"];
        let mock = Mock::start((Ipv4Addr::LOCALHOST, 0).into(), &names, true, |_| None);
        let resolved = Arc::new(Mutex::new(Vec::new()));
        let records = Arc::new(Mutex::new(Vec::new()));
        let asked = resolved.clone();
        let log = records.clone();
        let settings = Settings::new()
            .allow_private("127.0.0.1".parse().unwrap())
            .upstream_ca_pem(AUTHORITY.pem())
            .on_audit(move |record| log.lock().unwrap().push(record.clone()))
            .resolver(move |name| {
                asked.lock().unwrap().push(name.to_owned());
                Ok(vec![Ipv4Addr::LOCALHOST.into()])
            });
        let gateway = Gateway::new(Authority::generate().unwrap(), edit(settings)).unwrap();
        let (link, guest) = attach(&gateway, Access::new(policy(rules, mock.port)), Saved::default());
        Self { gateway, link, guest, mock, resolved, records }
    }

    pub fn access(&self, rules: &[&str]) -> Access {
        Access::new(policy(rules, self.mock.port))
    }

    pub fn tcp(&self, name: &str) -> Tcp {
        self.guest.connect(name, self.mock.port).unwrap()
    }

    /// Trusts only the gateway, so it works only if the gateway terminates TLS.
    pub fn https(&self, name: &str) -> Tls<Tcp> {
        tls(self.tcp(name), name, self.gateway.authority().certificate_pem())
    }

    /// Trusts only the mock, so it works only if TLS is relayed.
    pub fn relayed(&self, dialled: &str, name: &str) -> io::Result<String> {
        get(&mut tls(self.tcp(dialled), name, &AUTHORITY.pem()), name, "/", "")
    }

    pub fn last_reason(&self) -> String {
        self.records.lock().unwrap().last().unwrap().reason.clone()
    }

    /// A reset may reach the guest before its record is made.
    #[track_caller]
    pub fn wait_for(&self, reason: &str) {
        let deadline = Instant::now() + Duration::from_secs(30);
        while !self.records.lock().unwrap().iter().any(|record| record.reason.contains(reason)) {
            assert!(Instant::now() < deadline, "no {reason:?} in {:?}", self.records);
            std::thread::yield_now();
        }
    }

    /// Allows `tcp://a.test`, or `a.test`, on the port of a server that runs `serve` for one connection.
    pub fn raw_server(&self, scheme: &str, serve: impl FnOnce(TcpStream) + Send + 'static) -> Tcp {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        std::thread::spawn(move || {
            let (stream, _) = listener.accept().unwrap();
            serve(stream);
        });
        self.link.update(Access::new(policy(&[&format!("{scheme}a.test:PORT")], port)));
        self.guest.connect("a.test", port).unwrap()
    }
}

/// The whole response, without its leading `HTTP/1.1 `.
pub fn exchange(stream: &mut (impl Read + Write), request: &str) -> io::Result<String> {
    stream.write_all(request.as_bytes())?;
    let mut response = read_until(stream, "\r\n\r\n")?;
    stream.take(content_length(&response) as u64).read_to_string(&mut response)?;
    Ok(response.split_off("HTTP/1.1 ".len()))
}

pub fn get(stream: &mut (impl Read + Write), host: &str, path: &str, headers: &str) -> io::Result<String> {
    exchange(stream, &format!("GET {path} HTTP/1.1\r\nHost: {host}\r\n{headers}\r\n"))
}

#[track_caller]
pub fn assert_contains(text: impl AsRef<str>, part: &str) {
    assert!(text.as_ref().contains(part), "no {part:?} in {:?}", text.as_ref());
}
