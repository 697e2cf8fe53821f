//! What a sandbox has changed in a copy-on-write mount. The guest reports that, and is hostile.

#[cfg(feature = "cli")]
mod bounded;
mod collect;
mod options;
pub(crate) mod patch;
mod plan;
#[cfg(test)]
mod tests;
mod write;

use std::path::Path;

use guest_kernel::wire::{self, Request};
use shared_folders::Remote;

use self::collect::{Change, Store};
pub use self::options::{Applied, ChangeOptions};
pub use self::patch::FilePatch;
pub(crate) use self::plan::HostFolder;
use super::{Connect, Failure, Sandbox, receive_reply};
use crate::Error;

/// So many paths fit in one message to the agent.
const PATHS_PER_REBASE: usize = 512;

impl Sandbox {
    /// What the sandbox has changed in its [copy-on-write](crate::MountMode::CopyOnWrite) mount at `path`, as
    /// `sandboxd diff` gives it. The patches may come to 256 MiB.
    pub fn diff(&self, path: &str, options: &ChangeOptions) -> Result<Vec<FilePatch>, Error> {
        let mount = self.copy_on_write_mount(path)?;
        self.exchange(|connect| options.diff(connect, &mount))
    }

    /// Writes the changes in the copy-on-write mount at `path` to the host's folder, as `sandboxd apply` does.
    /// [`diff`](Self::diff) then starts afresh.
    ///
    /// No symlink is followed. If the host has changed any of the same files, nothing is written, and
    /// [`Error::Conflict`] names them.
    pub fn apply(&self, path: &str, options: &ChangeOptions) -> Result<Applied, Error> {
        let mount = self.copy_on_write_mount(path)?;
        self.exchange(|connect| options.apply(connect, &mount))
    }
}

/// One mount's changes.
pub(crate) struct Changes {
    /// The mount's path in the guest.
    path: String,
    store: Store,
    changes: Vec<Change>,
}

impl Changes {
    /// `warn` gets a message for each file of a kind that is left out.
    pub(crate) fn fetch(
        connect: Connect<'_>,
        path: &str,
        include_git: bool,
        warn: fn(&str),
    ) -> Result<Self, Failure> {
        let agent = connect()?;
        wire::send(&agent, &Request::Changes { path: path.into() })?;
        receive_reply(&agent)?;
        let mut store = Store::new(Remote::new(agent), warn);
        let changes = store.collect(include_git)?;
        Ok(Self { path: path.into(), store, changes })
    }

    /// The size of all changed files, as they now are.
    fn new_bytes(&self) -> u64 {
        self.changes.iter().filter_map(|change| change.new).fold(0, |sum, new| sum.saturating_add(new.size))
    }

    pub(crate) fn has_left_out_git(&self) -> bool {
        self.store.has_left_out_git
    }

    /// Only a large original is read from `host`. `source` names a file that is mounted by itself. With
    /// `is_counted_only`, a patch's text may be missing.
    pub(crate) fn each_patch(
        &mut self,
        mut host: Option<HostFolder>,
        source: &Path,
        is_counted_only: bool,
        mut visit: impl FnMut(FilePatch) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let top_name = source.file_name().unwrap_or_default().as_encoded_bytes();
        for change in &self.changes {
            let name = if change.path.is_empty() { top_name } else { &change.path };
            for file in patch::of_change(&mut self.store, host.as_mut(), change, name, is_counted_only)? {
                visit(file)?;
            }
        }
        Ok(())
    }

    /// Returns the changes that the host did not have yet.
    pub(crate) fn write_to(&mut self, host: &mut HostFolder) -> Result<Vec<Change>, Failure> {
        let steps = plan::plan(&mut self.store, host, &self.changes)?;
        write::carry_out(&mut self.store, host, &steps)?;
        Ok(steps.iter().map(|step| step.change.clone()).collect())
    }

    /// Tells the guest that the mount's source now has the changes.
    pub(crate) fn rebase(&self, connect: Connect<'_>) -> Result<(), Failure> {
        let agent = connect()?;
        for chunk in plan::in_order_of_writing(&self.changes).chunks(PATHS_PER_REBASE) {
            let files = chunk.iter().map(|change| change.path.clone()).collect();
            wire::send(&agent, &Request::Rebase { path: self.path.clone(), files })?;
            receive_reply(&agent).map_err(|error| {
                format!("the changes were applied, but `diff` will still show them: {error}")
            })?;
        }
        Ok(())
    }
}
