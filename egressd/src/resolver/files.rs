//! `/etc/hosts` and `/etc/resolv.conf`, parsed at first use and again whenever they change.

use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::{fs, io};

use hickory_resolver::Hosts;
use hickory_resolver::proto::op::Query;
use hickory_resolver::proto::rr::{Name, RecordType};

use super::dns::DnsConfig;
use crate::lock;

pub struct SystemFiles {
    hosts: ParsedFile<Hosts>,
    resolv_conf: ParsedFile<DnsConfig>,
    dns_port: u16,
}

impl Default for SystemFiles {
    fn default() -> Self {
        Self::new(Path::new("/etc"), 53)
    }
}

impl SystemFiles {
    pub fn new(dir: &Path, dns_port: u16) -> Self {
        Self {
            hosts: ParsedFile::new(dir.join("hosts")),
            resolv_conf: ParsedFile::new(dir.join("resolv.conf")),
            dns_port,
        }
    }

    /// Empty if the hosts file does not list `name`.
    pub fn look_up_in_hosts(&self, name: &Name) -> io::Result<Vec<IpAddr>> {
        let hosts = self.hosts.current(|text| {
            let mut hosts = Hosts::default();
            hosts.read_hosts_conf(text.as_bytes())?;
            Ok(hosts)
        })?;
        let mut addresses = Vec::new();
        for record_type in [RecordType::A, RecordType::AAAA] {
            if let Some(lookup) = hosts.lookup_static_host(&Query::query(name.clone(), record_type)) {
                addresses.extend(lookup.answers().iter().filter_map(|record| record.data.ip_addr()));
            }
        }
        Ok(addresses)
    }

    pub fn dns_config(&self) -> io::Result<Arc<DnsConfig>> {
        self.resolv_conf.current(|text| DnsConfig::parse(text, self.dns_port))
    }
}

struct ParsedFile<T> {
    path: PathBuf,
    cached: Mutex<Option<Cached<T>>>,
}

struct Cached<T> {
    /// `None` if the file was missing.
    version: Option<Version>,
    contents: Arc<T>,
}

/// Changes when a file is written or replaced.
#[derive(PartialEq)]
struct Version {
    device: u64,
    inode: u64,
    size: u64,
    changed_seconds: i64,
    changed_nanoseconds: i64,
}

impl<T> ParsedFile<T> {
    fn new(path: PathBuf) -> Self {
        Self { path, cached: Mutex::new(None) }
    }

    /// Costs one `stat` while the file is unchanged. A missing or forbidden file counts as empty.
    fn current(&self, parse: impl FnOnce(&str) -> io::Result<T>) -> io::Result<Arc<T>> {
        let version = fs::metadata(&self.path).ok().map(|metadata| Version {
            device: metadata.dev(),
            inode: metadata.ino(),
            size: metadata.size(),
            changed_seconds: metadata.ctime(),
            changed_nanoseconds: metadata.ctime_nsec(),
        });
        let mut cached = lock(&self.cached);
        if let Some(cached) = &*cached
            && cached.version == version
        {
            return Ok(cached.contents.clone());
        }
        let bytes = match fs::read(&self.path) {
            Ok(bytes) => bytes,
            Err(error) if version.is_none() || is_permanent(&error) => Vec::new(),
            // A passing failure, such as a lack of descriptors, must not be remembered as an empty file.
            Err(error) => {
                return Err(io::Error::other(format!("cannot read {}: {error}", self.path.display())));
            }
        };
        let contents = Arc::new(parse(&String::from_utf8_lossy(&bytes))?);
        *cached = Some(Cached { version, contents: contents.clone() });
        Ok(contents)
    }
}

fn is_permanent(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::PermissionDenied | io::ErrorKind::IsADirectory)
}
