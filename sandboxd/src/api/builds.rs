//! The routes of template builds. A client requests a build, uploads its files, starts it, and polls its status.

use std::io::Write;

use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode};
use bytes::Bytes;
use http_body_util::BodyExt;
use tempfile::NamedTempFile;

use super::errors::refuse_unknown;
use super::extract::{BODY_TIMEOUT, Caller, Json, Query, header};
use super::{ApiState, recipe};
use crate::daemon::{
    BuildStatus, Daemon, ExpectedUpload, Kind, Result, TaggedName, TemplateSizes, unsupported,
};
use crate::error::Doing;
use crate::schema::builds::{
    BuildFailure, BuildProgress, BuildRequest, BuildStart, BuildState, LogEntry, LogOffset, Login,
    RequestedBuild, Upload,
};
use crate::schema::timestamp;

const MAX_UPLOAD_BYTES: u64 = 16 << 30;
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
    let build = api
        .daemon
        .blocking(&caller.tenant.clone(), move |daemon| {
            daemon.catalog.builds.request(&caller.tenant, name, sizes)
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
    if login.kind == "registry"
        && let Some(username) = login.username
        && let Some(password) = login.password
    {
        return Ok(oci_disk::Credentials { username, password });
    }
    Err(unsupported(&format!("{:.40} registry logins; give a user and a password", login.kind)))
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
    answer.status = match &progress.status {
        BuildStatus::Waiting => BuildState::Waiting,
        BuildStatus::Building => BuildState::Building,
        BuildStatus::Ready => BuildState::Ready,
        BuildStatus::Failed(_) => BuildState::Error,
    };
    if let BuildStatus::Failed(message) = &progress.status {
        answer.reason = Some(BuildFailure { message: message.clone() });
    }
    Ok(Json(answer))
}
