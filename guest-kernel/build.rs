//! Builds the agent as a static program and packs it into the initramfs that this crate embeds.

use std::error::Error;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

const TARGET: &str = "x86_64-unknown-linux-gnu";

const DIRECTORY: usize = 0o040_755;
const EXECUTABLE: usize = 0o100_755;
const CHARACTER_DEVICE: usize = 0o020_666;

struct DeviceNumber {
    major: usize,
    minor: usize,
}

const NO_DEVICE: DeviceNumber = DeviceNumber { major: 0, minor: 0 };
const NULL_DEVICE: DeviceNumber = DeviceNumber { major: 1, minor: 3 };

fn main() -> Result<(), Box<dyn Error>> {
    for path in ["agent", "folders/src", "protocol", "../Cargo.toml"] {
        println!("cargo::rerun-if-changed={path}");
    }
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let mut cargo = Command::new(env::var("CARGO")?);
    cargo.args([
        "build",
        "--locked",
        "--profile=agent",
        "--target",
        TARGET,
        "--manifest-path=agent/Cargo.toml",
    ]);
    cargo.arg("--target-dir").arg(out.join("target"));
    // The outer build's flags are for the host: `target-cpu=native` would not suit a guest that moves.
    cargo.env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static\x1f-Crelocation-model=static");
    // Clippy looks at the agent as a member of the workspace.
    cargo.env_remove("RUSTC_WORKSPACE_WRAPPER");
    if !cargo.status()?.success() {
        let needs = "glibc's static libraries: libc6-dev for apt, or glibc-static for dnf";
        return Err(format!("cannot build the guest's agent; it needs {needs}").into());
    }
    let agent = fs::read(out.join("target").join(TARGET).join("agent/guest-agent"))?;

    let mut archive = Vec::new();
    append(&mut archive, "dev", DIRECTORY, NO_DEVICE, &[]);
    // Rust's runtime opens /dev/null for any standard stream that is closed, as all are without a console.
    append(&mut archive, "dev/null", CHARACTER_DEVICE, NULL_DEVICE, &[]);
    append(&mut archive, "root", DIRECTORY, NO_DEVICE, &[]);
    append(&mut archive, "init", EXECUTABLE, NO_DEVICE, &agent);
    append(&mut archive, "TRAILER!!!", 0, NO_DEVICE, &[]);
    println!("cargo::rustc-env=INITRD_CHECKSUM={}", blake3::hash(&archive));
    Ok(fs::write(out.join("initrd.cpio"), archive)?)
}

/// Adds an entry in cpio's "newc" format.
fn append(archive: &mut Vec<u8>, name: &str, mode: usize, device: DeviceNumber, data: &[u8]) {
    let DeviceNumber { major, minor } = device;
    // Inode, mode, uid, gid, links, mtime, size, the file system's device, the node's device, name size, checksum.
    let fields = [archive.len(), mode, 0, 0, 1, 0, data.len(), 0, 0, major, minor, name.len() + 1, 0];
    let header = fields.map(|field| format!("{field:08x}")).concat();
    for part in [format!("070701{header}{name}\0").as_bytes(), data] {
        archive.extend(part);
        archive.resize(archive.len().next_multiple_of(4), 0);
    }
}
