//! The JSON documents that describe an image. OCI's and Docker's have the same shapes.

use std::collections::BTreeMap;
use std::io::Read;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::digest::Digest;
use crate::{About, Result, refuse};

const MAX_DOCUMENT: u64 = 16 << 20;

pub(crate) fn read_document(reader: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if reader.take(MAX_DOCUMENT + 1).read_to_end(&mut bytes)? as u64 > MAX_DOCUMENT {
        return refuse("a document is over the limit of 16 MiB");
    }
    Ok(bytes)
}

pub(crate) fn parse<T: DeserializeOwned>(what: &str, bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes))
        .about(format!("cannot read {what}"))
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
        if matches!((&*self.os, &*self.architecture), ("linux" | "", "amd64" | "")) {
            return Ok(());
        }
        refuse(format!(
            "it is for {}, and only linux/amd64 runs here",
            crate::quoted(format!("{}/{}", self.os, self.architecture))
        ))
    }
}

/// Whether a stored name, which may be a whole reference, is what was typed.
pub(crate) fn is_tagged(name: &str, tag: &str) -> bool {
    [tag.to_owned(), format!("{tag}:latest")]
        .iter()
        .any(|tag| name.strip_suffix(tag).is_some_and(|rest| rest.is_empty() || rest.ends_with([':', '/'])))
}

/// The one of `all` that has the tag; without a tag, the only one or `latest`.
pub(crate) fn choose_tagged<T>(
    mut all: Vec<T>,
    tag: Option<&str>,
    names: impl Fn(&T) -> Vec<String>,
) -> Result<Vec<T>> {
    let mut known: Vec<_> = all.iter().flat_map(&names).collect();
    known.dedup();
    if tag.is_some() || all.len() > 1 && known.len() > 1 {
        all.retain(|item| names(item).iter().any(|name| is_tagged(name, tag.unwrap_or("latest"))));
    }
    let is_exact = |name: &String| {
        let name = name.strip_prefix("docker.io/library/").unwrap_or(name);
        [Some(name), name.strip_suffix(":latest")].contains(&tag.or(Some("latest")))
    };
    if all.iter().any(|item| names(item).iter().any(is_exact)) {
        all.retain(|item| names(item).iter().any(is_exact));
    }
    if all.is_empty() {
        known.truncate(20);
        return refuse(format!("it has no tag {:?}, but has {known:?}", tag.unwrap_or("latest")));
    }
    Ok(all)
}

impl Descriptor {
    pub(crate) fn names(&self) -> Vec<String> {
        let keys = ["org.opencontainers.image.ref.name", "io.containerd.image.name"];
        keys.iter().filter_map(|key| self.annotations.as_ref()?.get(*key).cloned()).collect()
    }
}

/// The plainest build for our platform, as a guest may move to an older CPU.
pub(crate) fn choose_platform(manifests: Vec<Descriptor>) -> Result<Descriptor> {
    let fitting = manifests.into_iter().filter(|entry| entry.platform.iter().all(|it| it.check().is_ok()));
    let plainest = fitting
        .min_by_key(|entry| entry.platform.as_ref().map_or((true, None), |it| (false, it.variant.clone())));
    plainest.map_or_else(|| refuse("it has no build for linux/amd64"), Ok)
}

/// One image in `docker save`'s manifest.json.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Saved {
    pub config: String,
    pub repo_tags: Option<Vec<String>>,
    pub layers: Option<Vec<String>>,
}

#[derive(Deserialize)]
pub(crate) struct Description {
    #[serde(flatten)]
    pub platform: Platform,
    pub config: Option<Config>,
    pub rootfs: RootFs,
}

#[derive(Deserialize)]
pub(crate) struct RootFs {
    /// Of each layer once it is decompressed.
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
}
