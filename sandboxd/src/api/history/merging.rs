//! In a cluster each node stores what happened on it, so a page of the history is made of a page from every node.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::{StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use cluster::Node;
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};

use super::deadline_of;
use crate::api::Dispatcher;
use crate::api::extract::{Json, parse_query};
use crate::api::forwarding::{NODE_TIMEOUT, add_hop};
use crate::daemon::{Cluster, Kind, Result};
use crate::schema::TENANT_HEADER;
use crate::schema::history::{HistoryQuery, Page};

/// How often a request that waits asks the nodes again. They do not wait themselves, as the first entry on any of
/// them would leave the others waiting in vain.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
const MAX_PAGE_BYTES: usize = 32 << 20;
/// A cursor keeps its place in this many nodes that did not answer, in case they come back.
const MAX_ABSENT_NODES: usize = 32;

/// A node may run another release, so all but the time passes through unread.
#[derive(Serialize, Deserialize)]
struct NodeEntry {
    time: String,
    #[serde(flatten)]
    other_fields: BTreeMap<String, Value>,
}

impl Dispatcher {
    pub(in crate::api) async fn history_of_all_nodes(
        &self,
        cluster: &Cluster,
        request: Request,
    ) -> Result<Response> {
        let (mut head, _) = request.into_parts();
        let query: HistoryQuery = parse_query(&head.uri)?;
        let deadline = deadline_of(&query);
        head.uri = without_wait(&head.uri);
        loop {
            let own = self.answer_here(Request::from_parts(head.clone(), Body::empty())).await;
            if !own.status().is_success() && !has_no_part(&own) {
                return Ok(own);
            }
            let others = cluster.members().others();
            let mut responses =
                try_join_all(others.into_iter().map(|node| ask(cluster, node, &head))).await?;
            responses.insert(0, own);
            if responses.iter().all(has_no_part) {
                return Ok(responses.swap_remove(0));
            }
            responses.retain(|response| !has_no_part(response));
            if let Some(failed) = responses.iter().position(|response| !response.status().is_success()) {
                return Ok(responses.swap_remove(failed));
            }
            let scope = responses[0].headers().get(TENANT_HEADER).cloned();
            let pages = try_join_all(responses.into_iter().map(read_page)).await?;
            let page = merge(pages, query.after.as_deref().unwrap_or_default());
            let may_wait = deadline.is_some_and(|deadline| Instant::now() + POLL_INTERVAL <= deadline);
            if !page.entries.is_empty() || page.more || !may_wait {
                let mut response = Json(page).into_response();
                if let Some(scope) = scope {
                    response.headers_mut().insert(TENANT_HEADER, scope);
                }
                return Ok(response);
            }
            sleep(POLL_INTERVAL).await;
        }
    }
}

/// Whether a node does not know the sandbox, or keeps no history.
fn has_no_part(response: &Response) -> bool {
    matches!(response.status(), StatusCode::NOT_FOUND | StatusCode::NOT_IMPLEMENTED)
}

fn without_wait(uri: &Uri) -> Uri {
    let pairs = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
    let mut query = form_urlencoded::Serializer::new(String::new());
    query.extend_pairs(pairs.filter(|(name, _)| name != "wait"));
    format!("{}?{}", uri.path(), query.finish()).parse().unwrap_or_else(|_| uri.clone())
}

async fn ask(cluster: &Cluster, node: Arc<Node>, head: &Parts) -> Result<Response> {
    let request = add_hop(Request::from_parts(head.clone(), Body::empty()), 0);
    let Ok(response) = timeout(NODE_TIMEOUT, cluster.mesh.send(&node.id, request)).await else {
        return Err(
            Kind::Unreachable.because(format!("the node {} does not answer", node.announcement().name))
        );
    };
    Ok(response?)
}

async fn read_page(response: Response) -> Result<Page<NodeEntry>> {
    let unreadable = |why: String| Kind::Unreachable.because(format!("cannot read a node's history: {why}"));
    let reading = axum::body::to_bytes(response.into_body(), MAX_PAGE_BYTES);
    let body = timeout(NODE_TIMEOUT, reading).await.map_err(|error| unreadable(error.to_string()))?;
    let body = body.map_err(|error| unreadable(error.to_string()))?;
    serde_json::from_slice(&body).map_err(|error| unreadable(error.to_string()))
}

/// `after` is the request's cursor. A cursor has a part for each node's history, as `ID-SEQUENCE.ID-SEQUENCE`.
fn merge(pages: Vec<Page<NodeEntry>>, after: &str) -> Page<NodeEntry> {
    let mut parts: Vec<_> = pages.iter().map(|page| page.cursor.as_str()).collect();
    let id_of = |part: &str| part.split_once('-').map(|(id, _)| id.to_owned());
    let answered: Vec<_> = parts.iter().map(|part| id_of(part)).collect();
    let absent = after.split('.').filter(|part| id_of(part).is_some() && !answered.contains(&id_of(part)));
    parts.extend(absent.take(MAX_ABSENT_NODES));
    let cursor = parts.join(".");

    let more = pages.iter().any(|page| page.more);
    let mut entries: Vec<_> = pages.into_iter().flat_map(|page| page.entries).collect();
    entries.sort_by(|one, other| one.time.cmp(&other.time));
    Page { entries, cursor, more }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn page(cursor: &str, times: &[&str], more: bool) -> Page<NodeEntry> {
        let entry = |time: &&str| NodeEntry { time: (*time).into(), other_fields: BTreeMap::new() };
        Page { entries: times.iter().map(entry).collect(), cursor: cursor.into(), more }
    }

    #[test]
    fn merged_pages_are_in_order_of_time_and_keep_the_place_in_an_absent_node() {
        let merged = merge(vec![page("a-7", &["1", "4"], false), page("b-3", &["2"], true)], "a-5.c-9");
        let times: Vec<_> = merged.entries.iter().map(|entry| entry.time.as_str()).collect();
        assert_eq!(times, ["1", "2", "4"]);
        assert_eq!(merged.cursor, "a-7.b-3.c-9");
        assert!(merged.more);
        assert_eq!(merge(vec![page("a-7", &[], false)], "start").cursor, "a-7");
    }
}
