//! The routes of E2B's template builds.

use std::io::Write;

use axum::body::Body;
use axum::extract::{Path, State as App};
use axum::http::{HeaderMap, StatusCode};
use http_body_util::BodyExt;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::exchange::{BODY_PATIENCE, Caller, Json, Query, Rest, header, timestamp};
use crate::daemon::{BuildStatus, Daemon, Kind, Result, unsupported};
use crate::error::Doing;
use crate::lock;
use crate::template::build::{Files, Origin, Recipe, Step};
use crate::template::shelf::Name;

const MAX_UPLOAD: u64 = 16 << 30;
const LOG_PAGE: usize = 1000;
/// What E2B's SDKs start from when they are told nothing.
const E2B_BASE_IMAGES: [&str; 2] = ["e2bdev/base", "e2bdev/base:latest"];
const E2B_ACCOUNT: &str = include_str!("e2b-account.sh");

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "BuildRequest")]
pub(super) struct Request {
    /// `NAME` or `NAME:TAG`.
    #[serde(alias = "alias")]
    name: String,
    tags: Option<Vec<String>>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mib: Option<u32>,
    #[serde(flatten)]
    rest: Rest,
}

pub(super) async fn request(
    App(api): super::App,
    caller: Caller,
    Json(asked): Json<Request>,
) -> Result<(StatusCode, Json<Value>)> {
    asked.rest.refuse()?;
    let name = Name::with_tags(&asked.name, &asked.tags.unwrap_or_default())?;
    let sizes = (asked.cpu_count, asked.memory_mib);
    let build = api.daemon.blocking(move |daemon| daemon.request_build(&caller.tenant, name, sizes)).await?;
    let (name, tags) = &build.name;
    let answer = json!({
        "templateID": name, "buildID": build.id, "public": false, "names": [name], "aliases": [name], "tags": tags,
    });
    Ok((StatusCode::ACCEPTED, Json(answer)))
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Upload {
    present: bool,
    /// Takes one PUT of a tar archive, with no key.
    url: String,
}

pub(super) async fn expect_upload(
    App(api): super::App,
    caller: Caller,
    Path((template, hash)): Path<(String, String)>,
    headers: HeaderMap,
) -> Result<(StatusCode, Json<Upload>)> {
    let (present, token) = api.daemon.expect_upload(&caller.tenant, &template, &hash)?;
    let scheme = header(&headers, "x-forwarded-proto").unwrap_or(if api.secure { "https" } else { "http" });
    let url = format!("{scheme}://{}/uploads/{token}", header(&headers, "host").unwrap_or_default());
    Ok((StatusCode::CREATED, Json(Upload { present, url })))
}

pub(super) async fn upload(
    App(api): super::App,
    Path(token): Path<String>,
    mut body: Body,
) -> Result<StatusCode> {
    let path = api.daemon.redeem_upload(&token)?;
    let mut file =
        tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path)).doing("store the upload")?;
    let (late, mut size) = (|_| Kind::Invalid.because("the upload did not come in time"), 0);
    while let Some(frame) = tokio::time::timeout(BODY_PATIENCE, body.frame()).await.map_err(late)? {
        let frame = frame.map_err(|error| Kind::Invalid.because(format!("the upload broke off: {error}")))?;
        let bytes = frame.into_data().unwrap_or_default();
        size += bytes.len() as u64;
        Kind::Invalid.unless(size <= MAX_UPLOAD, || "an upload may hold at most 16 GiB".into())?;
        let write = move |daemon: &Daemon| {
            daemon.check_disk().and(Ok(file.write_all(&bytes).doing("store the upload")?)).map(|()| file)
        };
        file = api.daemon.blocking(write).await?;
    }
    let keep = move || file.as_file().sync_all().and_then(|()| Ok(file.persist(path)?));
    api.daemon.blocking(move |_| Ok(keep().doing("store the upload")?)).await.map(|_| StatusCode::OK)
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "BuildStart")]
pub(super) struct Start {
    /// A name in a registry.
    from_image: Option<String>,
    from_image_registry: Option<Login>,
    from_template: Option<String>,
    /// Take no step from the cache.
    force: Option<bool>,
    steps: Option<Vec<Instruction>>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
    #[serde(flatten)]
    rest: Rest,
}

#[derive(Deserialize, JsonSchema)]
struct Login {
    /// Only `registry`.
    r#type: String,
    username: Option<String>,
    password: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct Instruction {
    /// `RUN`, `COPY`, `ENV`, `WORKDIR` or `USER`.
    r#type: String,
    #[serde(default)]
    args: Vec<String>,
    files_hash: Option<String>,
    /// Take neither this step nor a later one from the cache.
    force: Option<bool>,
}

fn in_shell(script: &str) -> Vec<String> {
    ["/bin/bash", "-l", "-c", script].map(String::from).into()
}

/// The SDKs wait for a port with `ss`, which few images have.
fn without_ss(ready: &str) -> String {
    let port =
        ready.strip_prefix(r#"[ -n "$(ss -Htuln sport = :"#).and_then(|rest| rest.strip_suffix(r#")" ]"#));
    match port.and_then(|port| port.parse::<u16>().ok()) {
        Some(port) => format!("cd /proc/net && grep -qsE ':{port:04X} 0+:0000 0[A7]' tcp tcp6 udp udp6"),
        None => ready.into(),
    }
}

impl Instruction {
    fn step(&self, daemon: &Daemon, tenant: &str) -> Result<Step> {
        let optional = |index: usize| self.args.get(index).filter(|text| !text.is_empty()).cloned();
        Ok(match (self.r#type.trim().to_ascii_uppercase().as_str(), &self.args[..], &self.files_hash) {
            ("RUN", [script, ..], _) => Step::Run { argv: in_shell(script), user: optional(1) },
            ("COPY", [source, destination, ..], Some(hash)) => {
                let mode = optional(3).map(|mode| u32::from_str_radix(&mode, 8)).transpose();
                Step::Copy {
                    files: Files::Upload(daemon.upload_path(tenant, hash)?),
                    source: source.replace('$', "\\$"),
                    destination: destination.clone(),
                    owner: optional(2),
                    mode: mode.map_err(|_| Kind::Invalid.because("a COPY's mode must be octal"))?,
                }
            }
            ("ENV", pairs, _) if pairs.len().is_multiple_of(2) => Step::Env(
                pairs.as_chunks().0.iter().map(|[name, value]| (name.clone(), value.clone())).collect(),
            ),
            ("WORKDIR", [dir], _) => Step::Workdir(dir.clone()),
            ("USER", [user, ..], _) => Step::User(user.clone()),
            (kind @ ("RUN" | "COPY" | "ENV" | "WORKDIR" | "USER"), ..) => {
                return Err(Kind::Invalid.because(format!("a {kind} step lacks an argument")));
            }
            (kind, ..) => return Err(unsupported(&format!("the step {kind:.40}"))),
        })
    }
}

impl Start {
    fn recipe(&self, daemon: &Daemon, tenant: &str) -> Result<Recipe> {
        let origin = match (self.from_template.as_deref(), self.from_image.as_deref().map(str::trim)) {
            (Some(name), None) => Origin::Template(daemon.origin_template(tenant, name)?),
            (None, Some(image)) if !E2B_BASE_IMAGES.contains(&image) => {
                // The daemon's own files are not a tenant's to read.
                let is_remote =
                    image.parse::<oci_disk::Source>().is_ok_and(|source| source.remote_name().is_some());
                Kind::Invalid
                    .unless(is_remote, || format!("{image:?} is not the name of an image in a registry"))?;
                Origin::Image(image.into())
            }
            (None, _) => Origin::Template(daemon.origin_template(tenant, "base")?),
            (Some(_), Some(_)) => {
                return Err(Kind::Invalid.because("give fromImage or fromTemplate, not both"));
            }
        };
        let mut steps = vec![Step::Run {
            argv: ["/bin/sh", "-ec", E2B_ACCOUNT].map(String::from).into(),
            user: Some("0".into()),
        }];
        steps.extend(matches!(origin, Origin::Image(_)).then_some(Step::AsUserAtHome));
        let theirs = || self.steps.iter().flatten();
        let forced = theirs().position(|step| step.force == Some(true)).map(|index| index + steps.len());
        steps.extend(theirs().map(|step| step.step(daemon, tenant)).collect::<Result<Vec<_>>>()?);
        let command = |script: &Option<String>| script.as_deref().map(in_shell).unwrap_or_default();
        Ok(Recipe {
            pull: true,
            fresh_from: if self.force == Some(true) { Some(0) } else { forced },
            start: command(&self.start_cmd),
            ready: command(&self.ready_cmd.as_deref().map(without_ss)),
            ..Recipe::new(origin, steps)
        })
    }
}

pub(super) async fn start(
    App(api): super::App,
    caller: Caller,
    Path((template, id)): Path<(String, String)>,
    Json(mut asked): Json<Start>,
) -> Result<StatusCode> {
    let build = api.daemon.build(&caller.tenant, &template, Some(&id))?;
    asked.rest.refuse()?;
    let credentials = match asked.from_image_registry.take() {
        None => None,
        Some(Login { r#type, username: Some(username), password: Some(password) })
            if r#type == "registry" =>
        {
            Some(oci_disk::Credentials { username, password })
        }
        Some(login) => {
            return Err(unsupported(&format!(
                "{:.40} registry logins; give a user and a password",
                login.r#type
            )));
        }
    };
    let start = move |daemon: &Daemon| {
        daemon.start_build(&caller.tenant, build, asked.recipe(daemon, &caller.tenant)?, credentials)
    };
    api.daemon.blocking(start).await.map(|()| StatusCode::ACCEPTED)
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Offset {
    /// How many lines of the log to leave out.
    logs_offset: Option<usize>,
}

pub(super) async fn status(
    App(api): super::App,
    caller: Caller,
    Path((template, id)): Path<(String, String)>,
    Query(offset): Query<Offset>,
) -> Result<Json<Value>> {
    let mut answer =
        json!({ "templateID": template, "buildID": id, "status": "ready", "logs": [], "logEntries": [] });
    let build = match api.daemon.build(&caller.tenant, &template, Some(&id)) {
        // After a restart, a build that succeeded is known by its template alone.
        Err(_)
            if api.daemon.cache_of(&caller.tenant)?.build_called(&format!("{template}:{id}")).is_some() =>
        {
            return Ok(Json(answer));
        }
        found => found?,
    };
    let progress = lock(&build.progress);
    let lines = progress.log.iter().skip(offset.logs_offset.unwrap_or(0)).take(LOG_PAGE);
    answer["logs"] = lines.clone().map(|(_, line)| json!(line)).collect();
    answer["logEntries"] = lines
        .map(|(time, line)| json!({ "timestamp": timestamp(*time), "level": "info", "message": line }))
        .collect();
    answer["status"] = json!(match &progress.status {
        BuildStatus::Waiting => "waiting",
        BuildStatus::Building => "building",
        BuildStatus::Ready => "ready",
        BuildStatus::Failed(why) => {
            answer["reason"] = json!({ "message": why });
            "error"
        }
    });
    Ok(Json(answer))
}
