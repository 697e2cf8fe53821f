//! Keeps a link's [`Saved`] state in a file as the state changes, for a guest that outlives the gateway's process.
//!
//! Each line is JSON. The first is a whole state, and each later line adds to it. Nothing is synced, as the guest
//! would not outlive a crash of the host.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::Saved;
use crate::net::Connections;

/// What a guest is about to learn.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Entry {
    /// This name has the next address.
    Name(String),
    Opened(Connections),
}

pub struct Journal {
    path: PathBuf,
    /// The file's length; `None` while the file lacks something, and so must be written whole.
    length: Option<u64>,
    /// How many entries follow the first line.
    entries: usize,
    max_entries: usize,
}

impl Journal {
    /// The file is first written when there is an entry.
    pub fn new(path: PathBuf, max_entries: usize) -> Self {
        Self { path, length: None, entries: 0, max_entries }
    }

    /// Whether an entry could not be written, and nothing has been written since.
    pub fn is_behind(&self) -> bool {
        self.length.is_none() && self.entries > 0
    }

    /// `whole` returns the state with `entry` already in it.
    pub fn add(&mut self, entry: &Entry, whole: impl FnOnce() -> Saved) -> io::Result<()> {
        self.entries += 1;
        match self.length.take() {
            Some(length) if self.entries <= self.max_entries => self.append(length, entry),
            _ => self.rewrite(&whole()),
        }
    }

    pub fn write_whole(&mut self, saved: &Saved) -> io::Result<()> {
        self.entries += 1;
        self.length = None;
        self.rewrite(saved)
    }

    fn append(&mut self, length: u64, entry: &Entry) -> io::Result<()> {
        let line = to_line(entry)?;
        File::options().write(true).open(&self.path)?.write_all_at(&line, length)?;
        self.length = Some(length + line.len() as u64);
        Ok(())
    }

    fn rewrite(&mut self, saved: &Saved) -> io::Result<()> {
        let line = to_line(saved)?;
        let draft = self.path.with_added_extension("new");
        let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        file.write_all_at(&line, 0)?;
        fs::rename(draft, &self.path)?;
        self.length = Some(line.len() as u64);
        self.entries = 0;
        Ok(())
    }
}

fn to_line(value: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    Ok(line)
}

impl Saved {
    /// Reads what [`Link::keep_journal`](crate::Link::keep_journal) wrote. `None` if the state never changed.
    #[doc(hidden)]
    pub fn from_journal(path: &Path) -> io::Result<Option<Self>> {
        let text = match fs::read_to_string(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            text => text?,
        };
        // The guest never learned of an entry that was cut short.
        let mut lines = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        let mut saved: Self = serde_json::from_str(lines.next().unwrap_or_default())?;
        for line in lines {
            match serde_json::from_str(line)? {
                Entry::Name(name) => _ = saved.names.assign_address(&name, usize::MAX),
                Entry::Opened(connections) => saved.connections.add_newer(connections),
            }
        }
        Ok(Some(saved))
    }
}
