//! The wrapping of every stored record: magic, version, length, postcard and a BLAKE3 checksum.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{At, Error, corrupt};

const VERSION: u32 = 1;
const HEADER: usize = 16;
/// Enough for the index of 64 GiB in which every other block has changed.
const MAX_RECORD: u32 = 128 << 20;

pub(crate) type Checksum = [u8; 32];

/// Encodes `record` in an envelope. Returns the envelope's bytes and its checksum.
pub(crate) fn wrap(magic: [u8; 8], record: &impl Serialize) -> io::Result<(Vec<u8>, Checksum)> {
    let record = postcard::to_stdvec(record).map_err(io::Error::other)?;
    let length = u32::try_from(record.len()).unwrap_or(u32::MAX);
    if length > MAX_RECORD {
        return Err(io::Error::other("its index would be over the limit of 128 MiB"));
    }
    let mut bytes = [&magic[..], &VERSION.to_le_bytes(), &length.to_le_bytes(), &record].concat();
    let checksum: Checksum = blake3::hash(&bytes).into();
    bytes.extend(checksum);
    Ok((bytes, checksum))
}

/// Reads and checks the envelope at `offset` in `file`. Returns its record and its checksum.
pub(crate) fn unwrap<T: DeserializeOwned>(
    magic: [u8; 8],
    file: &File,
    offset: u64,
    path: &Path,
) -> Result<(T, Checksum), Error> {
    let mut header = [0; HEADER];
    file.read_exact_at(&mut header, offset).at(path)?;
    let [found @ .., v0, v1, v2, v3, l0, l1, l2, l3] = header;
    let version = u32::from_le_bytes([v0, v1, v2, v3]);
    let length = u32::from_le_bytes([l0, l1, l2, l3]);
    if found != magic {
        return Err(corrupt(path, "it is not in sandboxd's format"));
    }
    if version > VERSION {
        return Err(Error::Newer { path: path.to_owned(), version });
    }
    if length > MAX_RECORD {
        return Err(corrupt(path, "its record is too long"));
    }
    let mut bytes = vec![0; HEADER + length as usize + size_of::<Checksum>()];
    file.read_exact_at(&mut bytes, offset).at(path)?;
    let (covered, stored) = bytes.split_at(HEADER + length as usize);
    let checksum: Checksum = blake3::hash(covered).into();
    if checksum != stored {
        return Err(corrupt(path, "its checksum is wrong"));
    }
    let record =
        postcard::from_bytes(&covered[HEADER..]).map_err(|_| corrupt(path, "its record is malformed"))?;
    Ok((record, checksum))
}
