//! Builds a built-in template's disk from the host's own package sources.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use super::{Builtin, script};
use crate::{Cache, Error};

pub(super) const SCRIPT: &str = include_str!("debian.sh");
/// The release to build on a host that is not Debian and cannot run a sandbox. mmdebstrap then picks the mirror.
const FALLBACK_SUITE: &str = "stable";
/// An option for mmdebstrap. The templates have no manuals, but Java's packages fail unless they can put symlinks here.
const MAKE_MANUALS_DIR: &str = r#"--setup-hook=mkdir -p "$1/usr/share/man/man1""#;

/// A Debian package that the build needs.
struct Tool {
    package: &'static str,
    /// A path that exists if the package is installed.
    path: &'static str,
}

const TOOLS: [Tool; 5] = [
    Tool { package: "debian-archive-keyring", path: "/usr/share/doc/debian-archive-keyring" },
    Tool { package: "e2fsprogs", path: "/sbin/mke2fs" },
    Tool { package: "fakeroot", path: "/usr/bin/fakeroot" },
    Tool { package: "mmdebstrap", path: "/usr/bin/mmdebstrap" },
    Tool { package: "fakechroot", path: "/usr/bin/fakechroot" },
];
const PIP: Tool = Tool { package: "python3-pip", path: "/usr/bin/pip3" };

pub(super) fn missing_packages(builtin: &Builtin) -> Vec<&'static str> {
    let mut needed = Vec::from(TOOLS);
    if !builtin.wheels.is_empty() {
        needed.push(PIP);
    }
    needed.iter().filter(|tool| !Path::new(tool.path).exists()).map(|tool| tool.package).collect()
}

pub(super) fn build(builtin: &Builtin, cache: &Cache, work: &Path) -> Result<(), Error> {
    let release = Release::from_index(&apt_index());
    let mut command = Command::new("sh");
    command.args(["-c", SCRIPT, "debian.sh", &release.suite]).args(release.sources).arg(MAKE_MANUALS_DIR);
    command.envs(builtin.variables()).env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").current_dir(work);
    script::run(builtin, command, |line| {
        if let Some(step) = line.strip_prefix("I: ").filter(|step| !step.contains('/')) {
            cache.report(&format!("building the template {}: {}", builtin.name, step.trim_end_matches('.')));
        }
    })
}

/// The host's package sources, as lines of `ORIGIN|CODENAME|URI`. Empty on a host without apt.
fn apt_index() -> String {
    let format = "$(ORIGIN)|$(CODENAME)|$(REPO_URI)";
    match Command::new("apt-get").args(["indextargets", "--format", format, "Created-By: Packages"]).output()
    {
        Ok(output) => String::from_utf8_lossy(&output.stdout).into_owned(),
        Err(_) => String::new(),
    }
}

/// The host's release of Debian.
struct Release {
    suite: String,
    /// Lines for sources.list, with updates but without backports or third parties.
    sources: BTreeSet<String>,
}

impl Release {
    fn from_index(index: &str) -> Self {
        let listed = index.lines().filter_map(|line| line.strip_prefix("Debian|")?.split_once('|'));
        let mut sources = BTreeSet::new();
        let Some((suite, _)) = listed.clone().find(|(codename, _)| !codename.contains('-')) else {
            return Self { suite: FALLBACK_SUITE.into(), sources };
        };
        for (codename, uri) in listed {
            if matches!(codename.strip_prefix(suite), Some("" | "-updates" | "-security")) {
                sources.insert(format!("deb {uri} {codename} main"));
            }
        }
        Self { suite: suite.into(), sources }
    }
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
        let release = Release::from_index(index);
        assert_eq!(release.suite, "bookworm");
        let expected = [
            "deb http://example.com/debian/ bookworm main",
            "deb http://example.com/security/ bookworm-security main",
        ];
        assert_eq!(Vec::from_iter(release.sources), expected);

        let fallback = Release::from_index("Ubuntu|noble|http://example.com/\n");
        assert_eq!(fallback.suite, FALLBACK_SUITE);
        assert!(fallback.sources.is_empty());
    }
}
