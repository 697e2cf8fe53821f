//! A daemon to test, and bare HTTP to speak to it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::fixtures::*;
use crate::workers::children;

/// A shell that counts, in its own memory, how often it was asked.
const COUNTER: &str =
    "mkfifo /in /out; (n=0; while :; do cat /in; n=$((n + 1)); echo $n >/out; done) >/dev/null 2>&1 &";
pub const COUNT: &str = ": >/in; cat /out";

pub struct Server {
    pub process: Child,
    pub address: String,
    pub key: String,
    log: PathBuf,
    client: Vec<(&'static str, String)>,
}

impl Server {
    /// Its data is in `dir/data`, and its log in `dir/log`.
    pub fn start(dir: &Path, flags: &[&str]) -> Self {
        let (data, _) = (dir.join("data"), &*BASE);
        let _ = fs::remove_file(data.join("url"));
        let mut serve = program("sandboxd");
        serve.args(
            "serve --data-dir data --listen 127.0.0.1:0 --default-memory 128 --reserve-disk 1".split(' '),
        );
        serve
            .args(flags)
            .current_dir(dir)
            .env_remove("SANDBOXD_API_KEY")
            .stderr(File::create(dir.join("log")).unwrap());
        let mut process = serve.spawn().unwrap();
        eventually(|| {
            assert!(
                process.try_wait().unwrap().is_none(),
                "{}",
                fs::read_to_string(dir.join("log")).unwrap()
            );
            data.join("url").exists()
        });
        let read = |name| fs::read_to_string(data.join(name)).unwrap().trim().to_owned();
        let client = vec![
            ("SANDBOXD_DATA_DIR", data.display().to_string()),
            ("SSL_CERT_FILE", dir.join("ca.pem").display().to_string()),
        ];
        Self {
            process,
            address: read("url").split_once("://").unwrap().1.into(),
            key: read("api-key"),
            log: dir.join("log"),
            client,
        }
    }

    /// Returns whether it exited with 0.
    pub fn stop(mut self, signal: Signal) -> bool {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
        self.process.wait().unwrap().success()
    }

    /// The CLI, which finds the daemon and its key by the data folder.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = program("sandboxd");
        command
            .args(arguments)
            .envs(self.client.clone())
            .env_remove("SANDBOXD_URL")
            .env_remove("SANDBOXD_API_KEY");
        command
    }

    #[track_caller]
    pub fn cli(&self, arguments: &[&str]) -> String {
        let output = self.command(arguments).output().unwrap();
        assert!(output.status.success(), "{arguments:?}: {}", text(&output.stderr));
        text(&output.stdout).trim().to_owned()
    }

    #[track_caller]
    pub fn sh(&self, id: &str, script: &str) -> String {
        self.cli(&["exec", id, "-u", "root", "--", "sh", "-ec", script])
    }

    /// Sends a request's head. The answer's body is never chunked, and ends with the connection.
    pub fn open(&self, line: &str, headers: &str, length: usize) -> TcpStream {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        let head = format!("{line} HTTP/1.0\r\nContent-Length: {length}\r\n{headers}\r\n");
        stream.write_all(head.as_bytes()).map(|()| stream).unwrap()
    }

    pub fn send(&self, line: &str, headers: &str, body: &str) -> (u16, String) {
        let (mut stream, mut answer) = (self.open(line, headers, body.len()), Vec::new());
        // A refusal may come, and the connection close, before the body is read.
        let _ = (stream.write_all(body.as_bytes()), stream.read_to_end(&mut answer));
        let answer = text(&answer);
        (answer[9..12].parse().unwrap(), answer.split_once("\r\n\r\n").unwrap().1.into())
    }

    pub fn call_as(&self, key: &str, line: &str, body: &str) -> (u16, Value) {
        let (status, body) = self.send(line, &format!("X-API-Key: {key}\r\n"), body);
        (status, serde_json::from_str(&body).unwrap_or(Value::String(body)))
    }

    pub fn call(&self, line: &str, body: &str) -> (u16, Value) {
        self.call_as(&self.key, line, body)
    }

    /// Creates a sandbox that has counted to 1.
    pub fn counting(&self, flags: &[&str]) -> String {
        let id = self.cli(&[&["create"], flags].concat());
        assert_eq!(self.sh(&id, &format!("{COUNTER} {COUNT}")), "1");
        id
    }

    #[track_caller]
    pub fn count(&self, id: &str) -> u32 {
        self.sh(id, COUNT).parse().unwrap()
    }

    pub fn statuses(&self) -> BTreeMap<String, String> {
        let all = self.call("GET /v2/sandboxes?state=running,paused,lost", "").1;
        all.as_array().unwrap().iter().map(|info| (word(&info["sandboxID"]), word(&info["status"]))).collect()
    }

    /// Empty for one that is gone.
    pub fn status(&self, id: &str) -> String {
        self.statuses().remove(id).unwrap_or_default()
    }

    pub fn proc(&self) -> PathBuf {
        Path::new("/proc").join(self.process.id().to_string())
    }

    /// A number from its `/proc/PID/status`, such as `VmRSS`, which is in KiB.
    pub fn gauge(&self, name: &str) -> u64 {
        let status = fs::read_to_string(self.proc().join("status")).unwrap();
        status
            .split_once(&format!("\n{name}:"))
            .unwrap()
            .1
            .split_whitespace()
            .next()
            .unwrap()
            .parse()
            .unwrap()
    }

    /// Has `VmHWM` start again from now, and returns it in MiB.
    pub fn reset_peak_mib(&self) -> u64 {
        fs::write(self.proc().join("clear_refs"), "5").unwrap();
        self.peak_mib()
    }

    pub fn peak_mib(&self) -> u64 {
        self.gauge("VmHWM") >> 10
    }

    /// Oldest first.
    pub fn workers(&self) -> Vec<PathBuf> {
        children(&self.proc()).iter().flat_map(|zygote| children(zygote)).collect()
    }

    /// The headers that lead to a sandbox's guest API.
    pub fn guest_headers(&self, id: &str) -> String {
        let token =
            self.call(&format!("GET /sandboxes/{id}"), "").1["envdAccessToken"].as_str().unwrap().to_owned();
        format!("E2b-Sandbox-Id: {id}\r\nX-Access-Token: {token}\r\n")
    }
}

#[track_caller]
pub fn word(value: &Value) -> String {
    value.as_str().unwrap().to_owned()
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
        if std::thread::panicking() {
            let log = fs::read_to_string(&self.log).unwrap_or_default();
            println!("The daemon's log, from its end: {:#?}", Vec::from_iter(log.lines().rev().take(15)));
        }
    }
}
