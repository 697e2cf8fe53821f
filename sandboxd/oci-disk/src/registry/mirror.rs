//! A registry that stands in for Docker Hub.

use oci_spec::distribution::Reference;

use crate::{About, Result};

const DOCKER_HUB: &str = "docker.io";
const HTTPS_PORT: u16 = 443;

/// A registry that has Docker Hub's images, written `[https://]HOST[:PORT][/PATH]`. Empty text means none.
#[derive(Clone, Debug)]
pub struct Mirror {
    authority: String,
    /// What comes before each repository's name: nothing, or a path with a slash after it.
    prefix: String,
}

impl From<&str> for Mirror {
    fn from(text: &str) -> Self {
        let text = text.trim().to_ascii_lowercase();
        let text = text.split_once("://").map_or(text.as_str(), |(_scheme, rest)| rest);
        let mut parts = text.split('/').filter(|part| !part.is_empty());
        let authority = parts.next().unwrap_or_default().to_owned();
        Self { authority, prefix: parts.flat_map(|part| [part, "/"]).collect() }
    }
}

impl Mirror {
    /// Whether the mirror is the server at this host and port.
    pub fn is_at(&self, host: &str, port: u16) -> bool {
        self.authority == format!("{host}:{port}") || (self.authority == host && port == HTTPS_PORT)
    }

    /// The name to pull in place of `reference`.
    pub(super) fn rename(&self, reference: Reference) -> Result<Reference> {
        if self.authority.is_empty() || reference.registry() != DOCKER_HUB {
            return Ok(reference);
        }
        let registry = self.authority.clone();
        let repository = format!("{}{}", self.prefix, reference.repository());
        let renamed = match reference.digest() {
            Some(digest) => Reference::with_digest(registry, repository, digest.into()),
            None => Reference::with_tag(registry, repository, reference.tag().unwrap_or("latest").into()),
        };
        renamed.whole().parse::<Reference>().about("the mirror is not HOST[:PORT][/PATH]")?;
        Ok(renamed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_docker_hubs_images_go_to_the_mirror() {
        let mirror = Mirror::from(" https://Mirror.example.com/hub/\r\n");
        let renamed =
            |mirror: &Mirror, name: &str| mirror.rename(name.parse().unwrap()).map(|name| name.whole());
        assert_eq!(renamed(&mirror, "python:3").unwrap(), "mirror.example.com/hub/library/python:3");
        assert_eq!(renamed(&mirror, "example.com/app:1").unwrap(), "example.com/app:1");
        assert!(renamed(&"a b".into(), "python").unwrap_err().to_string().contains("the mirror is not"));
        assert!(mirror.is_at("mirror.example.com", 443) && !mirror.is_at("mirror.example.com", 22));
    }
}
