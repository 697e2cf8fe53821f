//! The commands that talk to a daemon.

mod changes;
mod client;
mod console;
mod copy;
pub(super) mod create;
mod exec;
mod forward;
mod history;
mod host;
mod jobs;
mod keys;
mod list;
pub(super) mod mcp;
mod names;
mod network;
pub(super) mod run;
mod sandboxes;
mod secrets;
mod stats;
mod tree;
mod volumes;

use std::ffi::OsString;

use self::client::Client;
pub(super) use self::client::Scope;
use super::Failure;
use super::flags::{CommandFlags, StreamFlags};
use super::output::Printer;

/// The timeout of a sandbox that is to last, in seconds: more than a century.
const FOREVER: u32 = u32::MAX;

/// The gateway's last decisions for the sandbox that `typed` means.
pub(super) fn audit_records(typed: &str) -> Result<Vec<egressd::suggest::Record>, Failure> {
    let client = Client::new()?;
    let id = names::any_sandbox_id(&client, typed)?;
    client.get(&format!("{}/audit", client::sandbox_path(&id)))
}

#[derive(clap::Subcommand)]
pub(super) enum Action {
    /// Start a sandbox in the daemon, and print its id
    Create(Box<create::Arguments>),
    /// Run a command in a sandbox, as if it were local
    Exec {
        /// The sandbox's name, or its id or the start of that
        id: String,
        #[command(flatten)]
        flags: CommandFlags,
        #[command(flatten)]
        streams: StreamFlags,
        /// The program and its arguments; no shell interprets them
        #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
        command: Vec<OsString>,
    },
    /// Open a shell in a sandbox
    Shell {
        /// The sandbox's name, or its id or the start of that
        id: String,
        #[command(flatten)]
        flags: CommandFlags,
    },
    /// List the commands that run in a sandbox; with no sandbox, list sandboxes
    Ps {
        /// The sandbox's name, or its id or the start of that
        id: Option<String>,
        #[command(flatten)]
        flags: list::ListFlags,
    },
    /// Connect to a command that runs in a sandbox: its output from now on, its input, signals and its exit code
    Attach {
        /// The sandbox's name, or its id or the start of that
        id: String,
        /// The command's process ID, as `ps` lists it
        pid: u32,
        /// Send the command no input, and leave its stdin open
        #[arg(long)]
        no_stdin: bool,
    },
    /// Copy a file or a directory into or out of a sandbox
    Cp(copy::Arguments),
    /// Print what a sandbox has changed in a cow mount, as a patch
    Diff(changes::DiffArguments),
    /// Write what a sandbox has changed in a cow mount to the host's folder
    Apply(changes::ApplyArguments),
    /// List sandboxes
    Ls {
        /// List snapshots instead of sandboxes
        #[arg(long, conflicts_with = "filter")]
        snapshots: bool,
        #[command(flatten)]
        flags: list::ListFlags,
    },
    /// Describe a sandbox, or tell how it ended, in JSON
    Inspect {
        /// The sandbox's name, or its id or the start of that
        id: String,
    },
    /// Print a sandbox's history, even after its end: its states, commands, cells and network decisions
    Logs {
        /// The sandbox's name, or its id or the start of that
        id: String,
        #[command(flatten)]
        flags: history::HistoryFlags,
    },
    /// Print the latest history of all sandboxes
    Events(history::HistoryFlags),
    /// Stop a sandbox's CPUs, and keep its memory
    Pause {
        /// The sandbox's name, or its id or the start of that
        id: String,
    },
    /// Save a sandbox to files, with its processes, and free its memory
    Suspend {
        /// The sandbox's name, or its id or the start of that
        id: String,
        /// Save the disk alone, which ends the sandbox's processes
        #[arg(long)]
        disk_only: bool,
    },
    /// Resume a paused or suspended sandbox
    Resume {
        /// The sandbox's name, or its id or the start of that
        id: String,
        /// Boot from the sandbox's disk, which ends its processes
        #[arg(long)]
        reboot: bool,
    },
    /// Take a snapshot of a sandbox, and print the snapshot's id
    Snapshot {
        /// The sandbox's name, or its id or the start of that
        id: String,
        /// A name for the snapshot, which works wherever the snapshot's id does
        #[arg(long)]
        name: Option<String>,
    },
    /// Take a checkpoint of a sandbox, and print the checkpoint's id
    Checkpoint {
        /// The sandbox's name, or its id or the start of that
        id: String,
        /// Keep this many of the last checkpoints from now on, and remove the older ones first
        #[arg(long, value_name = "N")]
        keep: Option<u32>,
    },
    /// Show a sandbox's snapshots, checkpoints and forks as a tree
    Tree {
        /// The sandbox's name, or its id or the start of that
        id: String,
    },
    /// Show what sandboxes use of the host's CPU, memory, disk and network
    Stats(stats::Arguments),
    /// Put a sandbox back to a snapshot, or to a kept checkpoint
    Rollback {
        /// The sandbox's name, or its id or the start of that
        id: String,
        /// A snapshot's id or name, a checkpoint's id, or @NUMBER for a checkpoint of this sandbox
        snapshot: String,
    },
    /// Make running copies of a sandbox, and print their ids
    Fork {
        /// The sandbox's name, or its id or the start of that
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
        /// The sandboxes and snapshots to remove, by name, or by id or the start of that
        #[arg(required = true)]
        ids: Vec<String>,
        /// Say nothing of one that does not exist
        #[arg(short, long)]
        force: bool,
    },
    /// Show what a sandbox may reach, after any changes that the options make
    Network {
        /// The sandbox's name, or its id or the start of that
        id: String,
        #[command(flatten)]
        changes: network::Changes,
    },
    /// Print the gateway's latest decisions for a sandbox, as lines of JSON
    Audit {
        /// The sandbox's name, or its id or the start of that
        id: String,
    },
    /// Forward a port on this machine's loopback to a port in a sandbox
    PortForward {
        /// The sandbox's name, or its id or the start of that
        id: String,
        /// The sandbox's port, after the local port if that differs; a local port of 0 picks a free port
        #[arg(value_name = "[LOCAL:]PORT")]
        ports: String,
    },
    /// Open the web console in a browser, already signed in
    Console(console::Arguments),
    /// Manage the secrets that the daemon stores
    #[command(subcommand)]
    Secret(secrets::Action),
    /// Manage volumes, which are folders that outlive sandboxes
    #[command(subcommand)]
    Volume(volumes::Action),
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

impl Action {
    /// False for a command that hands out the caller's own key, or its rights.
    pub(super) fn takes_scope(&self) -> bool {
        !matches!(self, Self::Env | Self::Console(_))
    }
}

/// Returns the exit code.
pub(super) fn perform(action: Action, scope: Scope, out: &Printer) -> Result<u8, Failure> {
    let mut client = Client::new()?;
    client.scope = scope;
    // `key create --tenant` is older than the scope.
    if !matches!(action, Action::Key(_)) {
        client.check_scope()?;
    }
    let even_ended = |typed: &str| names::any_sandbox_id(&client, typed);
    let whole = |typed: &str| names::sandbox_id(&client, typed);
    match action {
        Action::Exec { id, flags, streams, command } => {
            let id = whole(&id)?;
            return exec::exec(client, id, &flags, streams, &command);
        }
        Action::Shell { id, flags } => {
            let id = whole(&id)?;
            return exec::shell(client, id, &flags);
        }
        Action::Attach { id, pid, no_stdin } => {
            let id = whole(&id)?;
            return exec::attach(client, id, pid, !no_stdin);
        }
        Action::Rm { ids, force } => return Ok(sandboxes::remove(&client, &ids, force)),
        Action::Create(arguments) => create::create(&client, out, &arguments)?,
        Action::Cp(arguments) => copy::copy(&client, &arguments)?,
        Action::Diff(arguments) => changes::diff(&client, out, &arguments)?,
        Action::Apply(arguments) => changes::apply(&client, out, &arguments)?,
        Action::Ls { snapshots: false, flags } | Action::Ps { id: None, flags } => {
            list::sandboxes(&client, out, &flags)?
        }
        Action::Ls { snapshots: true, flags } => list::snapshots(&client, out, &flags)?,
        Action::Ps { id: Some(_), flags } if flags.is_given() => {
            return Err("-q, -a and --filter are for the list of sandboxes; leave out the sandbox".into());
        }
        Action::Ps { id: Some(id), .. } => exec::list(&client, out, &whole(&id)?)?,
        Action::Inspect { id } => sandboxes::inspect(&client, &even_ended(&id)?)?,
        Action::Logs { id, flags } => history::logs(&client, out, &even_ended(&id)?, &flags)?,
        Action::Events(flags) => history::events(&client, out, &flags)?,
        Action::Pause { id } => sandboxes::pause(&client, &whole(&id)?)?,
        Action::Suspend { id, disk_only } => sandboxes::suspend(&client, &whole(&id)?, disk_only)?,
        Action::Resume { id, reboot } => sandboxes::resume(&client, &whole(&id)?, reboot)?,
        Action::Snapshot { id, name } => sandboxes::snapshot(&client, out, &whole(&id)?, name)?,
        Action::Checkpoint { id, keep } => tree::checkpoint(&client, out, &whole(&id)?, keep)?,
        Action::Tree { id } => tree::show(&client, out, &even_ended(&id)?)?,
        Action::Stats(arguments) => stats::show(&client, out, &arguments)?,
        Action::Rollback { id, snapshot } => sandboxes::roll_back(&client, &whole(&id)?, &snapshot)?,
        Action::Fork { id, count, timeout } => sandboxes::fork(&client, out, &whole(&id)?, count, timeout)?,
        Action::Network { id, changes } => network::perform(&client, out, &whole(&id)?, &changes)?,
        Action::Audit { id } => sandboxes::audit(&client, &even_ended(&id)?)?,
        Action::PortForward { id, ports } => forward::forward(&client, &whole(&id)?, &ports)?,
        Action::Console(arguments) => console::open(&client, out, &arguments)?,
        Action::Secret(action) => secrets::perform(&client, out, action)?,
        Action::Volume(action) => volumes::perform(&client, out, action)?,
        Action::Key(action) => keys::perform(&client, out, action)?,
        Action::Node(action) => host::node(&client, out, action)?,
        Action::Gc => host::collect_garbage(&client, out)?,
        Action::Env => keys::print_sdk_variables(&client, out)?,
    }
    Ok(0)
}
