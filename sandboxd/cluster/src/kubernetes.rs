//! The client of the Kubernetes API server: reads, watches, and writes by compare-and-swap.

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
use tokio::sync::watch;

use crate::error::explain;
use crate::{Error, Result};

/// The Kubernetes label whose value is the cluster's name.
const CLUSTER_LABEL: &str = "sandboxd/cluster";
const WARNING_INTERVAL: Duration = Duration::from_secs(60);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
const PAGE_SIZE: u32 = 500;
const MAX_CLUSTER_NAME_LENGTH: usize = 63;
/// A watch whose connection has died silently is restarted within about this time.
const WATCH_TIMEOUT_SECONDS: u32 = 60;

/// One cluster's objects in one namespace.
#[derive(Clone)]
pub struct Kubernetes {
    client: Client,
    cluster: String,
}

/// A type of Kubernetes object that we store.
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

/// What a watch reports. Each name is a [`short_name`].
pub(crate) enum Change<K> {
    Put {
        name: String,
        object: K,
    },
    Removed {
        name: String,
        object: K,
    },
    /// The watch has started or restarted, and has reported every object. No object exists but those in `names`.
    Relisted {
        names: BTreeSet<String>,
    },
}

/// An object's name without the cluster's name in front.
pub(crate) fn short_name(object: &impl Object) -> String {
    match object.name_any().split_once('.') {
        Some((_cluster, name)) => name.to_owned(),
        None => String::new(),
    }
}

/// Awaits a request with a timeout, and translates its error.
async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    let why = match tokio::time::timeout(REQUEST_TIMEOUT, request).await {
        Ok(Ok(answer)) => return Ok(answer),
        Ok(Err(kube::Error::Api(status))) => {
            let is_about_namespace = status.message.starts_with("namespaces ");
            if matches!(status.code, 404 | 409) && !is_about_namespace {
                return Err(Error::Conflict);
            }
            status.message
        }
        Ok(Err(error)) => explain(&error),
        Err(_) => "it does not answer".into(),
    };
    Err(Error::Unavailable(format!("cannot use the Kubernetes API server: {why}")))
}

impl Kubernetes {
    /// Finds the server and the namespace as kubectl does, or else by the pod's service account.
    pub async fn connect(cluster: &str) -> Result<Self> {
        let cluster = cluster.trim().to_ascii_lowercase();
        let is_word = |part: &str| !part.is_empty() && part.bytes().all(|b| b.is_ascii_alphanumeric());
        if !cluster.split('-').all(is_word) || cluster.len() > MAX_CLUSTER_NAME_LENGTH {
            return Err(Error::Invalid(format!(
                "a cluster's name is 1 to {MAX_CLUSTER_NAME_LENGTH} letters, digits and hyphens"
            )));
        }
        crate::install_crypto_provider();
        let not_found = |error: &dyn std::error::Error| {
            Error::Invalid(format!("cannot find Kubernetes: {}", explain(error)))
        };
        let mut config = Config::infer().await.map_err(|error| not_found(&error))?;
        // A write that is sent again may conflict with itself.
        config.default_retry = false;
        let client = Client::try_from(config).map_err(|error| not_found(&error))?;
        Ok(Self::new(client, cluster))
    }

    pub(crate) fn new(client: Client, cluster: String) -> Self {
        Self { client, cluster }
    }

    fn api<K: Object>(&self) -> Api<K> {
        Api::default_namespaced(self.client.clone())
    }

    fn full_name(&self, name: &str) -> String {
        format!("{}.{name}", self.cluster)
    }

    fn selector(&self) -> String {
        format!("{CLUSTER_LABEL}={}", self.cluster)
    }

    /// The metadata for a write that replaces `version`, or that creates the object if `version` is `None`.
    pub(crate) fn metadata(&self, name: &str, version: Option<String>) -> ObjectMeta {
        let labels = Some(BTreeMap::from([(CLUSTER_LABEL.into(), self.cluster.clone())]));
        ObjectMeta {
            name: Some(self.full_name(name)),
            labels,
            resource_version: version,
            ..ObjectMeta::default()
        }
    }

    pub(crate) async fn get<K: Object>(&self, name: &str) -> Result<Option<K>> {
        call(self.api().get_opt(&self.full_name(name))).await
    }

    /// Creates or replaces an object, and returns its new version.
    pub(crate) async fn put<K: Object>(&self, object: &K) -> Result<String> {
        let api = self.api();
        let options = PostParams::default();
        let written = match object.meta().resource_version {
            Some(_) => call(api.replace(&object.name_any(), &options, object)).await?,
            None => call(api.create(&options, object)).await?,
        };
        Ok(written.resource_version().unwrap_or_default())
    }

    pub(crate) async fn remove<K: Object>(&self, name: &str, version: Option<String>) -> Result<()> {
        let options =
            DeleteParams::default().preconditions(Preconditions { resource_version: version, uid: None });
        call(self.api::<K>().delete(&self.full_name(name), &options)).await?;
        Ok(())
    }

    /// Every object of one type, as they all were at one moment, no earlier than the call.
    pub(crate) async fn list<K: Object>(&self) -> Result<Vec<K>> {
        let mut objects = Vec::new();
        let mut options = ListParams::default().labels(&self.selector()).limit(PAGE_SIZE);
        loop {
            let page = call(self.api::<K>().list(&options)).await?;
            objects.extend(page.items);
            options.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if options.continue_token.is_none() {
                return Ok(objects);
            }
        }
    }

    /// Returns once `on_change` has been called for every existing object. A task then reports each change, forever.
    pub(crate) async fn watch<K: Object>(
        &self,
        on_change: impl FnMut(Change<K>) + Send + 'static,
    ) -> Result<()> {
        // Fail early: the watch itself would keep waiting for a server that is down, or that refuses us.
        call(self.api::<K>().list(&ListParams::default().labels(&self.selector()).limit(1))).await?;
        let options = watcher::Config::default().labels(&self.selector()).timeout(WATCH_TIMEOUT_SECONDS);
        let (listed, mut first_list) = watch::channel(());
        tokio::spawn(run_watch(self.api(), options, on_change, listed));
        first_list.changed().await.map_err(|_| Error::Unavailable("the watch of Kubernetes has ended".into()))
    }
}

/// Passes a watch's events to `on_change`, and signals `listed` after each complete listing.
async fn run_watch<K: Object>(
    api: Api<K>,
    options: watcher::Config,
    mut on_change: impl FnMut(Change<K>),
    listed: watch::Sender<()>,
) {
    let mut events = watcher::watcher(api, options).boxed();
    let mut names = BTreeSet::new();
    let mut last_warning: Option<Instant> = None;
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init) => names.clear(),
            Ok(Event::InitApply(object)) => {
                let name = short_name(&object);
                names.insert(name.clone());
                on_change(Change::Put { name, object });
            }
            Ok(Event::InitDone) => {
                on_change(Change::Relisted { names: std::mem::take(&mut names) });
                listed.send_replace(());
            }
            Ok(Event::Apply(object)) => on_change(Change::Put { name: short_name(&object), object }),
            Ok(Event::Delete(object)) => on_change(Change::Removed { name: short_name(&object), object }),
            Err(error) => {
                if last_warning.is_none_or(|last| last.elapsed() > WARNING_INTERVAL) {
                    tracing::warn!(error = explain(&error), "cannot watch Kubernetes, so our view is stale");
                    last_warning = Some(Instant::now());
                }
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
    }
}
