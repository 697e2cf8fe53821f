//! Reads a stranger's tar archive, which may be compressed, within limits.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io::{self, BufRead, Read, Seek, SeekFrom};
use std::rc::Rc;

use tar::{Entry, EntryType, Header};

use crate::{Result, refuse};

const GZIP: &[u8] = b"\x1f\x8b";
const ZSTD: &[u8] = b"\x28\xb5\x2f\xfd";
/// A stream may grow to `FREE_GROWTH` plus `MAX_RATIO` times its size.
const FREE_GROWTH: u64 = 1 << 30;
const MAX_RATIO: u64 = 100;
/// The tar crate holds long names and attributes in memory.
const MAX_HEADERS: u64 = 1 << 20;
pub(crate) const MAX_PATH: usize = 4096;
const MAX_NAME: usize = 255;
const BLOCK: usize = 512;

/// Fails once its allowance is read.
pub(crate) struct Budget<R> {
    inner: R,
    left: Allowance,
    why: &'static str,
}

#[derive(Clone)]
pub(crate) struct Allowance(Rc<Cell<u64>>);

impl Allowance {
    pub(crate) fn allow_headers(&self) {
        self.0.set(MAX_HEADERS);
    }
}

impl<R> Budget<R> {
    /// For a tar archive's headers.
    pub(crate) fn over(inner: R) -> (Self, Allowance) {
        let left = Allowance(Rc::new(Cell::new(MAX_HEADERS)));
        (Self { inner, left: left.clone(), why: "an entry's headers are over the limit of 1 MiB" }, left)
    }
}

impl<R: Read> Read for Budget<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.inner.read(buffer)?;
        let left = self.left.0.get().checked_sub(length as u64).ok_or_else(|| io::Error::other(self.why))?;
        self.left.0.set(left);
        Ok(length)
    }
}

impl<R: Seek> Seek for Budget<R> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.inner.seek(to)
    }
}

pub(crate) fn is_compressed(start: &[u8]) -> bool {
    start.starts_with(GZIP) || start.starts_with(ZSTD) || is_skippable_frame(start)
}

/// Some tools open a zstd stream with their own metadata.
fn is_skippable_frame(start: &[u8]) -> bool {
    matches!(start, [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..])
}

/// Undoes gzip or zstd, if either is there, on a stream of `size` bytes. A decompression bomb fails.
pub fn decompress<'a>(mut reader: impl BufRead + 'a, size: u64) -> io::Result<impl Read + 'a> {
    let start = reader.fill_buf()?;
    let inner: Box<dyn Read> = if start.starts_with(GZIP) {
        Box::new(flate2::bufread::MultiGzDecoder::new(reader))
    } else if is_compressed(start) {
        Box::new(zstd::Decoder::with_buffer(reader)?)
    } else {
        Box::new(reader)
    };
    let left = Allowance(Rc::new(Cell::new(size.saturating_mul(MAX_RATIO).saturating_add(FREE_GROWTH))));
    let why = "it looks like a decompression bomb: it grows past 1 GiB plus 100 times its size";
    Ok(Budget { inner, left, why })
}

/// An entry's PAX records.
pub type Records = BTreeMap<Vec<u8>, Vec<u8>>;

/// Keeps a copy of what is read while there is somewhere to put it.
struct Recorded<'a, R>(R, &'a RefCell<Option<Vec<u8>>>);

impl<R: Read> Read for Recorded<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        self.1.borrow_mut().iter_mut().for_each(|copy| copy.extend(&buffer[..length]));
        Ok(length)
    }
}

/// Calls `visit` with each entry of a tar archive, none of whose headers can fill our memory.
pub fn each_entry<E: From<io::Error>>(
    reader: &mut dyn Read,
    mut visit: impl FnMut(&mut Entry<'_, &mut dyn Read>, &Records) -> std::result::Result<(), E>,
) -> std::result::Result<(), E> {
    let ((reader, allowance), headers) = (Budget::over(reader), RefCell::new(Some(Vec::new())));
    for entry in tar::Archive::new(&mut Recorded(reader, &headers) as &mut dyn Read).entries()? {
        let mut entry = entry?;
        if entry.size() > crate::ext4::MAX_CONTENT {
            return Err(io::Error::other("a file is over the limit of 32 GiB").into());
        }
        let records = pax_records(&headers.take().unwrap_or_default());
        let records = records.ok_or_else(|| io::Error::other("an entry's PAX records are malformed"))?;
        allowance.0.set(u64::MAX);
        if entry.header().entry_type() != EntryType::XGlobalHeader {
            visit(&mut entry, &records)?;
        }
        io::copy(&mut entry, &mut io::sink())?;
        allowance.allow_headers();
        headers.replace(Some(Vec::new()));
    }
    Ok(())
}

/// The tar crate splits records at newlines, which a binary attribute may hold. `headers` start with the
/// padding of the entry before.
fn pax_records(headers: &[u8]) -> Option<Records> {
    let (mut rest, mut records) = (&headers[headers.len() % BLOCK..], Records::new());
    loop {
        let header = Header::from_byte_slice(rest.split_off(..BLOCK)?);
        let kind = header.entry_type();
        if rest.is_empty()
            || !matches!(kind, EntryType::XHeader | EntryType::GNULongName | EntryType::GNULongLink)
        {
            return Some(records);
        }
        let size = usize::try_from(header.entry_size().ok()?).ok()?;
        let mut data = &rest.split_off(..size.checked_next_multiple_of(BLOCK)?)?[..size];
        while kind == EntryType::XHeader && !data.is_empty() {
            let digits = data.iter().position(|&byte| byte == b' ')?;
            let length: usize = str::from_utf8(&data[..digits]).ok()?.parse().ok()?;
            let record = data.split_off(..length)?.get(digits + 1..)?.strip_suffix(b"\n")?;
            let mut parts = record.splitn(2, |&byte| byte == b'=');
            records.insert(parts.next()?.into(), parts.next()?.into());
        }
    }
}

/// The names in an archive's path, from the archive's root. A path that leaves that is refused.
pub fn entry_path(path: &[u8]) -> Result<Vec<&[u8]>> {
    let fail = |why| refuse(format!("the path {} {why}", crate::quoted(path)));
    let mut names = Vec::new();
    for name in path.split(|&byte| byte == b'/') {
        match name {
            _ if path.len() > MAX_PATH || name.len() > MAX_NAME => return fail("is too long"),
            _ if name.contains(&0) => return fail("holds a NUL"),
            b".." if names.pop().is_none() => return fail("escapes the image's root"),
            b"" | b"." | b".." => {}
            name => names.push(name),
        }
    }
    Ok(names)
}
