//! The routes that list, tag and remove templates. A template's id is its name.

use std::collections::BTreeSet;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::Response;

use super::ApiState;
use super::extract::{Caller, Json, Query};
use super::paging::{Page, sort_key};
use super::sandboxes::ENVD_VERSION;
use crate::daemon::{BuildShape, Daemon, Kind, Result, Sizes};
use crate::schema::builds::BuildState;
use crate::schema::templates::{Alias, AssignedTags, Tag, Tags, Template, TemplateBuild};
use crate::schema::{Paging, timestamp};
use crate::template::builtin::Builtin;
use crate::template::names::{DEFAULT_TAG, Name, Tagged};

pub(super) fn describe_build(id: &str, status: BuildState, created: i64, shape: BuildShape) -> TemplateBuild {
    let Sizes { cpus, memory_mib, disk_mib } = shape.sizes;
    TemplateBuild {
        id: id.into(),
        status,
        created_at: timestamp(created),
        updated_at: timestamp(created),
        cpu_count: cpus,
        memory_mib,
        disk_mib,
        max_cpu_count: shape.limits.max_cpus,
        max_memory_mib: shape.limits.max_memory_mib,
        envd_version: ENVD_VERSION.into(),
    }
}

/// Describes the template that has these tags. Returns `None` if there are no tags.
fn describe(daemon: &Daemon, tenant: &str, tags: &[Tagged]) -> Result<Option<Template>> {
    let Some(default) = tags.iter().max_by_key(|tagged| (tagged.tag == DEFAULT_TAG, tagged.created)) else {
        return Ok(None);
    };
    let shape = daemon.catalog.templates.shape_of_tag(tenant, &default.name, &default.tag)?;
    let build = describe_build(&default.build, BuildState::Ready, default.created, shape);
    let build_ids: BTreeSet<_> = tags.iter().map(|tagged| &tagged.build).collect();
    Ok(Some(Template {
        id: default.name.clone(),
        names: vec![default.name.clone()],
        aliases: vec![default.name.clone()],
        default_build: build.clone(),
        build,
        build_status: BuildState::Ready,
        build_count: build_ids.len(),
        public: false,
        is_default: false,
        spawn_count: 0,
        created_by: None,
        last_spawned_at: None,
    }))
}

pub(super) async fn list(
    State(api): ApiState,
    caller: Caller,
    Query(paging): Query<Paging>,
) -> Result<Response> {
    let tenant = caller.tenant.clone();
    let list = move |daemon: &Daemon| {
        let all_tags = daemon.catalog.templates.all_tags(&caller.tenant)?;
        let tags_by_template: Vec<&[Tagged]> = all_tags.chunk_by(|a, b| a.name == b.name).collect();
        let page = Page::select(tags_by_template, &paging, |tags| sort_key(tags[0].created, &tags[0].name));
        // A template that cannot be read is listed as null, and does not fail the list.
        Ok(page.respond(|tags| describe(daemon, &caller.tenant, tags).unwrap_or(None)))
    };
    api.daemon.blocking(&tenant, list).await
}

/// The older list, which has no pages.
pub(super) async fn list_all(State(api): ApiState, caller: Caller) -> Result<Json<Vec<Template>>> {
    let tenant = caller.tenant.clone();
    let list = move |daemon: &Daemon| {
        let all_tags = daemon.catalog.templates.all_tags(&caller.tenant)?;
        let tags_by_template = all_tags.chunk_by(|a, b| a.name == b.name);
        // A template that cannot be read does not fail the list.
        Ok(tags_by_template.filter_map(|tags| describe(daemon, &caller.tenant, tags).ok()?).collect())
    };
    Ok(Json(api.daemon.blocking(&tenant, list).await?))
}

pub(super) async fn get(
    State(api): ApiState,
    caller: Caller,
    Path(name): Path<String>,
) -> Result<Json<Option<Template>>> {
    let tenant = caller.tenant.clone();
    let get = move |daemon: &Daemon| {
        let tags = daemon.catalog.templates.tags_of(&caller.tenant, &name)?;
        describe(daemon, &caller.tenant, &tags)
    };
    let template = api.daemon.blocking(&tenant, get).await?;
    Ok(Json(template))
}

pub(super) async fn alias(
    State(api): ApiState,
    caller: Caller,
    Path(alias): Path<String>,
) -> Result<Json<Alias>> {
    let is_builtin = Builtin::reserving(&alias).is_some();
    let Name { name, tag } = Name::parse(&alias)?;
    if !is_builtin {
        let tags = api.daemon.catalog.templates.tags_of(&caller.tenant, &name)?;
        if let Some(tag) = tag
            && !tags.iter().any(|tagged| tagged.tag == tag)
        {
            return Err(Kind::NotFound.because(format!("that tag of {name} was not found")));
        }
    }
    Ok(Json(Alias { template: name, public: is_builtin }))
}

pub(super) async fn list_tags(
    State(api): ApiState,
    caller: Caller,
    Path(name): Path<String>,
) -> Result<Json<Vec<Tag>>> {
    let mut tags = Vec::new();
    for tagged in api.daemon.catalog.templates.tags_of(&caller.tenant, &name)? {
        tags.push(Tag { tag: tagged.tag, build: tagged.build, created_at: timestamp(tagged.created) });
    }
    Ok(Json(tags))
}

pub(super) async fn add_tags(
    State(api): ApiState,
    caller: Caller,
    Json(request): Json<Tags>,
) -> Result<(StatusCode, Json<AssignedTags>)> {
    let added = api
        .daemon
        .blocking(&caller.tenant.clone(), move |daemon| {
            daemon.catalog.tag(&caller.tenant, &request.target, &request.tags)
        })
        .await?;
    Ok((StatusCode::CREATED, Json(AssignedTags { build: added.build, tags: added.tags })))
}

pub(super) async fn remove_tags(
    State(api): ApiState,
    caller: Caller,
    Json(request): Json<Tags>,
) -> Result<StatusCode> {
    api.daemon
        .blocking(&caller.tenant.clone(), move |daemon| {
            daemon.catalog.untag(&caller.tenant, &request.target, &request.tags)
        })
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) async fn remove(
    State(api): ApiState,
    caller: Caller,
    Path(name): Path<String>,
) -> Result<StatusCode> {
    api.daemon
        .blocking(&caller.tenant.clone(), move |daemon| daemon.catalog.remove(&caller.tenant, &name))
        .await?;
    Ok(StatusCode::NO_CONTENT)
}
