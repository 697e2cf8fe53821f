//! The steps of `doctor --deep`, on a real sandbox. Each step ends with a command in the guest that checks its result.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use egressd::{Access, Authority, Gateway, Policy, Settings};
use tempfile::TempDir;

use super::jail;
use super::report::{Finding, Reporter};
use crate::cli::Failure;
use crate::cli::flags::Strength;
use crate::error::Doing;
use crate::{Command, Options, Sandbox, Snapshot, Template, random, text};

const MEMORY_MIB: u32 = 256;
const COMMAND_TIMEOUT: Duration = Duration::from_secs(120);
/// The gateway resets a connection a moment before it records why.
const DENIAL_GRACE: Duration = Duration::from_secs(2);
const SERVER_NAME: &str = "doctor.test";

/// Each guest has a word in a file, and a process that must outlive every step. This prints the process's ID.
const PLANT: &str = r#"echo "$1" >/doctor; sleep 86400 </dev/null >/dev/null 2>&1 & echo $!"#;
const SWAP_WORD: &str = r#"kill -0 "$1"; cat /doctor; echo "$2" >/doctor"#;
/// An imported `base` may have only busybox.
const FETCH: &str = r#"if command -v curl >/dev/null; then curl -fsS "$1"; else wget -qO- "$1"; fi"#;

/// Stops at the first step that fails.
pub(super) fn try_sandbox(reporter: &mut Reporter, template: &Template) -> Option<()> {
    let (trial, sandbox) = reporter.step("boot", || Trial::boot(template))?;
    reporter.step("snapshot", || trial.snapshot(&sandbox))?;
    // Each sandbox is dropped outside its step, as ending a VM takes longer than making one.
    let restored = reporter.step("restore", || trial.restore("snapshot", "booted"))?;
    drop(restored);
    let children = reporter.step("fork", || trial.fork(&sandbox))?;
    drop(children);
    reporter.step("suspend", || trial.suspend(&sandbox))?;
    drop(sandbox);
    let sandbox = reporter.step("resume", || trial.restore("suspended", "forked"))?;
    reporter.step("gateway", || trial.fetch(&sandbox))?;

    let missing = sandbox.missing_protections();
    reporter.step("jail", || {
        trial.swap_word(&sandbox, "restored", "jailed")?;
        jail::check_only_worker(&missing)
    })?;
    if !missing.is_empty() {
        let names: Vec<_> = missing.iter().map(ToString::to_string).collect();
        reporter.add_findings([Finding::warning("Sandbox", format!("ran without {}", names.join(", ")))]);
    }
    Some(())
}

/// What the steps share.
struct Trial {
    options: Options,
    snapshots: TempDir,
    /// The ID of the guest's lasting process.
    pid: String,
    /// Why the gateway has refused each connection.
    denials: Receiver<String>,
}

impl Trial {
    fn boot(template: &Template) -> Result<(Self, Sandbox), Failure> {
        let (sender, denials) = mpsc::channel();
        let settings = Settings::new()
            .resolve(SERVER_NAME, Ipv4Addr::LOCALHOST)
            .allow_private("127.0.0.1".parse()?)
            .on_audit(move |record| {
                if !record.allowed && record.host == SERVER_NAME {
                    let _ = sender.send(record.reason.clone());
                }
            });
        let options = Options::new()
            .memory_mib(MEMORY_MIB)
            .isolation(Strength::Process.isolation()?)
            .gateway(Gateway::new(Authority::generate()?, settings)?);
        let scratch_dir = &options.scratch_dir;
        let snapshots =
            TempDir::with_prefix_in("sandboxd-doctor-", scratch_dir).on("write in", scratch_dir)?;

        let sandbox = Sandbox::create(template, &options.clone().cold(true))?;
        let pid = run_script(&sandbox, PLANT, &["booted"])?;
        Ok((Self { options, snapshots, pid, denials }, sandbox))
    }

    fn snapshot(&self, sandbox: &Sandbox) -> Result<(), Failure> {
        sandbox.snapshot(self.path("snapshot"))?;
        self.swap_word(sandbox, "booted", "stored")
    }

    /// `word` is what the guest held when the snapshot called `name` was taken.
    fn restore(&self, name: &str, word: &str) -> Result<Sandbox, Failure> {
        let sandbox = Sandbox::restore(&Snapshot::open(self.path(name))?, &self.options)?;
        self.swap_word(&sandbox, word, "restored")?;
        Ok(sandbox)
    }

    fn fork(&self, parent: &Sandbox) -> Result<Vec<Sandbox>, Failure> {
        let children = parent.fork(1)?;
        for child in &children {
            self.swap_word(child, "stored", "child")?;
        }
        self.swap_word(parent, "stored", "forked")?;
        Ok(children)
    }

    fn suspend(&self, sandbox: &Sandbox) -> Result<(), Failure> {
        sandbox.pause()?;
        sandbox.snapshot(self.path("suspended"))?;
        Ok(())
    }

    /// Has the guest fetch a random word from a server of this process. The server's port is all that it may reach.
    fn fetch(&self, sandbox: &Sandbox) -> Result<(), Failure> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).doing("listen on 127.0.0.1")?;
        let url = format!("http://{SERVER_NAME}:{}", listener.local_addr()?.port());
        let word = random::id();
        let body = word.clone();
        thread::Builder::new().spawn(move || answer_once(&listener, &body)).doing("start a thread")?;

        sandbox.set_access(Access::new(Policy::default().allow(url.parse()?)))?;
        match run_script(sandbox, FETCH, &[&url]) {
            Ok(answer) if answer == word => Ok(()),
            Ok(answer) => Err(format!("the server sent {word:?}, but the guest got {answer:?}").into()),
            Err(error) => match self.denials.recv_timeout(DENIAL_GRACE) {
                Ok(reason) => Err(format!("the gateway refused the guest's request: {reason}").into()),
                Err(_) => Err(error),
            },
        }
    }

    /// Checks that the guest's process lives and that its file holds `expected`, and then writes `next` there.
    fn swap_word(&self, sandbox: &Sandbox, expected: &str, next: &str) -> Result<(), Failure> {
        let found = run_script(sandbox, SWAP_WORD, &[&self.pid, next])?;
        if found != expected {
            return Err(format!("a file in the guest should hold {expected:?}, but holds {found:?}").into());
        }
        Ok(())
    }

    fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.snapshots.path().join(name)
    }
}

/// Returns the last line that `script` prints.
fn run_script(sandbox: &Sandbox, script: &str, arguments: &[&str]) -> Result<String, Failure> {
    let command = Command::new("sh").args(["-ec", script, "sh"]).args(arguments).user("0");
    let output = sandbox.call(Some(COMMAND_TIMEOUT), |agent| command.output(agent))?;
    let last_line = |bytes: &[u8]| format!("{:.200}", text::last_lines(&String::from_utf8_lossy(bytes), 1));
    if !output.status.success() {
        let code = output.status.code();
        return Err(
            format!("a command in the guest exited with {code}: {}", last_line(&output.stderr)).into()
        );
    }
    Ok(last_line(&output.stdout))
}

/// Answers one HTTP request. After a failure here, the guest's request fails too.
fn answer_once(listener: &TcpListener, body: &str) -> io::Result<()> {
    let (mut stream, _) = listener.accept()?;
    // Closing with unread input would reset the connection.
    for line in BufReader::new(&stream).lines() {
        if line?.is_empty() {
            break;
        }
    }
    let response =
        format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{body}", body.len());
    stream.write_all(response.as_bytes())
}
