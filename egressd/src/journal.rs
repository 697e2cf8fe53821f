//! Keeps a link's [`Saved`] state in a file as the state changes, for a guest that outlives the gateway's process.
//!
//! Each line is JSON. The first is a whole state, and each later line adds to it. Nothing is synced, as the guest
//! would not outlive a crash of the host.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::Saved;
use crate::net::Connections;

/// The file is rewritten once it has doubled, and grown by this much. So rewrites cost no more than the entries did.
const MIN_GROWTH: u64 = 256 << 10;
/// The wait after a rewrite has failed, since the whole state may be megabytes.
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// What a guest is about to learn.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Entry {
    /// This name gets the next address.
    Name(String),
    Opened(Connections),
    /// Replaces all earlier connections.
    Open(Connections),
}

pub struct Journal {
    path: PathBuf,
    /// The length of the file's complete lines; `None` until the file has been written whole.
    length: Option<u64>,
    first_line_length: u64,
    /// How many connections were opened since the file last listed all that are open.
    pub opened: usize,
    last_failure: Option<Instant>,
}

impl Journal {
    /// The file is first written when there is an entry.
    pub fn new(path: PathBuf) -> Self {
        Self { path, length: None, first_line_length: 0, opened: 0, last_failure: None }
    }

    /// `whole` returns the state that `entry` adds to. After a failure the file is as it was.
    pub fn add(&mut self, entry: &Entry, whole: impl FnOnce() -> Saved) -> io::Result<()> {
        let is_due = self.length.is_none_or(|length| length > 2 * self.first_line_length + MIN_GROWTH);
        if is_due && self.last_failure.is_none_or(|time| time.elapsed() > RETRY_DELAY) {
            self.last_failure = self.write_whole(&whole()).err().map(|_| Instant::now());
        }
        let length = self.length.ok_or_else(|| io::Error::other("its journal cannot be written"))?;
        let line = to_line(entry)?;
        File::options().write(true).open(&self.path)?.write_all_at(&line, length)?;
        self.length = Some(length + line.len() as u64);
        Ok(())
    }

    pub fn write_whole(&mut self, saved: &Saved) -> io::Result<()> {
        let line = to_line(saved)?;
        let draft = self.path.with_added_extension("new");
        let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        file.write_all_at(&line, 0)?;
        fs::rename(draft, &self.path)?;
        self.first_line_length = line.len() as u64;
        self.length = Some(self.first_line_length);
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
                Entry::Open(connections) => saved.connections = connections,
            }
        }
        Ok(Some(saved))
    }
}
