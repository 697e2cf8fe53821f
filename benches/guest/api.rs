//! Through `sandboxd serve`, with the process jail and no pool.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use benchmarks::{Sample, Suite};
use serde_json::Value;
use tempfile::TempDir;

const KEY: &str = "benchmarks-own-key";
const IDLE_SANDBOXES: u32 = 100;

struct Daemon {
    process: Child,
    connection: BufReader<TcpStream>,
    _dir: TempDir,
}

impl Daemon {
    fn start() -> Self {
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
        let stream = TcpStream::connect(url.trim().trim_start_matches("http://")).unwrap();
        stream.set_nodelay(true).unwrap();
        Self { process, connection: BufReader::new(stream), _dir: dir }
    }

    fn call(&mut self, line: &str, headers: &str, body: &str) -> String {
        let request = format!(
            "{line} HTTP/1.1\r\nHost: x\r\nX-API-Key: {KEY}\r\n{headers}Content-Length: {}\r\n\r\n{body}",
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
        assert!(head[0].starts_with("HTTP/1.1 2"), "{head:?} {answer}");
        answer
    }

    /// Of the default size, which is 512 MiB.
    fn create(&mut self) -> Value {
        serde_json::from_str(&self.call("POST /v2/sandboxes", "", r#"{"timeout": 1000000}"#)).unwrap()
    }

    fn run_true(&mut self, sandbox: &Value) {
        let [id, token] = ["sandboxID", "envdAccessToken"].map(|name| sandbox[name].as_str().unwrap());
        let headers = format!(
            "E2b-Sandbox-Id: {id}\r\nX-Access-Token: {token}\r\nContent-Type: application/connect+json\r\n"
        );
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

/// Whatever is not free counts: the page cache and the kernel's own memory too.
fn free_mib() -> f64 {
    let text = fs::read_to_string("/proc/meminfo").unwrap();
    text.split_once("MemFree:").unwrap().1.split_whitespace().next().unwrap().parse::<f64>().unwrap() / 1024.0
}

pub fn measure(suite: &mut Suite) {
    suite.measure("api_first_command", || {
        let mut daemon = Daemon::start();
        move || {
            let mut sample = Sample::start();
            let sandbox = daemon.create();
            sample.phase("create");
            daemon.run_true(&sandbox);
            sample.phase("command");
            daemon.call(&format!("DELETE /sandboxes/{}", sandbox["sandboxID"].as_str().unwrap()), "", "");
            // The kernel takes a worker's namespaces apart in the background.
            std::thread::sleep(Duration::from_millis(200));
            sample
        }
    });
    suite.measure("exec_round_trip", || {
        let mut daemon = Daemon::start();
        let sandbox = daemon.create();
        move || {
            let sample = Sample::start();
            daemon.run_true(&sandbox);
            sample.stop()
        }
    });
    if suite.wants("idle_memory") {
        let mut daemon = Daemon::start();
        let before = free_mib();
        for _ in 0..IDLE_SANDBOXES {
            let sandbox = daemon.create();
            daemon.run_true(&sandbox);
        }
        std::thread::sleep(Duration::from_secs(3));
        suite.report("idle_memory", (before - free_mib()) / f64::from(IDLE_SANDBOXES), "MiB");
    }
}
