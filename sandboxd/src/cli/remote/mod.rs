//! The commands that talk to a daemon.

mod accounts;
mod client;
mod copy;
mod forward;
pub(super) mod mcp;
mod nodes;
mod sandboxes;

use serde_json::{Value, json};

use self::client::{Client, escape};
use super::flags::CommandFlags;
use super::output::{self, Printer};
use super::{Failure, Progress};

/// In seconds: more than a century.
const FOREVER: u32 = u32::MAX;

#[derive(clap::Subcommand)]
pub(super) enum Action {
    /// Start a sandbox that lasts, and print its id
    Create(Box<sandboxes::Create>),
    /// Run a command in a sandbox, as if it were local
    Exec {
        id: String,
        #[command(flatten)]
        flags: CommandFlags,
        /// Run on a terminal
        #[arg(short, long)]
        tty: bool,
        /// The program and its arguments; no shell reads them
        #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
        command: Vec<std::ffi::OsString>,
    },
    /// Open a shell in a sandbox
    Shell {
        id: String,
        #[command(flatten)]
        flags: CommandFlags,
    },
    /// Copy a file or a folder into or out of a sandbox, whose side is written ID:PATH
    Cp {
        source: String,
        destination: String,
        /// Who owns what is copied in, and whose home a relative path starts from
        #[arg(short, long)]
        user: Option<String>,
    },
    /// List sandboxes
    Ls {
        /// List snapshots instead
        #[arg(long)]
        snapshots: bool,
    },
    /// Describe a sandbox, in JSON
    Inspect { id: String },
    /// Stop a sandbox's CPUs, and keep its memory
    Pause { id: String },
    /// Store a sandbox in files, with its processes, and free its memory
    Suspend { id: String },
    /// Let a paused or suspended sandbox go on
    Resume { id: String },
    /// Take a snapshot, and print its id
    Snapshot {
        id: String,
        /// A name that also serves for it
        #[arg(long)]
        name: Option<String>,
    },
    /// Put a sandbox back to a snapshot
    Rollback { id: String, snapshot: String },
    /// Make running copies of a sandbox, and print their ids
    Fork {
        id: String,
        /// From 1 to 100
        #[arg(long, default_value_t = 1, value_name = "N")]
        count: u32,
        /// Kill each after this many seconds [default: never]
        #[arg(long, value_name = "S")]
        timeout: Option<u32>,
    },
    /// Remove sandboxes or snapshots
    Rm {
        #[arg(required = true)]
        ids: Vec<String>,
    },
    /// Print the gateway's last decisions for a sandbox, as lines of JSON
    Audit { id: String },
    /// Pass connections to a port of our loopback on to a port in a sandbox
    PortForward {
        id: String,
        /// A local port of 0 takes any that is free
        #[arg(value_name = "[LOCAL:]PORT")]
        ports: String,
    },
    /// Keep secrets in the daemon
    #[command(subcommand)]
    Secret(accounts::SecretAction),
    /// Manage API keys
    #[command(subcommand)]
    Key(accounts::KeyAction),
    /// List and drain a cluster's nodes
    #[command(subcommand)]
    Node(nodes::Action),
    /// Forget lost sandboxes, and remove files that nothing needs
    Gc,
    /// Print the variables that point E2B's SDKs at the daemon, for `eval`
    Env,
}

/// Shows a spinner meanwhile, on a terminal.
fn slowly(client: &Client, doing: &str, line: &str, body: Value) -> Result<Value, Failure> {
    let _progress = Progress::spinning(doing);
    client.call(line, Some(body))
}

pub(super) fn perform(action: Action, json: bool) -> Result<u8, Failure> {
    let (client, out) = (Client::new()?, Printer { json });
    let post = |doing, id: &str, route, body| {
        slowly(&client, doing, &format!("POST /sandboxes/{}/{route}", escape(id)), body)
    };
    let get = |id: &str, route| client.call(&format!("GET /sandboxes/{}{route}", escape(id)), None);
    match action {
        Action::Create(create) => {
            out.field(&slowly(&client, "creating", "POST /v2/sandboxes", create.body()?)?, "sandboxID")?
        }
        Action::Exec { id, flags, tty, command } => {
            return sandboxes::exec(client, id, &flags, tty, &command);
        }
        Action::Shell { id, flags } => {
            let shell = ["sh", "-c", r#"exec "$SHELL" -l"#].map(Into::into);
            return sandboxes::exec(
                client,
                id,
                &flags,
                std::io::IsTerminal::is_terminal(&std::io::stdin()),
                &shell,
            );
        }
        Action::Cp { source, destination, user } => copy::copy(&client, &source, &destination, user)?,
        Action::Ls { snapshots: false } => out.table(
            &client.list("/v2/sandboxes?state=running,paused,lost&")?,
            &[
                ("ID", "sandboxID"),
                ("STATE", "status"),
                ("TEMPLATE", "templateID"),
                ("CPUS", "cpuCount"),
                ("MIB", "memoryMB"),
                ("STARTED", "startedAt"),
            ],
        )?,
        Action::Ls { snapshots: true } => out.table(
            &client.list("/snapshots?")?,
            &[("ID", "snapshotID"), ("SANDBOX", "sandboxID"), ("CREATED", "createdAt"), ("NAME", "names")],
        )?,
        Action::Inspect { id } => output::line(format!("{:#}", get(&id, "")?))?,
        Action::Pause { id } => drop(post("pausing", &id, "pause-in-memory", json!({}))?),
        Action::Suspend { id } => {
            post("suspending", &id, "pause", json!({}))?;
            if let Some(info) = get(&id, "").ok().filter(|info| info["stored"] == false) {
                let why = crate::text::last_lines(
                    info["storeError"].as_str().unwrap_or("it is still being sent"),
                    1,
                );
                super::say(&format!("it is suspended on its host, but not yet stored: {why}"));
            }
        }
        Action::Resume { id } => drop(post("resuming", &id, "connect", json!({}))?),
        Action::Snapshot { id, name } => {
            out.field(&post("storing", &id, "snapshots", json!({ "name": name }))?, "snapshotID")?
        }
        Action::Rollback { id, snapshot } => {
            drop(post("rolling back", &id, "rollback", json!({ "snapshotID": snapshot }))?)
        }
        Action::Fork { id, count, timeout } => {
            let timeout = timeout.filter(|&seconds| seconds > 0).unwrap_or(FOREVER);
            sandboxes::print_forks(
                &out,
                &post("forking", &id, "fork", json!({ "count": count, "timeout": timeout }))?,
            )?;
        }
        Action::Rm { ids } => return Ok(sandboxes::remove(&client, &ids)),
        Action::Audit { id } => {
            get(&id, "/audit")?.as_array().into_iter().flatten().try_for_each(output::line)?
        }
        Action::PortForward { id, ports } => forward::forward(&client, &id, &ports)?,
        Action::Secret(action) => accounts::secret(&client, &out, action)?,
        Action::Key(action) => accounts::key(&client, &out, action)?,
        Action::Node(action) => nodes::perform(&client, &out, action)?,
        Action::Gc => {
            let done = slowly(&client, "collecting", "POST /gc", json!({}))?;
            out.either(
                &done,
                format!(
                    "forgot {} lost sandboxes, and removed {} folders and {} stored layers",
                    done["lostSandboxes"], done["strayFolders"], done["strayLayers"]
                ),
            )?;
        }
        Action::Env => accounts::print_variables(&client, &out)?,
    }
    Ok(0)
}
