//! The JSON documents that describe an image. OCI's and Docker's have the same shapes.

use std::collections::BTreeMap;
use std::io::Read;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::digest::Digest;
use crate::{About, Result, refuse};

const MAX_DOCUMENT: u64 = 16 << 20;
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

pub(crate) fn read_document(reader: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(MAX_DOCUMENT + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_DOCUMENT {
        return refuse("a document is over the limit of 16 MiB");
    }
    Ok(bytes)
}

pub(crate) fn parse<T: DeserializeOwned>(what: &str, bytes: &[u8]) -> Result<T> {
    let json = bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(bytes);
    serde_json::from_slice(json).about(format!("cannot read {what}"))
}

/// An index has `manifests`, and a manifest has the rest.
#[derive(Deserialize)]
pub(crate) struct Manifest {
    pub manifests: Option<Vec<Descriptor>>,
    pub config: Option<Descriptor>,
    pub layers: Option<Vec<Descriptor>>,
}

#[derive(Deserialize)]
pub(crate) struct Descriptor {
    pub digest: Digest,
    pub size: u64,
    platform: Option<Platform>,
    annotations: Option<BTreeMap<String, String>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

impl Platform {
    pub(crate) fn check(&self) -> Result<()> {
        if !self.runs_here() {
            let platform = crate::quoted(format!("{}/{}", self.os, self.architecture));
            return refuse(format!("it is for {platform}, and only linux/amd64 runs here"));
        }
        Ok(())
    }

    fn runs_here(&self) -> bool {
        matches!(self.os.as_str(), "linux" | "") && matches!(self.architecture.as_str(), "amd64" | "")
    }
}

/// Whether a stored name, which may be a whole reference, ends with the tag or the name that was typed.
fn ends_with_tag(name: &str, tag: &str) -> bool {
    let ends_with = |suffix: &str| match name.strip_suffix(suffix) {
        Some(before) => before.is_empty() || before.ends_with([':', '/']),
        None => false,
    };
    ends_with(tag) || ends_with(&format!("{tag}:latest"))
}

/// Whether a stored name is all of what was typed, but for Docker's defaults.
fn equals_tag(name: &str, tag: &str) -> bool {
    let name = name.strip_prefix("docker.io/library/").unwrap_or(name);
    name == tag || name.strip_suffix(":latest") == Some(tag)
}

/// The images that have the tag, which are at least one. Without a tag, the only image or `latest`.
pub(crate) fn choose_tagged<T>(
    mut images: Vec<T>,
    tag: Option<&str>,
    names: impl Fn(&T) -> Vec<String>,
) -> Result<Vec<T>> {
    let wanted = tag.unwrap_or("latest");
    let mut known: Vec<_> = images.iter().flat_map(&names).collect();
    known.dedup();
    let is_ambiguous = images.len() > 1 && known.len() > 1;
    if tag.is_some() || is_ambiguous {
        images.retain(|image| names(image).iter().any(|name| ends_with_tag(name, wanted)));
    }
    let is_exact = |image: &T| names(image).iter().any(|name| equals_tag(name, wanted));
    if images.iter().any(is_exact) {
        images.retain(is_exact);
    }
    if images.is_empty() {
        known.truncate(20);
        return refuse(format!("it has no tag {wanted:?}, but has {known:?}"));
    }
    Ok(images)
}

impl Descriptor {
    pub(crate) fn names(&self) -> Vec<String> {
        let Some(annotations) = &self.annotations else { return Vec::new() };
        let keys = ["org.opencontainers.image.ref.name", "io.containerd.image.name"];
        keys.into_iter().filter_map(|key| annotations.get(key).cloned()).collect()
    }
}

/// The build for linux/amd64 with the lowest variant, as a guest may move to an older CPU.
pub(crate) fn choose_platform(manifests: &[Descriptor]) -> Result<&Descriptor> {
    let lowest = manifests
        .iter()
        .filter(|entry| entry.platform.as_ref().is_some_and(Platform::runs_here))
        .min_by_key(|entry| entry.platform.as_ref().map(|platform| &platform.variant));
    // An entry with no platform may be an artifact, so it is the last resort.
    match lowest.or_else(|| manifests.iter().find(|entry| entry.platform.is_none())) {
        Some(entry) => Ok(entry),
        None => refuse("it has no build for linux/amd64"),
    }
}

/// One image in `docker save`'s manifest.json.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Saved {
    pub config: String,
    pub repo_tags: Option<Vec<String>>,
    pub layers: Option<Vec<String>>,
}

/// The blob that a manifest's `config` points to.
#[derive(Deserialize)]
pub(crate) struct ConfigFile {
    #[serde(flatten)]
    pub platform: Platform,
    pub config: Option<Config>,
    pub rootfs: RootFs,
}

#[derive(Deserialize)]
pub(crate) struct RootFs {
    /// The digest of each layer once it is decompressed.
    pub diff_ids: Option<Vec<Digest>>,
}

/// How an image's commands run.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
#[expect(missing_docs, reason = "they are the Dockerfile's instructions")]
pub struct Config {
    pub env: Option<Vec<String>>,
    pub user: Option<String>,
    pub working_dir: Option<String>,
    pub entrypoint: Option<Vec<String>>,
    pub cmd: Option<Vec<String>>,
    pub shell: Option<Vec<String>>,
}
