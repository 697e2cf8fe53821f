//! A private daemon, which an MCP server starts when no daemon is running.

use std::net::{SocketAddr, TcpListener};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use crate::cli::Failure;
use crate::cli::remote::client::Client;
use crate::cli::serve::URL_FILE;
use crate::random;
use crate::schema::sandboxes::Create;

pub(super) struct OwnDaemon {
    process: Child,
    address: SocketAddr,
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
        Ok(Self { process, address: free_address, key, dir })
    }

    pub(super) fn client(&self) -> Result<Client, Failure> {
        Client::at(format!("http://{}", self.address).parse()?, self.key.clone())
    }

    /// False while the daemon starts. On first use, that includes building the template.
    pub(super) fn is_serving(&mut self) -> Result<bool, Failure> {
        if self.process.try_wait()?.is_some() {
            return Err("the daemon could not start; this server's log says why".into());
        }
        Ok(self.dir.path().join(URL_FILE).exists())
    }
}

impl Drop for OwnDaemon {
    fn drop(&mut self) {
        // SIGTERM would make the daemon suspend sandboxes that nobody will use again.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
