//! Writes planned changes to the host's folder. All that the guest must send arrives before anything is changed.

use std::collections::BTreeMap;
use std::io;

use rustix::fs::FileType;
use shared_folders::protocol::{self, IfExists, NewTime, Reply, Request, Target};
use shared_folders::{Files, Folder, Reader, path};

use super::collect::{PERMISSIONS, Side, Store, is_dir, is_large};
use super::plan::{HostFolder, Step, refusal};
use crate::random;
use crate::sandbox::Failure;

const OWNER_MAY_ALL: u32 = 0o700;

pub(super) fn carry_out(store: &mut Store, host: &mut HostFolder, steps: &[Step<'_>]) -> Result<(), Failure> {
    if steps.is_empty() {
        return Ok(());
    }
    check_room(&mut host.folder, steps)?;
    let staging = format!(".sandboxd-apply-{}", random::id()).into_bytes();
    make_dir(&mut host.folder, &staging).map_err(|error| format!("cannot write in the folder: {error}"))?;
    let mut writer = Writer { host, staging, final_modes: BTreeMap::new() };
    let outcome = writer.stage_all(store, steps).and_then(|()| writer.commit_all(steps));
    let cleaned = writer.clean_up();
    outcome?;
    Ok(cleaned?)
}

fn check_room(folder: &mut Folder, steps: &[Step<'_>]) -> Result<(), Failure> {
    let needed =
        steps.iter().filter_map(|step| step.change.new).fold(0, |sum: u64, new| sum.saturating_add(new.size));
    match folder.call(Request::Space)? {
        Reply::Space(space) if space.free_bytes < needed => Err(format!(
            "nothing was applied, as the {} MiB of changed files do not fit on the disk",
            needed >> 20
        )
        .into()),
        _ => Ok(()),
    }
}

fn make_dir(folder: &mut Folder, path: &[u8]) -> io::Result<()> {
    folder.call(Request::Make { path, mode: FileType::Directory.as_raw_mode() | OWNER_MAY_ALL })?;
    Ok(())
}

fn set_mode(folder: &mut Folder, path: &[u8], mode: u32) -> io::Result<()> {
    folder.call(Request::Change(
        Target::Path(path),
        protocol::Change { mode: Some(mode), ..Default::default() },
    ))?;
    Ok(())
}

struct Writer<'a> {
    host: &'a mut HostFolder,
    /// A directory of the folder's, in which each new file waits under the number of its step.
    staging: Vec<u8>,
    /// The modes that directories get at the end. Until then they can be written in.
    final_modes: BTreeMap<Vec<u8>, u32>,
}

impl Writer<'_> {
    fn staged(&self, number: usize) -> Vec<u8> {
        path::join(&self.staging, number.to_string().as_bytes())
    }

    fn stage_all(&mut self, store: &mut Store, steps: &[Step<'_>]) -> Result<(), Failure> {
        for (number, step) in steps.iter().enumerate() {
            self.stage(store, step, &self.staged(number)).map_err(|error| {
                format!("nothing was applied, as {} cannot be copied: {error}", step.change.name())
            })?;
        }
        // The copying may have taken long.
        let mut conflicts = Vec::new();
        for Step { change, found } in steps {
            let version = |file: Option<protocol::Attributes>| {
                file.map(|file| (!file.is_dir()).then_some((file.id, file.changed)))
            };
            if version(self.host.find(&change.path)?) != version(*found) {
                conflicts.push(*change);
            }
        }
        if conflicts.is_empty() { Ok(()) } else { Err(refusal(&conflicts)) }
    }

    fn stage(&mut self, store: &mut Store, step: &Step<'_>, path: &[u8]) -> io::Result<()> {
        let Some(new) = step.change.new.filter(|new| !new.is_dir()) else { return Ok(()) };
        let from = Side::New.path_in_store(&step.change.path);
        let folder = &mut self.host.folder;
        if new.file_type().is_symlink() {
            folder.call(Request::Symlink { path, target: &store.files.read_link(&from)? })?;
            return Ok(());
        }
        folder.write_new(
            path,
            0o600,
            &mut io::Read::take(Reader::open(&mut *store.files, &from)?, new.size),
        )?;
        if is_large(&new) {
            let change = protocol::Change { modified: Some(NewTime::At(new.modified)), ..Default::default() };
            folder.call(Request::Change(Target::Path(path), change))?;
        }
        // Before the rename, so that a crash leaves the old file or the new one.
        folder.call(Request::Sync(Target::Path(path)))?;
        set_mode(folder, path, new.mode & PERMISSIONS)
    }

    fn commit_all(&mut self, steps: &[Step<'_>]) -> Result<(), Failure> {
        for (number, step) in steps.iter().enumerate() {
            self.commit(step, &self.staged(number)).map_err(|error| {
                format!(
                    "cannot write {}: {error}; once that is mended, `apply` goes on from there",
                    step.change.name()
                )
            })?;
        }
        Ok(())
    }

    fn commit(&mut self, Step { change, found }: &Step<'_>, staged: &[u8]) -> io::Result<()> {
        let path = &self.host.locate(&change.path);
        self.unlock(path::split(path).unwrap_or_default().0)?;
        let folder = &mut self.host.folder;
        if found.is_some() && (change.new.is_none() || is_dir(*found) != is_dir(change.new)) {
            folder.call(Request::Remove { path, is_dir: is_dir(*found) })?;
            self.final_modes.remove(path);
        }
        match change.new {
            None => {}
            Some(new) if new.is_dir() => {
                if !is_dir(*found) {
                    make_dir(folder, path)?;
                }
                self.final_modes.insert(path.clone(), new.mode & PERMISSIONS);
            }
            Some(_) => {
                _ = folder.call(Request::Rename { from: staged, to: path, if_exists: IfExists::Replace })?
            }
        }
        Ok(())
    }

    fn unlock(&mut self, dir: &[u8]) -> io::Result<()> {
        let mode = self.host.folder.stat(dir)?.mode;
        if mode & OWNER_MAY_ALL != OWNER_MAY_ALL {
            set_mode(&mut self.host.folder, dir, mode | OWNER_MAY_ALL)?;
            self.final_modes.entry(dir.into()).or_insert(mode);
        }
        Ok(())
    }

    fn clean_up(&mut self) -> io::Result<()> {
        let folder = &mut self.host.folder;
        for left in folder.list(&self.staging)? {
            folder.call(Request::Remove { path: &path::join(&self.staging, &left.name), is_dir: false })?;
        }
        folder.call(Request::Remove { path: &self.staging, is_dir: true })?;
        self.final_modes.iter().rev().try_for_each(|(dir, &mode)| set_mode(folder, dir, mode))
    }
}
