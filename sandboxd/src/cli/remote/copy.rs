//! `cp`: files and folders, with their permissions. Links within a folder are left out, with a warning.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Component, Path};

use guest_kernel::files::{Entry, FileOp};
use guest_kernel::wire::{self, Fault, Kind, Reply, Request};

use super::client::{Client, escape};
use crate::cli::{Failure, Progress, say};
use crate::error::Doing;
use crate::{random, text};

const REGULAR: u32 = 0o100_000;
const TYPE_BITS: u32 = 0o170_000;

pub(super) struct Remote<'a> {
    pub client: &'a Client,
    pub id: &'a str,
    pub user: Option<String>,
}

fn in_sandbox(text: &str) -> Option<(&str, &str)> {
    text.split_once(':').filter(|(id, _)| random::is_id(id))
}

/// As with `cp -r`, a destination that is a folder gets the source inside it.
pub(super) fn copy(
    client: &Client,
    source: &str,
    destination: &str,
    user: Option<String>,
) -> Result<(), Failure> {
    let remote = |id| {
        let info = client.call(&format!("GET /sandboxes/{}", escape(id)), None)?;
        Ok::<_, Failure>(Remote {
            client,
            id,
            user: user.or_else(|| info["user"].as_str().map(String::from)),
        })
    };
    let within = |dir: &str, is_dir: bool, source: &str| {
        let name = Path::new(source)
            .file_name()
            .filter(|_| (is_dir || dir.ends_with('/')) && !source.ends_with("/."));
        name.map_or_else(|| dir.into(), |name| Path::new(dir).join(name))
    };
    let _progress = Progress::spinning("copying");
    match (in_sandbox(source), in_sandbox(destination)) {
        (None, Some((id, path))) => {
            let remote = remote(id)?;
            remote.upload(
                source.as_ref(),
                &within(path, remote.stat(path).is_ok_and(|entry| entry.is_dir()), source),
            )
        }
        (Some((id, path)), None) => {
            remote(id)?.download(path, &within(destination, Path::new(destination).is_dir(), path))
        }
        _ => Err("write exactly one of the two as ID:PATH".into()),
    }
}

fn reply(agent: &UnixStream) -> Result<Reply, Failure> {
    checked(wire::receive(agent).doing("hear from the sandbox")?)
}

fn checked(reply: Reply) -> Result<Reply, Failure> {
    match reply {
        // A folder that is there already is what was wanted.
        Reply::Refused { fault: Fault::Exists, .. } => Ok(Reply::Done),
        Reply::Refused { .. } | Reply::Failed(_) => Err(guest_kernel::Error::from(reply).into()),
        _ => Ok(reply),
    }
}

impl Remote<'_> {
    pub(super) fn ask(&self, path: &str, op: FileOp) -> Result<(UnixStream, Reply), Failure> {
        let agent = self.client.agent(self.id)?;
        wire::send(&agent, &Request::File { user: self.user.clone(), path: path.into(), op })?;
        reply(&agent).map(|reply| (agent, reply))
    }

    fn stat(&self, path: &str) -> Result<Entry, Failure> {
        match self.ask(path, FileOp::Stat)?.1 {
            Reply::Entries(mut entries) if entries.len() == 1 => Ok(entries.remove(0)),
            _ => Err("the sandbox's agent answered out of turn".into()),
        }
    }

    fn upload(&self, from: &Path, to: &Path) -> Result<(), Failure> {
        let target = to.to_str().ok_or_else(|| format!("the name of {} is not UTF-8", from.display()))?;
        let found = fs::metadata(from).on("read", from)?;
        if found.is_dir() {
            self.ask(target, FileOp::MakeDir)?;
            for entry in fs::read_dir(from).on("read", from)? {
                let entry = entry?;
                if entry.file_type()?.is_dir() || entry.file_type()?.is_file() {
                    self.upload(&entry.path(), &to.join(entry.file_name()))?;
                } else {
                    say(&format!("left out {}, which is no file or folder", entry.path().display()));
                }
            }
            return Ok(());
        }
        self.write(target, Some(found.permissions().mode() & 0o777), File::open(from).on("read", from)?)
    }

    pub(super) fn write(&self, path: &str, mode: Option<u32>, bytes: impl Read) -> Result<(), Failure> {
        let (agent, _) = self.ask(path, FileOp::Write { mode, metadata: Vec::new() })?;
        match wire::send_input(&agent, bytes) {
            // An agent that stops taking data says why.
            Err(error) if !wire::is_hang_up(&error) => Err(format!("cannot copy to {path}: {error}").into()),
            _ => reply(&agent).map(drop),
        }
    }

    fn download(&self, from: &str, to: &Path) -> Result<(), Failure> {
        let top = self.stat(from)?;
        if !top.is_dir() {
            return self.fetch(from, top.mode, to);
        }
        fs::create_dir_all(to).on("create", to)?;
        let (agent, mut next) = self.ask(&top.path, FileOp::List { depth: u32::MAX })?;
        while let Reply::Entries(entries) = next {
            for entry in entries {
                let shown = text::last_lines(&entry.path, 1);
                let target = to.join(
                    below(&top.path, &entry.path)
                        .ok_or_else(|| format!("the guest named {shown}, which is outside the folder"))?,
                );
                if entry.link_target.is_some() || !entry.is_dir() && entry.mode & TYPE_BITS != REGULAR {
                    say(&format!("left out {shown}, which is no file or folder"));
                } else if target.ancestors().take_while(|part| *part != to).any(Path::is_symlink) {
                    return Err(
                        format!("will not write through a link on the way to {}", target.display()).into()
                    );
                } else if entry.is_dir() {
                    fs::create_dir_all(&target).on("create", &target)?;
                } else {
                    self.fetch(&entry.path, entry.mode, &target)?;
                }
            }
            next = reply(&agent)?;
        }
        Ok(())
    }

    fn fetch(&self, from: &str, mode: u32, to: &Path) -> Result<(), Failure> {
        let (agent, _) = self.ask(from, FileOp::Read { offset: 0 })?;
        let mut file = File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(mode & 0o777)
            .open(to)
            .on("write", to)?;
        loop {
            match wire::read_frame(&agent).doing("hear from the sandbox")? {
                (Kind::Message, message) => return checked(wire::decode(&message)?).map(drop),
                (_, bytes) => file.write_all(&bytes).on("write", to)?,
            }
        }
    }
}

/// The guest is not trusted to name only what lies in the folder.
fn below<'a>(top: &str, path: &'a str) -> Option<&'a Path> {
    Path::new(path)
        .strip_prefix(top)
        .ok()
        .filter(|rest| rest.components().all(|part| matches!(part, Component::Normal(_))))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_guest_cannot_name_a_path_outside_the_folder() {
        assert_eq!(super::below("/a", "/a/b/c"), Some("b/c".as_ref()));
        assert_eq!(["/a/../b", "/ab", "/etc/passwd", "a/b"].map(|path| super::below("/a", path)), [None; 4]);
    }
}
