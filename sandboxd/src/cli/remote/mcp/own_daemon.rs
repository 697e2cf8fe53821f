//! A private daemon, which an MCP server starts when no daemon is running.

use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal};
use tempfile::TempDir;

use crate::cli::Failure;
use crate::cli::remote::client::Client;
use crate::cli::serve::URL_FILE;
use crate::random;
use crate::schema::sandboxes::Create;

pub(super) struct OwnDaemon {
    process: Child,
    key: String,
    dir: TempDir,
}

impl OwnDaemon {
    /// Call it on the main thread: the daemon ends with the thread that started it.
    pub(super) fn start(create: &Create) -> Result<Self, Failure> {
        let sources: Vec<_> = create.mounts.iter().flatten().map(|mount| &mount.source).collect();
        if let Some(volume) = sources.iter().find(|source| !source.contains('/')) {
            return Err(format!(
                "the volume {volume} needs a daemon that lasts; start one with `sandboxd serve`"
            )
            .into());
        }
        let dir = tempfile::tempdir_in(crate::Options::new().scratch_dir)?;
        let free_address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
        let key = random::token();
        let accel = std::env::var_os("SANDBOXD_ACCEL").unwrap_or("auto".into());
        let process = Command::new(std::env::current_exe()?)
            .args(["serve", "--end-with-parent", "--log-level=warn"])
            .args(["--listen", &free_address.to_string()])
            .args(create.template.iter().flat_map(|template| ["--prepare", template]))
            .args(sources.iter().flat_map(|source| ["--allow-mount", source]))
            .arg("--data-dir")
            .arg(dir.path())
            .env("SANDBOXD_API_KEY", &key)
            .env("SANDBOXD_ACCEL", accel)
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .spawn()?;
        Ok(Self { process, key, dir })
    }

    /// Waits until the daemon serves. On first use, that includes building the template.
    pub(super) fn client(&mut self) -> Result<Client, Failure> {
        while self.process.try_wait()?.is_none() {
            if let Ok(url) = std::fs::read_to_string(self.dir.path().join(URL_FILE)) {
                return Client::at(url.trim().parse()?, self.key.clone());
            }
            std::thread::sleep(Duration::from_millis(50));
        }
        Err("the daemon could not start; this server's log says why".into())
    }

    pub(super) fn id(&self) -> Pid {
        Pid::from_child(&self.process)
    }
}

/// SIGTERM would make the daemon suspend sandboxes that nobody will use again.
pub(super) fn kill(daemon: Pid) {
    let _ = rustix::process::kill_process(daemon, Signal::KILL);
}

impl Drop for OwnDaemon {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
