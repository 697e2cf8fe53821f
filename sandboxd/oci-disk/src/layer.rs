//! Applies a layer, which is a tar archive of changes.

use std::collections::BTreeMap;
use std::io::{self, Read};

use tar::{Entry, EntryType};

use crate::entries::{MAX_PATH, Records, each_entry, entry_path};
use crate::ext4::Disk;
use crate::tree::{Attributes, Body, Node, Tree};
use crate::{About, Error, Result, refuse};

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";

pub(crate) fn apply(reader: &mut dyn Read, tree: &mut Tree, disk: &mut Disk<'_>) -> Result<()> {
    tree.begin_layer();
    // Some tools end a layer with its last file's last byte, and Docker takes that.
    each_entry(&mut reader.chain(io::repeat(0).take(1024)), |entry, records| {
        let path = records.get(&b"path"[..]).cloned().unwrap_or_else(|| entry.path_bytes().into());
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
    let (attributes, kind) = (attributes(entry.header(), records, disk)?, entry.header().entry_type());
    let target = records.get(&b"linkpath"[..]).cloned();
    let target = target.unwrap_or_else(|| entry.link_name_bytes().unwrap_or_default().into());
    let device = || {
        let (major, minor) = (entry.header().device_major()?, entry.header().device_minor()?);
        io::Result::Ok((major.unwrap_or(0), minor.unwrap_or(0)))
    };
    let body = match kind {
        EntryType::Link => {
            let target = entry_path(&target)?;
            if !target.last().is_some_and(|name| name.starts_with(WHITEOUT)) {
                return tree.link(names, &target);
            }
            // Those tools may also store an empty file as a link to a whiteout.
            Body::File(disk.store(io::empty())?)
        }
        EntryType::Directory => Body::Dir(BTreeMap::new()),
        EntryType::Regular if entry.path_bytes().ends_with(b"/") => Body::Dir(BTreeMap::new()),
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => Body::File(disk.store(entry)?),
        EntryType::Symlink if (1..MAX_PATH).contains(&target.len()) && !target.contains(&0) => {
            Body::Symlink(target)
        }
        EntryType::Symlink => return refuse("its target is empty or too long"),
        EntryType::Char => Body::Char(device()?),
        EntryType::Block => Body::Block(device()?),
        EntryType::Fifo => Body::Fifo,
        other => return refuse(format!("its type, {other:?}, is not known")),
    };
    tree.add(names, Node { attributes, body })
}

fn attributes(header: &tar::Header, records: &Records, disk: &mut Disk<'_>) -> Result<Attributes> {
    if records.keys().any(|key| key.starts_with(b"GNU.sparse.")) {
        return refuse("sparse files in the PAX form are not supported");
    }
    let text = |key: &str| str::from_utf8(records.get(key.as_bytes())?).ok();
    // Some writers leave a number blank for 0.
    let id = |key, short: io::Result<u64>| {
        let id = text(key).and_then(|text| text.parse().ok()).unwrap_or(short.unwrap_or(0));
        u32::try_from(id).map_err(|_| Error("its owner is too large".into()))
    };
    let seconds = header.mtime().unwrap_or(0).try_into().unwrap_or(0);
    let xattrs =
        records.iter().filter_map(|(key, value)| Some((key.strip_prefix(b"SCHILY.xattr.")?, &value[..])));
    Ok(Attributes {
        mode: (header.mode()? & 0o7777) as u16,
        uid: id("uid", header.uid())?,
        gid: id("gid", header.gid())?,
        time: text("mtime").and_then(parse_time).unwrap_or((seconds, 0)),
        xattrs: disk.store_xattrs(xattrs.collect())?,
    })
}

fn parse_time(text: &str) -> Option<(i64, u32)> {
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    Some((seconds.parse().ok()?, format!("{fraction:0<9.9}").parse().ok()?))
}
