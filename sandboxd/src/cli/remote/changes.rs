//! `diff` and `apply`: what a sandbox has changed in a copy-on-write mount.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::client::{Client, is_daemon_local};
use super::exec::reachable_sandbox;
use super::names;
use crate::cli::output::{self, Printer, printable};
use crate::cli::{Failure, say};
use crate::sandbox::changes::patch::quote;
use crate::sandbox::changes::{Changes, HostFolder};
use crate::sandbox::mount::check_path;
use crate::schema::sandboxes::{Mount, Sandbox};
use crate::{FilePatch, MountMode};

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
    changes: Changes,
}

impl Selection {
    fn open(&self, client: &Client) -> Result<Opened, Failure> {
        let id = names::sandbox_id(client, &self.id)?;
        let Sandbox { mounts, hidden_dirs, .. } = reachable_sandbox(client, &id)?;
        let mount = self.choose(mounts)?;
        let changes = Changes::fetch(&|| client.agent(&id), &mount.path, self.include_git, say)?;
        Ok(Opened { id, mount, hidden_dirs, changes })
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
    let Opened { mount, hidden_dirs, mut changes, .. } = arguments.selection.open(client)?;
    let host = arguments.selection.host_folder(&mount, &hidden_dirs).ok();
    let mut stdout = BufWriter::new(io::stdout().lock());
    let mut counts = Vec::new();
    changes.each_patch(host, Path::new(&mount.source), arguments.stat, |file| {
        if arguments.stat {
            counts.push(Count::of(&file));
        } else if io::stdout().is_terminal() {
            stdout.write_all(for_terminal(&file.text).as_bytes())?;
        } else {
            stdout.write_all(&file.text)?;
        }
        Ok(())
    })?;
    stdout.flush()?;
    drop(stdout);
    if arguments.stat && (out.json || !counts.is_empty()) {
        out.either(&counts, summary(&counts))?;
    }
    Ok(())
}

/// One line of `--stat`.
#[derive(Serialize)]
struct Count {
    /// Quoted as git does, if it is not plain ASCII.
    path: String,
    binary: bool,
    insertions: usize,
    deletions: usize,
}

impl Count {
    fn of(file: &FilePatch) -> Self {
        let path = quote(file.path.as_os_str().as_bytes());
        Self { path, binary: file.is_binary, insertions: file.insertions, deletions: file.deletions }
    }
}

/// Escapes the control characters by which a guest could hide a change from its reader.
fn for_terminal(text: &[u8]) -> String {
    let mut shown = String::new();
    for character in String::from_utf8_lossy(text).chars() {
        if character.is_control() && !matches!(character, '\n' | '\t') {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

fn summary(counts: &[Count]) -> String {
    let width = counts.iter().map(|count| count.path.len()).max().unwrap_or(0);
    let mut text = String::new();
    for Count { path, binary, insertions, deletions } in counts {
        let lines = if *binary { "Bin".into() } else { format!("+{insertions} -{deletions}") };
        text += &format!(" {path:width$} | {lines}\n");
    }
    let total = |of: fn(&Count) -> usize, noun: &str| match counts.iter().map(of).sum::<usize>() {
        1 => format!("1 {noun}"),
        sum => format!("{sum} {noun}s"),
    };
    let files = total(|_| 1, "file");
    let insertions = total(|count| count.insertions, "insertion");
    let deletions = total(|count| count.deletions, "deletion");
    format!("{text} {files} changed, {insertions}(+), {deletions}(-)")
}

#[derive(Serialize)]
struct Applied {
    /// How many files and directories were written or removed.
    changed: usize,
}

pub(super) fn apply(client: &Client, out: &Printer, arguments: &ApplyArguments) -> Result<(), Failure> {
    let selection = &arguments.selection;
    let Opened { id, mount, hidden_dirs, mut changes } = selection.open(client)?;
    let mut host = selection.host_folder(&mount, &hidden_dirs)?;
    let written = changes.write_to(&mut host)?;
    if changes.has_left_out_git() {
        say("left out the changes in .git; --include-git applies them too");
    }
    // Another folder is not the one that the guest compares with.
    let is_source = |folder: &PathBuf| {
        is_daemon_local() && folder.canonicalize().is_ok_and(|folder| folder == Path::new(&mount.source))
    };
    if selection.folder.as_ref().is_none_or(is_source) {
        changes.rebase(&|| client.agent(&id))?;
    }
    if out.json {
        return Ok(output::json_line(&Applied { changed: written.len() })?);
    }
    for change in &written {
        output::line(change)?;
    }
    Ok(())
}
