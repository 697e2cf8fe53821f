//! The programs that the build needs, and their packages.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::source::Origin;

/// Debian's packages for the build, each with a program that shows it is there.
const PACKAGES: [(&str, &str); 12] = [
    ("bc", "bc"),
    ("binutils", "objcopy"),
    ("bison", "bison"),
    ("diffutils", "cmp"),
    ("findutils", "find"),
    ("flex", "flex"),
    ("gawk", "awk"),
    ("gcc", "gcc"),
    ("gzip", "gzip"),
    ("make", "make"),
    ("tar", "tar"),
    ("xz-utils", "xz"),
];

/// The packages that building the kernel needs and this host lacks, by Debian's names.
pub fn missing_packages() -> Vec<&'static str> {
    let lacking = PACKAGES.into_iter().filter(|(_, program)| !has_program(program));
    let mut missing: Vec<_> = lacking.map(|(package, _)| package).collect();
    if !has_libelf() {
        missing.push("libelf-dev");
    }
    if !has_program("curl") && matches!(Origin::of_this_host(), Origin::Url(_)) {
        missing.push("curl");
    }
    missing
}

/// The name that Fedora and Amazon Linux have for a package that the kernel or the emulated host needs.
fn dnf_name(package: &str) -> &str {
    match package {
        "busybox-static" => "busybox",
        "libelf-dev" => "elfutils-libelf-devel",
        "qemu-system-x86" => "qemu-system-x86-core",
        "xz-utils" => "xz",
        same => same,
    }
}

/// The commands that install these packages, which have Debian's names.
pub fn install_commands(packages: &[&str]) -> String {
    let for_dnf: Vec<_> = packages.iter().copied().map(dnf_name).collect();
    format!("`sudo apt-get install {}` or `sudo dnf install {}`", packages.join(" "), for_dnf.join(" "))
}

/// The system's own directories come first, so that a compiler's wrapper on the `PATH` does not change the kernel.
fn search_dirs() -> impl Iterator<Item = PathBuf> {
    let mut dirs = vec![PathBuf::from("/usr/bin"), PathBuf::from("/bin")];
    dirs.extend(env::split_paths(&env::var_os("PATH").unwrap_or_default()));
    dirs.into_iter().filter(|dir| dir.is_absolute())
}

/// The `PATH` of the build's programs.
pub(crate) fn search_path() -> OsString {
    // No directory has a colon, as each came from a split at colons.
    env::join_paths(search_dirs()).unwrap_or_default()
}

pub(crate) fn command(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env("PATH", search_path());
    command
}

fn has_program(name: &str) -> bool {
    search_dirs().any(|dir| dir.join(name).is_file())
}

fn has_libelf() -> bool {
    if Path::new("/usr/include/gelf.h").is_file() {
        return true;
    }
    let mut preprocess = command("gcc");
    preprocess.args(["-E", "-include", "gelf.h", "-x", "c", "/dev/null"]);
    preprocess.stdout(Stdio::null()).stderr(Stdio::null()).status().is_ok_and(|status| status.success())
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_package_is_named_for_apt_and_for_dnf() {
        assert_eq!(
            super::install_commands(&["bison", "busybox-static", "libelf-dev", "xz-utils"]),
            "`sudo apt-get install bison busybox-static libelf-dev xz-utils` or \
             `sudo dnf install bison busybox elfutils-libelf-devel xz`"
        );
    }
}
