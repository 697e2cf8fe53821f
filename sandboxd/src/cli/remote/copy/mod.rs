//! `cp`: copies a tree between this machine, or a tar stream, and a sandbox. Names are bytes throughout.
//!
//! Each side can produce a stream of files, and each can take one.

mod archive;
mod guest;
mod local;

use std::ffi::{OsStr, OsString};
use std::io::{self, IsTerminal, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use guest_kernel::files::{Item, Packed};
use guest_kernel::tree::{self, Visit};
use indicatif::{ProgressBar, ProgressStyle};

use super::client::{Client, sandbox_path};
use super::files::GuestFiles;
use super::names;
use crate::cli::{Failure, say};
use crate::error::Doing;
use crate::random;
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
    let guest = GuestFiles { client, id: &id, user: arguments.user.clone().or(sandbox.connection.user) };
    let progress = progress_bar(arguments.quiet);
    let copied = match from {
        Some(_) => copy_out(&guest, inside.path, arguments, &progress),
        None => copy_in(&guest, inside.path, arguments, &progress),
    };
    progress.finish_and_clear();
    copied
}

fn copy_in(
    guest: &GuestFiles<'_>,
    to: &Path,
    arguments: &Arguments,
    progress: &ProgressBar,
) -> Result<(), Failure> {
    let is_dir = guest.stat(to.as_os_str().as_bytes()).is_ok_and(|entry| entry.is_dir());
    if arguments.source == "-" {
        if !is_dir {
            return Err(
                format!("a tar stream needs a directory to go into, and {} is none", to.display()).into()
            );
        }
        return guest::write(guest, to, |visit| {
            archive::read(&mut io::stdin().lock(), &mut counting(progress, visit))
        });
    }
    let source = Path::new(&arguments.source);
    source.symlink_metadata().on("read", source)?;
    let top = target_path(source, to, is_dir);
    // Such as /dev/stdin, or a shell's <(CMD).
    let is_stream = source.metadata().is_ok_and(|found| !found.is_dir() && !found.is_file());
    if is_stream && !arguments.no_dereference {
        let stream = std::fs::File::open(source).on("read", source)?;
        let mode = source.metadata()?.permissions().mode() & 0o777;
        return guest.write(top.as_os_str().as_bytes(), Some(mode), progress.wrap_read(stream));
    }
    let walk =
        |visit: &mut Visit<'_>| tree::walk(source, !arguments.no_dereference, &mut counting(progress, visit));
    guest::write(guest, &top, walk)
}

fn copy_out(
    guest: &GuestFiles<'_>,
    from: &Path,
    arguments: &Arguments,
    progress: &ProgressBar,
) -> Result<(), Failure> {
    let read = |visit: &mut Visit<'_>| {
        guest::read(guest, from, !arguments.no_dereference, &mut counting(progress, visit))
    };
    if arguments.destination != "-" {
        let destination = Path::new(&arguments.destination);
        let path = &target_path(from, destination, destination.is_dir());
        let is_kept = means_contents(from);
        let is_followed = path == destination && (is_kept || !arguments.no_dereference);
        return local::write(
            local::Top { path, is_kept, is_followed, may_be_symlink: arguments.no_dereference },
            read,
        );
    }
    if io::stdout().is_terminal() {
        return Err("will not write a tar stream to a terminal".into());
    }
    let name = from.file_name().filter(|_| !means_contents(from)).unwrap_or(".".as_ref());
    archive::write(io::stdout().lock(), name.as_ref(), read)
}

/// `DIR/.` means what is in DIR.
fn means_contents(source: &Path) -> bool {
    source.as_os_str().as_bytes().ends_with(b"/.") || source.file_name().is_none()
}

/// As with `cp -r`, the source goes inside a destination that is a directory.
fn target_path(source: &Path, destination: &Path, destination_is_dir: bool) -> PathBuf {
    let goes_inside = destination_is_dir || destination.as_os_str().as_bytes().ends_with(b"/");
    match source.file_name() {
        Some(name) if goes_inside && !means_contents(source) => destination.join(name),
        _ => destination.into(),
    }
}

/// Fails if a file ends early, so that it replaces no old one.
struct Whole<'a> {
    contents: &'a mut dyn Read,
    missing: u64,
}

impl Read for Whole<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.contents.read(buffer)?;
        self.missing = self.missing.saturating_sub(count as u64);
        if count == 0 && self.missing > 0 {
            return Err(io::Error::other("the file ends early"));
        }
        Ok(count)
    }
}

/// It draws only on a terminal.
fn progress_bar(quiet: bool) -> ProgressBar {
    let style = ProgressStyle::with_template("{spinner} copied {bytes} ({bytes_per_sec}) {wide_msg}");
    let bar = if quiet { ProgressBar::hidden() } else { ProgressBar::no_length() };
    bar.with_style(style.unwrap_or_else(|_| ProgressStyle::default_spinner()))
}

/// Shows each file's progress, and warns of those that are left out.
fn counting<'a>(
    progress: &'a ProgressBar,
    visit: &'a mut Visit<'_>,
) -> impl FnMut(Packed, &mut dyn Read) -> io::Result<()> + 'a {
    move |packed, contents| match &packed {
        Packed::LeftOut(path) => {
            progress
                .suspend(|| say(&format!("left out {}, which is a socket or a device", path.escape_ascii())));
            Ok(())
        }
        Packed::Item { item: Item { path, .. }, .. } => {
            progress.set_message(path.escape_ascii().to_string());
            visit(packed, &mut progress.wrap_read(contents))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_source_goes_inside_a_directory_unless_it_ends_in_a_dot() {
        let target = |source: &str, destination: &str, is_dir| {
            target_path(source.as_ref(), destination.as_ref(), is_dir)
        };
        assert_eq!(target("a/b", "c", true), Path::new("c/b"));
        assert_eq!(target("a/b", "c/", false), Path::new("c/b"));
        assert_eq!(target("a/b", "c", false), Path::new("c"));
        assert_eq!(target("a/b/.", "c", true), Path::new("c"));
    }
}
