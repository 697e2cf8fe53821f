//! Reads the text files that users write. It is no part of the API.

use std::error::Error;
use std::fs;
use std::io::Read;
use std::path::Path;

const MAX_FILE_BYTES: u64 = 16 << 20;

/// Reads a text file of up to 16 MiB, as any editor saves it: UTF-8, or UTF-16 with a byte-order mark.
pub fn read_text(path: &Path) -> Result<String, Box<dyn Error + Send + Sync>> {
    let mut bytes = Vec::new();
    fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|source| crate::Error::File { path: path.into(), source })?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(format!("{} is over the limit of 16 MiB", path.display()).into());
    }
    let decode_utf16 = |bytes: &[u8], to_unit: fn([u8; 2]) -> u16| {
        let (pairs, _odd_byte) = bytes.as_chunks();
        let units: Vec<_> = pairs.iter().copied().map(to_unit).collect();
        String::from_utf16_lossy(&units)
    };
    Ok(match &bytes[..] {
        [0xff, 0xfe, rest @ ..] => decode_utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => decode_utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    })
}
