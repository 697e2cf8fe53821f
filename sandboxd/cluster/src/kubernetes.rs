//! The connection to the API server, and the compare-and-swap that is all we ask of it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use k8s_openapi::NamespaceResourceScope;
use kube::api::{DeleteParams, ListParams, ObjectMeta, PostParams, Preconditions};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Config, Resource, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::explain;
use crate::{Error, Result};

const LABEL: &str = "sandboxd/cluster";
const BETWEEN_WARNINGS: Duration = Duration::from_secs(60);
const PATIENCE: Duration = Duration::from_secs(15);
const PAGE: u32 = 500;
const MAX_NAME: usize = 63;
/// A watch whose connection has died in silence is made anew within about this time.
const WATCH_SECONDS: u32 = 60;

/// One cluster's objects in one namespace.
#[derive(Clone)]
pub struct Kubernetes {
    client: Client,
    cluster: String,
}

pub(crate) trait Object:
    Resource<DynamicType = (), Scope = NamespaceResourceScope>
    + Clone
    + Debug
    + Serialize
    + DeserializeOwned
    + Send
    + 'static
{
}
impl Object for k8s_openapi::api::core::v1::ConfigMap {}
impl Object for k8s_openapi::api::coordination::v1::Lease {}

/// What a watch tells. Names are without the cluster's.
pub(crate) enum Change<K> {
    Put(String, K),
    Removed(String, K),
    /// All that exist have been told of since the watch began again.
    Only(BTreeSet<String>),
}

async fn patiently<T>(call: impl Future<Output = kube::Result<T>>) -> Result<T> {
    let why = match tokio::time::timeout(PATIENCE, call).await {
        Ok(Ok(answer)) => return Ok(answer),
        Ok(Err(kube::Error::Api(status)))
            if matches!(status.code, 404 | 409) && !status.message.starts_with("namespaces ") =>
        {
            return Err(Error::Conflict);
        }
        Ok(Err(kube::Error::Api(status))) => status.message,
        Ok(Err(error)) => explain(&error),
        Err(_) => "it does not answer".into(),
    };
    Err(Error::Unavailable(format!("cannot use the Kubernetes API server: {why}")))
}

impl Kubernetes {
    /// Finds the server and the namespace as kubectl does, or else by the pod's service account.
    pub async fn connect(cluster: &str) -> Result<Self> {
        let cluster = cluster.trim().to_ascii_lowercase();
        let is_fit = cluster
            .split('-')
            .all(|part| !part.is_empty() && part.bytes().all(|b| b.is_ascii_alphanumeric()));
        if !is_fit || cluster.len() > MAX_NAME {
            return Err(Error::Invalid(format!(
                "a cluster's name is 1 to {MAX_NAME} letters, digits and hyphens"
            )));
        }
        crate::cryptography();
        let unfit = |error: &dyn std::error::Error| {
            Error::Invalid(format!("cannot find Kubernetes: {}", explain(error)))
        };
        let mut config = Config::infer().await.map_err(|error| unfit(&error))?;
        // A write that is sent again may conflict with itself.
        config.default_retry = false;
        Ok(Self { client: Client::try_from(config).map_err(|error| unfit(&error))?, cluster })
    }

    fn api<K: Object>(&self) -> Api<K> {
        Api::default_namespaced(self.client.clone())
    }

    fn full_name(&self, name: &str) -> String {
        format!("{}.{name}", self.cluster)
    }

    fn selector(&self) -> String {
        format!("{LABEL}={}", self.cluster)
    }

    fn short_name(object: &impl Object) -> String {
        object.name_any().split_once('.').unwrap_or_default().1.to_owned()
    }

    /// `version` is the one that a write replaces.
    pub(crate) fn metadata(&self, name: &str, version: Option<String>) -> ObjectMeta {
        let labels = Some(BTreeMap::from([(LABEL.into(), self.cluster.clone())]));
        ObjectMeta {
            name: Some(self.full_name(name)),
            labels,
            resource_version: version,
            ..ObjectMeta::default()
        }
    }

    pub(crate) async fn get<K: Object>(&self, name: &str) -> Result<Option<K>> {
        patiently(self.api().get_opt(&self.full_name(name))).await
    }

    /// Returns its new version.
    pub(crate) async fn put<K: Object>(&self, object: &K) -> Result<String> {
        let (api, options) = (self.api(), PostParams::default());
        let written = match object.meta().resource_version {
            Some(_) => patiently(api.replace(&object.name_any(), &options, object)).await,
            None => patiently(api.create(&options, object)).await,
        };
        Ok(written?.resource_version().unwrap_or_default())
    }

    pub(crate) async fn remove<K: Object>(&self, name: &str, version: Option<String>) -> Result<()> {
        let options =
            DeleteParams::default().preconditions(Preconditions { resource_version: version, uid: None });
        patiently(self.api::<K>().delete(&self.full_name(name), &options)).await.map(drop)
    }

    /// As they all were at one moment, no earlier than the call.
    pub(crate) async fn list<K: Object>(&self) -> Result<Vec<(String, K)>> {
        let (mut all, mut options) = (Vec::new(), ListParams::default().labels(&self.selector()).limit(PAGE));
        loop {
            let page = patiently(self.api::<K>().list(&options)).await?;
            all.extend(page.items.into_iter().map(|object| (Self::short_name(&object), object)));
            options.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if options.continue_token.is_none() {
                return Ok(all);
            }
        }
    }

    /// Returns once `follow` has been told of all that exist, and goes on telling it of changes for good.
    pub(crate) async fn watch<K: Object>(
        &self,
        mut follow: impl FnMut(Change<K>) + Send + 'static,
    ) -> Result<()> {
        // The watch itself would wait for a server that is down, or that refuses us.
        patiently(self.api::<K>().list(&ListParams::default().labels(&self.selector()).limit(1))).await?;
        let options = watcher::Config::default().labels(&self.selector()).timeout(WATCH_SECONDS);
        let mut events = watcher::watcher(self.api::<K>(), options).boxed();
        let (listed, mut first_list) = tokio::sync::watch::channel(());
        tokio::spawn(async move {
            let (mut seen, mut warned) = (BTreeSet::new(), None::<Instant>);
            while let Some(event) = events.next().await {
                match event {
                    Ok(Event::Init) => seen.clear(),
                    Ok(Event::InitApply(object)) => {
                        seen.insert(Self::short_name(&object));
                        follow(Change::Put(Self::short_name(&object), object));
                    }
                    Ok(Event::InitDone) => {
                        follow(Change::Only(std::mem::take(&mut seen)));
                        listed.send_replace(());
                    }
                    Ok(Event::Apply(object)) => follow(Change::Put(Self::short_name(&object), object)),
                    Ok(Event::Delete(object)) => follow(Change::Removed(Self::short_name(&object), object)),
                    Err(error) => {
                        if warned.is_none_or(|last| last.elapsed() > BETWEEN_WARNINGS) {
                            tracing::warn!(
                                error = explain(&error),
                                "cannot watch Kubernetes, so our view is stale"
                            );
                            warned = Some(Instant::now());
                        }
                        tokio::time::sleep(Duration::from_secs(1)).await;
                    }
                }
            }
        });
        first_list.changed().await.map_err(|_| Error::Unavailable("the watch of Kubernetes has ended".into()))
    }
}
