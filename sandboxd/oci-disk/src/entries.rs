//! Reads an untrusted tar archive, which may be compressed, within limits.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io::{self, BufRead, Read, Seek, SeekFrom};
use std::rc::Rc;

use tar::{Entry, EntryType, Header};

use crate::{Result, refuse};

const GZIP: &[u8] = b"\x1f\x8b";
const ZSTD: &[u8] = b"\x28\xb5\x2f\xfd";
const XZ: &[u8] = b"\xfd7zXZ\0";
/// `xz -9` needs 65 MiB.
const MAX_XZ_MEMORY_KIB: u32 = 256 << 10;
/// A stream may grow to `FREE_GROWTH` plus `MAX_RATIO` times its size.
const FREE_GROWTH: u64 = 1 << 30;
const MAX_RATIO: u64 = 100;
/// The tar crate holds long names and attributes in memory.
const MAX_HEADERS: u64 = 1 << 20;
pub(crate) const MAX_PATH: usize = 4096;
pub(crate) const MAX_NAME: usize = 255;
const BLOCK: usize = 512;

/// A reader that fails once it has read more than its allowance.
pub(crate) struct Limited<R> {
    inner: R,
    allowance: Allowance,
    /// The error's message.
    why: &'static str,
}

/// The bytes that a [`Limited`] may still read. It is shared, so that it can change while the reader is lent out.
#[derive(Clone)]
pub(crate) struct Allowance(Rc<Cell<u64>>);

impl Allowance {
    fn of(bytes: u64) -> Self {
        Self(Rc::new(Cell::new(bytes)))
    }

    pub(crate) fn reset_for_headers(&self) {
        self.0.set(MAX_HEADERS);
    }

    fn lift(&self) {
        self.0.set(u64::MAX);
    }
}

impl<R> Limited<R> {
    /// Allows the headers of one tar entry.
    pub(crate) fn for_headers(inner: R) -> (Self, Allowance) {
        let allowance = Allowance::of(MAX_HEADERS);
        let why = "an entry's headers are over the limit of 1 MiB";
        let reader = Self { inner, allowance: allowance.clone(), why };
        (reader, allowance)
    }
}

impl<R: Read> Read for Limited<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.inner.read(buffer)?;
        let Some(left) = self.allowance.0.get().checked_sub(length as u64) else {
            return Err(io::Error::other(self.why));
        };
        self.allowance.0.set(left);
        Ok(length)
    }
}

impl<R: Seek> Seek for Limited<R> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.inner.seek(to)
    }
}

pub(crate) fn is_compressed(start: &[u8]) -> bool {
    start.starts_with(GZIP)
        || start.starts_with(ZSTD)
        || is_skippable_frame(start)
        || start.starts_with(XZ)
        || is_bzip2(start)
}

/// The first block's mark counts too, as a plain archive may start with a file named `BZh`.
fn is_bzip2(start: &[u8]) -> bool {
    matches!(start, [b'B', b'Z', b'h', b'1'..=b'9', rest @ ..] if rest.starts_with(b"1AY&SY"))
}

/// Some tools open a zstd stream with their own metadata.
fn is_skippable_frame(start: &[u8]) -> bool {
    matches!(start, [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..])
}

/// Undoes gzip, zstd, xz or bzip2, if one is there, on a stream of `size` bytes. A decompression bomb fails.
pub fn decompress<'a>(mut reader: impl BufRead + 'a, size: u64) -> io::Result<impl Read + 'a> {
    let start = reader.fill_buf()?;
    let inner: Box<dyn Read> = if start.starts_with(GZIP) {
        Box::new(flate2::bufread::MultiGzDecoder::new(reader))
    } else if start.starts_with(XZ) {
        Box::new(lzma_rust2::XzReader::new_mem_limit(reader, true, MAX_XZ_MEMORY_KIB))
    } else if is_bzip2(start) {
        Box::new(bzip2::bufread::MultiBzDecoder::new(reader))
    } else if is_compressed(start) {
        Box::new(zstd::Decoder::with_buffer(reader)?)
    } else {
        Box::new(reader)
    };
    let allowance = Allowance::of(size.saturating_mul(MAX_RATIO).saturating_add(FREE_GROWTH));
    let why = "it looks like a decompression bomb: it grows past 1 GiB plus 100 times its size";
    Ok(Limited { inner, allowance, why })
}

/// An entry's PAX records.
pub type Records = BTreeMap<Vec<u8>, Vec<u8>>;

/// A reader that appends what it reads to `copy`, unless that is `None`.
struct Recorder<'a, R> {
    inner: R,
    copy: &'a RefCell<Option<Vec<u8>>>,
}

impl<R: Read> Read for Recorder<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.inner.read(buffer)?;
        if let Some(copy) = &mut *self.copy.borrow_mut() {
            copy.extend(&buffer[..length]);
        }
        Ok(length)
    }
}

/// Calls `visit` with each entry of a tar archive, none of whose headers can fill our memory.
pub fn each_entry<E: From<io::Error>>(
    reader: &mut dyn Read,
    mut visit: impl FnMut(&mut Entry<'_, &mut dyn Read>, &Records) -> std::result::Result<(), E>,
) -> std::result::Result<(), E> {
    let (reader, allowance) = Limited::for_headers(reader);
    let headers = RefCell::new(Some(Vec::new()));
    let mut recorder = Recorder { inner: reader, copy: &headers };
    for entry in tar::Archive::new(&mut recorder as &mut dyn Read).entries()? {
        let mut entry = entry?;
        if entry.size() > crate::ext4::MAX_CONTENT {
            return Err(io::Error::other("a file is over the limit of 32 GiB").into());
        }
        // An entry's data is neither recorded nor counted as headers.
        let recorded = headers.take().unwrap_or_default();
        allowance.lift();
        let Some(records) = pax_records(&recorded) else {
            return Err(io::Error::other("an entry's PAX records are malformed").into());
        };
        if entry.header().entry_type() != EntryType::XGlobalHeader {
            visit(&mut entry, &records)?;
        }
        io::copy(&mut entry, &mut io::sink())?;
        allowance.reset_for_headers();
        headers.replace(Some(Vec::new()));
    }
    Ok(())
}

/// Finds the PAX records among an entry's raw headers; `None` if they are malformed.
///
/// The tar crate's own parser splits records at newlines, which a binary attribute may hold.
fn pax_records(headers: &[u8]) -> Option<Records> {
    // The recording starts with the padding of the entry before.
    let mut rest = &headers[headers.len() % BLOCK..];
    let mut records = Records::new();
    loop {
        let header = Header::from_byte_slice(rest.split_off(..BLOCK)?);
        let kind = header.entry_type();
        let is_extension =
            matches!(kind, EntryType::XHeader | EntryType::GNULongName | EntryType::GNULongLink);
        if rest.is_empty() || !is_extension {
            return Some(records);
        }
        let size = usize::try_from(header.entry_size().ok()?).ok()?;
        let padded = rest.split_off(..size.checked_next_multiple_of(BLOCK)?)?;
        if kind == EntryType::XHeader {
            records.extend(parse_records(&padded[..size])?);
        }
    }
}

/// Each record is `LENGTH KEY=VALUE\n`, and its length counts all of that.
fn parse_records(mut data: &[u8]) -> Option<Records> {
    let mut records = Records::new();
    while !data.is_empty() {
        let space = data.iter().position(|&byte| byte == b' ')?;
        let length: usize = str::from_utf8(&data[..space]).ok()?.parse().ok()?;
        let record = data.split_off(..length)?;
        let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
        let equals = pair.iter().position(|&byte| byte == b'=')?;
        records.insert(pair[..equals].into(), pair[equals + 1..].into());
    }
    Some(records)
}

/// Splits an archive's path into names, from the archive's root. A path that leaves the root is refused.
pub fn entry_path(path: &[u8]) -> Result<Vec<&[u8]>> {
    let fail = |why| refuse(format!("the path {} {why}", crate::quoted(path)));
    let mut names = Vec::new();
    for name in path.split(|&byte| byte == b'/') {
        if path.len() > MAX_PATH || name.len() > MAX_NAME {
            return fail("is too long");
        }
        if name.contains(&0) {
            return fail("holds a NUL");
        }
        match name {
            b"" | b"." => {}
            b".." if names.is_empty() => return fail("escapes the image's root"),
            b".." => {
                names.pop();
            }
            name => names.push(name),
        }
    }
    Ok(names)
}
