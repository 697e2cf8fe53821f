//! Image layers of any entries. Digests and tar's checksums are made right, so that the parsers are reached.

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../../sandboxd/oci-disk/tests/images/made.rs"]
mod made;

use arbitrary::Arbitrary;
use tar::{Builder, EntryType, Header};

use self::made::{Layer, Made, digest};

/// Few names, so that entries meet one another.
const NAMES: [&str; 8] = ["a", "b", "..", ".", "", ".wh.a", ".wh..wh..opq", "lost+found"];
/// The type flags of tar's entries, with those of PAX and GNU.
const ENTRY_TYPES: [u8; 12] = *b"0123456xgLKS";
const PAX_KEYS: [&str; 8] = [
    "path",
    "linkpath",
    "size",
    "uid",
    "mtime",
    "SCHILY.xattr.user.a",
    "SCHILY.xattr.system.posix_acl_access",
    "SCHILY.xattr.",
];
const HEADER_SIZE: u16 = 512;
/// Where a header holds an entry's path, and a link's target.
const PATH_OFFSET: u16 = 0;
const TARGET_OFFSET: u16 = 157;

#[derive(Arbitrary)]
enum Step<'a> {
    Entry(Entry<'a>),
    PaxRecord { key: u8, value: &'a [u8] },
    Raw(&'a [u8]),
    NextLayer,
}

#[derive(Arbitrary)]
struct Entry<'a> {
    kind: u8,
    path: Components,
    target: Components,
    data: &'a [u8],
    damage: Option<Damage<'a>>,
}

/// Each chooses one of `NAMES`.
type Components = [Option<u8>; 3];

/// Bytes to write over a part of a header.
#[derive(Arbitrary)]
struct Damage<'a> {
    offset: u16,
    bytes: &'a [u8],
}

fn choose<T: Copy>(choices: &[T], index: u8) -> T {
    choices[usize::from(index) % choices.len()]
}

fn join(components: Components) -> String {
    let names: Vec<_> = components.into_iter().flatten().map(|index| choose(&NAMES, index)).collect();
    names.join("/")
}

/// The `tar` crate's own setters refuse such paths as `..`.
fn overwrite(header: &mut Header, offset: u16, bytes: &[u8]) {
    let rest = &mut header.as_mut_bytes()[usize::from(offset % HEADER_SIZE)..];
    let length = bytes.len().min(rest.len());
    rest[..length].copy_from_slice(&bytes[..length]);
}

impl Entry<'_> {
    fn header(&self) -> Header {
        let mut header = Header::new_gnu();
        header.set_entry_type(EntryType::new(choose(&ENTRY_TYPES, self.kind)));
        header.set_mode(0o755);
        header.set_size(self.data.len() as u64);
        overwrite(&mut header, PATH_OFFSET, join(self.path).as_bytes());
        overwrite(&mut header, TARGET_OFFSET, join(self.target).as_bytes());
        if let Some(damage) = &self.damage {
            overwrite(&mut header, damage.offset, damage.bytes);
        }
        header.set_cksum();
        header
    }
}

/// An image gives a disk or an error, and leaves nothing else behind.
pub fn run(bytes: &[u8]) {
    let mut archives = Vec::new();
    let mut layer = Builder::new(Vec::new());
    for step in crate::steps(bytes, 32) {
        match step {
            Step::Entry(entry) => layer.append(&entry.header(), entry.data).unwrap(),
            Step::PaxRecord { key, value } => {
                layer.append_pax_extensions([(choose(&PAX_KEYS, key), value)]).unwrap();
            }
            Step::Raw(bytes) => layer.get_mut().extend(bytes),
            Step::NextLayer => {
                archives.push(layer.into_inner().unwrap());
                layer = Builder::new(Vec::new());
            }
        }
    }
    archives.push(layer.into_inner().unwrap());
    let layers = archives.into_iter().map(|archive| Layer { diff_id: digest(&archive), stored: archive });
    let _ = Made::from_layers(layers.collect()).disk();
}
