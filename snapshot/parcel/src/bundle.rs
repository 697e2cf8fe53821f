//! A whole folder in one stream: a magic line, a line of JSON, and each file's packed form.

use std::io::{self, BufRead, Read, Write};
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Label, Parcel, Source, damaged, packing, publish_folder};

const MAGIC: &str = "sandboxd bundle ";
const VERSION: &str = "1\n";
const MAX_HEAD: u64 = 1 << 20;
const MAX_FILES: usize = 256;

#[derive(Serialize, Deserialize)]
struct Head<N> {
    note: N,
    files: Vec<Label>,
}

/// Writes the files, and a note that is the caller's own.
pub fn write_bundle(out: &mut dyn Write, note: impl Serialize, sources: Vec<Source>) -> io::Result<()> {
    let label =
        |Source { name, file, .. }| Ok(Parcel { label: Label { name, hash: packing::hash(&file)? }, file });
    let parcels = sources.into_iter().map(label).collect::<io::Result<Vec<_>>>()?;
    let head = Head { note, files: parcels.iter().map(|parcel| parcel.label.clone()).collect() };
    writeln!(out, "{MAGIC}{VERSION}{}", serde_json::to_string(&head)?)?;
    parcels.iter().try_for_each(|parcel| parcel.pack(out))
}

/// A bundle whose head has been read. It is not trusted.
pub struct Bundle<R, N> {
    head: Head<N>,
    rest: R,
}

impl<R: BufRead, N: DeserializeOwned> Bundle<R, N> {
    /// Reads its head.
    pub fn open(mut from: R) -> io::Result<Self> {
        let mut line = || {
            let mut line = Vec::new();
            from.by_ref().take(MAX_HEAD).read_until(b'\n', &mut line).map(|_| line)
        };
        match line()?.strip_prefix(MAGIC.as_bytes()) {
            Some(version) if version == VERSION.as_bytes() => {}
            Some(_) => return Err(io::Error::other("it has a newer format; upgrade to read it")),
            None => return Err(io::Error::other("it is not a file that sandboxd has exported")),
        }
        let head: Head<N> = serde_json::from_slice(&line()?).map_err(|_| damaged("its head is malformed"))?;
        if head.files.len() > MAX_FILES {
            return Err(damaged("it names too many files"));
        }
        head.files.iter().try_for_each(Label::check).map(|()| Self { head, rest: from })
    }

    /// What its writer kept with it.
    pub fn note(&self) -> &N {
        &self.head.note
    }

    /// Makes the new folder `dir`, whole and verified, or nothing.
    pub fn unpack(mut self, dir: &Path) -> io::Result<()> {
        publish_folder(dir.parent().unwrap_or(dir), dir, |draft| {
            let unpack = |label| packing::unpack(&mut self.rest, label, &draft.join(&label.name));
            self.head.files.iter().try_for_each(unpack)
        })
    }
}
