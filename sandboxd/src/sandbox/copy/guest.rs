//! A sandbox's side of a copy.

use std::io::{self, BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use guest_kernel::files::{Body, Entry, FileOp, Item, Packed};
use guest_kernel::tree::Visit;
use guest_kernel::wire::{self, Reply, Request};
use rustix::fs::FileType;
use shared_folders::path;

use crate::error::Doing;
use crate::packed::{self, Frames};
use crate::sandbox::exchange::check_reply;
use crate::sandbox::files::GuestFiles;
use crate::sandbox::{Failure, receive_reply};
use crate::text;

/// Gives `visit` each file of the guest's tree at `top`. The guest chooses their paths, and is not trusted.
pub(super) fn read(
    guest: &GuestFiles<'_>,
    top: &Path,
    follows_top: bool,
    visit: &mut Visit<'_>,
) -> Result<(), Failure> {
    let top = top.as_os_str().as_bytes();
    let agent = (guest.connect)()?;
    wire::send(&agent, &Request::Pack { user: guest.user.clone(), path: top.into(), follows_top })?;
    match wire::receive(&agent).doing("hear from the sandbox")? {
        Reply::Failed(why) if why.starts_with(wire::UNREADABLE_REQUEST) => {
            return read_one_by_one(guest, top, visit);
        }
        reply => check_reply(reply)?,
    };
    check_reply(packed::read(agent, visit)?)?;
    Ok(())
}

/// For the first release's agent, which cannot pack a tree, and knows no hard links and no names but UTF-8.
fn read_one_by_one(guest: &GuestFiles<'_>, top: &[u8], visit: &mut Visit<'_>) -> Result<(), Failure> {
    let top = Entry { link_target: None, ..guest.stat(top)? };
    visit_entry(guest, &top, &top, visit)?;
    if !top.is_dir() {
        return Ok(());
    }
    let listing = guest.start(&top.path, FileOp::List { depth: u32::MAX })?;
    let mut reply = listing.first_reply;
    while let Reply::Entries(entries) = reply {
        for entry in entries {
            visit_entry(guest, &top, &entry, visit)?;
        }
        reply = receive_reply(&listing.agent)?;
    }
    Ok(())
}

fn visit_entry(
    guest: &GuestFiles<'_>,
    top: &Entry,
    entry: &Entry,
    visit: &mut Visit<'_>,
) -> Result<(), Failure> {
    let outside =
        || format!("the guest named {}, which is outside the directory", text::last_lines(&entry.path, 1));
    let path = Path::new(&entry.path)
        .strip_prefix(&top.path)
        .map_err(|_| outside())?
        .as_os_str()
        .as_bytes()
        .to_vec();
    let mut contents: Box<dyn Read> = Box::new(io::empty());
    let body = match (&entry.link_target, FileType::from_raw_mode(entry.mode)) {
        (Some(target), _) => Body::Symlink(target.as_bytes().into()),
        (None, FileType::Directory) => Body::Dir { is_kept: false },
        (None, FileType::RegularFile) => {
            contents = Box::new(Frames::new(guest.start(&entry.path, FileOp::Read { offset: 0 })?.agent));
            Body::File
        }
        (None, _) => return Ok(visit(Packed::LeftOut(path), &mut contents)?),
    };
    let item = Item { path, mode: entry.mode & 0o7777, modified: entry.modified, body };
    Ok(visit(Packed::Item { item, size: entry.size, uid: 0, gid: 0 }, &mut contents)?)
}

/// Makes the files that `produce` gives, at `top`. A directory that exists keeps its owner and mode.
pub(super) fn write(
    guest: &GuestFiles<'_>,
    top: &Path,
    produce: impl FnOnce(&mut Visit<'_>) -> io::Result<()>,
) -> Result<(), Failure> {
    let top = top.as_os_str().as_bytes();
    let old_top = guest.stat(top).ok();
    let agent = (guest.connect)()?;
    let mut writer = BufWriter::with_capacity(wire::CHUNK, &agent);
    wire::send(&mut writer, &Request::Unpack { owner: guest.user.clone() })?;
    let mut is_written_in_place = false;
    let sent = produce(&mut |packed, contents| {
        let Packed::Item { mut item, .. } = packed else { return Ok(()) };
        match (&mut item.body, old_top.as_ref().filter(|_| item.path.is_empty())) {
            (Body::Dir { .. }, Some(old)) if !old.is_dir() => {
                return Err(io::Error::other("cannot copy a directory to a file"));
            }
            (Body::Dir { is_kept }, _) => *is_kept = true,
            (_, Some(old)) if old.is_dir() => {
                return Err(io::Error::other("cannot replace a directory with a file"));
            }
            // It may be a device, a mount, or a symlink to the file that is meant.
            (Body::File, Some(_)) => {
                guest.write(top, Some(item.mode & 0o777), &mut *contents).map_err(io::Error::other)?;
                is_written_in_place = true;
                item.body = Body::Existing;
            }
            (Body::HardLink(other), _) => *other = path::join(top, other),
            _ => {}
        }
        item.path = path::join(top, &item.path);
        wire::send(&mut writer, &Some(&item))?;
        if matches!(item.body, Body::File) { wire::send_input(&mut writer, contents) } else { Ok(()) }
    });
    let outcome = finish(&agent, writer, sent);
    // Only the time is missing then, which a device or an older agent cannot take.
    if is_written_in_place { Ok(()) } else { outcome }
}

fn finish(agent: &UnixStream, mut writer: impl Write, sent: io::Result<()>) -> Result<(), Failure> {
    let ended = sent.and_then(|()| wire::send(&mut writer, &None::<Item>)).and_then(|()| writer.flush());
    // An agent that gives up says why before it hangs up.
    if let Err(error) = ended
        && !wire::is_hang_up(&error)
    {
        return Err(error.into());
    }
    match wire::receive(agent).doing("hear from the sandbox")? {
        Reply::Done => Ok(()),
        refusal => Err(guest_kernel::Error::from(refusal).into()),
    }
}
