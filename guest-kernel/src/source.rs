//! Finds the kernel's source: a tarball that the user names, or the distribution's package.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::build::{BuildError, Log, file_error};

const PACKAGE: &str = "linux-source-6.12";
const PACKAGED_TARBALL: &str = "usr/src/linux-source-6.12.tar.xz";
pub(crate) const TARBALL_VARIABLE: &str = "SANDBOXD_KERNEL_SOURCE";
pub(crate) const CHECKSUM_VARIABLE: &str = "SANDBOXD_KERNEL_SHA256";

/// The checksum of the user's own tarball, if they name one.
pub(crate) fn pinned_checksum() -> Option<String> {
    std::env::var_os(TARBALL_VARIABLE)?;
    Some(std::env::var(CHECKSUM_VARIABLE).unwrap_or_default().trim().to_ascii_lowercase())
}

pub(crate) struct Source {
    pub tarball: PathBuf,
    pub sha256: String,
}

/// Finds the tarball and checks it. A download goes to `work`, and needs no root.
pub(crate) fn obtain(work: &Path, log: &Log, progress: &dyn Fn(&str)) -> Result<Source, BuildError> {
    let installed = Path::new("/").join(PACKAGED_TARBALL);
    let tarball = match std::env::var_os(TARBALL_VARIABLE) {
        Some(path) => path.into(),
        None if installed.exists() => installed,
        None => {
            progress("downloading the source");
            download(work, log).map_err(|error| BuildError::NoSource(Box::new(error)))?
        }
    };
    let actual = sha256(&tarball)?;
    match pinned_checksum() {
        Some(expected) if expected != actual => Err(BuildError::Checksum { tarball, expected, actual }),
        _ => Ok(Source { tarball, sha256: actual }),
    }
}

fn sha256(path: &Path) -> Result<String, BuildError> {
    let file = File::open(path).map_err(file_error(path))?;
    let output = Command::new("sha256sum").stdin(file).output().map_err(file_error("sha256sum".as_ref()))?;
    let line = String::from_utf8_lossy(&output.stdout);
    Ok(line.split(' ').next().unwrap_or_default().to_owned())
}

/// apt checks the package against the signed index of the system's own sources.
fn download(work: &Path, log: &Log) -> Result<PathBuf, BuildError> {
    let dir = work.join("package");
    fs::create_dir(&dir).map_err(file_error(&dir))?;
    log.run(Command::new("apt-get").args(["download", PACKAGE]).current_dir(&dir))?;
    let packages: Vec<_> =
        fs::read_dir(&dir).map_err(file_error(&dir))?.flatten().map(|entry| entry.path()).collect();
    log.run(Command::new("dpkg-deb").arg("-x").args(packages).arg(&dir))?;
    Ok(dir.join(PACKAGED_TARBALL))
}
