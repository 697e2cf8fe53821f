//! The options of a new sandbox that are spelt as Docker's are: its name, labels, mounts and ports.

use std::ffi::{OsStr, OsString};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use clap::builder::{OsStringValueParser, TypedValueParser};

use super::Failure;
use crate::error::Doing;
use crate::files::expand_home;
use crate::sandbox::mount::check_path;
use crate::schema::UnknownFields;
use crate::schema::sandboxes::{self, Create};
use crate::text::check_name;
use crate::{Mount, MountMode};

/// Docker's options for SELinux and for macOS, which ask for nothing here.
const IGNORED_MOUNT_OPTIONS: [&str; 4] = ["z", "cached", "delegated", "consistent"];

#[derive(clap::Args)]
pub(super) struct DockerFlags {
    /// Name the sandbox; the name works wherever the id does
    #[arg(long)]
    pub name: Option<String>,
    /// Give the sandbox a label, which `ls --filter` can select
    #[arg(short, long, value_name = "K=V")]
    label: Vec<String>,
    /// Mount a folder or a file, or a volume if SOURCE has no /; cow keeps the sandbox's writes from the host
    #[arg(
        short = 'v',
        long = "volume",
        value_name = "SOURCE:PATH[:rw|ro|cow]",
        value_parser = OsStringValueParser::new().try_map(parse_mount)
    )]
    mounts: Vec<MountFlag>,
    /// Pass a TCP port of the host on to a port of the sandbox; IP is 127.0.0.1 by default, and HOST 0 picks a port
    #[arg(short, long, value_name = "[IP:]HOST:GUEST", value_parser = parse_port)]
    pub publish: Vec<PortFlag>,
}

#[derive(Clone, Debug, PartialEq)]
enum Source {
    Host(PathBuf),
    Volume(String),
}

#[derive(Clone, Debug, PartialEq)]
struct MountFlag {
    source: Source,
    path: String,
    mode: MountMode,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct PortFlag {
    pub address: SocketAddr,
    pub port: u16,
}

/// It is read from the right, as a folder's name may hold a colon.
#[expect(clippy::needless_pass_by_value, reason = "for clap")]
fn parse_mount(typed: OsString) -> Result<MountFlag, String> {
    let advice = "write SOURCE:PATH, such as .:/work, and then :rw, :ro or :cow if you like";
    let split = |text: &[u8]| {
        let colon = text.iter().rposition(|&byte| byte == b':').ok_or(advice)?;
        let last =
            String::from_utf8(text[colon + 1..].into()).map_err(|_| "the sandbox's path must be UTF-8")?;
        Ok::<_, &str>((text[..colon].to_vec(), last))
    };
    let (mut source, mut path) = split(typed.as_bytes().trim_ascii())?;
    let mut mode = None;
    if !path.trim().starts_with('/') && source.contains(&b':') {
        for option in path.to_ascii_lowercase().split(',').map(str::trim) {
            let named = match option {
                "rw" => MountMode::ReadWrite,
                "ro" | "readonly" => MountMode::ReadOnly,
                "cow" => MountMode::CopyOnWrite,
                _ if IGNORED_MOUNT_OPTIONS.contains(&option) => continue,
                _ => return Err(format!("the mode {option:?} is none of rw, ro and cow")),
            };
            if mode.replace(named).is_some() {
                return Err("give only one of rw, ro and cow".into());
            }
        }
        (source, path) = split(&source)?;
    }
    let source = match source.trim_ascii() {
        b"" => return Err(advice.into()),
        folder if folder.contains(&b'/') || matches!(folder, b"." | b".." | b"~") => {
            Source::Host(expand_home(Path::new(OsStr::from_bytes(folder))))
        }
        name => {
            let name = String::from_utf8_lossy(name);
            let checked = check_name("a volume", &name)
                .map_err(|error| format!("{error}; for a folder, write ./{name}"))?;
            Source::Volume(checked.into())
        }
    };
    Ok(MountFlag {
        source,
        path: check_path(&path).map_err(|error| error.to_string())?,
        mode: mode.unwrap_or_default(),
    })
}

fn parse_port(typed: &str) -> Result<PortFlag, String> {
    let advice = "write HOST:GUEST, such as 8080:80, with an IP address in front if you like";
    let text = typed.trim().to_ascii_lowercase();
    if text.ends_with("/udp") {
        return Err("only TCP ports can be published".into());
    }
    let mut parts = text.trim_end_matches("/tcp").rsplitn(3, ':').map(str::trim);
    let port = parts.next().and_then(|port| port.parse().ok()).filter(|&port| port != 0).ok_or(advice)?;
    // As in Docker, a missing port is picked.
    let host_port =
        parts.next().filter(|port| !port.is_empty()).unwrap_or("0").parse().map_err(|_| advice)?;
    let address = match parts.next() {
        None | Some("localhost") => IpAddr::from(Ipv4Addr::LOCALHOST),
        Some(address) => address.trim_matches(['[', ']']).parse().map_err(|_| advice)?,
    };
    Ok(PortFlag { address: SocketAddr::new(address, host_port), port })
}

impl DockerFlags {
    pub(super) fn has_volume(&self) -> bool {
        self.mounts.iter().any(|mount| matches!(mount.source, Source::Volume(_)))
    }

    /// The mounts of a sandbox that has no daemon, and so no volume. `owner` is the user that its command runs as.
    pub(super) fn host_mounts(&self, owner: Option<&String>) -> Result<Vec<Mount>, Failure> {
        let mut mounts = Vec::new();
        for MountFlag { source, path, mode } in &self.mounts {
            if let Source::Host(source) = source {
                mounts.push(Mount { user: owner.cloned(), ..Mount::new(source, path)?.mode(*mode) });
            }
        }
        Ok(mounts)
    }

    pub(super) fn add_to(&self, create: Create) -> Result<Create, Failure> {
        let unknown = UnknownFields::default;
        let mut mounts = Vec::new();
        for MountFlag { source, path, mode } in self.mounts.iter().cloned() {
            let source = match source {
                Source::Volume(name) => name,
                Source::Host(source) => {
                    // The daemon may be on another machine, and then alone knows what is there.
                    let absolute = source
                        .canonicalize()
                        .or_else(|_| std::path::absolute(&source))
                        .on("mount", &source)?;
                    let not_utf8 = |path| {
                        format!("the name of {path:?} is not UTF-8, so the daemon's JSON cannot hold it")
                    };
                    absolute.into_os_string().into_string().map_err(not_utf8)?
                }
            };
            mounts.push(sandboxes::Mount { source, path, mode, unknown: unknown() });
        }
        let ports = self.publish.iter().map(|&PortFlag { address, port }| sandboxes::Port {
            host_address: Some(address.ip()),
            host_port: address.port(),
            port,
            unknown: unknown(),
        });
        let labels = self.label.iter().map(|label| {
            let (key, value) = label.split_once('=').unwrap_or((label, ""));
            (key.trim().to_owned(), value.to_owned())
        });
        Ok(Create {
            name: self.name.clone(),
            metadata: Some(labels.collect()),
            mounts: Some(mounts),
            ports: Some(ports.collect()),
            ..create
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_is_read_as_people_type_it() {
        let host = |path: &str| Source::Host(path.into());
        for (typed, source, mode) in [
            (".:/work", host("."), MountMode::ReadWrite),
            (" ./a:b:/work/:RO ", host("./a:b"), MountMode::ReadOnly),
            ("/x:/work:Z, cow", host("/x"), MountMode::CopyOnWrite),
            ("my-data:/work", Source::Volume("my-data".into()), MountMode::ReadWrite),
        ] {
            assert_eq!(parse_mount(typed.into()), Ok(MountFlag { source, path: "/work".into(), mode }));
        }
        for bad in
            ["", "/work", ":/work", ".:work", ".:/", ".:/work:rx", ".:/work:ro,rw", ".git:/work", "a b:/work"]
        {
            assert!(parse_mount(bad.into()).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_port_is_on_loopback_unless_an_address_is_given() {
        for (typed, address) in [
            ("8080:80", "127.0.0.1:8080"),
            ("80", "127.0.0.1:0"),
            ("0.0.0.0::80/TCP", "0.0.0.0:0"),
            ("[::1]:1:80", "[::1]:1"),
        ] {
            assert_eq!(parse_port(typed), Ok(PortFlag { address: address.parse().unwrap(), port: 80 }));
        }
        for bad in ["", "0", "x:80", "70000:80", "a:1:80", "53:53/udp"] {
            assert!(parse_port(bad).is_err(), "{bad}");
        }
    }
}
