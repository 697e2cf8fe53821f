//! The part of the Kubernetes API that this crate uses: get, list, watch, and writes by compare-and-swap.
//!
//! It serves one cluster in one namespace, so it ignores label selectors. A list is always a single page.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use axum::body::{self, Body};
use axum::extract::Query;
use axum::http::{Method, Request, Response, StatusCode};
use futures_util::stream;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::watch;
use tower::BoxError;

use super::Fault;
use crate::lock;

const INJECTED_ERROR: &str = "the test has cut the connection";

#[derive(Default)]
pub(super) struct ApiServer {
    /// Keyed by the type's name in URLs, such as `leases`.
    resources: Mutex<BTreeMap<String, watch::Sender<Resource>>>,
}

/// All objects of one type.
#[derive(Default)]
struct Resource {
    objects: BTreeMap<String, Value>,
    /// Every change so far. The change at index `i` made the resource version `i + 1`.
    events: Vec<Event>,
}

#[derive(Serialize)]
struct Event {
    #[serde(rename = "type")]
    kind: EventKind,
    object: Value,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "UPPERCASE")]
enum EventKind {
    Added,
    Modified,
    Deleted,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ListQuery {
    #[serde(default)]
    watch: bool,
    #[serde(default)]
    resource_version: usize,
}

impl ApiServer {
    pub(super) async fn serve(
        self: Arc<Self>,
        request: Request<kube::client::Body>,
        faults: watch::Receiver<Fault>,
    ) -> Result<Response<Body>, BoxError> {
        let fault = *faults.borrow();
        let is_write = request.method() != Method::GET;
        if fault.stops_request(is_write) {
            return Err(INJECTED_ERROR.into());
        }
        let (head, content) = request.into_parts();
        let (_, path) = head.uri.path().split_once("/namespaces/default/").ok_or("unknown namespace")?;
        let (resource_name, name) = path.split_once('/').unwrap_or((path, ""));
        let resource = lock(&self.resources).entry(resource_name.into()).or_default().clone();

        if is_write {
            let content = serde_json::from_slice(&body::to_bytes(Body::new(content), usize::MAX).await?)?;
            let mut outcome = Err(StatusCode::METHOD_NOT_ALLOWED);
            resource.send_modify(|resource| outcome = resource.write(&head.method, name, content));
            if fault.loses_reply(is_write) {
                return Err(INJECTED_ERROR.into());
            }
            return Ok(respond(outcome));
        }
        if !name.is_empty() {
            let object = resource.borrow().objects.get(name).cloned();
            return Ok(respond(object.ok_or(StatusCode::NOT_FOUND)));
        }
        let Query(query) = Query::<ListQuery>::try_from_uri(&head.uri)?;
        if query.watch {
            let watch = Watch { resource: resource.subscribe(), faults, version: query.resource_version };
            return Ok(Response::new(watch.into_body()));
        }
        let list = resource.borrow().list();
        Ok(respond(Ok(list)))
    }
}

fn respond(outcome: Result<Value, StatusCode>) -> Response<Body> {
    let status = outcome.as_ref().err().copied().unwrap_or(StatusCode::OK);
    let content = outcome.unwrap_or_else(|status| {
        let reason = status.canonical_reason().unwrap_or_default().replace(' ', "");
        json!({ "status": "Failure", "code": status.as_u16(), "reason": reason, "message": reason })
    });
    let mut response = Response::new(Body::from(content.to_string()));
    *response.status_mut() = status;
    response
}

impl Resource {
    fn list(&self) -> Value {
        let items: Vec<_> = self.objects.values().collect();
        json!({ "metadata": { "resourceVersion": self.events.len().to_string() }, "items": items })
    }

    /// `content` is the object to store, or the options of a removal.
    fn write(&mut self, method: &Method, name: &str, content: Value) -> Result<Value, StatusCode> {
        match *method {
            Method::POST => {
                let name = content["metadata"]["name"].as_str().ok_or(StatusCode::BAD_REQUEST)?.to_owned();
                if self.objects.contains_key(&name) {
                    return Err(StatusCode::CONFLICT);
                }
                Ok(self.record(EventKind::Added, &name, content))
            }
            Method::PUT => {
                self.check_version(name, &content["metadata"]["resourceVersion"])?;
                Ok(self.record(EventKind::Modified, name, content))
            }
            Method::DELETE => {
                let stored = self.check_version(name, &content["preconditions"]["resourceVersion"])?.clone();
                Ok(self.record(EventKind::Deleted, name, stored))
            }
            _ => Err(StatusCode::METHOD_NOT_ALLOWED),
        }
    }

    /// Returns the stored object, if its version is `expected` or `expected` is null.
    fn check_version(&self, name: &str, expected: &Value) -> Result<&Value, StatusCode> {
        let stored = self.objects.get(name).ok_or(StatusCode::NOT_FOUND)?;
        if !expected.is_null() && stored["metadata"]["resourceVersion"] != *expected {
            return Err(StatusCode::CONFLICT);
        }
        Ok(stored)
    }

    /// Makes a change, and returns the object with its new version.
    fn record(&mut self, kind: EventKind, name: &str, mut object: Value) -> Value {
        object["metadata"]["resourceVersion"] = (self.events.len() + 1).to_string().into();
        if kind == EventKind::Deleted {
            self.objects.remove(name);
        } else {
            self.objects.insert(name.into(), object.clone());
        }
        self.events.push(Event { kind, object: object.clone() });
        object
    }
}

/// One node's watch of one resource.
struct Watch {
    resource: watch::Receiver<Resource>,
    faults: watch::Receiver<Fault>,
    /// The last resource version that the node has been sent.
    version: usize,
}

impl Watch {
    fn into_body(self) -> Body {
        Body::from_stream(stream::unfold(self, |mut watch| async move {
            let line = watch.next_line().await?;
            Some((Ok::<_, Infallible>(line), watch))
        }))
    }

    /// Waits for the next event, and then until the node can be reached.
    async fn next_line(&mut self) -> Option<String> {
        let index = self.version;
        let line = {
            let resource = self.resource.wait_for(|resource| resource.events.len() > index).await.ok()?;
            format!("{}\n", json!(resource.events[index]))
        };
        if self.faults.wait_for(|fault| !fault.stops_request(false)).await.is_err() {
            // The connection was dropped while it was cut, so the fault never ends.
            std::future::pending::<()>().await;
        }
        self.version += 1;
        Some(line)
    }
}
