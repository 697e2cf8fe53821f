//! The record of decisions.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::net::IpAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::SystemTime;

use serde::Serialize;

use crate::policy::{Query, Use};
use crate::{Error, lock};

pub(crate) const MAX_FIELD_BYTES: usize = 1024;
const MAX_FILE_BYTES: u64 = 256 << 20;

/// What a decision was about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum AuditKind {
    /// A name was looked up.
    Dns,
    /// A TCP connection.
    Connection,
    /// An HTTP request.
    Request,
    /// A packet that is neither TCP nor DNS.
    Packet,
}

/// One decision. It holds no header, query string or body.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct AuditRecord {
    /// Written as RFC 3339, in UTC.
    #[serde(serialize_with = "serialize_rfc3339")]
    pub time: SystemTime,
    /// The id that the link was attached with.
    pub sandbox: String,
    /// What was decided on.
    pub kind: AuditKind,
    /// Whether the gateway let it through.
    pub allowed: bool,
    /// The name or bare address.
    pub host: String,
    /// The port, except for a lookup.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    /// The address behind the host, once it is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<IpAddr>,
    /// A request's method.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub method: Option<String>,
    /// A request's normalised path.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// The rule that decided or is missing, or what else went wrong.
    pub reason: String,
    /// The names of the secrets that were put in.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<String>,
    /// How many records before this one were left out, as the sandbox made them too fast.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub omitted: Option<u64>,
}

fn serialize_rfc3339<S: serde::Serializer>(time: &SystemTime, out: S) -> Result<S::Ok, S::Error> {
    let time = time::OffsetDateTime::from(*time);
    let (hour, minute, second, milli) = time.to_hms_milli();
    out.collect_str(&format_args!("{}T{hour:02}:{minute:02}:{second:02}.{milli:03}Z", time.date()))
}

impl AuditRecord {
    pub(crate) fn new(sandbox: &str, query: &Query, allowed: bool, reason: &str) -> Self {
        let truncate = |text: &str| text[..text.floor_char_boundary(MAX_FIELD_BYTES)].to_owned();
        let kind = match query.usage {
            Use::Lookup => AuditKind::Dns,
            Use::SomeRequests | Use::Stream => AuditKind::Connection,
            Use::Request { .. } => AuditKind::Request,
        };
        let mut record = Self {
            time: SystemTime::now(),
            sandbox: sandbox.to_owned(),
            kind,
            allowed,
            host: query.host(),
            port: (query.port != 0).then_some(query.port),
            address: query.address,
            method: None,
            path: None,
            reason: truncate(reason),
            secrets: Vec::new(),
            omitted: None,
        };
        if let Use::Request { method, path, .. } = &query.usage {
            record.method = Some(truncate(method));
            record.path = Some(truncate(path.as_str()));
        }
        record
    }
}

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
