//! What E2B's guest daemon says where our agent refuses. SDKs and frameworks branch on these words.

use guest_kernel::files::FileOp;
use guest_kernel::wire::Request;

use crate::daemon::{Kind, Refusal};

pub(super) const CLOSED_PORT: &str = "The sandbox is running but port is not open";
pub(super) const DISK_FULL: &str = "not enough disk space available";
pub(super) const UNAUTHORIZED: &str =
    "unauthorized access, please provide a valid access token or method signing if supported";

pub(super) fn for_request(request: &Request, refusal: Refusal) -> Refusal {
    let words = match request {
        Request::File { user, path, op } => {
            let path = format!("{:.4096}", String::from_utf8_lossy(path));
            of_file(user.as_deref().unwrap_or_default(), &path, op, &refusal)
        }
        _ => None,
    };
    match words {
        Some(words) => refusal.in_e2b_words(words),
        None => refusal,
    }
}

fn of_file(user: &str, path: &str, op: &FileOp, refusal: &Refusal) -> Option<String> {
    let says = |words| refusal.message.to_ascii_lowercase().contains(words);
    let is_watch = matches!(op, FileOp::Watch { .. } | FileOp::KeepWatch { .. });
    let missing = "no such file or directory";
    Some(match (refusal.kind, op) {
        (Kind::Unauthenticated, FileOp::Read { .. } | FileOp::Write { .. }) => {
            format!("error looking up user '{user}'")
        }
        (Kind::Unauthenticated, _) => unknown_user(user),
        (Kind::NotFound, FileOp::Read { .. }) => format!("path '{path}' does not exist"),
        (Kind::NotFound, FileOp::Stat) => format!("file not found: lstat {path}: {missing}"),
        (Kind::NotFound, FileOp::List { .. }) => format!("path not found: lstat {path}: {missing}"),
        (Kind::NotFound, FileOp::Move { to }) => {
            format!("source file not found: rename {path} {to}: {missing}")
        }
        (Kind::NotFound, _) if is_watch => format!("path {path} not found: stat {path}: {missing}"),
        (Kind::Conflict, FileOp::MakeDir) => format!("directory already exists: {path}"),
        (Kind::Invalid, FileOp::Read { .. }) if says("is a directory") => {
            format!("path '{path}' is a directory")
        }
        (Kind::Invalid, FileOp::Write { .. }) if says("is a directory") => {
            format!("path is a directory: {path}")
        }
        (Kind::Invalid, _) if !says("not a directory") => return None,
        (Kind::Invalid, FileOp::MakeDir) => format!("path already exists but it is not a directory: {path}"),
        (Kind::Invalid, FileOp::List { .. }) => format!("path is not a directory: {path}"),
        (Kind::Invalid, _) if is_watch => format!("path {path} not a directory"),
        _ => return None,
    })
}

fn unknown_user(user: &str) -> String {
    format!("invalid username: '{user}'")
}

/// For a command that did not start.
pub(super) fn for_start(user: Option<&str>, dir: Option<&str>, refusal: Refusal) -> Refusal {
    match (refusal.kind, user, dir) {
        (Kind::Unauthenticated, Some(user), _) => refusal.in_e2b_words(unknown_user(user)),
        (Kind::Invalid, _, Some(dir)) if refusal.message.contains("run in the folder") => {
            refusal.in_e2b_words(format!("cwd '{dir:.4096}' does not exist"))
        }
        _ => refusal,
    }
}

/// For a stream that the sandbox's end, or its suspend, has cut short.
pub(super) fn for_stream(sandbox: &str, refusal: Refusal) -> Refusal {
    if refusal.kind != Kind::Unreachable {
        return refusal;
    }
    refusal.in_e2b_words(format!("the connection to sandbox {sandbox} ended before the stream completed"))
}

/// Go's name for a signal.
pub(super) fn signal_name(signal: u8) -> String {
    let name = match i32::from(signal) {
        libc::SIGHUP => "hangup",
        libc::SIGINT => "interrupt",
        libc::SIGQUIT => "quit",
        libc::SIGILL => "illegal instruction",
        libc::SIGTRAP => "trace/breakpoint trap",
        libc::SIGABRT => "aborted",
        libc::SIGBUS => "bus error",
        libc::SIGFPE => "floating point exception",
        libc::SIGKILL => "killed",
        libc::SIGUSR1 => "user defined signal 1",
        libc::SIGSEGV => "segmentation fault",
        libc::SIGUSR2 => "user defined signal 2",
        libc::SIGPIPE => "broken pipe",
        libc::SIGALRM => "alarm clock",
        libc::SIGTERM => "terminated",
        libc::SIGXCPU => "CPU time limit exceeded",
        libc::SIGXFSZ => "file size limit exceeded",
        libc::SIGSYS => "bad system call",
        _ => return format!("signal {signal}"),
    };
    name.into()
}
