//! `sandboxd serve`, with the process jail and no pool, and bare HTTP to it.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;

const KEY: &str = "benchmarks-own-key";

pub struct Daemon {
    pub process: Child,
    address: String,
    _dir: TempDir,
}

/// One kept-alive connection.
pub struct Client(BufReader<TcpStream>);

impl Daemon {
    pub fn start() -> Self {
        let (dir, here) = (tempfile::tempdir().unwrap(), std::env::current_exe().unwrap());
        let built = here.ancestors().nth(2).unwrap().join("sandboxd");
        fs::copy(built, dir.path().join("sandboxd")).expect("`cargo build --release` makes sandboxd");
        let mut serve = Command::new(dir.path().join("sandboxd"));
        serve.args(["serve", "--listen", "127.0.0.1:0", "--data-dir"]).arg(dir.path().join("data"));
        serve
            .env("SANDBOXD_API_KEY", KEY)
            .stdin(Stdio::null())
            .stderr(fs::File::create(dir.path().join("log")).unwrap());
        let mut process = serve.spawn().unwrap();
        let url = loop {
            assert!(
                process.try_wait().unwrap().is_none(),
                "{:?}",
                fs::read_to_string(dir.path().join("log"))
            );
            match fs::read_to_string(dir.path().join("data/url")) {
                Ok(url) => break url,
                Err(_) => std::thread::sleep(Duration::from_millis(50)),
            }
        };
        Self { process, address: url.trim().trim_start_matches("http://").into(), _dir: dir }
    }

    pub fn client(&self) -> Client {
        let stream = TcpStream::connect(&self.address).unwrap();
        stream.set_nodelay(true).unwrap();
        Client(BufReader::new(stream))
    }
}

fn guest_headers(sandbox: &Value) -> String {
    let [id, token] = ["sandboxID", "envdAccessToken"].map(|name| sandbox[name].as_str().unwrap());
    format!("E2b-Sandbox-Id: {id}\r\nX-Access-Token: {token}\r\n")
}

impl Client {
    fn call(&mut self, line: &str, headers: &str, body: &str) -> String {
        let request = format!(
            "{line} HTTP/1.1\r\nHost: x\r\nX-API-Key: {KEY}\r\n{headers}Content-Length: {}\r\n\r\n{body}",
            body.len()
        );
        self.0.get_mut().write_all(request.as_bytes()).unwrap();
        let head: Vec<_> =
            (&mut self.0).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
        let mut answer = String::new();
        if head.iter().any(|line| line.ends_with("chunked")) {
            while !answer.ends_with("\r\n0\r\n\r\n") {
                let mut line = Vec::new();
                assert!(self.0.read_until(b'\n', &mut line).unwrap() > 0);
                answer += &String::from_utf8_lossy(&line);
            }
        } else if let Some(length) = head.iter().find_map(|line| line.strip_prefix("content-length: ")) {
            (&mut self.0).take(length.parse().unwrap()).read_to_string(&mut answer).unwrap();
        }
        assert!(head[0].starts_with("HTTP/1.1 2"), "{head:?} {answer}");
        answer
    }

    /// Of the template's default size, which for `base` is 512 MiB.
    pub fn create(&mut self, template: &str) -> Value {
        let body = json!({ "templateID": template, "timeout": 1_000_000 }).to_string();
        serde_json::from_str(&self.call("POST /v2/sandboxes", "", &body)).unwrap()
    }

    pub fn kill(&mut self, sandbox: &Value) {
        self.call(&format!("DELETE /sandboxes/{}", sandbox["sandboxID"].as_str().unwrap()), "", "");
        // The kernel takes a worker's namespaces apart in the background.
        std::thread::sleep(Duration::from_millis(200));
    }

    pub fn add_one_and_one(&mut self, sandbox: &Value) {
        let headers = guest_headers(sandbox) + "E2b-Sandbox-Port: 49999\r\n";
        let answer = self.call("POST /execute", &headers, r#"{"code": "1+1"}"#);
        assert!(answer.contains(r#""text": "2""#), "{answer}");
    }

    pub fn run_true(&mut self, sandbox: &Value) {
        let headers = guest_headers(sandbox) + "Content-Type: application/connect+json\r\n";
        let answer = self.call(
            "POST /process.Process/Start",
            &headers,
            "\0\0\0\0\x1f{\"process\":{\"cmd\":\"/bin/true\"}}",
        );
        assert!(answer.contains(r#""exitCode":0"#), "{answer}");
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).unwrap();
    }
}
