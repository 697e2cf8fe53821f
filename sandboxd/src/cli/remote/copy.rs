//! `cp`: copies a tree between this machine, or a tar stream, and a sandbox.

use std::ffi::{OsStr, OsString};
use std::io::{self, IsTerminal};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use indicatif::{ProgressBar, ProgressStyle};

use super::client::{Client, sandbox_path};
use super::names;
use crate::cli::{Failure, say};
use crate::random;
use crate::sandbox::copy::{Copier, Meter};
use crate::sandbox::files::GuestFiles;
use crate::schema::sandboxes::Sandbox;
use crate::text::check_name;

#[derive(clap::Args)]
pub(in crate::cli) struct Arguments {
    /// What to copy: a local path, ID:PATH in a sandbox, or - for a tar stream on stdin
    source: OsString,
    /// Where to put the copy: a local path, ID:PATH in a sandbox, or - for a tar stream on stdout
    destination: OsString,
    /// The sandbox's user who owns what is copied in; a relative PATH starts from this user's home
    #[arg(short, long)]
    user: Option<String>,
    /// If the source itself is a symlink, copy the link
    #[arg(short = 'P', long)]
    no_dereference: bool,
    /// If the source itself is a symlink, copy what it points to; this is the default
    #[arg(short = 'L', long, conflicts_with = "no_dereference")]
    follow_link: bool,
    /// Show no progress
    #[arg(short, long)]
    quiet: bool,
}

/// `ID:PATH`.
#[derive(Clone, Copy)]
struct GuestPath<'a> {
    sandbox: &'a str,
    path: &'a Path,
}

impl<'a> GuestPath<'a> {
    /// `None` for what can only be a local path.
    fn parse(text: &'a OsStr) -> Option<Self> {
        let colon = text.as_bytes().iter().position(|&byte| byte == b':')?;
        let sandbox = check_name("a sandbox", str::from_utf8(&text.as_bytes()[..colon]).ok()?).ok()?;
        Some(Self { sandbox, path: OsStr::from_bytes(&text.as_bytes()[colon + 1..]).as_ref() })
    }
}

pub(super) fn copy(client: &Client, arguments: &Arguments) -> Result<(), Failure> {
    let mut from = GuestPath::parse(&arguments.source);
    let mut to = GuestPath::parse(&arguments.destination);
    // A local name may hold a colon too.
    if let (Some(source), Some(destination)) = (from, to) {
        match (random::is_id(source.sandbox), random::is_id(destination.sandbox)) {
            (true, false) => to = None,
            (false, true) => from = None,
            (false, false) if Path::new(&arguments.source).symlink_metadata().is_ok() => from = None,
            _ => {}
        }
    }
    let (Some(inside), None) = (from.or(to), from.and(to)) else {
        return Err(
            "write exactly one of the two as ID:PATH; for a local name with a colon, write ./NAME".into()
        );
    };
    let id = names::sandbox_id(client, inside.sandbox)?;
    let sandbox: Sandbox = client.get(&sandbox_path(&id))?;
    let connect = || client.agent(&id);
    let guest = GuestFiles { connect: &connect, user: arguments.user.clone().or(sandbox.connection.user) };
    let progress = progress_bar(arguments.quiet);
    let copier = Copier { guest, follows_source: !arguments.no_dereference, meter: &progress };
    let copied = match from {
        None if arguments.source == "-" => copier.tar_in(&mut io::stdin().lock(), inside.path),
        None => copier.tree_in(arguments.source.as_ref(), inside.path),
        Some(_) if arguments.destination != "-" => {
            copier.tree_out(inside.path, arguments.destination.as_ref())
        }
        Some(_) if io::stdout().is_terminal() => Err("will not write a tar stream to a terminal".into()),
        Some(_) => copier.tar_out(inside.path, io::stdout().lock()),
    };
    progress.finish_and_clear();
    copied
}

/// It draws only on a terminal.
fn progress_bar(quiet: bool) -> ProgressBar {
    let style = ProgressStyle::with_template("{spinner} copied {bytes} ({bytes_per_sec}) {wide_msg}");
    let bar = if quiet { ProgressBar::hidden() } else { ProgressBar::no_length() };
    bar.with_style(style.unwrap_or_else(|_| ProgressStyle::default_spinner()))
}

impl Meter for ProgressBar {
    fn start_file(&self, path: &[u8], _size: u64) -> io::Result<()> {
        self.set_message(path.escape_ascii().to_string());
        Ok(())
    }

    fn leave_out(&self, path: &[u8]) -> io::Result<()> {
        self.suspend(|| say(&format!("left out {}, which is a socket or a device", path.escape_ascii())));
        Ok(())
    }

    fn add_bytes(&self, count: u64) -> io::Result<()> {
        self.inc(count);
        Ok(())
    }
}
