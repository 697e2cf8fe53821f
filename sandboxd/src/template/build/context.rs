//! Packs the files that a COPY names into a tar archive, without those that .dockerignore leaves out.

use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Seek, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use globset::GlobMatcher;

use super::copy::{Job, pattern};
use crate::error::Doing;
use crate::{Error, text};

/// A tar archive of the files to copy.
pub(super) struct Archive {
    pub file: File,
    /// Text that changes whenever the files' names, modes or bytes do.
    pub cache_key: String,
}

pub(super) fn uploaded(path: &Path) -> Result<Archive, Error> {
    let file = File::open(path).doing("read the files, which must be uploaded first")?;
    Ok(Archive { file, cache_key: format!("{path:?}") })
}

pub(super) fn of_folder(folder: &Path, job: &Job, scratch_dir: &Path) -> Result<Archive, Error> {
    let mut packer = Packer::new(scratch_dir)?;
    packer.add_folder(folder, job, &DockerIgnore::read(folder)?)?;
    packer.finish().on("write in", scratch_dir)
}

pub(super) fn of_text(text: &str, job: &Job, scratch_dir: &Path) -> Result<Archive, Error> {
    let mut packer = Packer::new(scratch_dir)?;
    packer.add_text(&job.source, text).on("write in", scratch_dir)?;
    packer.finish().on("write in", scratch_dir)
}

/// The rules of a .dockerignore file. The last rule that matches a path decides.
struct DockerIgnore {
    rules: Vec<Rule>,
}

struct Rule {
    matcher: GlobMatcher,
    /// The line starts with `!`, and so brings files back.
    is_exception: bool,
}

impl DockerIgnore {
    fn read(folder: &Path) -> Result<Self, Error> {
        let mut rules = Vec::new();
        let path = folder.join(".dockerignore");
        if !path.exists() {
            return Ok(Self { rules });
        }
        let contents =
            egressd::text_file::read_text(&path).map_err(|error| Error::Invalid(text::explain(&*error)))?;
        for line in contents.lines().map(str::trim) {
            if line.is_empty() || line.starts_with('#') {
                continue;
            }
            let matcher = pattern(line.trim_start_matches('!').trim())?;
            rules.push(Rule { matcher, is_exception: line.starts_with('!') });
        }
        Ok(Self { rules })
    }

    fn hides(&self, path: &Path) -> bool {
        let applies = |rule: &&Rule| {
            path.ancestors().any(|ancestor| ancestor.file_name().is_some() && rule.matcher.is_match(ancestor))
        };
        self.rules.iter().rfind(applies).is_some_and(|rule| !rule.is_exception)
    }

    fn has_exceptions(&self) -> bool {
        self.rules.iter().any(|rule| rule.is_exception)
    }
}

/// Writes an [`Archive`].
struct Packer {
    tar: tar::Builder<BufWriter<File>>,
    hasher: blake3::Hasher,
}

impl Packer {
    fn new(scratch_dir: &Path) -> Result<Self, Error> {
        let file = tempfile::tempfile_in(scratch_dir).on("write in", scratch_dir)?;
        Ok(Self { tar: tar::Builder::new(BufWriter::new(file)), hasher: blake3::Hasher::new() })
    }

    fn finish(self) -> io::Result<Archive> {
        let mut writer = self.tar.into_inner()?;
        writer.flush()?;
        let mut file = writer.into_inner()?;
        file.rewind()?;
        Ok(Archive { file, cache_key: self.hasher.finalize().to_string() })
    }

    fn add_text(&mut self, name: &str, text: &str) -> io::Result<()> {
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o644);
        header.set_size(text.len() as u64);
        self.hasher.update(text.as_bytes());
        self.tar.append_data(&mut header, name, text.as_bytes())
    }

    /// Adds the files that `job` names, in sorted order. No symlink brings in a file from outside `folder`.
    fn add_folder(&mut self, folder: &Path, job: &Job, ignore: &DockerIgnore) -> Result<(), Error> {
        self.tar.follow_symlinks(false);
        let folder = folder.canonicalize().on("find", folder)?;
        let source_depth = if job.source.contains("**") { usize::MAX } else { job.source.split('/').count() };
        let has_exceptions = ignore.has_exceptions();
        // Paths from `folder`, with the next one last.
        let mut stack = vec![PathBuf::new()];
        while let Some(path) = stack.pop() {
            let root = job.root_of(&path);
            let is_named = root.is_some();
            let is_hidden = ignore.hides(&path);
            let mut host_path = folder.join(&path);
            // A symlink that the source itself names stands for its target.
            if root == Some(&path)
                && let Ok(target) = host_path.canonicalize()
                && target.starts_with(&folder)
            {
                host_path = target;
            }
            let metadata = host_path.symlink_metadata().on("read", &host_path)?;
            let may_hold_named = is_named || path.iter().count() < source_depth;
            if metadata.is_dir() && may_hold_named && (!is_hidden || has_exceptions) {
                let children = sorted_children(&host_path, &path).on("read", &host_path)?;
                stack.extend(children.into_iter().rev());
            }
            if is_named && !is_hidden && (metadata.is_dir() || metadata.is_file() || metadata.is_symlink()) {
                self.add_entry(&host_path, &path, &metadata)?;
            }
        }
        Ok(())
    }

    /// Adds the file, directory or symlink at `host_path` under the name `path`.
    fn add_entry(&mut self, host_path: &Path, path: &Path, metadata: &Metadata) -> Result<(), Error> {
        let size = if metadata.is_file() { metadata.len() } else { 0 };
        let link_target = host_path.read_link().ok();
        self.hasher.update(format!("({path:?}, {}, {size}, {link_target:?})", metadata.mode()).as_bytes());
        if metadata.is_file() {
            let file = File::open(host_path).on("read", host_path)?;
            self.hasher.update_reader(file).on("read", host_path)?;
        }
        self.tar.append_path_with_name(host_path, Path::new(".").join(path)).on("pack", host_path)
    }
}

/// The names in `dir`, each joined to `prefix`.
fn sorted_children(dir: &Path, prefix: &Path) -> io::Result<Vec<PathBuf>> {
    let mut children = Vec::new();
    for entry in fs::read_dir(dir)? {
        children.push(prefix.join(entry?.file_name()));
    }
    children.sort();
    Ok(children)
}
