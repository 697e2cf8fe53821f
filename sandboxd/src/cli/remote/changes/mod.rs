//! `diff` and `apply`: what a sandbox has changed in a copy-on-write mount. The guest reports that, and is hostile.

mod collect;
mod patch;
mod plan;
#[cfg(test)]
mod tests;
mod write;

use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::{Path, PathBuf};

use guest_kernel::wire::{self, Request};
use serde::Serialize;
use shared_folders::Remote;

use self::collect::{Change, Store};
use self::plan::HostFolder;
use super::client::{Client, is_daemon_local};
use super::exec::reachable_sandbox;
use super::files::receive_reply;
use super::names;
use crate::MountMode;
use crate::cli::output::{self, Printer, printable};
use crate::cli::{Failure, say};
use crate::sandbox::mount::check_path;
use crate::schema::sandboxes::{Mount, Sandbox};

/// So many paths fit in one message to the agent.
const PATHS_PER_REBASE: usize = 512;

#[derive(clap::Args)]
struct Selection {
    /// The sandbox's name, or its id or the start of that
    id: String,
    /// The mount's path in the sandbox, if the sandbox has several cow mounts
    path: Option<String>,
    /// Include .git, whose hooks and config git would run on this machine
    #[arg(long)]
    include_git: bool,
    /// The folder on this machine [default: the mount's source, if the daemon is on this machine]
    #[arg(long, value_name = "DIR")]
    folder: Option<PathBuf>,
}

#[derive(clap::Args)]
pub(in crate::cli) struct DiffArguments {
    #[command(flatten)]
    selection: Selection,
    /// Print only each file's name, and how many lines it gains and loses
    #[arg(long)]
    stat: bool,
}

#[derive(clap::Args)]
pub(in crate::cli) struct ApplyArguments {
    #[command(flatten)]
    selection: Selection,
}

/// One mount's changes.
struct Opened {
    id: String,
    mount: Mount,
    hidden_dirs: Vec<String>,
    store: Store,
    changes: Vec<Change>,
}

impl Selection {
    fn open(&self, client: &Client) -> Result<Opened, Failure> {
        let id = names::sandbox_id(client, &self.id)?;
        let Sandbox { mounts, hidden_dirs, .. } = reachable_sandbox(client, &id)?;
        let mount = self.choose(mounts)?;
        let agent = client.agent(&id)?;
        wire::send(&agent, &Request::Changes { path: mount.path.clone() })?;
        receive_reply(&agent)?;
        let mut store = Store::new(Remote::new(agent));
        let changes = store.collect(self.include_git)?;
        Ok(Opened { id, mount, hidden_dirs, store, changes })
    }

    fn choose(&self, mut mounts: Vec<Mount>) -> Result<Mount, Failure> {
        mounts.retain(|mount| mount.mode == MountMode::CopyOnWrite);
        let paths = printable(&mounts.iter().map(|mount| mount.path.as_str()).collect::<Vec<_>>().join(", "));
        if mounts.is_empty() {
            return Err("the sandbox has no cow mount; create one with -v FOLDER:PATH:cow".into());
        }
        if let Some(path) = self.path.as_deref().map(check_path).transpose()? {
            mounts.retain(|mount| mount.path == path);
        }
        match <[Mount; 1]>::try_from(mounts) {
            Ok([mount]) => Ok(mount),
            Err(_) => Err(format!("name one of the sandbox's cow mounts, after its id: {paths}").into()),
        }
    }

    fn host_folder(&self, mount: &Mount, hidden_dirs: &[String]) -> Result<HostFolder, Failure> {
        let mut folder = match &self.folder {
            Some(folder) => crate::Mount::new(folder, &mount.path)?,
            None if !mount.source.starts_with('/') => {
                return Err("the mount's source is a volume; name a --folder".into());
            }
            None if !is_daemon_local() => {
                return Err(
                    "the mount's source is on the daemon's machine; name a --folder on this one".into()
                );
            }
            // A guest may have planted a symlink on the way, so none is followed.
            None => crate::Mount::resolved(mount.source.clone().into(), &mount.path)?.hiding_our_own(),
        };
        if is_daemon_local() {
            folder.hidden.extend(hidden_dirs.iter().map(PathBuf::from));
        }
        HostFolder::open(&folder)
    }
}

pub(super) fn diff(client: &Client, out: &Printer, arguments: &DiffArguments) -> Result<(), Failure> {
    if out.json && !arguments.stat {
        return Err("a patch is not JSON; add --stat, or leave out --json".into());
    }
    let Opened { mount, hidden_dirs, mut store, changes, .. } = arguments.selection.open(client)?;
    // Only a large original is read from the host.
    let mut host = arguments.selection.host_folder(&mount, &hidden_dirs).ok();
    let top_name = Path::new(&mount.source).file_name().unwrap_or_default().as_encoded_bytes();
    let mut stdout = BufWriter::new(io::stdout().lock());
    let mut counts = Vec::new();
    for change in &changes {
        let name = if change.path.is_empty() { top_name } else { &change.path };
        for file in patch::of_change(&mut store, host.as_mut(), change, name, arguments.stat)? {
            if arguments.stat {
                counts.push(file.count);
            } else if io::stdout().is_terminal() {
                stdout.write_all(patch::for_terminal(&file.text).as_bytes())?;
            } else {
                stdout.write_all(&file.text)?;
            }
        }
    }
    stdout.flush()?;
    drop(stdout);
    if arguments.stat && (out.json || !counts.is_empty()) {
        out.either(&counts, patch::summary(&counts))?;
    }
    Ok(())
}

#[derive(Serialize)]
struct Applied {
    /// How many files and directories were written or removed.
    changed: usize,
}

pub(super) fn apply(client: &Client, out: &Printer, arguments: &ApplyArguments) -> Result<(), Failure> {
    let selection = &arguments.selection;
    let Opened { id, mount, hidden_dirs, mut store, changes } = selection.open(client)?;
    let mut host = selection.host_folder(&mount, &hidden_dirs)?;
    let steps = plan::plan(&mut store, &mut host, &changes)?;
    write::carry_out(&mut store, &mut host, &steps)?;
    if store.has_left_out_git {
        say("left out the changes in .git; --include-git applies them too");
    }
    // Another folder is not the one that the guest compares with.
    let is_source = |folder: &PathBuf| {
        is_daemon_local() && folder.canonicalize().is_ok_and(|folder| folder == Path::new(&mount.source))
    };
    if selection.folder.as_ref().is_none_or(is_source) {
        let agent = client.agent(&id)?;
        for chunk in plan::in_order_of_writing(&changes).chunks(PATHS_PER_REBASE) {
            let files = chunk.iter().map(|change| change.path.clone()).collect();
            wire::send(&agent, &Request::Rebase { path: mount.path.clone(), files })?;
            receive_reply(&agent).map_err(|error| {
                format!("the changes were applied, but `diff` will still show them: {error}")
            })?;
        }
    }
    if out.json {
        return Ok(output::json_line(&Applied { changed: steps.len() })?);
    }
    for step in &steps {
        output::line(step.change)?;
    }
    Ok(())
}
