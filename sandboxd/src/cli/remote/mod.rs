//! The commands that talk to a daemon.

mod client;
mod copy;
mod create;
mod exec;
mod files;
mod forward;
mod host;
mod jobs;
mod keys;
pub(super) mod mcp;
mod sandboxes;
mod secrets;

use std::ffi::OsString;

use self::client::Client;
use super::Failure;
use super::flags::CommandFlags;
use super::output::Printer;

/// The timeout of a sandbox that is to last, in seconds: more than a century.
const FOREVER: u32 = u32::MAX;

#[derive(clap::Subcommand)]
pub(super) enum Action {
    /// Start a sandbox in the daemon, and print its id
    Create(Box<create::Arguments>),
    /// Run a command in a sandbox, as if it were local
    Exec {
        /// The sandbox's id
        id: String,
        #[command(flatten)]
        flags: CommandFlags,
        /// Run the command on a terminal
        #[arg(short, long)]
        tty: bool,
        /// The program and its arguments; no shell interprets them
        #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
        command: Vec<OsString>,
    },
    /// Open a shell in a sandbox
    Shell {
        /// The sandbox's id
        id: String,
        #[command(flatten)]
        flags: CommandFlags,
    },
    /// List the commands that run in a sandbox
    Ps {
        /// The sandbox's id
        id: String,
    },
    /// Connect to a command that runs in a sandbox: its output from now on, its input, signals and its exit code
    Attach {
        /// The sandbox's id
        id: String,
        /// The command's process ID, as `ps` lists it
        pid: u32,
        /// Send the command no input, and leave its stdin open
        #[arg(long)]
        no_stdin: bool,
    },
    /// Copy a file or a directory into or out of a sandbox
    Cp {
        /// What to copy: a local path, or ID:PATH in a sandbox
        source: String,
        /// Where to put the copy: a local path, or ID:PATH in a sandbox
        destination: String,
        /// The sandbox's user who owns what is copied in; a relative PATH starts from this user's home
        #[arg(short, long)]
        user: Option<String>,
    },
    /// List sandboxes
    Ls {
        /// List snapshots instead of sandboxes
        #[arg(long)]
        snapshots: bool,
    },
    /// Describe a sandbox, in JSON
    Inspect {
        /// The sandbox's id
        id: String,
    },
    /// Stop a sandbox's CPUs, and keep its memory
    Pause {
        /// The sandbox's id
        id: String,
    },
    /// Save a sandbox to files, with its processes, and free its memory
    Suspend {
        /// The sandbox's id
        id: String,
    },
    /// Resume a paused or suspended sandbox
    Resume {
        /// The sandbox's id
        id: String,
    },
    /// Take a snapshot of a sandbox, and print the snapshot's id
    Snapshot {
        /// The sandbox's id
        id: String,
        /// A name for the snapshot, which works wherever the snapshot's id does
        #[arg(long)]
        name: Option<String>,
    },
    /// Put a sandbox back to a snapshot
    Rollback {
        /// The sandbox's id
        id: String,
        /// The snapshot's id or name
        snapshot: String,
    },
    /// Make running copies of a sandbox, and print their ids
    Fork {
        /// The sandbox's id
        id: String,
        /// How many copies to make, from 1 to 100
        #[arg(long, default_value_t = 1, value_name = "N")]
        count: u32,
        /// Kill each copy after this many seconds [default: never]
        #[arg(long, value_name = "S")]
        timeout: Option<u32>,
    },
    /// Remove sandboxes or snapshots
    Rm {
        /// The ids of the sandboxes and snapshots to remove
        #[arg(required = true)]
        ids: Vec<String>,
    },
    /// Print the gateway's latest decisions for a sandbox, as lines of JSON
    Audit {
        /// The sandbox's id
        id: String,
    },
    /// Forward a port on this machine's loopback to a port in a sandbox
    PortForward {
        /// The sandbox's id
        id: String,
        /// The sandbox's port, after the local port if that differs; a local port of 0 picks a free port
        #[arg(value_name = "[LOCAL:]PORT")]
        ports: String,
    },
    /// Manage the secrets that the daemon stores
    #[command(subcommand)]
    Secret(secrets::Action),
    /// Manage API keys
    #[command(subcommand)]
    Key(keys::Action),
    /// List and drain a cluster's nodes
    #[command(subcommand)]
    Node(host::NodeAction),
    /// Forget lost sandboxes, and remove files that nothing needs
    Gc,
    /// Print the variables that point E2B's SDKs at the daemon, for `eval`
    Env,
}

/// Returns the exit code.
pub(super) fn perform(action: Action, out: &Printer) -> Result<u8, Failure> {
    let client = Client::new()?;
    match action {
        Action::Exec { id, flags, tty, command } => return exec::exec(client, id, &flags, tty, &command),
        Action::Shell { id, flags } => return exec::shell(client, id, &flags),
        Action::Attach { id, pid, no_stdin } => return exec::attach(client, id, pid, !no_stdin),
        Action::Rm { ids } => return Ok(sandboxes::remove(&client, &ids)),
        Action::Create(arguments) => create::create(&client, out, &arguments)?,
        Action::Cp { source, destination, user } => copy::copy(&client, &source, &destination, user)?,
        Action::Ls { snapshots: false } => sandboxes::list(&client, out)?,
        Action::Ls { snapshots: true } => sandboxes::list_snapshots(&client, out)?,
        Action::Ps { id } => exec::list(&client, out, &id)?,
        Action::Inspect { id } => sandboxes::inspect(&client, &id)?,
        Action::Pause { id } => sandboxes::pause(&client, &id)?,
        Action::Suspend { id } => sandboxes::suspend(&client, &id)?,
        Action::Resume { id } => sandboxes::resume(&client, &id)?,
        Action::Snapshot { id, name } => sandboxes::snapshot(&client, out, &id, name)?,
        Action::Rollback { id, snapshot } => sandboxes::roll_back(&client, &id, snapshot)?,
        Action::Fork { id, count, timeout } => sandboxes::fork(&client, out, &id, count, timeout)?,
        Action::Audit { id } => sandboxes::audit(&client, &id)?,
        Action::PortForward { id, ports } => forward::forward(&client, &id, &ports)?,
        Action::Secret(action) => secrets::perform(&client, out, action)?,
        Action::Key(action) => keys::perform(&client, out, action)?,
        Action::Node(action) => host::node(&client, out, action)?,
        Action::Gc => host::collect_garbage(&client, out)?,
        Action::Env => keys::print_sdk_variables(&client, out)?,
    }
    Ok(0)
}
