//! A daemon to test, and bare HTTP to speak to it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::LazyLock;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use crate::egress::mock::AUTHORITY;
use crate::fixtures::*;
use crate::workers::{grandchildren, pid_of};

/// A shell that counts, in its own memory, how often it was asked.
const COUNTER: &str =
    "mkfifo /in /out; (n=0; while :; do cat /in; n=$((n + 1)); echo $n >/out; done) >/dev/null 2>&1 &";
/// Asks the counter for its next number.
pub const COUNT: &str = ": >/in; cat /out";
const SERVE: &str = "serve --data-dir data --listen 127.0.0.1:0 --default-memory 128 --reserve-disk 1";

/// What a daemon's first start leaves. Taking the template's snapshot is most of that start's time.
static FIRST_START: LazyLock<TempDir> = LazyLock::new(|| {
    let dir = tempfile::tempdir().unwrap();
    assert!(Server::start_unprepared(dir.path(), &[]).stop(Signal::TERM));
    dir
});

/// An HTTP answer. A body that is not JSON is a JSON string here.
#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub body: Value,
}

/// An HTTP answer, with its body as text.
pub struct TextAnswer {
    pub status: u16,
    pub body: String,
}

pub struct Server {
    pub process: Child,
    pub address: String,
    pub key: String,
    dir: PathBuf,
}

impl Server {
    /// Its data is in `dir/data`, and its log in `dir/log`. A new data directory gets the template's snapshot
    /// that all tests share, and the certificate authority that the snapshot trusts.
    pub fn start(dir: &Path, flags: &[&str]) -> Self {
        let data = dir.join("data");
        if !data.exists() {
            for name in ["authority", "templates"] {
                link_tree(&FIRST_START.path().join("data").join(name), &data.join(name));
            }
        }
        Self::start_unprepared(dir, flags)
    }

    /// Like `start`, with a gateway that finds `api.test` and `other.test` on loopback, and trusts the mock there.
    pub fn start_with_mock(dir: &Path) -> Self {
        fs::write(dir.join("mock.pem"), AUTHORITY.pem()).unwrap();
        let names = ["--resolve", "api.test=127.0.0.1", "--resolve", "other.test=127.0.0.1"];
        Self::start(dir, &[names, ["--allow-private", "127.0.0.1/32", "--upstream-ca", "mock.pem"]].concat())
    }

    /// Like `start`, but a daemon with a new data directory makes its own authority and snapshot.
    pub fn start_unprepared(dir: &Path, flags: &[&str]) -> Self {
        Self::start_as(program("sandboxd"), dir, flags)
    }

    /// Like `start_unprepared`, with the caller's own command for the program.
    pub fn start_as(mut serve: Command, dir: &Path, flags: &[&str]) -> Self {
        LazyLock::force(&BASE);
        let data = dir.join("data");
        let log = dir.join("log");
        // An earlier daemon may have left one.
        let _ = fs::remove_file(data.join("url"));
        serve.args(SERVE.split(' ')).args(flags).current_dir(dir).env_remove("SANDBOXD_API_KEY");
        let mut process = serve.stderr(File::create(&log).unwrap()).spawn().unwrap();
        eventually(|| {
            assert!(process.try_wait().unwrap().is_none(), "{}", fs::read_to_string(&log).unwrap());
            data.join("url").exists()
        });
        let read = |name| fs::read_to_string(data.join(name)).unwrap().trim().to_owned();
        let url = read("url");
        let (_scheme, address) = url.split_once("://").unwrap();
        Self { process, address: address.into(), key: read("api-key"), dir: dir.into() }
    }

    /// Returns whether it exited with 0.
    pub fn stop(mut self, signal: Signal) -> bool {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
        self.process.wait().unwrap().success()
    }

    /// The CLI, which finds the daemon and its key through the data directory.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = program("sandboxd");
        command.args(arguments).env_remove("SANDBOXD_URL").env_remove("SANDBOXD_API_KEY");
        command.env("SANDBOXD_DATA_DIR", self.dir.join("data")).env("SSL_CERT_FILE", self.dir.join("ca.pem"));
        // Reading a directory of certificates takes each call a second or more under emulation.
        command.env_remove("SSL_CERT_DIR");
        command
    }

    /// The trimmed stdout of a CLI command that must succeed.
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
        stream.write_all(head.as_bytes()).unwrap();
        stream
    }

    pub fn send(&self, line: &str, headers: &str, body: &str) -> TextAnswer {
        let mut stream = self.open(line, headers, body.len());
        let mut answer = Vec::new();
        // A refusal may come, and the connection close, before the body is read.
        let _ = stream.write_all(body.as_bytes());
        let _ = stream.read_to_end(&mut answer);
        let answer = text(&answer);
        let (head, body) = answer.split_once("\r\n\r\n").unwrap();
        TextAnswer { status: head.split(' ').nth(1).unwrap().parse().unwrap(), body: body.into() }
    }

    pub fn call_as(&self, key: &str, line: &str, body: &str) -> Answer {
        let TextAnswer { status, body } = self.send(line, &format!("X-API-Key: {key}\r\n"), body);
        Answer { status, body: serde_json::from_str(&body).unwrap_or(Value::String(body)) }
    }

    pub fn call(&self, line: &str, body: &str) -> Answer {
        self.call_as(&self.key, line, body)
    }

    /// The body of an answer that must have this status.
    #[track_caller]
    pub fn expect(&self, status: u16, line: &str, body: &str) -> Value {
        let answer = self.call(line, body);
        assert_eq!(answer.status, status, "{line}: {}", answer.body);
        answer.body
    }

    /// Creates a sandbox whose counter has counted to 1, and returns its id.
    pub fn create_counting(&self, flags: &[&str]) -> String {
        let id = self.cli(&[&["create"], flags].concat());
        assert_eq!(self.sh(&id, &format!("{COUNTER} {COUNT}")), "1");
        id
    }

    /// The next number of the sandbox's counter.
    #[track_caller]
    pub fn count(&self, id: &str) -> u32 {
        self.sh(id, COUNT).parse().unwrap()
    }

    /// Each sandbox's status, by its id.
    pub fn statuses(&self) -> BTreeMap<String, String> {
        let all = self.expect(200, "GET /v2/sandboxes?state=running,paused,lost", "");
        let all = all.as_array().unwrap();
        all.iter().map(|info| (string(&info["sandboxID"]), string(&info["status"]))).collect()
    }

    /// Empty for a sandbox that is gone.
    pub fn status(&self, id: &str) -> String {
        self.statuses().remove(id).unwrap_or_default()
    }

    /// The daemon's directory in /proc.
    pub fn proc(&self) -> PathBuf {
        Path::new("/proc").join(self.process.id().to_string())
    }

    /// Resets the daemon's peak memory to what it uses now, and returns that in MiB.
    pub fn reset_peak_mib(&self) -> u64 {
        fs::write(self.proc().join("clear_refs"), "5").unwrap();
        self.peak_mib()
    }

    pub fn peak_mib(&self) -> u64 {
        process_status(&self.proc(), "VmHWM") >> 10
    }

    /// The workers' directories in /proc, oldest first. The daemon's child, the zygote, forks those that it has not
    /// adopted.
    pub fn workers(&self) -> Vec<PathBuf> {
        let forked = grandchildren(&self.proc());
        let mut all = self.recorded_workers();
        all.retain(|worker| !forked.contains(worker));
        all.extend(forked);
        all
    }

    fn recorded_workers(&self) -> Vec<PathBuf> {
        let files = fs::read_dir(self.dir.join("data/workers")).into_iter().flatten().flatten();
        let records = files.map(|file| file.path()).filter(|path| path.extension() == Some("json".as_ref()));
        let records = records.filter_map(|path| serde_json::from_slice::<Value>(&fs::read(path).ok()?).ok());
        let workers = records.map(|record| Path::new("/proc").join(record["process"]["pid"].to_string()));
        workers.filter(|worker| worker.exists()).collect()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.dir.join("log")).unwrap_or_default()
    }

    /// The stderr of a CLI command that must fail.
    #[track_caller]
    pub fn refusal(&self, arguments: &[&str]) -> String {
        let output = self.command(arguments).output().unwrap();
        assert!(!output.status.success(), "{arguments:?}: {}", text(&output.stdout));
        text(&output.stderr)
    }

    /// The headers that lead to a sandbox's guest API.
    pub fn guest_headers(&self, id: &str) -> String {
        let info = self.expect(200, &format!("GET /sandboxes/{id}"), "");
        format!("E2b-Sandbox-Id: {id}\r\nX-Access-Token: {}\r\n", string(&info["envdAccessToken"]))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let was_stopped = self.process.try_wait().unwrap().is_some();
        // Both fail only if the daemon has ended already.
        let _ = self.process.kill();
        let _ = self.process.wait();
        if !was_stopped || std::thread::panicking() {
            for worker in self.recorded_workers() {
                let _ = kill_process(pid_of(&worker), Signal::KILL);
            }
        }
        if std::thread::panicking() {
            let log = self.log();
            println!("The daemon's log, from its end: {:#?}", Vec::from_iter(log.lines().rev().take(15)));
        }
    }
}

#[track_caller]
pub fn string(value: &Value) -> String {
    value.as_str().unwrap().to_owned()
}

/// Copies a directory with hard links. A daemon never changes a file of a snapshot or an authority.
fn link_tree(source: &Path, destination: &Path) {
    fs::create_dir_all(destination).unwrap();
    for path in paths_in(source) {
        let copy = destination.join(path.file_name().unwrap());
        if path.is_dir() {
            link_tree(&path, &copy);
        } else {
            fs::hard_link(&path, &copy).unwrap();
        }
    }
}
