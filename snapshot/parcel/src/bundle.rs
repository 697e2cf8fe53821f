//! A whole folder in one stream: a magic line, a header of one JSON line, and each file's packed form.

use std::io::{self, BufRead, Read, Write};
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::folder::{SourceFile, create_atomically};
use crate::packing::{self, FileDigest, HashedFile, damaged};

const MAGIC: &str = "sandboxd bundle ";
const VERSION: &str = "1\n";
const MAX_LINE_BYTES: u64 = 1 << 20;
const MAX_FILES: usize = 256;

#[derive(Serialize, Deserialize)]
struct Header<M> {
    #[serde(rename = "note")]
    metadata: M,
    files: Vec<FileDigest>,
}

/// Writes a bundle of `sources`. The reader gets `metadata` back from [`Bundle::metadata`].
pub fn write_bundle(
    out: &mut dyn Write,
    metadata: impl Serialize,
    sources: Vec<SourceFile>,
) -> io::Result<()> {
    let mut files = Vec::new();
    for SourceFile { name, file, .. } in sources {
        let digest = FileDigest { name, hash: packing::hash(&file)? };
        files.push(HashedFile { label: digest, file });
    }
    let header = Header { metadata, files: files.iter().map(|file| file.digest().clone()).collect() };
    writeln!(out, "{MAGIC}{VERSION}{}", serde_json::to_string(&header)?)?;
    for file in &files {
        file.pack(out)?;
    }
    Ok(())
}

/// A bundle whose header has been read. Its content is untrusted input.
pub struct Bundle<R, M> {
    header: Header<M>,
    reader: R,
}

impl<R: BufRead, M: DeserializeOwned> Bundle<R, M> {
    /// Reads and checks the header.
    pub fn open(mut reader: R) -> io::Result<Self> {
        let first_line = read_line(&mut reader)?;
        let Some(version) = first_line.strip_prefix(MAGIC.as_bytes()) else {
            return Err(io::Error::other("it is not a file that sandboxd has exported"));
        };
        if version != VERSION.as_bytes() {
            return Err(io::Error::other("the file has a newer format; upgrade to read it"));
        }
        let header: Header<M> = serde_json::from_slice(&read_line(&mut reader)?)
            .map_err(|_| damaged("the header is malformed"))?;
        if header.files.len() > MAX_FILES {
            return Err(damaged("the header names too many files"));
        }
        for digest in &header.files {
            digest.check()?;
        }
        Ok(Self { header, reader })
    }

    /// The metadata that was passed to [`write_bundle`].
    pub fn metadata(&self) -> &M {
        &self.header.metadata
    }

    /// Creates the folder `dir` with every file verified. After a failure `dir` does not exist.
    pub fn unpack(mut self, dir: &Path) -> io::Result<()> {
        create_atomically(dir.parent().unwrap_or(dir), dir, |draft| {
            for digest in &self.header.files {
                packing::unpack(&mut self.reader, digest, &draft.join(&digest.name))?;
            }
            Ok(())
        })
    }
}

fn read_line(reader: &mut impl BufRead) -> io::Result<Vec<u8>> {
    let mut line = Vec::new();
    reader.take(MAX_LINE_BYTES).read_until(b'\n', &mut line)?;
    Ok(line)
}
