//! Applies a layer, which is a tar archive of changes.

use std::collections::BTreeMap;
use std::io::{self, Read};

use tar::{Entry, EntryType};

use crate::entries::{MAX_PATH, Records, each_entry, entry_path};
use crate::ext4::Disk;
use crate::tree::{Attributes, Body, Device, Node, Timestamp, Tree};
use crate::{About, Error, Result, refuse};

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";

pub(crate) fn apply(reader: &mut dyn Read, tree: &mut Tree, disk: &mut Disk<'_>) -> Result<()> {
    tree.begin_layer();
    // Some tools end a layer with its last file's last byte, and Docker accepts that.
    let mut padded = reader.chain(io::repeat(0).take(1024));
    each_entry(&mut padded, |entry, records| {
        let path = match records.get(&b"path"[..]) {
            Some(path) => path.clone(),
            None => entry.path_bytes().into(),
        };
        let names = entry_path(&path)?;
        apply_entry(entry, records, &names, tree, disk).about(crate::quoted(&path))
    })
}

fn apply_entry(
    entry: &mut Entry<'_, &mut dyn Read>,
    records: &Records,
    names: &[&[u8]],
    tree: &mut Tree,
    disk: &mut Disk<'_>,
) -> Result<()> {
    // A whiteout is known by its name alone: some tools store it as a hard link.
    match names.split_last() {
        Some((&OPAQUE, dir)) => return tree.make_opaque(dir),
        Some((name, dir)) if name.starts_with(WHITEOUT) => {
            return tree.white_out(dir, &name[WHITEOUT.len()..]);
        }
        _ => {}
    }
    let attributes = attributes(entry.header(), records, disk)?;
    let target = match records.get(&b"linkpath"[..]) {
        Some(target) => target.clone(),
        None => entry.link_name_bytes().unwrap_or_default().into(),
    };
    let body = match entry.header().entry_type() {
        EntryType::Link => {
            let target = entry_path(&target)?;
            let is_to_whiteout = target.last().is_some_and(|name| name.starts_with(WHITEOUT));
            if !is_to_whiteout {
                return tree.link(names, &target);
            }
            // Some tools store an empty file as a hard link to a whiteout.
            Body::File(disk.store(io::empty())?)
        }
        EntryType::Directory => Body::Dir(BTreeMap::new()),
        EntryType::Regular if entry.path_bytes().ends_with(b"/") => Body::Dir(BTreeMap::new()),
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => Body::File(disk.store(entry)?),
        EntryType::Symlink if (1..MAX_PATH).contains(&target.len()) && !target.contains(&0) => {
            Body::Symlink(target)
        }
        EntryType::Symlink => return refuse("its target is empty or too long"),
        EntryType::Char => Body::Char(device(entry.header())?),
        EntryType::Block => Body::Block(device(entry.header())?),
        EntryType::Fifo => Body::Fifo,
        other => return refuse(format!("its type, {other:?}, is not known")),
    };
    tree.add(names, Node { attributes, body })
}

fn attributes(header: &tar::Header, records: &Records, disk: &mut Disk<'_>) -> Result<Attributes> {
    if records.keys().any(|key| key.starts_with(b"GNU.sparse.")) {
        return refuse("sparse files in the PAX form are not supported");
    }
    let mut xattrs = Vec::new();
    for (key, value) in records {
        if let Some(name) = key.strip_prefix(b"SCHILY.xattr.") {
            xattrs.push((name, value.as_slice()));
        }
    }
    Ok(Attributes {
        mode: (header.mode()? & 0o7777) as u16,
        uid: owner_id(text_record(records, "uid"), header.uid())?,
        gid: owner_id(text_record(records, "gid"), header.gid())?,
        time: modification_time(header, records),
        xattr_block: disk.store_xattrs(&xattrs)?,
    })
}

fn text_record<'a>(records: &'a Records, key: &str) -> Option<&'a str> {
    str::from_utf8(records.get(key.as_bytes())?).ok()
}

/// A PAX record wins over the header's field, which some writers leave blank for 0.
fn owner_id(record: Option<&str>, in_header: io::Result<u64>) -> Result<u32> {
    let in_record = record.and_then(|text| text.parse().ok());
    let id = in_record.unwrap_or(in_header.unwrap_or(0));
    u32::try_from(id).map_err(|_| Error("its owner is too large".into()))
}

fn modification_time(header: &tar::Header, records: &Records) -> Timestamp {
    if let Some(time) = text_record(records, "mtime").and_then(parse_time) {
        return time;
    }
    let seconds = header.mtime().unwrap_or(0);
    Timestamp { seconds: seconds.try_into().unwrap_or(0), nanoseconds: 0 }
}

/// `text` is `SECONDS[.FRACTION]`.
fn parse_time(text: &str) -> Option<Timestamp> {
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    let nine_digits = format!("{fraction:0<9.9}");
    Some(Timestamp { seconds: seconds.parse().ok()?, nanoseconds: nine_digits.parse().ok()? })
}

fn device(header: &tar::Header) -> io::Result<Device> {
    Ok(Device { major: header.device_major()?.unwrap_or(0), minor: header.device_minor()?.unwrap_or(0) })
}
