//! `sandboxd serve`, with the process jail, and a minimal HTTP client, whose own work is part of each time.

use std::ffi::OsStr;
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
    dir: TempDir,
}

/// One kept-alive connection.
pub struct Client {
    connection: BufReader<TcpStream>,
    key: String,
}

pub struct Answer {
    pub is_success: bool,
    /// With the framing of any chunks.
    pub body: String,
}

impl Daemon {
    pub fn start() -> Self {
        Self::start_with(&[])
    }

    pub fn start_with(flags: &[&OsStr]) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let program = dir.path().join("sandboxd");
        let log = dir.path().join("log");
        // This benchmark is in `release/deps`. A local copy of the program causes no wait for shared files.
        let built = std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join("sandboxd");
        fs::copy(built, &program).expect("`cargo build --release` makes sandboxd");
        let mut process = Command::new(program)
            .args(["serve", "--listen", "127.0.0.1:0"])
            // Sandboxes outlive the daemon, as by default, but not for long.
            .args(["--orphan-timeout", "1", "--data-dir"])
            .arg(dir.path().join("data"))
            .args(flags)
            .env("SANDBOXD_API_KEY", KEY)
            .stdin(Stdio::null())
            .stderr(fs::File::create(&log).unwrap())
            .spawn()
            .unwrap();
        let url = loop {
            assert!(process.try_wait().unwrap().is_none(), "{:?}", fs::read_to_string(&log));
            match fs::read_to_string(dir.path().join("data/url")) {
                Ok(url) => break url,
                Err(_) => std::thread::sleep(Duration::from_millis(50)),
            }
        };
        Self { process, address: url.trim().trim_start_matches("http://").into(), dir }
    }

    pub fn client(&self) -> Client {
        self.client_with(KEY)
    }

    pub fn client_with(&self, key: &str) -> Client {
        let stream = TcpStream::connect(&self.address).unwrap();
        stream.set_nodelay(true).unwrap();
        Client { connection: BufReader::new(stream), key: key.into() }
    }
}

pub fn guest_headers(sandbox: &Value) -> String {
    let id = sandbox["sandboxID"].as_str().unwrap();
    let token = sandbox["envdAccessToken"].as_str().unwrap();
    format!("E2b-Sandbox-Id: {id}\r\nX-Access-Token: {token}\r\n")
}

pub fn path_of(sandbox: &Value) -> String {
    format!("/sandboxes/{}", sandbox["sandboxID"].as_str().unwrap())
}

pub fn parse(json: &str) -> Value {
    serde_json::from_str(json).unwrap()
}

impl Client {
    /// Returns the body of an answer that must be a success.
    pub fn call(&mut self, line: &str, headers: &str, body: &str) -> String {
        let answer = self.send(line, headers, body);
        assert!(answer.is_success, "{line}: {}", answer.body);
        answer.body
    }

    /// `line` is a method and a path. A key among `headers` comes before the client's own.
    pub fn send(&mut self, line: &str, headers: &str, body: &str) -> Answer {
        let request = format!(
            "{line} HTTP/1.1\r\nHost: x\r\n{headers}X-API-Key: {}\r\nContent-Length: {}\r\n\r\n{body}",
            self.key,
            body.len()
        );
        self.connection.get_mut().write_all(request.as_bytes()).unwrap();
        let head: Vec<_> =
            (&mut self.connection).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
        let mut answer = String::new();
        if head.iter().any(|line| line.ends_with("chunked")) {
            while !answer.ends_with("\r\n0\r\n\r\n") {
                let mut line = Vec::new();
                assert!(self.connection.read_until(b'\n', &mut line).unwrap() > 0);
                answer += &String::from_utf8_lossy(&line);
            }
        } else if let Some(length) = head.iter().find_map(|line| line.strip_prefix("content-length: ")) {
            (&mut self.connection).take(length.parse().unwrap()).read_to_string(&mut answer).unwrap();
        }
        Answer { is_success: head[0].starts_with("HTTP/1.1 2"), body: answer }
    }

    /// Creates a sandbox of the template's default size, which for `base` is 512 MiB.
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
        self.run(sandbox, &["/bin/true"]);
    }

    pub fn run_script(&mut self, sandbox: &Value, script: &str) {
        self.run(sandbox, &["sh", "-ec", script]);
    }

    pub fn run(&mut self, sandbox: &Value, argv: &[&str]) {
        let message = json!({ "process": { "cmd": argv[0], "args": argv[1..] } }).to_string();
        let headers = guest_headers(sandbox) + "Content-Type: application/connect+json\r\n";
        // A Connect envelope: a byte of flags, the length in four bytes, and the message.
        let length = u8::try_from(message.len()).ok().filter(u8::is_ascii).expect("the body must be text");
        let body = format!("\0\0\0\0{}{message}", char::from(length));
        let answer = self.call("POST /process.Process/Start", &headers, &body);
        assert!(answer.contains(r#""exitCode":0"#), "{answer}");
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
        if std::thread::panicking() {
            let log = fs::read_to_string(self.dir.path().join("log")).unwrap_or_default();
            for line in log.lines().filter(|line| !line.contains(r#""INFO""#)) {
                eprintln!("{line}");
            }
        }
    }
}
