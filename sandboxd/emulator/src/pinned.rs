//! One pinned kernel package of Debian's, fetched and unpacked with none of Debian's tools.

use std::fs::{self, File};
use std::path::Path;
use std::{env, io};

use crate::tools::{command, output};

pub(crate) const PACKAGE: &str = "linux-image-6.12.95+deb12-amd64";
/// In the pool of Debian 12's backports. Some servers read a bare `+` as a space.
const PATH: &str =
    "pool/main/l/linux-signed-amd64/linux-image-6.12.95%2Bdeb12-amd64_6.12.95-1~bpo12%2B1_amd64.deb";
/// From that suite's signed index.
const SHA256: &str = "5e524b782be67cb0d6a2e7b51816a2ac519e573ef7324b9a63a4124365653ecc";
/// Debian's archive as it was on one day. An ordinary mirror drops a package once it is superseded.
const ARCHIVE: &str = "https://snapshot.debian.org/archive/debian/20261101T000000Z";
const MIRROR_VARIABLE: &str = "SANDBOXD_DEBIAN_MIRROR";

/// A download fails if it stalls for a minute, or is over 512 MiB.
const CURL_OPTIONS: &str = "--fail --location --silent --show-error --retry 3 --connect-timeout 60 --speed-time 60 --max-filesize 512M";

/// Downloads the package to `staging`, checks it, and unpacks it as `tree`.
pub(crate) fn unpack(staging: &Path, tree: &Path) -> io::Result<()> {
    let package = staging.join("package");
    download(&package).map_err(|error| {
        io::Error::other(format!("{error}; set {MIRROR_VARIABLE} to a mirror of Debian that has {PACKAGE}"))
    })?;
    let data = staging.join("data");
    let archive = fs::read(package)?;
    fs::write(
        &data,
        data_member(&archive).ok_or_else(|| io::Error::other(format!("{PACKAGE} has no files")))?,
    )?;
    fs::create_dir(tree)?;
    output(command("tar").args(["--no-same-owner", "-xf"]).arg(data).arg("-C").arg(tree))?;
    Ok(())
}

fn download(package: &Path) -> io::Result<()> {
    let mirror = env::var(MIRROR_VARIABLE).ok().filter(|mirror| !mirror.trim().is_empty());
    let url = format!("{}/{PATH}", mirror.as_deref().unwrap_or(ARCHIVE).trim().trim_end_matches('/'));
    output(command("curl").args(CURL_OPTIONS.split(' ')).args(["--url", &url, "--output"]).arg(package))?;

    let line = output(command("sha256sum").stdin(File::open(package)?))?;
    let line = String::from_utf8_lossy(&line);
    let actual = line.split(' ').next().unwrap_or_default();
    if actual != SHA256 {
        return Err(io::Error::other(format!(
            "the download has the SHA-256 {actual}, but must have {SHA256}"
        )));
    }
    Ok(())
}

/// The tarball of a package's files. A package is an `ar` archive, in which each member has a header of 60 bytes.
fn data_member(archive: &[u8]) -> Option<&[u8]> {
    let mut rest = archive.strip_prefix(b"!<arch>\n")?;
    loop {
        let (header, after_header) = rest.split_at_checked(60)?;
        let size: usize = str::from_utf8(&header[48..58]).ok()?.trim().parse().ok()?;
        if header.starts_with(b"data.tar") {
            return after_header.get(..size);
        }
        rest = after_header.get(size.next_multiple_of(2)..)?;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_data_is_found_behind_a_member_of_odd_size_and_not_in_a_cut_file() {
        let header = |name: &str, size: usize| format!("{name:48}{size:<10}`\n");
        let archive =
            format!("!<arch>\n{}odd\n{}files", header("control.tar.xz", 3), header("data.tar.xz", 5));
        assert_eq!(data_member(archive.as_bytes()), Some(&b"files"[..]));
        assert_eq!(data_member(&archive.as_bytes()[..archive.len() - 1]), None);
    }
}
