//! Finds the kernel's source: a tarball that the user names, the distribution's package, or else a pinned release.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::build::{BuildError, Log, file_error};
use crate::packages;

const PACKAGE: &str = "linux-source-6.12";
const PACKAGED_TARBALL: &str = "/usr/src/linux-source-6.12.tar.xz";

/// docs/guest.md says where the checksum is from.
const UPSTREAM_TARBALL: &str = "v6.x/linux-6.12.117.tar.xz";
const UPSTREAM_SHA256: &str = "74e99aa5e60e242e0a165fed8cb2ea0d054bf7a401f01861d403d75733456613";
const UPSTREAM_MIRROR: &str = "https://cdn.kernel.org/pub/linux/kernel";

pub(crate) const TARBALL_VARIABLE: &str = "SANDBOXD_KERNEL_SOURCE";
pub(crate) const CHECKSUM_VARIABLE: &str = "SANDBOXD_KERNEL_SHA256";
pub(crate) const MIRROR_VARIABLE: &str = "SANDBOXD_KERNEL_MIRROR";

/// A download fails if it stalls for a minute, or is over 512 MiB.
const CURL_OPTIONS: &str = "--fail --location --silent --show-error --retry 3 --connect-timeout 60 --speed-time 60 --max-filesize 512M";

/// The checksum of the user's own tarball, if they name one.
pub(crate) fn pinned_checksum() -> Option<String> {
    env::var_os(TARBALL_VARIABLE)?;
    Some(env::var(CHECKSUM_VARIABLE).unwrap_or_default().trim().to_ascii_lowercase())
}

pub(crate) fn checksum_advice() -> String {
    match pinned_checksum() {
        Some(_) => format!("check {CHECKSUM_VARIABLE}"),
        None => format!("try again, or set {MIRROR_VARIABLE} to another mirror"),
    }
}

/// Where the source comes from.
pub(crate) enum Origin {
    File(PathBuf),
    Apt,
    Url(String),
}

impl Origin {
    pub(crate) fn of_this_host() -> Self {
        if let Some(named) = env::var_os(TARBALL_VARIABLE) {
            return match named.to_str() {
                Some(url) if url.starts_with("http://") || url.starts_with("https://") => {
                    Self::Url(url.into())
                }
                _ => Self::File(named.into()),
            };
        }
        if Path::new(PACKAGED_TARBALL).exists() {
            return Self::File(PACKAGED_TARBALL.into());
        }
        if apt_has_package() {
            return Self::Apt;
        }
        let mirror = env::var(MIRROR_VARIABLE).ok().filter(|mirror| !mirror.trim().is_empty());
        let mirror = mirror.as_deref().unwrap_or(UPSTREAM_MIRROR).trim().trim_end_matches('/');
        Self::Url(format!("{mirror}/{UPSTREAM_TARBALL}"))
    }

    /// `None` for the system's package, which apt checks against the signed index of the system's own sources.
    fn checksum(&self) -> Option<String> {
        pinned_checksum().or_else(|| matches!(self, Self::Url(_)).then(|| UPSTREAM_SHA256.into()))
    }

    fn name(&self) -> PathBuf {
        match self {
            Self::File(path) => path.clone(),
            Self::Apt => PACKAGE.into(),
            Self::Url(url) => without_login(url).into(),
        }
    }
}

/// The file, the package or the URL that a build would take the source from.
pub fn source_name() -> String {
    Origin::of_this_host().name().display().to_string()
}

/// The name goes into messages and bug reports.
fn without_login(url: &str) -> String {
    let Some((scheme, rest)) = url.split_once("://") else { return url.into() };
    let authority = rest.split('/').next().unwrap_or_default();
    format!("{scheme}://{}", &rest[authority.rfind('@').map_or(0, |at| at + 1)..])
}

fn apt_has_package() -> bool {
    let Ok(shown) = Command::new("apt-cache").args(["show", PACKAGE]).output() else { return false };
    // apt-cache takes a name that it does not know for a pattern, and may then show other packages.
    String::from_utf8_lossy(&shown.stdout).lines().any(|line| line.strip_prefix("Package: ") == Some(PACKAGE))
}

pub(crate) struct Source {
    pub tarball: PathBuf,
    pub sha256: String,
}

/// Finds the tarball and checks it. A download goes to `work`, and needs no root.
pub(crate) fn obtain(work: &Path, log: &Log, progress: &dyn Fn(&str)) -> Result<Source, BuildError> {
    let origin = Origin::of_this_host();
    if !matches!(origin, Origin::File(_)) {
        progress(&format!("downloading {}", origin.name().display()));
    }
    let fetched = match &origin {
        Origin::File(path) => Ok(path.clone()),
        Origin::Apt => download_package(work, log),
        Origin::Url(url) => download(url, work, log),
    };
    let tarball = fetched.map_err(|error| BuildError::NoSource(Box::new(error)))?;
    let actual = sha256(&tarball)?;
    match origin.checksum() {
        Some(expected) if expected != actual => {
            Err(BuildError::Checksum { tarball: origin.name(), expected, actual })
        }
        _ => Ok(Source { tarball, sha256: actual }),
    }
}

fn sha256(path: &Path) -> Result<String, BuildError> {
    let file = File::open(path).map_err(file_error(path))?;
    let output =
        packages::command("sha256sum").stdin(file).output().map_err(file_error("sha256sum".as_ref()))?;
    let line = String::from_utf8_lossy(&output.stdout);
    Ok(line.split(' ').next().unwrap_or_default().to_owned())
}

fn download(url: &str, work: &Path, log: &Log) -> Result<PathBuf, BuildError> {
    let tarball = work.join("downloaded");
    let mut curl = packages::command("curl");
    log.run(curl.args(CURL_OPTIONS.split(' ')).args(["--url", url, "--output"]).arg(&tarball))?;
    Ok(tarball)
}

fn download_package(work: &Path, log: &Log) -> Result<PathBuf, BuildError> {
    let dir = work.join("package");
    fs::create_dir(&dir).map_err(file_error(&dir))?;
    log.run(Command::new("apt-get").args(["download", PACKAGE]).current_dir(&dir))?;
    let packages: Vec<_> =
        fs::read_dir(&dir).map_err(file_error(&dir))?.flatten().map(|entry| entry.path()).collect();
    log.run(Command::new("dpkg-deb").arg("-x").args(packages).arg(&dir))?;
    Ok(dir.join(PACKAGED_TARBALL.trim_start_matches('/')))
}

#[cfg(test)]
mod tests {
    use super::without_login;

    #[test]
    fn a_mirrors_login_is_left_out_of_its_name() {
        assert_eq!(without_login("https://me:p@ss@example.com/a@b"), "https://example.com/a@b");
        assert_eq!(without_login("https://example.com/a@b"), "https://example.com/a@b");
    }
}
