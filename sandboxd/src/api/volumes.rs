//! The routes for volumes, and for their contents. The latter take a volume's own token in place of an API key.

use std::io::Read;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{FromRequestParts, Path, State};
use axum::http::StatusCode;
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use futures_util::{TryStreamExt, stream};
use rustix::fs::FileType;
use shared_folders::protocol::Time;

use super::errors::refuse_unknown;
use super::extract::{BODY_TIMEOUT, Caller, Json, credentials, parse_query, query_bytes};
use super::{Api, ApiState};
use crate::daemon::{
    self, ANONYMOUS, Contents, Described, Kind, Lane, NewAttributes, Refusal, Result, Upload,
};
use crate::error::Doing;
use crate::schema::timestamp;
use crate::schema::volumes::{FileChange, FileQuery, NewVolume, Volume, VolumeFile};

const CHUNK_BYTES: usize = 256 << 10;

fn describe(volume: daemon::Volume) -> Volume {
    Volume {
        token: Some(volume.token()),
        created_at: timestamp(volume.created),
        id: volume.id,
        name: volume.name,
    }
}

pub(super) async fn create(
    State(api): ApiState,
    caller: Caller,
    Json(request): Json<NewVolume>,
) -> Result<(StatusCode, Json<Volume>)> {
    refuse_unknown(&request.unknown)?;
    let tenant = caller.tenant.clone();
    let volume = api
        .daemon
        .blocking(&caller.tenant, move |daemon| daemon.mounts.create_volume(&tenant, &request.name));
    Ok((StatusCode::CREATED, Json(describe(volume.await?))))
}

pub(super) async fn list(State(api): ApiState, caller: Caller) -> Result<Json<Vec<Volume>>> {
    let tenant = caller.tenant.clone();
    let volumes =
        api.daemon.blocking(&caller.tenant, move |daemon| daemon.mounts.volumes.list(&tenant)).await?;
    Ok(Json(volumes.into_iter().map(|volume| Volume { token: None, ..describe(volume) }).collect()))
}

pub(super) async fn get(
    State(api): ApiState,
    caller: Caller,
    Path(id): Path<String>,
) -> Result<Json<Volume>> {
    let tenant = caller.tenant.clone();
    let volume =
        api.daemon.blocking(&caller.tenant, move |daemon| daemon.mounts.volumes.find(&tenant, &id)).await?;
    Ok(Json(describe(volume)))
}

pub(super) async fn remove(
    State(api): ApiState,
    caller: Caller,
    Path(id): Path<String>,
) -> Result<StatusCode> {
    let tenant = caller.tenant.clone();
    api.daemon.blocking(&caller.tenant, move |daemon| daemon.remove_volume(&tenant, &id)).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// A request about one path, from a caller who has shown the volume's token.
pub(super) struct FileCall {
    api: Arc<Api>,
    volume: daemon::Volume,
    path: Vec<u8>,
    query: FileQuery,
}

impl FromRequestParts<Arc<Api>> for FileCall {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, api: &Arc<Api>) -> Result<Self> {
        let id = Path::<String>::from_request_parts(parts, api).await.map(|Path(id)| id).unwrap_or_default();
        let token = credentials(&parts.headers, "bearer").unwrap_or_default().to_owned();
        let found = api
            .daemon
            .blocking(ANONYMOUS, move |daemon| daemon.mounts.volumes.authenticate(&id, &token))
            .await;
        if found.is_err() {
            api.daemon.tenants.calls.pace_anonymous().await;
        }
        let volume = found?;
        let query = parse_query(&parts.uri)?;
        let path = Contents::parse_path(&query_bytes(&parts.uri, "path").unwrap_or_default())?;
        Ok(Self { api: Arc::clone(api), volume, path, query })
    }
}

impl FileCall {
    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.api.daemon.tenants.threads.run(&self.volume.tenant, Lane::Traffic, work).await
    }

    /// Runs `work` with the volume's contents and the request's path.
    async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(Contents, Vec<u8>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let mounts = Arc::clone(&self.api.daemon.mounts);
        let volume = self.volume.clone();
        let path = self.path.clone();
        self.blocking(move || work(mounts.contents_of(&volume)?, path)).await
    }

    fn new_attributes(&self) -> NewAttributes {
        NewAttributes { uid: self.query.uid, gid: self.query.gid, mode: self.query.mode }
    }

    /// Refuses a change before it is made, if its answer could not name the file.
    fn check_path_is_text(&self) -> Result<()> {
        text(self.path.clone()).map(|_| ())
    }
}

fn text(bytes: Vec<u8>) -> Result<String> {
    String::from_utf8(bytes).map_err(|error| {
        let name = error.as_bytes().escape_ascii();
        Kind::Invalid.because(format!("the name {name} is not UTF-8, so JSON cannot hold it; use a sandbox"))
    })
}

fn describe_file(file: Described) -> Result<VolumeFile> {
    let Described { path, attributes, uid, gid, link_target } = file;
    let time = |time: Time| {
        timestamp(time.seconds.saturating_mul(1000).saturating_add((time.nanos / 1_000_000).into()))
    };
    let path = text(path)?;
    Ok(VolumeFile {
        name: path.rsplit('/').next().unwrap_or_default().into(),
        kind: match attributes.file_type() {
            FileType::RegularFile => "file",
            FileType::Directory => "directory",
            FileType::Symlink => "symlink",
            _ => "unknown",
        },
        path: format!("/{path}"),
        size: attributes.size,
        mode: attributes.mode & 0o7777,
        uid,
        gid,
        atime: time(attributes.accessed),
        mtime: time(attributes.modified),
        ctime: time(attributes.changed),
        target: link_target.map(text).transpose()?,
    })
}

pub(super) async fn stat(call: FileCall) -> Result<Json<VolumeFile>> {
    describe_file(call.run(|mut contents, path| contents.describe(&path)).await?).map(Json)
}

pub(super) async fn change(
    call: FileCall,
    Json(FileChange { uid, gid, mode }): Json<FileChange>,
) -> Result<Json<VolumeFile>> {
    call.check_path_is_text()?;
    let changed =
        call.run(move |mut contents, path| contents.change(&path, NewAttributes { uid, gid, mode })).await?;
    describe_file(changed).map(Json)
}

pub(super) async fn remove_path(call: FileCall) -> Result<StatusCode> {
    call.run(|mut contents, path| contents.remove(&path)).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) async fn list_dir(call: FileCall) -> Result<Json<Vec<VolumeFile>>> {
    let depth = call.query.depth.unwrap_or(1);
    let files = call.run(move |mut contents, path| contents.list(&path, depth)).await?;
    files.into_iter().map(describe_file).collect::<Result<_>>().map(Json)
}

pub(super) async fn make_dir(call: FileCall) -> Result<(StatusCode, Json<VolumeFile>)> {
    call.check_path_is_text()?;
    let attributes = call.new_attributes();
    let with_parents = call.query.force.unwrap_or(false);
    let made = call.run(move |mut contents, path| contents.make_dir(&path, attributes, with_parents)).await?;
    Ok((StatusCode::CREATED, Json(describe_file(made)?)))
}

pub(super) async fn download(call: FileCall) -> Result<Response> {
    let open = |mut contents: Contents, path: Vec<u8>| {
        let file = contents.open_file(&path)?;
        let size = file.metadata().doing("read the file")?.len();
        Ok(file.take(size))
    };
    let file = call.run(open).await?;
    let headers =
        [(CONTENT_TYPE, "application/octet-stream".into()), (CONTENT_LENGTH, file.limit().to_string())];
    let chunks = stream::try_unfold((call, file), |(call, mut file)| async move {
        let read = move || {
            let mut chunk = Vec::new();
            (&mut file).take(CHUNK_BYTES as u64).read_to_end(&mut chunk).doing("read the file")?;
            Ok((chunk, file))
        };
        let (chunk, file) = call.blocking(read).await?;
        Result::Ok((!chunk.is_empty()).then_some((chunk, (call, file))))
    });
    Ok((headers, Body::from_stream(chunks)).into_response())
}

pub(super) async fn upload(call: FileCall, body: Body) -> Result<(StatusCode, Json<VolumeFile>)> {
    call.check_path_is_text()?;
    let with_parents = call.query.force.unwrap_or(false);
    let mut upload = call.run(move |contents, path| contents.begin_upload(path, with_parents)).await?;
    let mut chunks = body.into_data_stream();
    loop {
        let next = tokio::time::timeout(BODY_TIMEOUT, chunks.try_next()).await;
        let next = next.map_err(|_| Kind::Invalid.because("the request's body did not come in time"))?;
        let Some(chunk) =
            next.map_err(|error| Kind::Invalid.because(format!("cannot read the upload: {error}")))?
        else {
            break;
        };
        upload = call.blocking(move || upload.append(&chunk).map(|()| upload)).await?;
    }
    let attributes = call.new_attributes();
    let written = call.blocking(move || Upload::finish(upload, attributes)).await?;
    Ok((StatusCode::CREATED, Json(describe_file(written)?)))
}
