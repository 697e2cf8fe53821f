//! The file that the programs' option `--audit-log` writes.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use crate::{AuditRecord, Error, lock};

const MAX_FILE_BYTES: u64 = 256 << 20;

/// A file of JSON lines. At 256 MiB it is renamed to `PATH.1`, replacing any older file of that name.
#[derive(Debug)]
pub struct AuditLog {
    path: PathBuf,
    file: Mutex<File>,
    max_size: u64,
}

impl AuditLog {
    /// Opens `path` for appending. A new file gets mode 0600.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref().to_owned();
        match append_to(&path) {
            Ok(file) => Ok(Self { path, file: Mutex::new(file), max_size: MAX_FILE_BYTES }),
            Err(source) => Err(Error::File { path, source }),
        }
    }

    /// Appends one line, in one write.
    pub fn write(&self, record: &AuditRecord) -> io::Result<()> {
        let mut line = serde_json::to_vec(record)?;
        line.push(b'\n');
        let mut file = lock(&self.file);
        if file.metadata()?.len() + line.len() as u64 > self.max_size {
            // Another process may have rotated the file already.
            if let Ok(path) = fs::canonicalize(&self.path)
                && fs::metadata(&path)?.len() + line.len() as u64 > self.max_size
            {
                fs::rename(&path, path.with_added_extension("1"))?;
            }
            *file = append_to(&self.path)?;
        }
        file.write_all(&line)
    }
}

fn append_to(path: &Path) -> io::Result<File> {
    OpenOptions::new().append(true).create(true).mode(0o600).open(path)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::{Query, Use};

    #[test]
    fn the_log_keeps_two_bounded_files_of_whole_lines() {
        let dir = tempfile::tempdir().unwrap();
        let log = AuditLog { max_size: 5000, ..AuditLog::open(dir.path().join("audit.log")).unwrap() };
        let query =
            Query { name: Some("a.test".into()), claimed: None, address: None, port: 0, usage: Use::Lookup };
        for _ in 0..20 {
            log.write(&AuditRecord::new("one", &query, false, &"é\n".repeat(9000))).unwrap();
        }
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 2);
        for name in ["audit.log", "audit.log.1"] {
            let text = fs::read_to_string(dir.path().join(name)).unwrap();
            assert!((1..=5000).contains(&text.len()));
            for line in text.lines() {
                assert_eq!(serde_json::from_str::<serde_json::Value>(line).unwrap()["sandbox"], "one");
            }
        }
    }
}
