//! `/files`: downloads and uploads, streamed, by token or by signed URL.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use bytes::Bytes;
use flate2::write::MultiGzDecoder;
use futures_util::{Stream, StreamExt, stream};
use guest_kernel::files::FileOp;
use guest_kernel::wire::CHUNK;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Guest;
use super::channel::{Frame, out_of_turn};
use super::filesystem::{name, only_entry};
use crate::api::Api;
use crate::api::exchange::{Json, Query, header, same_token};
use crate::daemon::{Kind, Refusal, Result, SandboxRecord, now, unsupported};

const MAX_FILES: usize = 100_000;
const MAX_PREAMBLE: usize = 4096;

#[derive(Deserialize)]
struct Parameters {
    path: Option<String>,
    username: Option<String>,
    signature: Option<String>,
    signature_expiration: Option<i64>,
}

impl Parameters {
    /// A URL may not say which sandbox it is for, so it is the one whose token gives the signature.
    fn signer(&self, api: &Api, id: Option<&str>, method: &Method) -> Option<Arc<SandboxRecord>> {
        let operation = if method == Method::POST { "write" } else { "read" };
        // Unescaped, a plus has become a space.
        let given = self.signature.as_ref()?.replace(' ', "+");
        let [path, user] = [&self.path, &self.username].map(|part| part.as_deref().unwrap_or_default());
        let expiry = self.signature_expiration.map(|time| format!(":{time}")).unwrap_or_default();
        let signed = |record: &Arc<SandboxRecord>| {
            let text = format!("{path}:{operation}:{user}:{}{expiry}", record.access_token);
            let digest = ring::digest::digest(&ring::digest::SHA256, text.as_bytes());
            same_token(&given, &format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(digest)))
        };
        api.daemon.sandboxes.filter(|record| id.is_none_or(|id| id == record.id)).into_iter().find(signed)
    }
}

/// The sandbox of this node whose token has signed the request's URL.
pub(in crate::api) fn signer_of(api: &Api, method: &Method, uri: &Uri) -> Option<Arc<SandboxRecord>> {
    Query::<Parameters>::of(uri).ok()?.0.signer(api, None, method)
}

pub(super) async fn answer(
    api: &Arc<Api>,
    id: Option<&str>,
    by_token: Result<Guest>,
    request: Request,
) -> Result<Response> {
    let Query(asked) = Query::<Parameters>::of(request.uri())?;
    let mut guest = by_token.or_else(|refusal| {
        let wrong = || Kind::Unauthenticated.because("the URL's signature is wrong");
        let refusal = || {
            if asked.signature.is_some() && refusal.kind == Kind::Unauthenticated { wrong() } else { refusal }
        };
        let record = asked.signer(api, id, request.method()).ok_or_else(refusal)?;
        let in_time = asked.signature_expiration.is_none_or(|time| time >= now() / 1000);
        Kind::Unauthenticated.unless(in_time, || "the URL's signature has expired".into())?;
        Result::Ok(Guest { api: Arc::clone(api), user: record.user.clone(), record })
    })?;
    guest.user = asked.username.filter(|name| !name.is_empty()).or(guest.user);
    let path = asked.path.filter(|path| !path.is_empty());
    if request.method() == Method::HEAD {
        let size = only_entry(guest.file(path.ok_or_else(no_path)?, FileOp::Stat).await?.1)?.size;
        return Ok([("content-length", size.to_string()), ("accept-ranges", "bytes".into())].into_response());
    }
    if request.method() == Method::GET {
        let (parts, _) = request.into_parts();
        return read(&guest, path.ok_or_else(no_path)?, &parts.headers).await;
    }
    Ok(Json(write(&guest, path, request).await?).into_response())
}

fn no_path() -> Refusal {
    Kind::Invalid.because("the request names no path")
}

/// The first and last byte of a single range, if it makes sense. Otherwise the whole file is sent.
fn range(header: &str, size: u64) -> Option<(u64, u64)> {
    let (first, last) = match header.strip_prefix("bytes=")?.split_once('-')? {
        ("", length) => (size.saturating_sub(length.parse().ok()?), u64::MAX),
        (first, "") => (first.parse().ok()?, u64::MAX),
        (first, last) => (first.parse().ok()?, last.parse().ok()?),
    };
    (first <= last).then_some((first, last.min(size.saturating_sub(1))))
}

async fn read(guest: &Guest, path: String, headers: &HeaderMap) -> Result<Response> {
    // A guest's file must not run as a page of the API's origin.
    let mut response = Response::builder()
        .header("content-type", "application/octet-stream")
        .header("x-content-type-options", "nosniff")
        .header("accept-ranges", "bytes");
    let (mut offset, mut wanted) = (0, u64::MAX);
    if let Some(asked) = header(headers, "range") {
        let size = only_entry(guest.file(path.clone(), FileOp::Stat).await?.1)?.size;
        match range(asked, size) {
            Some((first, _)) if first >= size => {
                return Ok((
                    StatusCode::RANGE_NOT_SATISFIABLE,
                    [("content-range", format!("bytes */{size}"))],
                )
                    .into_response());
            }
            Some((first, last)) => {
                (offset, wanted) = (first, last - first + 1);
                response = response
                    .status(StatusCode::PARTIAL_CONTENT)
                    .header("content-range", format!("bytes {first}-{last}/{size}"));
            }
            None => {}
        }
    }
    // No length is promised, since a file may grow, and those in /proc claim to be empty.
    let (channel, _) = guest.file(path, FileOp::Read { offset }).await?;
    let chunks = stream::try_unfold((channel, wanted), |(mut channel, wanted)| async move {
        let Frame::Stdout(mut bytes) = (if wanted > 0 { channel.next().await? } else { return Ok(None) })
        else {
            return Err(out_of_turn());
        };
        bytes.truncate(wanted.try_into().unwrap_or(usize::MAX));
        let left = wanted - bytes.len() as u64;
        Ok((!bytes.is_empty()).then_some((bytes, (channel, left))))
    });
    response.body(Body::from_stream(chunks)).map_err(|error| Kind::Internal.because(error.to_string()))
}

fn bad_upload(error: impl std::fmt::Display) -> Refusal {
    Kind::Invalid.because(format!("cannot read the upload: {error}"))
}

/// A piece at a time, however much the data expands.
fn gunzip(source: impl Stream<Item = Result<Bytes>> + Unpin) -> impl Stream<Item = Result<Bytes>> {
    stream::try_unfold(Some((source, MultiGzDecoder::new(Vec::new()), Bytes::new())), |state| async move {
        let Some((mut source, mut decoder, mut input)) = state else { return Ok(None) };
        while input.is_empty() {
            match source.next().await {
                Some(more) => input = more?,
                None => return Ok(Some((decoder.finish().map_err(bad_upload)?.into(), None))),
            }
        }
        match decoder.write(&input).map_err(bad_upload)? {
            0 => Err(bad_upload("there is data after its end")),
            taken => Ok(Some((
                std::mem::take(decoder.get_mut()).into(),
                Some((source, decoder, input.split_off(taken))),
            ))),
        }
    })
}

async fn write(guest: &Guest, path: Option<String>, request: Request) -> Result<Vec<Value>> {
    let (parts, body) = request.into_parts();
    let labels = parts.headers.iter().filter_map(|(name, value)| {
        Some((
            name.as_str().strip_prefix("x-metadata-")?.to_owned(),
            String::from_utf8_lossy(value.as_bytes()).into_owned(),
        ))
    });
    let metadata: Vec<_> = labels.collect();
    let raw = body.into_data_stream().map(|chunk| chunk.map_err(bad_upload));
    let data: std::pin::Pin<Box<dyn Stream<Item = _> + Send>> =
        match header(&parts.headers, "content-encoding") {
            None | Some("identity") => Box::pin(raw),
            Some(coding) if coding.eq_ignore_ascii_case("gzip") => Box::pin(gunzip(raw)),
            Some(coding) => return Err(unsupported(&format!("uploads encoded as {coding}"))),
        };
    let Ok(boundary) = multer::parse_boundary(header(&parts.headers, "content-type").unwrap_or_default())
    else {
        return Ok(vec![store(guest, path.ok_or_else(no_path)?, &metadata, data).await?]);
    };
    let (mut form, mut stored) =
        (multer::Multipart::new(paced(data, &boundary).await?, boundary), Vec::new());
    while let Some(field) = form.next_field().await.map_err(bad_upload)? {
        Kind::Invalid
            .unless(stored.len() < MAX_FILES, || format!("an upload has at most {MAX_FILES} files"))?;
        if field.name() == Some("file") {
            // With a path given, as a signed URL's is, no other may be written.
            let path = path
                .clone()
                .or_else(|| field.file_name().map(|name| name.replace("%22", "\"")))
                .ok_or_else(no_path)?;
            stored.push(store(guest, path, &metadata, field.map(|chunk| chunk.map_err(bad_upload))).await?);
        }
    }
    Ok(stored)
}

/// The form's parser must find the first boundary in its first read. After that it takes all that is
/// ready, so each chunk is made to wait its turn.
async fn paced<S: Stream<Item = Result<Bytes>> + Unpin>(
    mut data: S,
    boundary: &str,
) -> Result<impl Stream<Item = Result<Bytes>> + use<S>> {
    let (mut start, opening) = (Vec::new(), format!("--{boundary}"));
    while !start.windows(opening.len()).any(|bytes| bytes == opening.as_bytes()) {
        let more = if start.len() < MAX_PREAMBLE { data.next().await } else { None };
        start.extend(more.ok_or_else(|| bad_upload("the form does not start with its boundary"))??);
    }
    Ok(stream::iter([Ok(start.into())]).chain(data.then(|chunk| async {
        tokio::task::yield_now().await;
        chunk
    })))
}

async fn store(
    guest: &Guest,
    path: String,
    metadata: &[(String, String)],
    mut data: impl Stream<Item = Result<Bytes>> + Unpin,
) -> Result<Value> {
    let (mut channel, _) =
        guest.file(path, FileOp::Write { mode: None, metadata: metadata.to_vec() }).await?;
    while let Some(bytes) = data.next().await.transpose()? {
        for chunk in bytes.chunks(CHUNK) {
            channel.send_data(chunk).await?;
        }
    }
    channel.send_data(&[]).await?;
    let entry = only_entry(channel.reply().await?)?;
    let metadata: BTreeMap<_, _> = entry.metadata.iter().cloned().collect();
    let mut stored = json!({ "name": name(&entry), "path": entry.path, "type": "file" });
    // Older SDKs fail on a field that they do not know.
    if !metadata.is_empty() {
        stored["metadata"] = json!(metadata);
    }
    Ok(stored)
}

#[cfg(test)]
mod tests {
    #[test]
    fn one_range_is_honoured_and_anything_else_gives_the_whole_file() {
        let of_ten = |header| super::range(header, 10);
        assert_eq!(
            ["bytes=2-4", "bytes=7-", "bytes=-3", "bytes=8-99"].map(of_ten),
            [(2, 4), (7, 9), (7, 9), (8, 9)].map(Some)
        );
        assert_eq!(["bytes=4-2", "bytes=1-2,4-5", "lines=1-2", "bytes=-"].map(of_ten), [None; 4]);
    }
}
