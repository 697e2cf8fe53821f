//! The benchmarks' TAP interfaces, made at their first use.

use std::net::Ipv4Addr;
use std::process::Command;

/// The host's address on the TAP that is up, from a range that is reserved for examples.
pub const HOST: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);

/// `more_commands` are appended to the shell command that adds the interface.
fn make(name: &'static str, more_commands: &str) -> &'static str {
    if !std::path::Path::new("/sys/class/net").join(name).exists() {
        let script = format!("ip tuntap add {name} mode tap user $(id -u){more_commands}");
        let made = Command::new("sh").args(["-ec", &format!("PATH=$PATH:/sbin; {script}")]).status().unwrap();
        assert!(made.success(), "this benchmark needs a TAP; with sudo, run each of: {script}");
    }
    name
}

/// A TAP that is down, for Firecracker's starts. Attaching to a TAP that is up gives the host work that sandboxd's
/// frame socket does not.
pub fn down() -> &'static str {
    make("sandboxd-bench", "")
}

/// A TAP that is up, for measuring throughput.
pub fn up() -> &'static str {
    let configure = format!("; ip address add {HOST}/30 dev sandboxd-link; ip link set sandboxd-link up");
    make("sandboxd-link", &configure)
}
