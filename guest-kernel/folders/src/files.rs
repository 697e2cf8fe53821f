//! What a folder, a connection to a folder and a copy-on-write view of one all have in common.

use std::io;

use rustix::fs::FileType;

use crate::protocol::{Access, Attributes, Change, Entry, Handle, MAX_DATA, NewTime, Reply, Request, Target};
use crate::{Errno, Result, path};

/// The most entries of one directory.
const MAX_ENTRIES: usize = 4_000_000;
const MAX_BYTES_OF_NAMES: usize = 256 << 20;
/// The server that has just opened a file again may be lost too.
pub(crate) const MAX_REOPENINGS: usize = 8;
const COPY_BYTES: usize = 64 << 10;
/// The handle of a file that is being read or written whole. A guest's handles count up from 1.
const WHOLE_FILE: Handle = Handle::MAX;

pub trait Files: Send {
    fn call(&mut self, request: Request<'_>) -> Result<Reply>;

    /// How many servers have answered so far. A new one has none of the last one's handles and locks.
    fn servers(&self) -> u64 {
        1
    }

    fn stat(&mut self, path: &[u8]) -> Result<Attributes> {
        self.call(Request::Stat(Target::Path(path)))?.into_attributes()
    }

    /// `None` if there is no such file, or something on the way to it is not a directory.
    fn find(&mut self, path: &[u8]) -> Result<Option<Attributes>> {
        match self.stat(path) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
            found => found.map(Some),
        }
    }

    /// Every entry of a directory, apart from `.` and `..`.
    fn list(&mut self, path: &[u8]) -> Result<Vec<Entry>> {
        let mut all = Vec::new();
        let mut bytes_of_names = 0;
        let mut cookie = 0;
        loop {
            let Reply::Listing { entries, next } = self.call(Request::List { path, cookie })? else {
                return Err(Errno::PROTO);
            };
            let is_stuck = entries.is_empty() && next.is_some();
            if is_stuck || entries.iter().any(|entry| !path::is_name(&entry.name)) {
                return Err(Errno::PROTO);
            }
            bytes_of_names += entries.iter().map(|entry| entry.name.len()).sum::<usize>();
            all.extend(entries);
            match next {
                _ if all.len() > MAX_ENTRIES || bytes_of_names > MAX_BYTES_OF_NAMES => {
                    return Err(Errno::OVERFLOW);
                }
                Some(next) => cookie = next,
                None => return Ok(all),
            }
        }
    }

    fn read_link(&mut self, path: &[u8]) -> Result<Vec<u8>> {
        self.call(Request::ReadLink { path })?.into_bytes()
    }

    /// Makes a regular file that has the bytes of `source`.
    fn write_new(&mut self, path: &[u8], mode: u32, source: &mut dyn io::Read) -> io::Result<()> {
        self.call(Request::Create { path, handle: WHOLE_FILE, mode })?;
        let written = io::copy(&mut io::BufReader::with_capacity(COPY_BYTES, source), &mut Writer(self));
        self.call(Request::Close(WHOLE_FILE))?;
        written?;
        Ok(())
    }
}

impl Reply {
    pub fn into_attributes(self) -> Result<Attributes> {
        match self {
            Self::Attributes(attributes) | Self::Made { entry: attributes, .. } => Ok(attributes),
            _ => Err(Errno::PROTO),
        }
    }

    pub fn into_bytes(self) -> Result<Vec<u8>> {
        match self {
            Self::Bytes(bytes) => Ok(bytes),
            _ => Err(Errno::PROTO),
        }
    }
}

struct Writer<'a, F: ?Sized>(&'a mut F);

impl<F: Files + ?Sized> io::Write for Writer<'_, F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let bytes = &bytes[..bytes.len().min(MAX_DATA as usize)];
        self.0.call(Request::Write { handle: WHOLE_FILE, offset: None, bytes })?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Reads a regular file, up to the size that the file had when it was opened.
pub struct Reader<'a> {
    files: &'a mut dyn Files,
    path: &'a [u8],
    /// Where the next request reads.
    offset: u64,
    size: u64,
    chunk: io::Cursor<Vec<u8>>,
}

impl<'a> Reader<'a> {
    pub fn open(files: &'a mut dyn Files, path: &'a [u8]) -> Result<Self> {
        let opened = files.call(Request::Open { path, handle: WHOLE_FILE, access: Access::Read })?;
        Ok(Self {
            size: opened.into_attributes()?.size,
            files,
            path,
            offset: 0,
            chunk: io::Cursor::default(),
        })
    }

    /// Empty at the end of the file.
    fn next_chunk(&mut self) -> Result<Vec<u8>> {
        let length = u32::try_from(self.size.saturating_sub(self.offset)).unwrap_or(MAX_DATA).min(MAX_DATA);
        if length == 0 {
            return Ok(Vec::new());
        }
        for _ in 0..MAX_REOPENINGS {
            match self.files.call(Request::Read { handle: WHOLE_FILE, offset: self.offset, length }) {
                Err(Errno::BADF) => {
                    self.files.call(Request::Open {
                        path: self.path,
                        handle: WHOLE_FILE,
                        access: Access::Read,
                    })?;
                }
                read => {
                    let chunk = read?.into_bytes()?;
                    self.offset = self.offset.saturating_add(chunk.len() as u64);
                    return Ok(chunk);
                }
            }
        }
        Err(Errno::BADF)
    }

    fn skip_hole(&mut self) {
        match self.files.call(Request::Seek { handle: WHOLE_FILE, offset: self.offset, to_hole: false }) {
            Ok(Reply::Offset(data)) => self.offset = data.max(self.offset),
            Err(Errno::NXIO) => self.offset = self.size,
            // The file system cannot find holes.
            _ => {}
        }
    }
}

impl io::Read for Reader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.chunk.position() == self.chunk.get_ref().len() as u64 {
            self.chunk = io::Cursor::new(self.next_chunk()?);
        }
        self.chunk.read(buffer)
    }
}

impl Drop for Reader<'_> {
    fn drop(&mut self) {
        let _ = self.files.call(Request::Close(WHOLE_FILE));
    }
}

/// What a copy of a regular file holds.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Contents {
    Whole,
    /// One hole of the file's size.
    Blank,
}

/// One file of one folder.
pub(crate) struct Located<'a> {
    pub files: &'a mut dyn Files,
    pub path: &'a [u8],
}

/// Makes `to` like `from`, which has these attributes. A directory's copy is empty.
pub(crate) fn copy(
    from: Located<'_>,
    attributes: &Attributes,
    to: Located<'_>,
    contents: Contents,
) -> Result<()> {
    let Located { files: target, path } = to;
    let mut change = Change {
        accessed: Some(NewTime::At(attributes.accessed)),
        modified: Some(NewTime::At(attributes.modified)),
        ..Change::default()
    };
    match attributes.file_type() {
        FileType::RegularFile => {
            target.call(Request::Create { path, handle: WHOLE_FILE, mode: attributes.mode })?;
            let size =
                if contents == Contents::Whole { copy_data(from, target) } else { Ok(attributes.size) };
            target.call(Request::Close(WHOLE_FILE))?;
            change.size = Some(size?);
        }
        FileType::Symlink => {
            _ = target.call(Request::Symlink { path, target: &from.files.read_link(from.path)? })?
        }
        _ => _ = target.call(Request::Make { path, mode: attributes.mode })?,
    }
    target.call(Request::Change(Target::Path(path), change))?;
    Ok(())
}

/// Leaves out holes and long runs of zeros. Returns the file's size.
fn copy_data(from: Located<'_>, to: &mut dyn Files) -> Result<u64> {
    let mut reader = Reader::open(from.files, from.path)?;
    loop {
        let offset = reader.offset;
        let chunk = reader.next_chunk()?;
        if chunk.is_empty() {
            return Ok(reader.offset.min(reader.size));
        }
        if chunk.iter().all(|&byte| byte == 0) {
            reader.skip_hole();
        } else {
            to.call(Request::Write { handle: WHOLE_FILE, offset: Some(offset), bytes: &chunk })?;
        }
    }
}
