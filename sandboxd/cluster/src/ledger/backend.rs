//! Where the ledger's bytes are kept: in ConfigMaps for a cluster, and under `records/` in the bucket for one host.

use std::collections::BTreeMap;

use futures_util::{StreamExt, TryStreamExt, stream};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::ConfigMap;
use object_store::{ObjectStoreExt, PutMode, UpdateVersion};

use crate::bucket::if_present;
use crate::kubernetes::short_name;
use crate::{Bucket, Kubernetes, Result};

/// The key of an entry's bytes in its ConfigMap.
const CONFIG_MAP_KEY: &str = "entry";
const RECORDS_FOLDER: &str = "records";
const CONCURRENT_READS: usize = 16;

pub(super) enum Backend {
    Kubernetes(Kubernetes),
    Bucket(Bucket),
}

/// An entry in its stored form.
pub(super) struct RawEntry {
    pub name: String,
    pub bytes: Vec<u8>,
    /// The version that was read, or that a write replaces. `None` for an entry that is not stored yet.
    pub version: Option<String>,
}

impl From<ConfigMap> for RawEntry {
    fn from(map: ConfigMap) -> Self {
        let name = short_name(&map);
        let mut data = map.binary_data.unwrap_or_default();
        let ByteString(bytes) = data.remove(CONFIG_MAP_KEY).unwrap_or_default();
        Self { name, bytes, version: map.metadata.resource_version }
    }
}

impl Backend {
    pub(super) async fn get(&self, name: &str) -> Result<Option<RawEntry>> {
        match self {
            Self::Kubernetes(api) => Ok(api.get::<ConfigMap>(name).await?.map(RawEntry::from)),
            Self::Bucket(bucket) => {
                let path = bucket.path(RECORDS_FOLDER, name);
                let Some(object) = if_present(bucket.store.get(&path).await)? else { return Ok(None) };
                let version = Some(object.meta.e_tag.clone().unwrap_or_default());
                let bytes = object.bytes().await?.into();
                Ok(Some(RawEntry { name: name.into(), bytes, version }))
            }
        }
    }

    /// Writes the entry if its stored version is still `entry.version`, and returns the new version.
    pub(super) async fn put(&self, entry: RawEntry) -> Result<String> {
        match self {
            Self::Kubernetes(api) => {
                let map = ConfigMap {
                    metadata: api.metadata(&entry.name, entry.version),
                    binary_data: Some(BTreeMap::from([(CONFIG_MAP_KEY.into(), ByteString(entry.bytes))])),
                    ..ConfigMap::default()
                };
                api.put(&map).await
            }
            Self::Bucket(bucket) => {
                let path = bucket.path(RECORDS_FOLDER, &entry.name);
                let mode = match entry.version {
                    Some(e_tag) => PutMode::Update(UpdateVersion { e_tag: Some(e_tag), version: None }),
                    None => PutMode::Create,
                };
                let written = bucket.store.put_opts(&path, entry.bytes.into(), mode.into()).await?;
                Ok(written.e_tag.unwrap_or_default())
            }
        }
    }

    /// Only Kubernetes checks `version`. A bucket has no conditional removal, but it also has only one writer.
    pub(super) async fn remove(&self, name: &str, version: Option<String>) -> Result<()> {
        match self {
            Self::Kubernetes(api) => api.remove::<ConfigMap>(name, version).await,
            Self::Bucket(bucket) => {
                if_present(bucket.store.delete(&bucket.path(RECORDS_FOLDER, name)).await)?;
                Ok(())
            }
        }
    }

    pub(super) async fn list(&self) -> Result<Vec<RawEntry>> {
        match self {
            Self::Kubernetes(api) => {
                let maps = api.list::<ConfigMap>().await?;
                Ok(maps.into_iter().map(RawEntry::from).collect())
            }
            Self::Bucket(bucket) => {
                let names = bucket.list(RECORDS_FOLDER).await?;
                let reads = stream::iter(names).map(async |name: String| self.get(&name).await);
                let found: Vec<_> = reads.buffer_unordered(CONCURRENT_READS).try_collect().await?;
                // An entry may have been removed since the listing.
                Ok(found.into_iter().flatten().collect())
            }
        }
    }
}
