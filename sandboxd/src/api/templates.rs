//! The routes that list, tag and remove templates. A template's id is its name.

use std::sync::Arc;

use axum::extract::{Path, State as App};
use axum::http::StatusCode;
use axum::response::Response;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::exchange::{Caller, Json, Paging, Query, timestamp};
use super::lifecycle::act;
use super::sandboxes::ENVD_VERSION;
use crate::daemon::{Daemon, Kind, Result};
use crate::template::builtin::Builtin;
use crate::template::shelf::{DEFAULT_TAG, Name, Tagged};

/// Has the fields of each of E2B's two shapes. Those that we do not count are 0.
fn describe(daemon: &Daemon, tenant: &str, tags: &[Tagged]) -> Result<Value> {
    let Some(shown) = tags.iter().max_by_key(|it| (it.tag == DEFAULT_TAG, it.created)) else {
        return Ok(Value::Null);
    };
    let [cpus, memory_mib, disk_mib] = daemon.sizes_of_tag(tenant, &shown.name, &shown.tag)?;
    let mut answer = json!({
        "buildID": shown.build, "status": "ready", "createdAt": timestamp(shown.created),
        "updatedAt": timestamp(shown.created), "cpuCount": cpus, "memoryMB": memory_mib, "diskSizeMB": disk_mib,
        "envdVersion": ENVD_VERSION,
    });
    let builds: std::collections::BTreeSet<_> = tags.iter().map(|it| &it.build).collect();
    let more = json!({
        "defaultBuild": answer, "templateID": shown.name, "names": [shown.name], "aliases": [shown.name],
        "public": false, "isDefault": false, "buildStatus": "ready", "buildCount": builds.len(), "spawnCount": 0,
        "createdBy": null, "lastSpawnedAt": null,
    });
    more.as_object().into_iter().flatten().for_each(|(name, value)| answer[name] = value.clone());
    Ok(answer)
}

pub(super) async fn list(
    App(api): super::App,
    caller: Caller,
    Query(paging): Query<Paging>,
) -> Result<Response> {
    let list = move |daemon: &Daemon| {
        let tags = daemon.tags(&caller.tenant, None)?;
        let names = tags.chunk_by(|a, b| a.name == b.name).map(Arc::new).collect();
        let show = |tags: &&[Tagged]| describe(daemon, &caller.tenant, tags).unwrap_or_default();
        Ok(paging.page(names, |tags| (tags[0].created, &tags[0].name), show))
    };
    api.daemon.blocking(list).await
}

pub(super) async fn info(
    App(api): super::App,
    caller: Caller,
    Path(name): Path<String>,
) -> Result<Json<Value>> {
    let info =
        move |daemon: &Daemon| describe(daemon, &caller.tenant, &daemon.tags(&caller.tenant, Some(&name))?);
    api.daemon.blocking(info).await.map(Json)
}

pub(super) async fn alias(
    App(api): super::App,
    caller: Caller,
    Path(name): Path<String>,
) -> Result<Json<Value>> {
    let (is_builtin, Name { name, tag }) = (Builtin::called(&name).is_some(), Name::parse(&name)?);
    if !is_builtin {
        let tags = api.daemon.tags(&caller.tenant, Some(&name))?;
        let has_tag = tag.is_none_or(|tag| tags.iter().any(|it| it.tag == tag));
        Kind::NotFound.unless(has_tag, || format!("that tag of {name} was not found"))?;
    }
    Ok(Json(json!({ "templateID": name, "public": is_builtin })))
}

pub(super) async fn tags(
    App(api): super::App,
    caller: Caller,
    Path(name): Path<String>,
) -> Result<Json<Vec<Value>>> {
    let show = |it: Tagged| json!({ "tag": it.tag, "buildID": it.build, "createdAt": timestamp(it.created) });
    Ok(Json(api.daemon.tags(&caller.tenant, Some(&name))?.into_iter().map(show).collect()))
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct Tags {
    /// `NAME` or `NAME:TAG`.
    #[serde(alias = "name")]
    target: String,
    tags: Vec<String>,
}

pub(super) async fn tag(
    App(api): super::App,
    caller: Caller,
    Json(asked): Json<Tags>,
) -> Result<(StatusCode, Json<Value>)> {
    let (build, tags) =
        api.daemon.blocking(move |daemon| daemon.tag(&caller.tenant, &asked.target, &asked.tags)).await?;
    Ok((StatusCode::CREATED, Json(json!({ "buildID": build, "tags": tags }))))
}

pub(super) async fn untag(
    app: super::App,
    caller: Caller,
    Json(Tags { target, tags }): Json<Tags>,
) -> Result<StatusCode> {
    act(app, caller, Path(target), move |daemon, tenant, name| daemon.untag(tenant, name, &tags)).await
}

pub(super) async fn remove(app: super::App, caller: Caller, name: Path<String>) -> Result<StatusCode> {
    act(app, caller, name, Daemon::remove_template).await
}
