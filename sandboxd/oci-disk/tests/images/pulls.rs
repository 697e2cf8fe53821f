//! Pulls from a registry on loopback that wants a token, redirects its blobs, and breaks off.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use oci_disk::{Access, Credentials, Image, Update};
use tar::EntryType::Regular;

use crate::made::*;

struct Answer {
    /// The status code, and any headers on the lines after it.
    head: String,
    body: Vec<u8>,
    /// The connection closes after this much of the body.
    cut_after: usize,
}

impl Answer {
    fn status(head: impl Into<String>) -> Self {
        Self { head: head.into(), body: Vec::new(), cut_after: usize::MAX }
    }

    fn ok(body: impl Into<Vec<u8>>) -> Self {
        Self { body: body.into(), ..Self::status("200 ") }
    }

    fn redirect(location: &str) -> Self {
        Self::status(format!("307 \r\nLocation: {location}"))
    }

    fn challenge(token_service: SocketAddr) -> Self {
        Self::status(format!(
            "401 \r\nWWW-Authenticate: Bearer realm=\"http://{token_service}/token\",service=\"s\""
        ))
    }
}

struct Server {
    address: SocketAddr,
    requests: Arc<Mutex<Vec<String>>>,
}

impl Server {
    /// `answer` gets the server's own address, and the request as text.
    fn start(mut answer: impl FnMut(SocketAddr, &str) -> Answer + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let server = Self { address, requests: Arc::default() };
        let requests = Arc::clone(&server.requests);
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let Some(request) = read_request(&stream) else {
                    let _ = stream.write_all(b"HTTP/1.1 400 \r\n\r\n");
                    continue;
                };
                let Answer { head, mut body, cut_after } = answer(address, &request);
                requests.lock().unwrap().push(request);
                let head =
                    format!("HTTP/1.1 {head}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n", body.len());
                body.truncate(cut_after);
                let _ = stream.write_all(&[head.as_bytes(), &body].concat());
            }
        });
        server
    }

    fn log(&self) -> String {
        self.requests.lock().unwrap().join("\n")
    }
}

/// `None` for what is not plain HTTP, such as a TLS handshake.
fn read_request(stream: &TcpStream) -> Option<String> {
    let mut reader = BufReader::new(stream);
    if !reader.fill_buf().is_ok_and(|start| start.first().is_some_and(u8::is_ascii_uppercase)) {
        return None;
    }
    let mut request = String::new();
    while !request.ends_with("\r\n\r\n") {
        assert!(reader.read_line(&mut request).unwrap() > 0);
    }
    let length = request.lines().find_map(|line| line.strip_prefix("content-length: ")).unwrap_or("0");
    reader.take(length.parse().unwrap()).read_to_string(&mut request).unwrap();
    Some(request)
}

struct Registry {
    image: String,
    server: Server,
    /// The server that the image's layer is redirected to.
    storage: Server,
}

/// The storage sends at most `per_request` bytes for each request.
fn registry(per_request: usize) -> Registry {
    let layer = tar(&[(Regular, "a", "text")]);
    let made = Made::from_layers(vec![Layer { stored: layer.clone(), diff_id: digest(&layer) }]);
    let storage = Server::start(move |_, request| {
        let range = request.lines().find_map(|line| line.strip_prefix("range: bytes=")).unwrap_or("0-");
        let offset: usize = range.trim_end_matches('-').parse().unwrap();
        let head = if offset > 0 { "206 " } else { "200 " };
        Answer { head: head.into(), body: layer[offset..].into(), cut_after: per_request }
    });
    let layer_url = format!("http://{}/blob", storage.address);
    let mut is_first = true;
    let server = Server::start(move |own, request| {
        if is_first {
            is_first = false;
            return Answer::status("503 ");
        }
        let path = request.split(' ').nth(1).unwrap();
        let has_password = path.starts_with("/token?") && request.contains("Basic dTpw");
        let has_refresh_token =
            request.starts_with("POST /token ") && request.contains("&refresh_token=r%26t&");
        if (has_password || has_refresh_token) && request.contains("team%2Fapp%3Apull") {
            return Answer::ok(r#"{"access_token": "t0k"}"#);
        }
        if !request.contains("Bearer t0k") {
            return Answer::challenge(own);
        }
        match path.rsplit('/').next().unwrap() {
            "v1" => Answer::ok(made.index.to_string()),
            name if name == made.layers[0] => Answer::redirect(&layer_url),
            name => made.blobs.get(name).cloned().map_or(Answer::status("404 "), Answer::ok),
        }
    });
    Registry { image: format!("{}/team/app:v1", server.address), server, storage }
}

fn logged_in(password: &str) -> Access {
    Access::default().credentials(Some(Credentials { username: "u".into(), password: password.into() }))
}

#[test]
fn a_pull_gets_a_token_retries_resumes_and_keeps_the_token_from_other_hosts() {
    let Registry { image, storage, .. } = registry(1500);
    assert_eq!(Disk::of(&image, logged_in("p")).unwrap().ask("cat a"), "text");
    let log = storage.log();
    assert!(log.contains("range: bytes=1500-") && !log.contains("t0k"), "{log}");
}

#[test]
fn a_refresh_token_is_posted_as_a_form() {
    let Registry { image, .. } = registry(usize::MAX);
    let credentials = Credentials { username: "<token>".into(), password: "r&t".into() };
    let access = Access::default().credentials(Some(credentials));
    assert_eq!(Disk::of(&image, access).unwrap().ask("cat a"), "text");
}

#[test]
fn a_pull_works_from_a_task_and_from_a_blocking_thread_of_a_runtime() {
    let Registry { image, .. } = registry(usize::MAX);
    let pull = move || assert_eq!(Disk::of(&image, logged_in("p")).unwrap().ask("cat a"), "text");
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    runtime.block_on(async {
        pull();
        tokio::task::spawn_blocking(pull).await.unwrap();
    });
}

#[test]
fn a_pull_that_cannot_succeed_says_why() {
    let Registry { image, .. } = registry(10);
    assert!(
        Disk::of(&image, logged_in("wrong"))
            .unwrap_err()
            .contains("401 Unauthorized; check the name and the cred")
    );
    assert!(Disk::of(&image.replace(":v1", ":v2"), logged_in("p")).unwrap_err().contains("404"));
    assert!(Disk::of(&image, logged_in("p").keeping_free(u64::MAX)).unwrap_err().contains("short of disk"));
    assert!(Disk::of(&image, logged_in("p")).unwrap_err().contains("interrupted after 50 of"));
}

#[test]
fn the_caller_may_refuse_a_redirect_like_the_registry() {
    let Registry { image, storage, .. } = registry(usize::MAX);
    let forbidden = storage.address.port();
    let dial = move |host: &str, port| {
        if port == forbidden {
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, "not that one"));
        }
        TcpStream::connect((host, port))
    };
    assert!(Disk::of(&image, logged_in("p").dialling(dial)).unwrap_err().contains("not that one"));
    assert!(storage.log().is_empty());
}

#[test]
fn only_the_callers_connections_are_used() {
    let Registry { server, .. } = registry(usize::MAX);
    let real_port = server.address.port();
    let dial =
        move |_: &str, port| TcpStream::connect(("127.0.0.1", if port == 1 { real_port } else { port }));
    let disk = Disk::of("127.0.0.2:1/team/app:v1", logged_in("p").dialling(dial)).unwrap();
    assert_eq!(disk.ask("cat a"), "text");
    assert!(server.log().contains("host: 127.0.0.2:1\r\n"), "{}", server.log());
}

#[test]
fn a_registry_must_speak_trusted_tls_unless_it_is_loopback() {
    let Registry { server, .. } = registry(usize::MAX);
    let image = format!("registry.invalid:{}/team/app:v1", server.address.port());
    let dial = |_: &str, port| TcpStream::connect(("127.0.0.1", port));
    let error = Disk::of(&image, logged_in("p").dialling(dial)).unwrap_err();
    // That is what TLS makes of the server's plain answer, and it is not tried again.
    assert!(error.contains("corrupt message") && !error.contains("tried"), "{error}");
    assert!(server.log().is_empty());
}

/// Dials nothing but loopback, whatever a name comes to mean.
fn on_loopback_only() -> Access {
    Access::default().dialling(|host, port| match host {
        "127.0.0.1" => TcpStream::connect((host, port)),
        _ => Err(io::Error::new(io::ErrorKind::PermissionDenied, format!("asked for {host}"))),
    })
}

#[test]
fn a_mirror_gets_docker_hubs_pulls_with_the_operators_login_and_never_a_callers() {
    let Registry { server, .. } = registry(usize::MAX);
    let mirror = server.address.to_string();
    let logins = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&logins, format!(r#"{{"auths": {{"{mirror}": {{"auth": "dTpw"}}}}}}"#)).unwrap();
    let access = on_loopback_only().mirror(mirror.as_str().into()).logins_from(Some(logins.path().into()));
    assert_eq!(Disk::of("team/app:v1", access.clone()).unwrap().ask("cat a"), "text");

    let refuse = |_: &str, _| Err(io::Error::new(io::ErrorKind::PermissionDenied, "guarded"));
    let exempt = access.clone().dialling(refuse).dialling_for_mirror(|host, port| {
        assert_eq!(host, "127.0.0.1");
        TcpStream::connect((host, port))
    });
    assert_eq!(Disk::of("team/app:v1", exempt.clone()).unwrap().ask("cat a"), "text");
    assert!(Disk::of(&format!("{mirror}/team/app:v1"), exempt).unwrap_err().contains("guarded"));

    let own = Credentials { username: "me".into(), password: "mine".into() };
    assert!(Disk::of("team/app:v1", access.credentials(Some(own))).unwrap_err().contains("asked for index."));
}

#[test]
fn a_known_image_costs_only_a_head_and_outlasts_a_rate_limit() {
    let server = Server::start(|_, request| match request.split(' ').next() {
        Some("HEAD") => Answer::status("200 \r\nDocker-Content-Digest: sha256:now"),
        _ if request.contains("/limited ") => Answer::status("429 "),
        _ => Answer::status("404 "),
    });
    let update = |tag, known| {
        let source = format!("{}/app:{tag}", server.address).parse().unwrap();
        Image::update(&source, Access::default(), Some(known))
    };
    assert!(matches!(update("limited", "sha256:now"), Ok(Update::Unchanged)));
    assert!(!server.log().contains("GET"));
    assert!(matches!(update("limited", "sha256:before"), Ok(Update::RateLimited)));
    assert!(update("removed", "sha256:before").is_err());
}

#[test]
fn a_loop_of_redirects_ends() {
    let server = Server::start(|_, _| Answer::redirect("/again"));
    let error = Disk::of(&format!("{}/app:v1", server.address), Access::default()).unwrap_err();
    assert!(error.contains("too many redirects"), "{error}");
}

#[test]
fn a_host_that_a_registry_redirects_to_cannot_ask_for_the_password() {
    let stranger = Server::start(|own, _| Answer::challenge(own));
    let location = format!("http://{}/", stranger.address);
    let registry = Server::start(move |_, _| Answer::redirect(&location));
    assert!(Disk::of(&format!("{}/app:v1", registry.address), logged_in("p")).unwrap_err().contains("401"));
    let log = stranger.log();
    assert!(log.contains("GET / ") && !log.contains("Basic"), "{log}");
}
