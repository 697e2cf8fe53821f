//! Writes changes in the format of `git diff --binary`, which git-diff(1) and git-apply(1) describe.

use std::ffi::OsStr;
use std::fmt::Write as _;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use flate2::Compression;
use flate2::write::ZlibEncoder;
use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY};
use shared_folders::{Files, Reader};
use similar::{Algorithm, DiffOp, DiffTag};

use super::collect::{Change, Side, Store};
use super::plan::HostFolder;
use crate::sandbox::Failure;

const CONTEXT_LINES: usize = 3;
/// After this long, the search for the shortest diff of one file settles for a longer one.
const DIFF_TIMEOUT: Duration = Duration::from_secs(2);
const BASE85: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
/// A line of a binary patch starts with the letter for its number of bytes.
const LINE_LENGTHS: &[u8; 52] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
const SYMLINK_MODE: &str = "120000";

/// What git knows of a file.
#[derive(PartialEq)]
struct Blob {
    mode: &'static str,
    bytes: Vec<u8>,
}

/// What a sandbox has changed in one file of a copy-on-write mount.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct FilePatch {
    /// The file's path within the mount. The guest chooses it: escape it before it reaches a terminal.
    pub path: PathBuf,
    /// The change, for `git apply`. The texts of several files can be joined.
    pub text: Vec<u8>,
    /// Whether the file is taken for binary, and so has no count of lines.
    pub is_binary: bool,
    /// How many lines the file gains.
    pub insertions: usize,
    /// How many lines the file loses.
    pub deletions: usize,
}

impl FilePatch {
    fn empty(name: &[u8], is_binary: bool) -> Self {
        Self { path: OsStr::from_bytes(name).into(), is_binary, ..Self::default() }
    }
}

/// A directory has no patch, and a file that becomes a symlink has two. With `is_counted_only`, the text may be missing.
pub(super) fn of_change(
    store: &mut Store,
    host: Option<&mut HostFolder>,
    change: &Change,
    name: &[u8],
    is_counted_only: bool,
) -> Result<Vec<FilePatch>, Failure> {
    let blobs = read_old(store, host, change).and_then(|old| Ok((old, read_side(store, change, Side::New)?)));
    let (old, new) = match blobs {
        Err(error) if error.kind() == io::ErrorKind::FileTooLarge && is_counted_only => {
            return Ok(vec![FilePatch::empty(name, true)]);
        }
        blobs => blobs.map_err(|error| format!("cannot make a patch of {}: {error}", change.name()))?,
    };
    let is_symlink = |blob: &Blob| blob.mode == SYMLINK_MODE;
    Ok(match (&old, &new) {
        _ if old == new => Vec::new(),
        (Some(old), Some(new)) if is_symlink(old) != is_symlink(new) => {
            vec![of_file(name, Some(old), None)?, of_file(name, None, Some(new))?]
        }
        _ => vec![of_file(name, old.as_ref(), new.as_ref())?],
    })
}

fn read_old(store: &mut Store, host: Option<&mut HostFolder>, change: &Change) -> io::Result<Option<Blob>> {
    if !change.lacks_original() {
        return read_side(store, change, Side::Old);
    }
    if let Some(host) = host
        && host.has(store, change, Side::Old)?
    {
        let path = host.locate(&change.path);
        return read_blob(&mut host.folder, &path, change, Side::Old, store.max_file_bytes);
    }
    Err(io::Error::new(
        io::ErrorKind::FileTooLarge,
        "it was too large to be kept, and this machine has its original no more",
    ))
}

fn read_side(store: &mut Store, change: &Change, side: Side) -> io::Result<Option<Blob>> {
    read_blob(&mut *store.files, &side.path_in_store(&change.path), change, side, store.max_file_bytes)
}

fn read_blob(
    files: &mut dyn Files,
    path: &[u8],
    change: &Change,
    side: Side,
    max_bytes: u64,
) -> io::Result<Option<Blob>> {
    let Some(attributes) = change.side(side).filter(|attributes| !attributes.is_dir()) else {
        return Ok(None);
    };
    if attributes.file_type().is_symlink() {
        return Ok(Some(Blob { mode: SYMLINK_MODE, bytes: files.read_link(path)? }));
    }
    if attributes.size > max_bytes {
        let why = format!("it is over the limit of {} MiB; `apply` has no such limit", max_bytes >> 20);
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, why));
    }
    let mut bytes = Vec::new();
    Reader::open(files, path)?.take(max_bytes).read_to_end(&mut bytes)?;
    Ok(Some(Blob { mode: if attributes.mode & 0o100 == 0 { "100644" } else { "100755" }, bytes }))
}

/// Quotes a path as git does, if it is not plain ASCII.
pub(crate) fn quote(path: &[u8]) -> String {
    let mut escaped = String::new();
    for &byte in path {
        match byte {
            b'"' | b'\\' => escaped.extend(['\\', char::from(byte)]),
            b' '..=b'~' => escaped.push(char::from(byte)),
            _ => _ = write!(escaped, "\\{byte:03o}"),
        }
    }
    if escaped.len() == path.len() { escaped } else { format!("\"{escaped}\"") }
}

fn object_id(blob: Option<&Blob>) -> String {
    let Some(Blob { bytes, .. }) = blob else { return "0".repeat(40) };
    let mut hash = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
    hash.update(format!("blob {}\0", bytes.len()).as_bytes());
    hash.update(bytes);
    hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Comparing lines takes memory for each, so a file with very many counts as binary.
fn is_binary(bytes: &[u8]) -> bool {
    const MAX_LINES: usize = 4_000_000;
    bytes.contains(&0) || bytes.split(|&byte| byte == b'\n').nth(MAX_LINES).is_some()
}

fn of_file(name: &[u8], old: Option<&Blob>, new: Option<&Blob>) -> io::Result<FilePatch> {
    let [old_name, new_name] = [b"a/", b"b/"].map(|prefix| quote(&[prefix, name].concat()));
    let [old_bytes, new_bytes] = [old, new].map(|blob| blob.map_or(&[][..], |blob| &blob.bytes));
    let binary = is_binary(old_bytes) || is_binary(new_bytes);
    let mut patch = FilePatch::empty(name, binary);
    let text = &mut patch.text;
    writeln!(text, "diff --git {old_name} {new_name}")?;
    let mut same_mode = String::new();
    match (old, new) {
        (Some(old), Some(new)) if old.mode == new.mode => same_mode = format!(" {}", old.mode),
        (Some(old), Some(new)) => writeln!(text, "old mode {}\nnew mode {}", old.mode, new.mode)?,
        (Some(old), None) => writeln!(text, "deleted file mode {}", old.mode)?,
        (None, new) => writeln!(text, "new file mode {}", new.map_or("", |new| new.mode))?,
    }
    if object_id(old) != object_id(new) {
        writeln!(text, "index {}..{}{same_mode}", object_id(old), object_id(new))?;
    }
    if old_bytes == new_bytes {
        return Ok(patch);
    }
    if binary {
        writeln!(text, "GIT binary patch")?;
        // The second lets the patch be reversed.
        write_literal(text, new_bytes)?;
        write_literal(text, old_bytes)?;
        return Ok(patch);
    }
    for (marker, blob, label) in [("---", old, old_name), ("+++", new, new_name)] {
        // The tab says where a name with spaces ends.
        let label = if blob.is_none() {
            "/dev/null".into()
        } else if label.contains(' ') {
            label + "\t"
        } else {
            label
        };
        writeln!(text, "{marker} {label}")?;
    }
    write_hunks(&mut patch, old_bytes, new_bytes)?;
    Ok(patch)
}

fn write_literal(text: &mut Vec<u8>, bytes: &[u8]) -> io::Result<()> {
    let mut deflater = ZlibEncoder::new(Vec::new(), Compression::fast());
    deflater.write_all(bytes)?;
    writeln!(text, "literal {}", bytes.len())?;
    for line in deflater.finish()?.chunks(LINE_LENGTHS.len()) {
        text.push(LINE_LENGTHS[line.len() - 1]);
        for group in line.chunks(4) {
            let mut word = [0; 4];
            word[..group.len()].copy_from_slice(group);
            let number = u32::from_be_bytes(word);
            text.extend((0..5).rev().map(|place| BASE85[(number / 85_u32.pow(place) % 85) as usize]));
        }
        text.push(b'\n');
    }
    writeln!(text)
}

/// Only a line feed ends a line, as in git.
fn write_hunks(patch: &mut FilePatch, old: &[u8], new: &[u8]) -> io::Result<()> {
    let text = &mut patch.text;
    let [old, new] = [old, new].map(|bytes| bytes.split_inclusive(|&byte| byte == b'\n').collect::<Vec<_>>());
    let deadline = Some(Instant::now() + DIFF_TIMEOUT);
    let operations = similar::capture_diff_slices_deadline(Algorithm::Myers, &old, &new, deadline);
    for hunk in similar::group_diff_ops(operations, CONTEXT_LINES) {
        let span = |range_of: fn(&DiffOp) -> std::ops::Range<usize>| {
            let length: usize = hunk.iter().map(|operation| range_of(operation).len()).sum();
            let start =
                hunk.iter().map(range_of).find(|range| !range.is_empty()).map_or(0, |range| range.start + 1);
            format!("{start},{length}")
        };
        writeln!(text, "@@ -{} +{} @@", span(DiffOp::old_range), span(DiffOp::new_range))?;
        for operation in &hunk {
            let (tag, old_range, new_range) = operation.as_tag_tuple();
            if tag == DiffTag::Equal {
                write_lines(text, b' ', &old[old_range]);
                continue;
            }
            patch.deletions += old_range.len();
            patch.insertions += new_range.len();
            write_lines(text, b'-', &old[old_range]);
            write_lines(text, b'+', &new[new_range]);
        }
    }
    Ok(())
}

fn write_lines(text: &mut Vec<u8>, marker: u8, lines: &[&[u8]]) {
    for line in lines {
        text.push(marker);
        text.extend(*line);
        if !line.ends_with(b"\n") {
            text.extend(b"\n\\ No newline at end of file\n");
        }
    }
}
