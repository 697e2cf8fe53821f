//! A file's packed form. It is one zstd frame that holds a magic line, the file's length, and then the offset and
//! the bytes of each chunk that is not all zeros.

use std::fs::File;
use std::io::{self, BufRead, Read, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::SeekFrom;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

const MAGIC: &[u8; 12] = b"sbxparcel 1\n";
const CHUNK_BYTES: usize = 64 << 10;
const MAX_FILE_BYTES: u64 = 1 << 40;
/// Follows the last chunk, in place of an offset.
const END_MARKER: u64 = u64::MAX;
/// Higher levels save a tenth of the size, and take twice as long.
const ZSTD_LEVEL: i32 = 1;

/// The name and the hash of one file of a folder.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileDigest {
    /// The file's name in its folder.
    pub name: String,
    /// BLAKE3 of the file's packed form before compression, in hex.
    pub hash: String,
}

impl FileDigest {
    /// Checks that the name and the hash are both safe to use as a component of a path.
    pub(crate) fn check(&self) -> io::Result<()> {
        let is_safe = |text: &str| {
            (1..=64).contains(&text.len()) && text.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-')
        };
        if !is_safe(&self.name) || !is_safe(&self.hash) {
            let shortened = format!("{:.80}", self.name);
            return Err(damaged(&format!("{shortened:?} cannot name a file")));
        }
        Ok(())
    }
}

/// An open file whose hash is known.
#[derive(Debug)]
pub struct HashedFile {
    /// The file's name and hash, which [`digest`](Self::digest) also returns.
    pub label: FileDigest,
    pub(crate) file: File,
}

impl HashedFile {
    /// The file's name and hash.
    pub fn digest(&self) -> &FileDigest {
        &self.label
    }

    /// Writes the file's packed form. After an error, throw away what was written.
    pub fn pack(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut encoder = zstd::Encoder::new(out, ZSTD_LEVEL)?;
        if serialize(&self.file, &mut encoder)? != self.digest().hash {
            return Err(damaged(&format!("the file {} has changed", self.digest().name)));
        }
        encoder.finish()?;
        Ok(())
    }
}

pub(crate) fn damaged(why: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("it is damaged: {why}"))
}

pub(crate) fn hash(file: &File) -> io::Result<String> {
    serialize(file, &mut io::sink())
}

fn chunk_length(offset: u64, file_length: u64) -> usize {
    usize::try_from(file_length - offset).map_or(CHUNK_BYTES, |left| left.min(CHUNK_BYTES))
}

/// Writes the packed form without compression, and returns its hash. Neither depends on where the file has holes.
fn serialize(file: &File, out: &mut dyn Write) -> io::Result<String> {
    let length = file.metadata()?.len();
    let mut hasher = blake3::Hasher::new();
    let mut write = |bytes: &[u8]| {
        hasher.update(bytes);
        out.write_all(bytes)
    };
    write(MAGIC)?;
    write(&length.to_le_bytes())?;

    let mut buffer = vec![0; CHUNK_BYTES];
    let zeros = vec![0; CHUNK_BYTES];
    let mut offset = 0;
    while offset < length {
        match rustix::fs::seek(file, SeekFrom::Data(offset)) {
            Ok(data) => offset = data - data % CHUNK_BYTES as u64,
            // The rest of the file is a hole.
            Err(Errno::NXIO) => break,
            // The file system cannot find holes, so every chunk is read.
            Err(_) => {}
        }
        let chunk = &mut buffer[..chunk_length(offset, length)];
        file.read_exact_at(chunk, offset)?;
        if *chunk != zeros[..chunk.len()] {
            write(&offset.to_le_bytes())?;
            write(chunk)?;
        }
        offset += CHUNK_BYTES as u64;
    }
    write(&END_MARKER.to_le_bytes())?;
    Ok(hasher.finalize().to_string())
}

/// Creates the file at `path`, synced and read-only, from a packed form. Reads no further than the frame's end.
pub(crate) fn unpack(from: &mut dyn BufRead, digest: &FileDigest, path: &Path) -> io::Result<()> {
    let decoder = zstd::Decoder::with_buffer(from)?.single_frame();
    let mut reader = HashingReader { inner: decoder, hasher: blake3::Hasher::new() };
    let mut magic = [0; MAGIC.len()];
    reader.fill(&mut magic)?;
    let length = reader.read_u64()?;
    if magic != *MAGIC || length > MAX_FILE_BYTES {
        return Err(damaged("a file is not in this version's format, or is over the limit of 1 TiB"));
    }

    let file = File::options().write(true).create_new(true).mode(0o444).open(path)?;
    let mut buffer = vec![0; CHUNK_BYTES];
    let mut min_offset = 0;
    loop {
        let offset = reader.read_u64()?;
        if offset == END_MARKER {
            break;
        }
        if !(min_offset..length).contains(&offset) {
            return Err(damaged("a file's chunks are out of order"));
        }
        let chunk = &mut buffer[..chunk_length(offset, length)];
        reader.fill(chunk)?;
        file.write_all_at(chunk, offset)?;
        min_offset = offset + CHUNK_BYTES as u64;
    }

    let has_trailing_bytes = reader.inner.read(&mut [0; 8])? > 0;
    if has_trailing_bytes || reader.hasher.finalize().to_string() != digest.hash {
        return Err(damaged(&format!("the checksum of {} is wrong", digest.name)));
    }
    file.set_len(length)?;
    file.sync_all()
}

struct HashingReader<R> {
    inner: R,
    hasher: blake3::Hasher,
}

impl<R: Read> HashingReader<R> {
    fn fill(&mut self, bytes: &mut [u8]) -> io::Result<()> {
        self.inner.read_exact(bytes).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => damaged("it ends too soon"),
            _ => error,
        })?;
        self.hasher.update(bytes);
        Ok(())
    }

    fn read_u64(&mut self) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.fill(&mut bytes)?;
        Ok(u64::from_le_bytes(bytes))
    }
}
