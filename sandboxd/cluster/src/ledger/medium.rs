//! Where the ledger's bytes are: in ConfigMaps for a cluster, and under `records/` in the bucket for one host.

use std::collections::BTreeMap;

use futures_util::{StreamExt, TryStreamExt, stream};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::ConfigMap;
use object_store::{ObjectStoreExt, PutMode, UpdateVersion};

use crate::bucket::if_present;
use crate::{Bucket, Kubernetes, Result};

const FIELD: &str = "entry";
const RECORDS: &str = "records";

pub(super) enum Medium {
    Kubernetes(Kubernetes),
    Bucket(Bucket),
}

/// Bytes, and their version.
pub(super) type Versioned = (Vec<u8>, Option<String>);

pub(super) fn contents(map: ConfigMap) -> Versioned {
    let bytes = map.binary_data.and_then(|mut data| data.remove(FIELD)).unwrap_or_default();
    (bytes.0, map.metadata.resource_version)
}

impl Medium {
    pub(super) async fn get(&self, name: &str) -> Result<Option<Versioned>> {
        match self {
            Self::Kubernetes(api) => Ok(api.get(name).await?.map(contents)),
            Self::Bucket(bucket) => {
                let Some(found) = if_present(bucket.store.get(&bucket.path(RECORDS, name)).await)? else {
                    return Ok(None);
                };
                let version = Some(found.meta.e_tag.clone().unwrap_or_default());
                Ok(Some((found.bytes().await?.into(), version)))
            }
        }
    }

    pub(super) async fn put(&self, name: &str, (bytes, version): Versioned) -> Result<String> {
        match self {
            Self::Kubernetes(api) => {
                let binary_data = Some(BTreeMap::from([(FIELD.into(), ByteString(bytes))]));
                api.put(&ConfigMap {
                    metadata: api.metadata(name, version),
                    binary_data,
                    ..ConfigMap::default()
                })
                .await
            }
            Self::Bucket(bucket) => {
                let replace = |tag| PutMode::Update(UpdateVersion { e_tag: Some(tag), version: None });
                let (path, mode) = (bucket.path(RECORDS, name), version.map_or(PutMode::Create, replace));
                Ok(bucket.store.put_opts(&path, bytes.into(), mode.into()).await?.e_tag.unwrap_or_default())
            }
        }
    }

    /// A bucket has one writer, and no conditional removal.
    pub(super) async fn remove(&self, name: &str, version: Option<String>) -> Result<()> {
        match self {
            Self::Kubernetes(api) => api.remove::<ConfigMap>(name, version).await,
            Self::Bucket(bucket) => {
                if_present(bucket.store.delete(&bucket.path(RECORDS, name)).await).map(drop)
            }
        }
    }

    pub(super) async fn list(&self) -> Result<Vec<(String, Versioned)>> {
        match self {
            Self::Kubernetes(api) => {
                Ok(api.list().await?.into_iter().map(|(name, it)| (name, contents(it))).collect())
            }
            Self::Bucket(bucket) => {
                let read = async |name: String| self.get(&name).await.map(|found| found.map(|it| (name, it)));
                let all = stream::iter(bucket.names(RECORDS).await?).map(read).buffer_unordered(16);
                all.try_filter_map(async |found| Ok(found)).try_collect().await
            }
        }
    }
}
