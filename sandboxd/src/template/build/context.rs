//! Packs what a COPY names, without what .dockerignore leaves out.

use std::fs::{self, File};
use std::io::{self, BufWriter, Seek, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use globset::GlobMatcher;

use super::Files;
use super::copy::{Job, pattern};
use crate::error::Doing;
use crate::{Error, text};

/// Each pattern, and whether it brings files back. The last that matches decides.
struct Ignored(Vec<(GlobMatcher, bool)>);

impl Ignored {
    fn read(folder: &Path) -> Result<Self, Error> {
        let path = folder.join(".dockerignore");
        let text = if path.exists() { egressd::flags::read_text(&path) } else { Ok(String::new()) };
        let text = text.map_err(|error| Error::Invalid(text::explain(&*error)))?;
        let lines = text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
        let rules =
            lines.map(|line| Ok((pattern(line.trim_start_matches('!').trim())?, line.starts_with('!'))));
        rules.collect::<Result<_, _>>().map(Self)
    }

    fn hides(&self, path: &Path) -> bool {
        let fits = |matcher: &GlobMatcher| {
            path.ancestors().any(|it| it.file_name().is_some() && matcher.is_match(it))
        };
        self.0.iter().rfind(|(matcher, _)| fits(matcher)).is_some_and(|(_, back)| !back)
    }
}

/// Returns a tar archive, and text that changes with its names, modes and bytes.
pub(super) fn archive(files: &Files, job: &Job, scratch_dir: &Path) -> Result<(File, String), Error> {
    if let Files::Upload(path) = files {
        return Ok((
            File::open(path).doing("read the files, which must be uploaded first")?,
            format!("{path:?}"),
        ));
    }
    let file = tempfile::tempfile_in(scratch_dir).on("write in", scratch_dir)?;
    let writer = BufWriter::new(file.try_clone().on("write in", scratch_dir)?);
    let mut packer = Packer { tar: tar::Builder::new(writer), hasher: blake3::Hasher::new() };
    match files {
        Files::Folder(folder) => packer.add_folder(folder, job, &Ignored::read(folder)?)?,
        Files::Text(text) => packer.add_text(&job.source, text).on("write in", scratch_dir)?,
        Files::Upload(_) => {}
    }
    let id = packer.hasher.finalize().to_string();
    packer.tar.into_inner().and_then(|mut writer| writer.flush()).on("write in", scratch_dir)?;
    (&file).rewind().on("read in", scratch_dir)?;
    Ok((file, id))
}

struct Packer {
    tar: tar::Builder<BufWriter<File>>,
    hasher: blake3::Hasher,
}

impl Packer {
    fn add_text(&mut self, name: &str, text: &str) -> io::Result<()> {
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o644);
        header.set_size(text.len() as u64);
        self.hasher.update(text.as_bytes());
        self.tar.append_data(&mut header, name, text.as_bytes())
    }

    /// Nothing outside the folder gets in by a link.
    fn add_folder(&mut self, folder: &Path, job: &Job, ignored: &Ignored) -> Result<(), Error> {
        self.tar.follow_symlinks(false);
        let folder = &folder.canonicalize().on("find", folder)?;
        let depth = if job.source.contains("**") { usize::MAX } else { job.source.split('/').count() };
        let (mut waiting, may_return) = (vec![PathBuf::new()], ignored.0.iter().any(|(_, back)| *back));
        while let Some(path) = waiting.pop() {
            let (full, named, hidden) =
                (folder.join(&path), job.root_of(&path).is_some(), ignored.hides(&path));
            // A link that the source itself names stands for what it points to.
            let target = (job.root_of(&path) == Some(&path)).then(|| full.canonicalize().ok()).flatten();
            let full = target.filter(|target| target.starts_with(folder)).unwrap_or(full);
            let found = full.symlink_metadata().on("read", &full)?;
            if found.is_dir() && (named || path.iter().count() < depth) && (!hidden || may_return) {
                let entries = fs::read_dir(&full)
                    .and_then(|it| it.map(|entry| Ok(path.join(entry?.file_name()))).collect());
                let mut entries: Vec<_> = entries.on("read", &full)?;
                entries.sort_by(|a, b| b.cmp(a));
                waiting.extend(entries);
            }
            if named && !hidden && (found.is_dir() || found.is_file() || found.is_symlink()) {
                let size = if found.is_file() { found.len() } else { 0 };
                self.hasher
                    .update(format!("{:?}", (&path, found.mode(), size, full.read_link().ok())).as_bytes());
                if found.is_file() {
                    File::open(&full)
                        .and_then(|file| self.hasher.update_reader(file).map(drop))
                        .on("read", &full)?;
                }
                self.tar.append_path_with_name(&full, Path::new(".").join(&path)).on("pack", &full)?;
            }
        }
        Ok(())
    }
}
