//! Image layers of any entries. Digests and tar's checksums are made right, so that the parsers are reached.

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../../sandboxd/oci-disk/tests/images/made.rs"]
mod made;

use arbitrary::Arbitrary;
use tar::{Builder, EntryType, Header};

use self::made::{Made, digest};

/// Few names, so that entries meet one another.
const NAMES: [&str; 8] = ["a", "b", "..", ".", "", ".wh.a", ".wh..wh..opq", "lost+found"];
const RECORDS: [&str; 8] = [
    "path",
    "linkpath",
    "size",
    "uid",
    "mtime",
    "SCHILY.xattr.user.a",
    "SCHILY.xattr.system.posix_acl_access",
    "SCHILY.xattr.",
];

#[derive(Arbitrary)]
enum Step<'a> {
    Entry {
        kind: u8,
        path: [Option<u8>; 3],
        target: [Option<u8>; 3],
        data: &'a [u8],
        damage: Option<(u16, &'a [u8])>,
    },
    Record(u8, &'a [u8]),
    Raw(&'a [u8]),
    NextLayer,
}

fn path(names: [Option<u8>; 3]) -> String {
    Vec::from_iter(names.into_iter().flatten().map(|name| NAMES[usize::from(name) % NAMES.len()])).join("/")
}

/// It makes a disk or an error, and leaves nothing else behind.
pub fn run(bytes: &[u8]) {
    let (mut layers, mut layer) = (Vec::new(), Builder::new(Vec::new()));
    for step in crate::steps(bytes, 32).chain([Step::NextLayer]) {
        match step {
            Step::Entry { kind, path: names, target, data, damage } => {
                let (mut header, kinds) = (Header::new_gnu(), b"0123456xgLKS");
                header.set_entry_type(EntryType::new(kinds[usize::from(kind) % kinds.len()]));
                header.set_mode(0o755);
                header.set_size(data.len() as u64);
                let (names, target) = (path(names), path(target));
                for (at, bytes) in [(0, names.as_bytes()), (157, target.as_bytes())].into_iter().chain(damage)
                {
                    header.as_mut_bytes()[usize::from(at % 512)..]
                        .iter_mut()
                        .zip(bytes)
                        .for_each(|(to, from)| *to = *from);
                }
                header.set_cksum();
                layer.append(&header, data).unwrap();
            }
            Step::Record(key, value) => {
                layer.append_pax_extensions([(RECORDS[usize::from(key) % RECORDS.len()], value)]).unwrap()
            }
            Step::Raw(bytes) => layer.get_mut().extend(bytes),
            Step::NextLayer => {
                layers.push(std::mem::replace(&mut layer, Builder::new(Vec::new())).into_inner().unwrap())
            }
        }
    }
    let _ = Made::of(layers.into_iter().map(|layer| (layer.clone(), digest(&layer))).collect()).disk();
}
