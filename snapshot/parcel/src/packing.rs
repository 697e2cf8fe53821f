//! One file as a zstd frame: a magic line, its length, and each piece that is not zeros behind its offset.

use std::fs::File;
use std::io::{self, BufRead, Read, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::SeekFrom;

use crate::{Label, Parcel, damaged};

const MAGIC: &[u8; 12] = b"sbxparcel 1\n";
const PIECE: usize = 64 << 10;
const MAX_LENGTH: u64 = 1 << 40;
const END: u64 = u64::MAX;
/// Higher levels save a tenth, and take twice as long.
const LEVEL: i32 = 1;

fn piece_length(offset: u64, length: u64) -> usize {
    usize::try_from(length - offset).map_or(PIECE, |left| left.min(PIECE))
}

/// Returns the hash of what it wrote, which does not depend on where the file has holes.
fn serialize(file: &File, out: &mut dyn Write) -> io::Result<String> {
    let (length, mut hasher) = (file.metadata()?.len(), blake3::Hasher::new());
    let mut emit = |bytes: &[u8]| out.write_all(bytes).map(|()| _ = hasher.update(bytes));
    emit(&[&MAGIC[..], &length.to_le_bytes()].concat())?;
    let (mut buffer, zeros, mut offset) = (vec![0; PIECE], vec![0; PIECE], 0);
    while offset < length {
        offset = match rustix::fs::seek(file, SeekFrom::Data(offset)) {
            Err(rustix::io::Errno::NXIO) => break,
            found => found.map_or(offset, |data| data - data % PIECE as u64),
        };
        let piece = &mut buffer[..piece_length(offset, length)];
        file.read_exact_at(piece, offset)?;
        if *piece != zeros[..piece.len()] {
            emit(&offset.to_le_bytes()).and_then(|()| emit(piece))?;
        }
        offset += PIECE as u64;
    }
    emit(&END.to_le_bytes())?;
    Ok(hasher.finalize().to_string())
}

pub(crate) fn hash(file: &File) -> io::Result<String> {
    serialize(file, &mut io::sink())
}

impl Parcel {
    /// Writes its packed form. After an error, throw away what was written.
    pub fn pack(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut encoder = zstd::Encoder::new(out, LEVEL)?;
        if serialize(&self.file, &mut encoder)? != self.label.hash {
            return Err(damaged(&format!("the file {} has changed", self.label.name)));
        }
        encoder.finish().map(drop)
    }
}

/// Makes the file at `path`, synced and read-only, and reads no further than its frame.
pub(crate) fn unpack(from: &mut dyn BufRead, label: &Label, path: &Path) -> io::Result<()> {
    let (mut decoder, mut hasher) = (zstd::Decoder::with_buffer(from)?.single_frame(), blake3::Hasher::new());
    let mut take = |bytes: &mut [u8]| match decoder.read_exact(bytes) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Err(damaged("it ends too soon")),
        read => read.map(|()| _ = hasher.update(bytes)),
    };
    let (mut magic, mut word, mut buffer) = ([0; MAGIC.len()], [0; 8], vec![0; PIECE]);
    take(&mut magic).and_then(|()| take(&mut word))?;
    let (length, mut least) = (u64::from_le_bytes(word), 0);
    if magic != *MAGIC || length > MAX_LENGTH {
        return Err(damaged("it is not in this version's format, or is over the limit of 1 TiB"));
    }
    let file = File::options().write(true).create_new(true).mode(0o444).open(path)?;
    while let Some(offset) =
        take(&mut word).map(|()| Some(u64::from_le_bytes(word)).filter(|&it| it != END))?
    {
        if !(least..length).contains(&offset) {
            return Err(damaged("its pieces are out of order"));
        }
        let piece = &mut buffer[..piece_length(offset, length)];
        take(piece).and_then(|()| file.write_all_at(piece, offset))?;
        least = offset + PIECE as u64;
    }
    if decoder.read(&mut word)? > 0 || hasher.finalize().to_string() != label.hash {
        return Err(damaged(&format!("the checksum of {} is wrong", label.name)));
    }
    file.set_len(length).and_then(|()| file.sync_all())
}
