//! What a bug report should say about a host. It leaves out the names of the host and of its user.

use std::fmt;

use serde::{Deserialize, Serialize};

const UNKNOWN: &str = "unknown";

#[derive(Serialize, Deserialize)]
pub(super) struct Host {
    cpu: String,
    kernel: String,
    system: String,
    /// Whether sandboxd runs as root.
    root: bool,
}

impl Host {
    pub(super) fn current() -> Self {
        let release = read_setting("/etc/os-release");
        let name = release.lines().find_map(|line| line.strip_prefix("PRETTY_NAME="));
        Self {
            cpu: describe_cpu(&read_setting("/proc/cpuinfo")),
            kernel: rustix::system::uname().release().to_string_lossy().into_owned(),
            system: name.unwrap_or(UNKNOWN).trim_matches('"').into(),
            root: rustix::process::geteuid().is_root(),
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let account = if self.root { "as root" } else { "not as root" };
        writeln!(f, "CPU      {}", self.cpu)?;
        write!(f, "Linux    {}, {}, {account}", self.kernel, self.system)
    }
}

/// Empty if this host has no such file.
pub(super) fn read_setting(path: &str) -> String {
    std::fs::read_to_string(path).unwrap_or_default()
}

/// The first value of `name`, in a file of /proc that has lines of `name: value`.
pub(super) fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    let mut pairs = text.lines().filter_map(|line| line.split_once(':'));
    pairs.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim())
}

fn describe_cpu(cpuinfo: &str) -> String {
    let value = |name| field(cpuinfo, name).unwrap_or(UNKNOWN);
    let count = cpuinfo.lines().filter(|line| line.starts_with("processor")).count();
    let is_virtual = value("flags").split(' ').any(|flag| flag == "hypervisor");
    format!(
        "{count} x {} (family {}, model {}, stepping {}, microcode {}){}",
        value("model name"),
        value("cpu family"),
        value("model"),
        value("stepping"),
        value("microcode"),
        if is_virtual { ", in a VM" } else { "" }
    )
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_cpu_is_named_with_its_model_and_whether_it_is_virtual() {
        let one = "processor\t: 0\ncpu family\t: 6\nmodel\t\t: 143\nmodel name\t: Xeon\nstepping\t: 8\n\
                   flags\t\t: vmx hypervisor\n\n";
        assert_eq!(
            super::describe_cpu(&one.repeat(2)),
            "2 x Xeon (family 6, model 143, stepping 8, microcode unknown), in a VM"
        );
    }
}
