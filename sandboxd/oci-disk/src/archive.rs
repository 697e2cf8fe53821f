//! An image's files on this machine: in a directory, or in a tar archive that is read in place.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Take};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use crate::entries::{Limited, decompress, entry_path, is_compressed};
use crate::{About, Result, refuse};

const MAX_MEMBERS: usize = 100_000;

/// Where a file's bytes lie in the archive.
#[derive(Clone, Copy)]
pub(crate) struct Member {
    offset: u64,
    size: u64,
}

pub(crate) enum Files {
    Directory(PathBuf),
    Archive { file: File, members: BTreeMap<Vec<u8>, Member> },
}

impl Files {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        if path.is_dir() {
            return Ok(Self::Directory(path.to_owned()));
        }
        let mut file = open_regular(path)?;
        let mut magic = [0; 4];
        file.read_exact_at(&mut magic, 0).about("it is not an archive")?;
        if is_compressed(&magic) {
            file = decompress_to_temporary_file(&file)?;
        }
        let members = list_members(&file).about("cannot read the archive")?;
        Ok(Self::Archive { file, members })
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.read(name).is_ok()
    }

    /// The reader's limit is the file's size. An archive's readers share one offset, so use one at a time.
    pub(crate) fn read(&self, name: &str) -> Result<Take<File>> {
        let path = normalize(name.as_bytes())?;
        match self {
            Self::Directory(dir) => {
                let file = open_regular(&dir.join(&*String::from_utf8_lossy(&path))).about(name)?;
                let size = file.metadata()?.len();
                Ok(file.take(size))
            }
            Self::Archive { file, members } => {
                let Some(member) = members.get(&path) else {
                    return refuse(format!("the archive lacks {name:?}"));
                };
                let mut file = file.try_clone()?;
                file.seek(SeekFrom::Start(member.offset))?;
                Ok(file.take(member.size))
            }
        }
    }
}

fn normalize(path: &[u8]) -> Result<Vec<u8>> {
    Ok(entry_path(path)?.join(&b'/'))
}

fn open_regular(path: &Path) -> Result<File> {
    // Opening a FIFO would otherwise wait for a writer.
    let nonblocking = rustix::fs::OFlags::NONBLOCK.bits().cast_signed();
    let file = File::options().read(true).custom_flags(nonblocking).open(path)?;
    if !file.metadata()?.is_file() {
        return refuse("it is not a plain file");
    }
    Ok(file)
}

fn decompress_to_temporary_file(compressed: &File) -> Result<File> {
    let mut plain = tempfile::tempfile_in(std::env::var_os("TMPDIR").unwrap_or("/var/tmp".into()))?;
    let mut reader = decompress(BufReader::new(compressed), compressed.metadata()?.len())?;
    io::copy(&mut reader, &mut plain)?;
    plain.rewind()?;
    Ok(plain)
}

fn list_members(file: &File) -> Result<BTreeMap<Vec<u8>, Member>> {
    let (reader, allowance) = Limited::for_headers(file);
    let mut archive = tar::Archive::new(reader);
    let mut members = BTreeMap::new();
    let mut links = Vec::new();
    for (count, entry) in archive.entries_with_seek()?.enumerate() {
        let entry = entry?;
        allowance.reset_for_headers();
        if count == MAX_MEMBERS {
            return refuse(format!("it has more than {MAX_MEMBERS} members"));
        }
        let name = normalize(&entry.path_bytes())?;
        if let Some(target) = entry.link_name_bytes() {
            // Docker stores a repeated layer as a symlink from a directory beside the first copy's.
            let target = normalize(target.strip_prefix(b"../").unwrap_or(&target))?;
            links.push((name, target));
        } else {
            members.insert(name, Member { offset: entry.raw_file_position(), size: entry.size() });
        }
    }
    for (name, target) in links {
        if let Some(&member) = members.get(&target) {
            members.insert(name, member);
        }
    }
    Ok(members)
}
