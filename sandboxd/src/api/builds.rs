//! The routes of template builds. A client requests a build, uploads its files, starts it, and polls its status.

use std::collections::BTreeMap;
use std::io::Write;

use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use bytes::Bytes;
use http_body_util::BodyExt;
use tempfile::NamedTempFile;

use super::errors::refuse_unknown;
use super::extract::{BODY_TIMEOUT, Caller, Json, Query, header};
use super::paging::{Page, sort_key};
use super::templates::describe_build;
use super::{ApiState, recipe};
use crate::daemon::{
    BuildStatus, Daemon, ExpectedUpload, Kind, Result, TaggedName, TemplateSizes, unsupported,
};
use crate::error::Doing;
use crate::schema::builds::{
    BuildFailure, BuildFilter, BuildProgress, BuildRequest, BuildStart, BuildState, ListedBuild, LogEntry,
    LogOffset, Login, RequestedBuild, Upload,
};
use crate::schema::{Paging, timestamp};
use crate::template::Limits;
use crate::template::names::Name;

const MAX_UPLOAD_BYTES: u64 = 16 << 30;
/// The user whose password, in Google's registries, is a service account's key.
const GCP_KEY_USER: &str = "_json_key";
const LOG_LINES_PER_ANSWER: usize = 1000;
/// The storage quota is checked after each part of an upload of this size.
const QUOTA_CHECK_BYTES: u64 = 16 << 20;

pub(super) async fn request(
    State(api): ApiState,
    caller: Caller,
    Json(request): Json<BuildRequest>,
) -> Result<(StatusCode, Json<RequestedBuild>)> {
    refuse_unknown(&request.unknown)?;
    let name = TaggedName::parse(&request.name, &request.tags.unwrap_or_default())?;
    let sizes = TemplateSizes { cpus: request.cpu_count, memory_mib: request.memory_mib };
    let limits = Limits {
        max_cpus: request.max_cpu_count,
        max_memory_mib: request.max_memory_mib,
        min_disk_mib: request.min_free_disk_mib,
    };
    let build = api
        .daemon
        .blocking(&caller.tenant.clone(), move |daemon| {
            daemon.catalog.builds.request(&caller.tenant, name, sizes, limits)
        })
        .await?;
    let TaggedName { name: template, tags } = &build.template;
    let answer = RequestedBuild {
        template: template.clone(),
        build: build.id.clone(),
        public: false,
        names: vec![template.clone()],
        aliases: vec![template.clone()],
        tags: tags.clone(),
    };
    Ok((StatusCode::ACCEPTED, Json(answer)))
}

pub(super) async fn upload_url(
    State(api): ApiState,
    caller: Caller,
    Path((template, hash)): Path<(String, String)>,
    headers: HeaderMap,
) -> Result<(StatusCode, Json<Upload>)> {
    let offer = api.daemon.catalog.builds.expect_upload(&caller.tenant, &template, &hash)?;
    let own_scheme = if api.uses_tls { "https" } else { "http" };
    let scheme = header(&headers, "x-forwarded-proto").unwrap_or(own_scheme);
    let host = header(&headers, "host").unwrap_or_default();
    let url = format!("{scheme}://{host}/uploads/{}", offer.token);
    Ok((StatusCode::CREATED, Json(Upload { present: offer.is_present, url })))
}

pub(super) async fn upload(
    State(api): ApiState,
    Path(token): Path<String>,
    mut body: Body,
) -> Result<StatusCode> {
    let ExpectedUpload { tenant, path, .. } = api.daemon.catalog.builds.redeem_upload(&token)?;
    let dir = path.parent().unwrap_or(&path);
    let mut file = NamedTempFile::new_in(dir).doing("store the upload")?;
    let mut size = 0;
    let mut next_check = 0;
    while let Some(chunk) = next_chunk(&mut body).await? {
        let is_check_due = size >= next_check;
        if is_check_due {
            next_check = size + QUOTA_CHECK_BYTES;
        }
        size += chunk.len() as u64;
        if size > MAX_UPLOAD_BYTES {
            return Err(Kind::Invalid.because("an upload may hold at most 16 GiB"));
        }
        let owner = tenant.clone();
        let append = move |daemon: &Daemon| {
            if is_check_due {
                daemon.admission.check_storage(&owner)?;
            }
            file.write_all(&chunk).doing("store the upload")?;
            daemon.admission.check_disk()?;
            Ok(file)
        };
        file = api.daemon.blocking(&tenant, append).await?;
    }
    let owner = tenant.clone();
    let finish = move |daemon: &Daemon| {
        daemon.admission.check_storage(&owner)?;
        Ok(persist(file, &path).doing("store the upload")?)
    };
    api.daemon.blocking(&tenant, finish).await?;
    Ok(StatusCode::OK)
}

async fn next_chunk(body: &mut Body) -> Result<Option<Bytes>> {
    match tokio::time::timeout(BODY_TIMEOUT, body.frame()).await {
        Ok(Some(Ok(frame))) => Ok(Some(frame.into_data().unwrap_or_default())),
        Ok(Some(Err(error))) => Err(Kind::Invalid.because(format!("the upload broke off: {error}"))),
        Ok(None) => Ok(None),
        Err(_) => Err(Kind::Invalid.because("the upload did not come in time")),
    }
}

fn persist(file: NamedTempFile, path: &std::path::Path) -> std::io::Result<()> {
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}

pub(super) async fn start(
    State(api): ApiState,
    caller: Caller,
    Path((template, id)): Path<(String, String)>,
    Json(mut request): Json<BuildStart>,
) -> Result<StatusCode> {
    let build = api.daemon.catalog.builds.find(&caller.tenant, &template, Some(&id))?;
    refuse_unknown(&request.unknown)?;
    let credentials = request.from_image_registry.take().map(registry_credentials).transpose()?;
    let tenant = caller.tenant.clone();
    let start = move |daemon: &Daemon| {
        let recipe = recipe::from_request(daemon, &caller.tenant, &request)?;
        daemon.catalog.builds.start(&caller.tenant, build, recipe, credentials)
    };
    api.daemon.blocking(&tenant, start).await?;
    Ok(StatusCode::ACCEPTED)
}

fn registry_credentials(login: Login) -> Result<oci_disk::Credentials> {
    match (login.kind.as_str(), login.username, login.password, login.service_account) {
        ("registry", Some(username), Some(password), _) => Ok(oci_disk::Credentials { username, password }),
        ("gcp", _, _, Some(key)) => {
            Ok(oci_disk::Credentials { username: GCP_KEY_USER.into(), password: key })
        }
        (kind, ..) => Err(unsupported(&format!("{kind:.40} registry logins; give a user and a password"))),
    }
}

fn state_of(status: &BuildStatus) -> BuildState {
    match status {
        BuildStatus::Waiting | BuildStatus::Queued => BuildState::Waiting,
        BuildStatus::Building => BuildState::Building,
        BuildStatus::Ready => BuildState::Ready,
        BuildStatus::Failed(_) => BuildState::Error,
    }
}

/// A build, with the time that orders it in a list.
struct Dated {
    created: i64,
    listed: ListedBuild,
}

/// The builds that have a tag, and those that the daemon remembers.
fn builds_of(daemon: &Daemon, tenant: &str, template: &str) -> Result<Vec<Dated>> {
    let catalog = &daemon.catalog;
    let name = Name::parse(template)?.name;
    let remembered = catalog.builds.of_template(tenant, &name);
    let tags = match catalog.templates.tags_of(tenant, &name) {
        Err(refusal) if remembered.is_empty() => return Err(refusal),
        tags => tags.unwrap_or_default(),
    };
    let mut by_id = BTreeMap::new();
    for tagged in tags {
        let shape = catalog.templates.shape_of_tag(tenant, &name, &tagged.tag)?;
        let requested = remembered.iter().find(|build| build.id == tagged.build);
        let created = requested.map_or(tagged.created, |build| build.created);
        let build = describe_build(&tagged.build, BuildState::Ready, created, shape);
        let dated = by_id
            .entry(tagged.build)
            .or_insert(Dated { created, listed: ListedBuild { build, tags: Vec::new() } });
        dated.listed.tags.push(tagged.tag);
    }
    for known in remembered {
        let created = known.created;
        let build =
            describe_build(&known.id, state_of(&known.status()), created, catalog.builds.shape_of(&known));
        by_id
            .entry(known.id.clone())
            .or_insert(Dated { created, listed: ListedBuild { build, tags: Vec::new() } });
    }
    Ok(by_id.into_values().collect())
}

pub(super) async fn list(
    State(api): ApiState,
    caller: Caller,
    Path(template): Path<String>,
    Query(filter): Query<BuildFilter>,
    Query(paging): Query<Paging>,
) -> Result<Response> {
    let split = |list: Option<String>| -> Vec<String> {
        list.unwrap_or_default().split_terminator(',').map(|item| item.trim().to_ascii_lowercase()).collect()
    };
    let states = serde_json::from_value::<Vec<BuildState>>(split(filter.statuses).into())
        .map_err(|_| Kind::Invalid.because("statuses must be waiting, building, ready or error"))?;
    let tags = split(filter.tags);
    let tenant = caller.tenant.clone();
    let mut builds =
        api.daemon.blocking(&tenant, move |daemon| builds_of(daemon, &caller.tenant, &template)).await?;
    builds.retain(|Dated { listed, .. }| {
        (states.is_empty() || states.contains(&listed.build.status))
            && (tags.is_empty() || listed.tags.iter().any(|tag| tags.contains(tag)))
    });
    let page = Page::select(builds, &paging, |dated| sort_key(dated.created, &dated.listed.build.id));
    Ok(page.respond(|dated| dated.listed))
}

pub(super) async fn status(
    State(api): ApiState,
    caller: Caller,
    Path((template, id)): Path<(String, String)>,
    Query(offset): Query<LogOffset>,
) -> Result<Json<BuildProgress>> {
    let mut answer = BuildProgress {
        template: template.clone(),
        build: id.clone(),
        status: BuildState::Ready,
        logs: Vec::new(),
        log_entries: Vec::new(),
        reason: None,
    };
    let build = match api.daemon.catalog.builds.find(&caller.tenant, &template, Some(&id)) {
        Ok(build) => build,
        Err(not_found) => {
            // A restart forgets builds and their logs, but a build that succeeded has left its template.
            let cache = api.daemon.catalog.templates.cache_of(&caller.tenant)?;
            if cache.build_called(&format!("{template}:{id}")).is_none() {
                return Err(not_found);
            }
            return Ok(Json(answer));
        }
    };

    let progress = build.progress();
    for line in progress.log.iter().skip(offset.logs_offset.unwrap_or(0)).take(LOG_LINES_PER_ANSWER) {
        answer.logs.push(line.text.clone());
        answer.log_entries.push(LogEntry {
            timestamp: timestamp(line.time),
            level: "info",
            message: line.text.clone(),
        });
    }
    answer.status = state_of(&progress.status);
    if let BuildStatus::Failed(message) = &progress.status {
        answer.reason = Some(BuildFailure { message: message.clone() });
    }
    Ok(Json(answer))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_service_accounts_key_is_the_password_for_googles_registries() {
        let login = serde_json::from_str(r#"{"type": "gcp", "serviceAccountJson": "{}"}"#).unwrap();
        let credentials = registry_credentials(login).unwrap();
        assert_eq!([credentials.username, credentials.password], ["_json_key", "{}"]);
    }
}
