//! The programs that agents use, unchanged, with a secret that they never hold.

use std::net::Ipv4Addr;
use std::process;
use std::sync::LazyLock;

use bytes::Bytes;
use egressd::{Secret, Settings};
use hyper::{Request, Response};
use memchr::memmem;
use sandboxd::Cache;
use tempfile::TempDir;

use super::guest::Guest;
use super::mock::{AUTHORITY, Mock};
use crate::fixtures::*;

const VALUE: &str = "the-real-value-6c1f0b7e";
const WHEEL: &str = "tiny-1.0-py3-none-any.whl";

/// A git repository and a Python wheel.
static FILES: LazyLock<TempDir> = LazyLock::new(|| {
    let dir = tempfile::tempdir().unwrap();
    // Not the user's PATH, where python3 may be a version manager's script that takes seconds under emulation.
    let script = format!(
        r"PATH=/usr/bin:/bin; git init -q --bare -b main repo.git; cd repo.git; git config http.receivepack true
        commit=$(git -c user.name=a -c user.email=a@example.com commit-tree -m first $(git mktree </dev/null))
        (echo $commit refs/heads/main; seq -f $commit' refs/heads/topic-%g' 2000) >packed-refs
        cd ..; mkdir tiny-1.0.dist-info; echo 'answer = 42' >tiny.py; : >tiny-1.0.dist-info/RECORD
        printf 'Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n' >tiny-1.0.dist-info/METADATA
        printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >tiny-1.0.dist-info/WHEEL
        python3 -IS -m zipfile -c {WHEEL} tiny.py tiny-1.0.dist-info"
    );
    assert!(process::Command::new("sh").args(["-ec", &script]).current_dir(&dir).status().unwrap().success());
    dir
});

/// Serves redirects, a package index and git.
fn site(request: &Request<Bytes>) -> Option<Response<Bytes>> {
    let path = request.uri().path();
    let query = request.uri().query().unwrap_or("");
    let response = Response::builder();
    let response = match path.split('/').nth(1)? {
        "redirect" => response.status(302).header("location", query).body(Bytes::new()),
        "repo.git" | "simple" if !request.headers().contains_key("authorization") => {
            response.status(401).header("www-authenticate", "Basic realm=\"mock\"").body(Bytes::new())
        }
        "simple" => response
            .header("content-type", "text/html")
            .body(format!("<a href=\"/{WHEEL}\">{WHEEL}</a>").into()),
        WHEEL => response.body(std::fs::read(FILES.path().join(WHEEL)).unwrap().into()),
        "repo.git" => {
            let mut git = process::Command::new("git");
            git.arg("http-backend").env("GIT_PROJECT_ROOT", FILES.path()).env("GIT_HTTP_EXPORT_ALL", "1");
            git.env("REQUEST_METHOD", request.method().as_str())
                .env("PATH_INFO", path)
                .env("QUERY_STRING", query);
            for (header, variable) in [
                ("content-type", "CONTENT_TYPE"),
                ("content-encoding", "HTTP_CONTENT_ENCODING"),
                ("git-protocol", "GIT_PROTOCOL"),
            ] {
                git.envs(request.headers().get(header).map(|value| (variable, value.to_str().unwrap())));
            }
            let mut head = run_with_input(&mut git, request.body()).stdout;
            let body = head.split_off(memmem::find(&head, b"\r\n\r\n").unwrap() + 4);
            let head = text(&head);
            let headers = head.lines().filter_map(|line| line.split_once(": "));
            headers.fold(response, |response, (name, value)| response.header(name, value)).body(body.into())
        }
        _ => return None,
    };
    Some(response.unwrap())
}

const STRICT_WEBSOCKET: &str = r#"
import os, socket, ssl, time
context = ssl.create_default_context()
context.verify_flags |= ssl.VERIFY_X509_STRICT
now = time.time()
for days in (-30, 30):
    time.clock_settime(time.CLOCK_REALTIME, now + days * 86400)
    s = context.wrap_socket(socket.create_connection(('api.test', int(os.environ['PORT']))), server_hostname='api.test')
    s.sendall(f"GET /websocket HTTP/1.1\r\nHost: api.test\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
              f"Sec-WebSocket-Key: a2V5\r\nAuthorization: Bearer {os.environ['TOKEN']}\r\n\r\n".encode())
    reader = s.makefile('rb')
    status = reader.readline().split()[1]
    while reader.readline().strip(): pass
    s.sendall(b'\x81\x85\0\0\0\0hello')
    print(status.decode(), reader.read(7)[2:].decode())
"#;

/// What a search of some bytes has found.
#[derive(Debug, Default, PartialEq)]
struct Found {
    placeholder: bool,
    value: bool,
}

impl Found {
    fn search(&mut self, bytes: &[u8], secret: &Secret) {
        self.placeholder = self.placeholder || memmem::find(bytes, secret.placeholder().as_bytes()).is_some();
        self.value = self.value || memmem::find(bytes, VALUE.as_bytes()).is_some();
    }
}

/// Searches the guest's RAM, its disk and a snapshot of it. Finding the placeholder shows that the search works.
fn assert_guest_holds_only_the_placeholder(guest: &Guest, secret: &Secret) {
    let expected = Found { placeholder: true, value: false };

    let mut in_ram = Found::default();
    guest.read_ram(|bytes| in_ram.search(bytes, secret));
    assert_eq!(in_ram, expected);

    let mut on_disk = Found::default();
    guest.read_disk(|bytes| on_disk.search(bytes, secret));
    assert_eq!(on_disk, expected);

    let dir = tempfile::tempdir().unwrap();
    let snapshot = guest.sandbox.snapshot(dir.path().join("snapshot")).unwrap();
    let mut in_snapshot = Found::default();
    for path in paths_in(snapshot.dir()) {
        if !path.ends_with("disk0-image") {
            in_snapshot.search(&std::fs::read(path).unwrap(), secret);
        }
    }
    assert_eq!(in_snapshot, expected);
}

#[test]
fn real_tools_use_a_secret_that_the_guest_never_holds() {
    in_own_process(&[], || {
        let start = |names, http2| Mock::start((Ipv4Addr::LOCALHOST, 0).into(), names, http2, site);
        let api = start(&["api.test"], true);
        let other = start(&["other.test"], false);
        let settings =
            Settings::new().allow_private("127.0.0.1".parse().unwrap()).upstream_ca_pem(AUTHORITY.pem());
        let settings =
            settings.resolve("api.test", Ipv4Addr::LOCALHOST).resolve("other.test", Ipv4Addr::LOCALHOST);
        let secret = Secret::new("TOKEN", VALUE, ["api.test".parse().unwrap()]).unwrap();
        let host = format!("api.test:{}", api.port);
        let other_host = format!("other.test:{}", other.port);
        let access = super::allow(&[host.clone(), other_host.clone()]).secret(secret.clone());
        let guest = Guest::start(&Cache::default().gateway(settings).unwrap(), access);
        let sh =
            |script: &str| stdout_of(guest.run(shell(script).env("API", &host).env("OTHER", &other_host)));
        let assert_secret_arrived = |parts: &[&str]| {
            let found =
                api.heads().iter().any(|head| parts.iter().chain([&VALUE]).all(|part| head.contains(part)));
            assert!(found, "no {parts:?} with the secret in {:#?}", api.heads());
        };

        // This leaves the clock a month ahead for all that follows, as in a guest that slept.
        assert_eq!(
            stdout_of(guest.run(python(STRICT_WEBSOCKET).env("PORT", api.port.to_string()))),
            "101 hello\n101 hello"
        );
        assert_secret_arrived(&["GET /websocket"]);

        let echoes = sh(r#"
            set -- -fsS -H "X-Key: $TOKEN" -w ' =%{http_version}\n'
            curl "$@" --http1.1 -X DELETE https://$API/one --next "$@" -L --http1.1 "https://$API/redirect?https://$OTHER/moved"
            curl "$@" --http2 https://$API/two https://$OTHER/three"#);
        let versions: Vec<_> = echoes.lines().map(|line| line.rsplit('=').next().unwrap()).collect();
        assert_eq!(versions, ["1.1", "1.1", "2", "2"]);
        assert_eq!(echoes.matches(&format!("x-key: {}", "*".repeat(VALUE.len()))).count(), 2, "{echoes}");
        assert_secret_arrived(&["DELETE /one HTTP/1.1"]);
        assert_secret_arrived(&["/two HTTP/2.0"]);
        assert_eq!(other.heads().iter().filter(|head| head.contains(secret.placeholder())).count(), 2);

        // Node, git and pip take most of this test's three minutes under emulation.
        if is_full_run() {
            let node = "fetch(`https://${process.env.API}/node`, {method: 'POST', body: 'sent', \
                    headers: {'x-key': process.env.TOKEN}}).then(r => r.text()).then(console.log)";
            assert_eq!(sh(&format!("node -e \"$(cat <<'END'\n{node}\nEND\n)\"")), "sent");
            assert_secret_arrived(&["POST /node"]);

            // A push of more than 1 MiB has no length known in advance.
            let git = sh("cd /root; git clone -q https://me:$TOKEN@$API/repo.git; cd repo; git for-each-ref | grep -c topic
            head -c 1500000 /dev/urandom >file; git add file
            git -c user.name=a -c user.email=a@example.com commit -qm second; git push -q; git rev-parse HEAD");
            assert_eq!(
                git,
                format!(
                    "2000\n{}",
                    std::fs::read_to_string(FILES.path().join("repo.git/refs/heads/main")).unwrap().trim()
                )
            );
            assert_secret_arrived(&["POST", "git-upload-pack"]);
            assert_secret_arrived(&["POST", "git-receive-pack"]);

            let pip = "pip install -q --disable-pip-version-check --no-compile --target /root/lib \
                   --index-url https://me:$TOKEN@$API/simple tiny; cat /root/lib/tiny.py";
            assert_eq!(sh(pip), "answer = 42");
            assert_secret_arrived(&["GET /simple/tiny/"]);
        }

        sh("echo $TOKEN >/root/placeholder; sync");
        assert_guest_holds_only_the_placeholder(&guest, &secret);
    });
}
