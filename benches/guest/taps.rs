//! The benchmarks' TAP interfaces, made at their first use.

use std::net::Ipv4Addr;
use std::process::Command;

/// From a range that is reserved for examples.
pub const HOST: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);

fn make(name: &'static str, then: &str) -> &'static str {
    if !std::path::Path::new("/sys/class/net").join(name).exists() {
        let script = format!("ip tuntap add {name} mode tap user $(id -u){then}");
        let made = Command::new("sh").args(["-ec", &format!("PATH=$PATH:/sbin; {script}")]).status().unwrap();
        assert!(made.success(), "this benchmark needs a TAP; with sudo, run each of: {script}");
    }
    name
}

/// For Firecracker's starts. Attaching to one that is up gives the host work that our frame socket does not.
pub fn down() -> &'static str {
    make("sandboxd-bench", "")
}

pub fn up() -> &'static str {
    make(
        "sandboxd-link",
        &format!("; ip address add {HOST}/30 dev sandboxd-link; ip link set sandboxd-link up"),
    )
}
