//! Where an image is, as people write that.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use oci_spec::distribution::Reference;

use crate::{About, Error};

/// Where an image is: `[HOST/]NAME[:TAG][@DIGEST]`, `oci:DIR[:TAG]`, or `[docker-archive:]FILE[:TAG]`.
#[derive(Clone, Debug, PartialEq)]
pub struct Source(pub(crate) Place);

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Place {
    Registry(Reference),
    /// A layout's folder or an archive, and a tag.
    Local(PathBuf, Option<String>),
}

impl Source {
    /// Its full name, if it is in a registry and not in this machine's files.
    pub fn remote_name(&self) -> Option<String> {
        match &self.0 {
            Place::Registry(reference) => Some(reference.whole()),
            Place::Local(..) => None,
        }
    }
}

impl FromStr for Source {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let text = text.trim();
        let local = match text.split_once(':') {
            Some((kind, rest))
                if ["oci", "oci-archive", "docker-archive"].contains(&&*kind.to_ascii_lowercase()) =>
            {
                Some(rest)
            }
            _ => Some(text).filter(|text| {
                text.starts_with(['.', '/'])
                    || !text.contains(':')
                        && [".tar", ".tar.gz", ".tgz", ".tar.zst"].iter().any(|end| text.ends_with(end))
            }),
        };
        if let Some(path) = local {
            // A path may have colons of its own.
            let mut splits = path.match_indices(':').map(|(at, _)| (&path[..at], &path[at + 1..]));
            let tagged = splits.find(|(file, _)| !Path::new(path).exists() && Path::new(file).exists());
            let (path, tag) = tagged.map_or((path, None), |(path, tag)| (path, Some(tag.to_owned())));
            return Ok(Self(Place::Local(path.into(), tag)));
        }
        let name = text.strip_prefix("docker://").unwrap_or(text);
        // Only a tag may have capitals.
        let last = name.split('@').next().unwrap_or_default().rfind('/').unwrap_or(0);
        let (repository, rest) =
            name.split_at(name[last..].find([':', '@']).map_or(name.len(), |at| last + at));
        let reference = (repository.to_ascii_lowercase() + rest).parse();
        reference
            .map(|reference| Self(Place::Registry(reference)))
            .about(format!("{text:?} is no image's name"))
    }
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
        assert_eq!("OCI:/:v1:2".parse::<Source>().unwrap().0, Place::Local("/".into(), Some("v1:2".into())));
        assert_eq!((remote("app.tar"), remote("./app")), (None, None));
        assert!("a b".parse::<Source>().unwrap_err().to_string().contains("no image's name"));
    }
}
