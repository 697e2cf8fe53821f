//! The wire format, shared with the agent. Not part of the public API.
//!
//! A frame is a version byte, a kind byte, a little-endian `u32` length and a payload. Messages are
//! postcard. Stored snapshots hold running agents, so a released message never changes: add a variant
//! at the end of its enum instead.

use std::io::{self, IoSlice, Read, Write};
use std::net::Ipv4Addr;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use crate::client::Collector;
use crate::files::{Change, Entry, FileOp, Mount};
use crate::{Command, Status, WindowSize};

/// The default `PATH` of every command.
pub const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// If this file exists, the agent keeps every command's variables in it, each as `NAME=VALUE` and a NUL.
pub const ENV_FILE: &str = "/dev/sandboxd.env";

/// How the `Failed` begins with which every agent answers a request that is newer than the agent.
pub const UNREADABLE_REQUEST: &str = "the agent cannot read the request";

const VERSION: u8 = 1;
pub const HEADER: usize = 6;
/// The largest payload: twice what Linux takes as arguments and environment by default.
pub const MAX_PAYLOAD: usize = 4 << 20;
/// How much of a stream either side puts in one frame.
pub const CHUNK: usize = 64 * 1024 - HEADER;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Message = 0,
    /// An empty payload is the end of the input.
    Stdin = 1,
    Stdout = 2,
    Stderr = 3,
}

/// One connection carries any number of requests, up to a `Run`, which keeps it for the process's streams.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Setup(Vec<Setting>),
    Run(Command),
    Signal {
        pid: u32,
        signal: i32,
    },
    Resize {
        pid: u32,
        size: WindowSize,
    },
    /// Like `Run`, but the process keeps its input when the host hangs up, and is listed under its label.
    Start {
        command: Command,
        label: String,
        stdin: bool,
        timeout: Option<Duration>,
    },
    /// Listens to a process from `Start`, from now on.
    Attach {
        pid: u32,
    },
    Jobs,
    /// Writes to the stdin of a process from `Start`. Empty `bytes` close its stdin.
    Input {
        pid: u32,
        bytes: Vec<u8>,
    },
    File {
        user: Option<String>,
        /// Encoded as a string is. The first release's agent reads only UTF-8.
        path: Vec<u8>,
        op: FileOp,
    },
    /// After `Done`, the connection carries the TCP stream as it is.
    Dial {
        port: u16,
    },
    Usage,
    /// Followed by `Option<Item>`s up to a `None`, and answered once. New files belong to `owner`.
    Unpack {
        owner: Option<String>,
    },
    /// Like `Run`, and the process is also listed and reached as one from `Start` is. It keeps its input when
    /// the host hangs up.
    RunJob {
        command: Command,
        label: String,
        timeout: Option<Duration>,
    },
    /// Like `Run`, for a template's server: the OOM killer takes the process and its descendants last.
    RunServer(Command),
    /// Answered by `Done`, `Option<Packed>`s up to a `None`, and a last reply. Only with `follows_top` is a symlink
    /// at `path` itself followed.
    Pack {
        user: Option<String>,
        path: Vec<u8>,
        follows_top: bool,
    },
    /// After `Done`, the connection carries the guest's requests to the host's file server.
    Mount(Mount),
    /// Has no reply, as the guest may be paused. The mount at `path` uses this connection once it has lost its last.
    /// Unless `is_served`, the mount's files fail from then on.
    Reconnect {
        path: String,
        is_served: bool,
    },
    /// After `Done`, the agent is a file server on this connection, for the store of a copy-on-write mount.
    Changes {
        path: String,
    },
    /// Tells a copy-on-write mount that its changes to these files have been applied, in this order.
    Rebase {
        path: String,
        files: Vec<Vec<u8>>,
    },
    /// Like `Dial`, to one of the guest's addresses and not to its loopback.
    DialAt {
        address: Ipv4Addr,
        port: u16,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Setting {
    Hostname(String),
    Network {
        address: Ipv4Addr,
        prefix: u8,
        gateway: Ipv4Addr,
    },
    Frozen(bool),
    /// Since 1970.
    Clock(Duration),
    Entropy([u8; 32]),
    DiskQuota {
        mib: u32,
    },
    File {
        path: String,
        bytes: Vec<u8>,
        append: bool,
    },
    Env {
        name: String,
        value: String,
    },
    /// The user and the directory for requests that name none.
    Defaults {
        user: Option<String>,
        dir: Option<String>,
    },
    /// Kills every command, and writes all files to the disk.
    Settle,
    /// Shows `source` at `target` too, for one step of a build. A missing `target` is made.
    Bind {
        source: String,
        target: String,
    },
    /// Like `Bind`, for a new tmpfs with these mount options.
    Tmpfs {
        target: String,
        options: String,
    },
    /// Makes the mount at this path read-only, but not the mounts below it.
    ReadOnly(String),
    /// Undoes each `Bind` and `Tmpfs`, and removes the targets that they made.
    Unmount,
    /// Writes all files to the disk.
    Flush,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Failed(String),
    Started {
        pid: u32,
    },
    NotFound(String),
    NotExecutable(String),
    Exited(Status),
    Refused {
        fault: Fault,
        why: String,
    },
    /// The process ID and the label of each process from `Start` or `RunJob`.
    Jobs(Vec<(u32, String)>),
    Entries(Vec<Entry>),
    Changed {
        name: String,
        change: Change,
        entry: Option<Entry>,
    },
    Usage(Usage),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Fault {
    NotFound,
    Exists,
    Invalid,
    UnknownUser,
    DiskFull,
    ClosedPort,
}

/// Sizes are in bytes.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    pub uptime: Duration,
    /// The idle time of all CPUs together.
    pub idle: Duration,
    pub memory_total: u64,
    pub memory_used: u64,
    pub memory_cached: u64,
    pub disk_total: u64,
    pub disk_used: u64,
}

fn invalid(why: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why)
}

fn checked_length(length: usize) -> io::Result<u32> {
    match u32::try_from(length) {
        Ok(checked) if length <= MAX_PAYLOAD => Ok(checked),
        _ => Err(invalid(format!("a message of {length} bytes is over the limit of {MAX_PAYLOAD}"))),
    }
}

pub fn write_frame(mut stream: impl Write, kind: Kind, payload: &[u8]) -> io::Result<()> {
    let [a, b, c, d] = checked_length(payload.len())?.to_le_bytes();
    let header = [VERSION, kind as u8, a, b, c, d];
    let mut rest = &mut [IoSlice::new(&header), IoSlice::new(payload)][..];
    while !rest.is_empty() {
        match stream.write_vectored(rest) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(written) => IoSlice::advance_slices(&mut rest, written),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// The frame's kind, and the length of its payload.
pub fn parse_header([version, kind, length @ ..]: [u8; HEADER]) -> io::Result<(Kind, usize)> {
    if version != VERSION {
        return Err(invalid(format!("the peer speaks protocol version {version}, and we speak {VERSION}")));
    }
    let kind = match kind {
        0 => Kind::Message,
        1 => Kind::Stdin,
        2 => Kind::Stdout,
        3 => Kind::Stderr,
        _ => return Err(invalid(format!("unknown kind of frame {kind}"))),
    };
    let length = u32::from_le_bytes(length) as usize;
    checked_length(length)?;
    Ok((kind, length))
}

pub fn read_frame(mut stream: impl Read) -> io::Result<(Kind, Vec<u8>)> {
    let mut header = [0; HEADER];
    stream.read_exact(&mut header)?;
    let (kind, length) = parse_header(header)?;
    let mut payload = vec![0; length];
    stream.read_exact(&mut payload)?;
    Ok((kind, payload))
}

pub fn send(stream: impl Write, message: &impl Serialize) -> io::Result<()> {
    write_frame(stream, Kind::Message, &postcard::to_stdvec(message).map_err(io::Error::other)?)
}

/// Sends all that `source` has in `Stdin` frames, and the empty one that ends them.
pub fn send_input(mut stream: impl Write, mut source: impl Read) -> io::Result<()> {
    let mut buffer = vec![0; CHUNK];
    loop {
        let length = source.read(&mut buffer)?;
        write_frame(&mut stream, Kind::Stdin, &buffer[..length])?;
        if length == 0 {
            return Ok(());
        }
    }
}

/// Whether this input leaves a terminal at the start of a line.
pub fn ends_line(input: &[u8]) -> bool {
    matches!(input.last(), Some(b'\n' | b'\r'))
}

/// A terminal cannot be half closed. Ctrl-D ends an unfinished line first, and only then the input.
pub fn end_of_file_keys(at_line_start: bool) -> &'static [u8] {
    if at_line_start { b"\x04" } else { b"\x04\x04" }
}

/// Whether a write failed because the peer has gone.
pub fn is_hang_up(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset)
}

pub fn receive<T: DeserializeOwned>(stream: impl Read) -> io::Result<T> {
    match read_frame(stream)? {
        (Kind::Message, payload) => decode(&payload),
        (kind, _) => Err(invalid(format!("expected a message, not {kind:?} data"))),
    }
}

pub fn decode<T: DeserializeOwned>(payload: &[u8]) -> io::Result<T> {
    postcard::from_bytes(payload).map_err(|error| invalid(format!("malformed message: {error}")))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_huge_length_is_refused_before_it_is_allocated() {
        let error = read_frame(&[VERSION, 2, 0xff, 0xff, 0xff, 0xff][..]).unwrap_err();
        assert!(error.to_string().contains("over the limit"), "{error}");
    }

    #[test]
    fn another_version_is_refused_by_number() {
        assert!(read_frame(&[9, 0, 0, 0, 0, 0][..]).unwrap_err().to_string().contains("version 9"));
    }

    #[test]
    fn version_1_keeps_its_bytes() {
        let mut bytes = Vec::new();
        send(&mut bytes, &Request::Run(Command::new("a").env("K", "v").user("u"))).unwrap();
        assert_eq!(bytes, b"\x01\x00\x0e\0\0\0\x01\x01\x01a\x01\x01K\x01v\x01\x01u\0\0");
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
        })]
        #[test]
        fn any_payload_survives_framing_and_none_panics_the_decoder(payload: Vec<u8>) {
            let mut bytes = Vec::new();
            write_frame(&mut bytes, Kind::Message, &payload).unwrap();
            let _ = receive::<Reply>(&bytes[..]);
            let _ = receive::<Request>(&bytes[..]);
            prop_assert_eq!(read_frame(&bytes[..]).unwrap(), (Kind::Message, payload));
        }
    }
}
