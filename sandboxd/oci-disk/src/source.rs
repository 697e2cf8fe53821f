//! Parses an image's name or path, as people type it.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use oci_spec::distribution::Reference;

use crate::{About, Error};

const LOCAL_TRANSPORTS: [&str; 3] = ["oci", "oci-archive", "docker-archive"];
const ARCHIVE_SUFFIXES: [&str; 4] = [".tar", ".tar.gz", ".tgz", ".tar.zst"];

/// Where an image is: `[HOST/]NAME[:TAG][@DIGEST]`, `oci:DIR[:TAG]`, or `[docker-archive:]FILE[:TAG]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Source(pub(crate) Place);

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Place {
    Registry(Reference),
    /// An OCI layout's directory, or an archive.
    Local {
        path: PathBuf,
        tag: Option<String>,
    },
}

impl Source {
    /// The image's full name in its registry; `None` for an image in this machine's files.
    pub fn remote_name(&self) -> Option<String> {
        match &self.0 {
            Place::Registry(reference) => Some(reference.whole()),
            Place::Local { .. } => None,
        }
    }
}

impl FromStr for Source {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let text = text.trim();
        if let Some(path) = local_path(text) {
            return Ok(Self(local_place(path)));
        }
        let name = text.strip_prefix("docker://").unwrap_or(text);
        let reference = lowercase_repository(name).parse().about(format!("{text:?} is no image's name"))?;
        Ok(Self(Place::Registry(reference)))
    }
}

/// The same image, named so that a process in another directory finds it.
#[doc(hidden)]
pub fn with_absolute_path(text: &str) -> std::io::Result<String> {
    match local_path(text.trim()) {
        Some(path) => Ok(std::path::absolute(path)?.to_string_lossy().into_owned()),
        None => Ok(text.trim().into()),
    }
}

/// The `PATH[:TAG]` in `text`, if `text` names this machine's files.
fn local_path(text: &str) -> Option<&str> {
    if let Some((transport, path)) = text.split_once(':')
        && LOCAL_TRANSPORTS.iter().any(|known| known.eq_ignore_ascii_case(transport))
    {
        return Some(path);
    }
    let is_archive = !text.contains(':') && ARCHIVE_SUFFIXES.iter().any(|suffix| text.ends_with(suffix));
    let is_path = text.starts_with(['.', '/']);
    (is_path || is_archive).then_some(text)
}

/// A path may have colons of its own, so the tag starts at the first colon that follows an existing path.
fn local_place(text: &str) -> Place {
    if !Path::new(text).exists() {
        for (colon, _) in text.match_indices(':') {
            let path = Path::new(&text[..colon]);
            if path.exists() {
                return Place::Local { path: path.into(), tag: Some(text[colon + 1..].into()) };
            }
        }
    }
    Place::Local { path: text.into(), tag: None }
}

/// Only a tag may have capitals.
fn lowercase_repository(name: &str) -> String {
    let without_digest = name.split('@').next().unwrap_or_default();
    // A colon before the last slash starts a port.
    let last_slash = without_digest.rfind('/').unwrap_or(0);
    let end = match name[last_slash..].find([':', '@']) {
        Some(offset) => last_slash + offset,
        None => name.len(),
    };
    let (repository, tag_and_digest) = name.split_at(end);
    repository.to_ascii_lowercase() + tag_and_digest
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_work_as_people_type_them() {
        let remote = |text: &str| text.parse::<Source>().unwrap().remote_name();
        assert_eq!(
            remote(" docker://Example.com:5000/Team/App:V1\r\n").unwrap(),
            "example.com:5000/team/app:V1"
        );
        assert_eq!(remote("example.com/app").unwrap(), "example.com/app:latest");
        assert_eq!(
            "OCI:/:v1:2".parse::<Source>().unwrap().0,
            Place::Local { path: "/".into(), tag: Some("v1:2".into()) }
        );
        assert_eq!(remote("app.tar"), None);
        assert_eq!(remote("./app"), None);
        assert!("a b".parse::<Source>().unwrap_err().to_string().contains("no image's name"));
    }
}
