//! Streams an upload into a guest's files. The body is one file or a multipart form, and may be gzipped.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::Write;

use axum::body::Body;
use axum::http::HeaderMap;
use bytes::Bytes;
use flate2::write::MultiGzDecoder;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use guest_kernel::files::FileOp;
use guest_kernel::wire::CHUNK;
use serde::Serialize;

use super::Guest;
use super::channel::single_entry;
use super::filesystem::file_name;
use super::transfer::no_path;
use crate::api::extract::header;
use crate::daemon::{Kind, Refusal, Result, unsupported};

const MAX_FILES: usize = 100_000;
/// How much of a form is read in search of its first boundary.
const MAX_PREAMBLE_BYTES: usize = 4096;

type Chunks = BoxStream<'static, Result<Bytes>>;

#[derive(Serialize)]
pub(super) struct WrittenFile {
    name: String,
    path: String,
    #[serde(rename = "type")]
    kind: &'static str,
    /// Left out when empty, because older SDKs fail on a field that they do not know.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    metadata: BTreeMap<String, String>,
}

pub(super) async fn post(
    guest: &Guest,
    path: Option<Vec<u8>>,
    headers: &HeaderMap,
    body: Body,
) -> Result<Vec<WrittenFile>> {
    let metadata = metadata_from(headers);
    let raw = body.into_data_stream().map_err(bad_upload).boxed();
    let data = match header(headers, "content-encoding") {
        None | Some("identity") => raw,
        Some(coding) if coding.eq_ignore_ascii_case("gzip") => gunzip(raw),
        Some(coding) => return Err(unsupported(&format!("uploads encoded as {coding}"))),
    };
    let content_type = header(headers, "content-type").unwrap_or_default();
    let Ok(boundary) = multer::parse_boundary(content_type) else {
        let file = write_file(guest, path.ok_or_else(no_path)?, &metadata, data).await?;
        return Ok(vec![file]);
    };

    let data = pace_for_multer(data, &boundary).await?;
    let mut form = multer::Multipart::new(data, boundary);
    let mut files = Vec::new();
    while let Some(field) = form.next_field().await.map_err(bad_upload)? {
        if files.len() >= MAX_FILES {
            return Err(Kind::Invalid.because(format!("an upload has at most {MAX_FILES} files")));
        }
        if field.name() != Some("file") {
            continue;
        }
        // The URL's path wins, so that a signed URL can write no other file.
        let path = match &path {
            Some(path) => path.clone(),
            None => field.file_name().ok_or_else(no_path)?.replace("%22", "\"").into(),
        };
        let contents = field.map_err(bad_upload).boxed();
        files.push(write_file(guest, path, &metadata, contents).await?);
    }
    Ok(files)
}

/// The keys and values of the `X-Metadata-KEY` headers.
fn metadata_from(headers: &HeaderMap) -> Vec<(String, String)> {
    let mut metadata = Vec::new();
    for (name, value) in headers {
        if let Some(key) = name.as_str().strip_prefix("x-metadata-") {
            metadata.push((key.to_owned(), String::from_utf8_lossy(value.as_bytes()).into_owned()));
        }
    }
    metadata
}

async fn write_file(
    guest: &Guest,
    path: Vec<u8>,
    metadata: &[(String, String)],
    mut contents: Chunks,
) -> Result<WrittenFile> {
    let op = FileOp::Write { mode: None, metadata: metadata.to_vec() };
    let (mut channel, _) = guest.start_file_op(path, op).await?;
    while let Some(bytes) = contents.try_next().await? {
        for chunk in bytes.chunks(CHUNK) {
            channel.send_data(chunk).await?;
        }
    }
    channel.send_data(&[]).await?;
    let entry = single_entry(channel.reply().await?)?;
    Ok(WrittenFile {
        name: file_name(&entry).to_owned(),
        path: entry.path,
        kind: "file",
        metadata: entry.metadata.into_iter().collect(),
    })
}

/// Keeps multer from buffering a whole upload. Multer reads all the input that is ready, so each chunk yields to
/// the runtime first. Multer must also find the first boundary in its first read, so the first chunk includes it.
async fn pace_for_multer(mut data: Chunks, boundary: &str) -> Result<Chunks> {
    let delimiter = format!("--{boundary}");
    let no_boundary = || bad_upload("the form does not start with its boundary");
    let mut first_chunk = Vec::new();
    while !first_chunk.windows(delimiter.len()).any(|window| window == delimiter.as_bytes()) {
        if first_chunk.len() >= MAX_PREAMBLE_BYTES {
            return Err(no_boundary());
        }
        let more = data.try_next().await?.ok_or_else(no_boundary)?;
        first_chunk.extend_from_slice(&more);
    }
    let rest = data.then(|chunk| async {
        tokio::task::yield_now().await;
        chunk
    });
    Ok(stream::iter([Ok(Bytes::from(first_chunk))]).chain(rest).boxed())
}

/// Decompresses a piece at a time, so that memory stays bounded however much the data expands.
fn gunzip(source: Chunks) -> Chunks {
    let state = Gunzip { source, decoder: MultiGzDecoder::new(Vec::new()), input: Bytes::new() };
    stream::try_unfold(Some(state), Gunzip::next_chunk).boxed()
}

struct Gunzip {
    source: Chunks,
    decoder: MultiGzDecoder<Vec<u8>>,
    /// Compressed bytes that the decoder has not taken yet.
    input: Bytes,
}

impl Gunzip {
    /// Returns a decompressed chunk and the next state. The state is `None` after the last chunk.
    async fn next_chunk(state: Option<Self>) -> Result<Option<(Bytes, Option<Self>)>> {
        let Some(mut state) = state else {
            return Ok(None);
        };
        while state.input.is_empty() {
            let Some(more) = state.source.try_next().await? else {
                let output = state.decoder.finish().map_err(bad_upload)?;
                return Ok(Some((output.into(), None)));
            };
            state.input = more;
        }
        let taken = state.decoder.write(&state.input).map_err(bad_upload)?;
        if taken == 0 {
            return Err(bad_upload("there is data after its end"));
        }
        state.input = state.input.slice(taken..);
        let output = std::mem::take(state.decoder.get_mut());
        Ok(Some((output.into(), Some(state))))
    }
}

fn bad_upload(error: impl Display) -> Refusal {
    Kind::Invalid.because(format!("cannot read the upload: {error}"))
}
