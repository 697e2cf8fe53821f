//! Builds a built-in template's disk from the host's own package sources.

use std::collections::{BTreeSet, VecDeque};
use std::io::{self, BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use super::Builtin;
use crate::error::Doing;
use crate::{Cache, Error};

pub(super) const SCRIPT: &str = include_str!("debian.sh");
/// For a host that is neither Debian nor able to run a sandbox, with mmdebstrap's own mirror.
const FALLBACK_SUITE: &str = "stable";
const QUOTED_LINES: usize = 20;

const TOOLS: [(&str, &str); 5] = [
    ("debian-archive-keyring", "/usr/share/doc/debian-archive-keyring"),
    ("e2fsprogs", "/sbin/mke2fs"),
    ("fakeroot", "/usr/bin/fakeroot"),
    ("mmdebstrap", "/usr/bin/mmdebstrap"),
    ("fakechroot", "/usr/bin/fakechroot"),
];

pub(super) fn missing_packages(builtin: &Builtin) -> Vec<&'static str> {
    let pip = (!builtin.wheels.is_empty()).then_some(("python3-pip", "/usr/bin/pip3"));
    TOOLS
        .into_iter()
        .chain(pip)
        .filter(|(_, file)| !Path::new(file).exists())
        .map(|(package, _)| package)
        .collect()
}

pub(super) fn build(builtin: &Builtin, cache: &Cache, work: &Path) -> Result<(), Error> {
    let missing = missing_packages(builtin);
    if !missing.is_empty() {
        return Err(Error::MissingPackages(missing));
    }
    let format = "$(ORIGIN)|$(CODENAME)|$(REPO_URI)";
    let index =
        Command::new("apt-get").args(["indextargets", "--format", format, "Created-By: Packages"]).output();
    let (suite, sources) =
        debian_sources(&String::from_utf8_lossy(&index.map(|index| index.stdout).unwrap_or_default()));

    let (output, writer) = io::pipe().doing("make a pipe")?;
    let mut child = Command::new("sh")
        .args(["-c", SCRIPT, "debian.sh", &suite])
        .args(sources)
        .envs(builtin.variables())
        .current_dir(work)
        .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
        .stdin(Stdio::null())
        .stdout(writer.try_clone().doing("make a pipe")?)
        .stderr(writer)
        .spawn()
        .doing("run sh")?;
    let mut last = VecDeque::new();
    for line in BufReader::new(output).split(b'\n').map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line).into_owned();
        if let Some(step) = line.strip_prefix("I: ").filter(|step| !step.contains('/')) {
            cache.report(&format!("building the template {}: {}", builtin.name, step.trim_end_matches('.')));
        }
        last.push_back(line);
        last.drain(..last.len().saturating_sub(QUOTED_LINES));
    }
    if child.wait().doing("wait for sh")?.success() {
        return Ok(());
    }
    Err(Error::Build(format!("{}'s script ended with:\n{}", builtin.name, Vec::from(last).join("\n"))))
}

/// The host's release of Debian and its sources, with updates but without backports or third parties.
fn debian_sources(index: &str) -> (String, BTreeSet<String>) {
    let listed = index.lines().filter_map(|line| line.strip_prefix("Debian|")?.split_once('|'));
    let suite = listed.clone().map(|(codename, _)| codename).find(|codename| !codename.contains('-'));
    let of_suite = listed.filter(|(codename, _)| {
        let pocket = suite.and_then(|suite| codename.strip_prefix(suite));
        matches!(pocket, Some("" | "-updates" | "-security"))
    });
    let sources = of_suite.map(|(codename, uri)| format!("deb {uri} {codename} main")).collect();
    (suite.unwrap_or(FALLBACK_SUITE).to_owned(), sources)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_hosts_own_release_is_used() {
        let index = "Debian Backports|bookworm-backports|http://example.com/debian/\n\
                     Debian|bookworm-security|http://example.com/security/\n\
                     Debian|bookworm|http://example.com/debian/\n\
                     Debian|bookworm|http://example.com/debian/\n\
                     Other|bookworm|http://example.com/other/\n";
        let (suite, sources) = debian_sources(index);
        assert_eq!(suite, "bookworm");
        let expected = [
            "deb http://example.com/debian/ bookworm main",
            "deb http://example.com/security/ bookworm-security main",
        ];
        assert_eq!(Vec::from_iter(sources), expected);
        assert_eq!(
            debian_sources("Ubuntu|noble|http://example.com/\n"),
            (FALLBACK_SUITE.into(), BTreeSet::new())
        );
    }
}
