//! The directory through which a daemon finds the workers that an earlier daemon left running.
//!
//! Each worker has a random name, and files that begin with that name.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use snapshot::FileId;

use crate::Error;
use crate::error::Doing;

const SOCKET: &str = "socket";
const RECORD: &str = "json";
const RECORD_DRAFT: &str = "json.new";
const JOURNAL: &str = "network";
const JOURNAL_DRAFT: &str = "network.new";

#[derive(Debug)]
pub(crate) struct WorkersDir {
    path: PathBuf,
    handle: File,
    id: FileId,
}

impl WorkersDir {
    pub(crate) fn open(path: &Path) -> Result<Arc<Self>, Error> {
        DirBuilder::new().recursive(true).mode(0o700).create(path).on("create", path)?;
        // This keeps other users from the workers' sockets and keys, whatever the data directory allows.
        fs::set_permissions(path, fs::Permissions::from_mode(0o700)).on("protect", path)?;
        let handle = File::open(path).on("open", path)?;
        let id = FileId::of(&handle).on("open", path)?;
        Ok(Arc::new(Self { path: path.to_owned(), handle, id }))
    }

    /// The workers that have any file here.
    pub(crate) fn names(&self) -> Result<BTreeSet<String>, Error> {
        let mut names = BTreeSet::new();
        for entry in fs::read_dir(&self.path).on("read", &self.path)? {
            let file_name = entry.on("read", &self.path)?.file_name();
            if let Some((name, _)) = file_name.to_string_lossy().split_once('.') {
                names.insert(name.to_owned());
            }
        }
        Ok(names)
    }

    pub(crate) fn files_of(self: &Arc<Self>, name: &str) -> WorkerFiles {
        WorkerFiles { dir: Arc::clone(self), name: name.into() }
    }

    /// A path to a socket in this directory. The usual path could be over the limit of 107 bytes.
    pub(crate) fn socket_path(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.handle.as_raw_fd()).into()
    }
}

/// The files of one worker.
#[derive(Clone, Debug)]
pub(crate) struct WorkerFiles {
    dir: Arc<WorkersDir>,
    pub name: String,
}

impl WorkerFiles {
    fn path(&self, extension: &str) -> PathBuf {
        self.dir.path.join(format!("{}.{extension}", self.name))
    }

    pub(super) fn socket_path(&self) -> PathBuf {
        self.dir.socket_path(&format!("{}.{SOCKET}", self.name))
    }

    pub(super) fn dir_id(&self) -> FileId {
        self.dir.id
    }

    pub(super) fn journal_path(&self) -> PathBuf {
        self.path(JOURNAL)
    }

    pub(super) fn listen(&self) -> Result<UnixListener, Error> {
        UnixListener::bind(self.socket_path()).on("listen at", &self.path(SOCKET))
    }

    /// `None` if there is no record.
    pub(super) fn read_record(&self) -> Result<Option<Vec<u8>>, Error> {
        let path = self.path(RECORD);
        match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            read => read.map(Some).on("read", &path),
        }
    }

    /// Nothing is synced, as no worker outlives a crash of the host.
    pub(super) fn write_record(&self, bytes: &[u8]) -> Result<(), Error> {
        let draft = self.path(RECORD_DRAFT);
        fs::write(&draft, bytes).and_then(|()| fs::rename(&draft, self.path(RECORD))).on("write", &draft)
    }

    /// Call it once the worker has ended. What it fails to remove goes at the daemon's next start.
    pub(crate) fn remove(&self) {
        for extension in [SOCKET, RECORD, RECORD_DRAFT, JOURNAL, JOURNAL_DRAFT] {
            let _ = fs::remove_file(self.path(extension));
        }
    }
}
