//! Pulls from a registry on loopback that wants a token, redirects its blobs, and breaks off.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Mutex};

use oci_disk::{Access, Credentials};
use tar::EntryType::Regular;

use crate::made::*;

type Heads = Arc<Mutex<Vec<String>>>;

/// `answer` gets a request's head, and returns a status with headers, a body, and how much of that to send.
fn listen(
    mut answer: impl FnMut(SocketAddr, &str) -> (String, Vec<u8>, usize) + Send + 'static,
) -> (SocketAddr, Heads) {
    let (listener, heads) = (TcpListener::bind("127.0.0.1:0").unwrap(), Heads::default());
    let (address, seen) = (listener.local_addr().unwrap(), Arc::clone(&heads));
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let mut reader = BufReader::new(&stream);
            if !reader.fill_buf().is_ok_and(|start| start.starts_with(b"GET")) {
                let _ = stream.write_all(b"HTTP/1.1 400 \r\n\r\n");
                continue;
            }
            let head = Vec::from_iter(reader.lines().map(Result::unwrap).take_while(|line| !line.is_empty()))
                .join("\n");
            let (status, body, sent) = answer(address, &head);
            seen.lock().unwrap().push(head);
            let head =
                format!("HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n", body.len());
            let _ = stream.write_all(&[head.as_bytes(), &body[..sent.min(body.len())]].concat());
        }
    });
    (address, heads)
}

/// Returns the image's name, and the storage that its layer is redirected to, which sends `per_request` bytes.
fn registry(per_request: usize) -> (String, SocketAddr, Heads) {
    let layer = tar(&[(Regular, "a", "text")]);
    let made = Made::of(vec![(layer.clone(), digest(&layer))]);
    let (storage, heads) = listen(move |_, head| {
        let from = head
            .split_once("range: bytes=")
            .map_or(0, |(_, rest)| rest.split('-').next().unwrap().parse().unwrap());
        (if from > 0 { "206 " } else { "200 " }.into(), layer[from..].into(), per_request)
    });
    let mut is_first = true;
    let (address, _) = listen(move |own, head| {
        let path = head.split(' ').nth(1).unwrap();
        let (status, body) = match path.rsplit('/').next().unwrap() {
            _ if std::mem::take(&mut is_first) => ("503 ".into(), Vec::new()),
            query
                if query.starts_with("token?")
                    && head.contains("Basic dTpw")
                    && query.contains("team%2Fapp%3Apull") =>
            {
                ("200 ".into(), br#"{"access_token": "t0k"}"#.into())
            }
            _ if !head.contains("Bearer t0k") => (
                format!("401 \r\nWWW-Authenticate: Bearer realm=\"http://{own}/token\",service=\"s\""),
                Vec::new(),
            ),
            "v1" => ("200 ".into(), made.index.to_string().into()),
            name if name == made.layers[0] => {
                (format!("307 \r\nLocation: http://{storage}/blob"), Vec::new())
            }
            name => made
                .blobs
                .get(name)
                .map_or(("404 ".into(), Vec::new()), |bytes| ("200 ".into(), bytes.clone())),
        };
        (status, body, usize::MAX)
    });
    (format!("{address}/team/app:v1"), storage, heads)
}

fn logged_in(password: &str) -> Access {
    Access::default().credentials(Some(Credentials { username: "u".into(), password: password.into() }))
}

#[test]
fn a_pull_gets_a_token_retries_resumes_and_keeps_the_token_from_other_hosts() {
    let (image, _, heads) = registry(1500);
    assert_eq!(Disk::of(&image, logged_in("p")).unwrap().ask("cat a"), "text");
    let heads = heads.lock().unwrap().join("\n");
    assert!(heads.contains("range: bytes=1500-") && !heads.contains("t0k"), "{heads}");
}

#[test]
fn a_pull_that_cannot_succeed_says_why() {
    let (image, ..) = registry(10);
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
fn a_redirect_is_vetted_like_the_registry() {
    let (image, storage, heads) = registry(usize::MAX);
    let vet = move |_: &str, port| match SocketAddr::from(([127, 0, 0, 1], port)) {
        address if address == storage => Err(io::Error::new(io::ErrorKind::PermissionDenied, "not that one")),
        address => Ok(vec![address]),
    };
    assert!(Disk::of(&image, logged_in("p").vetted(vet)).unwrap_err().contains("not that one"));
    assert!(heads.lock().unwrap().is_empty());
}

#[test]
fn a_host_that_a_registry_redirects_to_cannot_ask_for_the_password() {
    let challenge = |own, _: &str| {
        (format!("401 \r\nWWW-Authenticate: Bearer realm=\"http://{own}/token\""), Vec::new(), 0)
    };
    let (stranger, heads) = listen(challenge);
    let (registry, _) = listen(move |_, _| (format!("307 \r\nLocation: http://{stranger}/"), Vec::new(), 0));
    assert!(Disk::of(&format!("{registry}/app:v1"), logged_in("p")).unwrap_err().contains("401"));
    let heads = heads.lock().unwrap().join("\n");
    assert!(heads.contains("GET / ") && !heads.contains("Basic"), "{heads}");
}
