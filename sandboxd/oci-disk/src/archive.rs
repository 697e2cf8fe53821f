//! An image's files on this machine: in a folder, or in a tar archive that is read in place.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Take};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use crate::entries::{Budget, decompress, entry_path, is_compressed};
use crate::{About, Result, refuse};

const MAX_MEMBERS: usize = 100_000;

pub(crate) enum Files {
    Folder(PathBuf),
    /// With each member's offset and size.
    Archive(File, BTreeMap<Vec<u8>, (u64, u64)>),
}

impl Files {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        if path.is_dir() {
            return Ok(Self::Folder(path.to_owned()));
        }
        let (mut file, mut start) = (open_regular(path)?, [0; 4]);
        file.read_exact_at(&mut start, 0).about("it is not an archive")?;
        if is_compressed(&start) {
            let mut plain = tempfile::tempfile_in(std::env::var_os("TMPDIR").unwrap_or("/var/tmp".into()))?;
            io::copy(&mut decompress(BufReader::new(&file), file.metadata()?.len())?, &mut plain)?;
            file = plain.rewind().map(|()| plain)?;
        }
        let members = list(&file).about("cannot read the archive")?;
        Ok(Self::Archive(file, members))
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.read(name).is_ok()
    }

    /// Its limit is the file's size. Read one at a time.
    pub(crate) fn read(&self, name: &str) -> Result<Take<File>> {
        let name_in_full = entry_path(name.as_bytes())?.join(&b'/');
        let (mut file, offset, size) = match self {
            Self::Folder(dir) => {
                let file = open_regular(&dir.join(&*String::from_utf8_lossy(&name_in_full))).about(name)?;
                let size = file.metadata()?.len();
                (file, 0, size)
            }
            Self::Archive(file, members) => match members.get(&name_in_full) {
                Some(&(offset, size)) => (file.try_clone()?, offset, size),
                None => return refuse(format!("the archive lacks {name:?}")),
            },
        };
        file.seek(SeekFrom::Start(offset))?;
        Ok(file.take(size))
    }
}

fn open_regular(path: &Path) -> Result<File> {
    // Opening a FIFO would otherwise wait for a writer.
    let no_waiting = rustix::fs::OFlags::NONBLOCK.bits().cast_signed();
    let file = File::options().read(true).custom_flags(no_waiting).open(path)?;
    if file.metadata()?.is_file() { Ok(file) } else { refuse("it is not a plain file") }
}

fn list(file: &File) -> Result<BTreeMap<Vec<u8>, (u64, u64)>> {
    let (reader, budget) = Budget::over(file);
    let (mut archive, mut members, mut links) = (tar::Archive::new(reader), BTreeMap::new(), Vec::new());
    for (count, entry) in archive.entries_with_seek()?.enumerate() {
        let entry = entry?;
        budget.allow_headers();
        if count == MAX_MEMBERS {
            return refuse(format!("it has more than {MAX_MEMBERS} members"));
        }
        let name = entry_path(&entry.path_bytes())?.join(&b'/');
        // Docker stores a repeated layer as a link from a folder beside the first.
        match entry.link_name_bytes() {
            Some(target) => {
                links.push((name, entry_path(target.strip_prefix(b"../").unwrap_or(&target))?.join(&b'/')))
            }
            None => drop(members.insert(name, (entry.raw_file_position(), entry.size()))),
        }
    }
    for (name, target) in links {
        members.extend(members.get(&target).map(|&place| (name, place)));
    }
    Ok(members)
}
