//! Streams a guest's file, or a range of it, to the client.

use std::ops::RangeInclusive;

use axum::body::Body;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use guest_kernel::files::FileOp;

use super::Guest;
use super::channel::{Channel, Frame, unexpected_reply};
use crate::api::extract::header;
use crate::daemon::{Kind, Result};

pub(super) async fn head(guest: &Guest, path: Vec<u8>) -> Result<Response> {
    let size = guest.file_entry(path, FileOp::Stat).await?.size;
    Ok([("content-length", size.to_string()), ("accept-ranges", "bytes".into())].into_response())
}

pub(super) async fn get(guest: &Guest, path: Vec<u8>, headers: &HeaderMap) -> Result<Response> {
    // A browser must not run a guest's file as a page of the API's origin.
    let mut response = Response::builder()
        .header("content-type", "application/octet-stream")
        .header("x-content-type-options", "nosniff")
        .header("accept-ranges", "bytes");
    let mut offset = 0;
    let mut length = u64::MAX;
    if let Some(range_header) = header(headers, "range") {
        let size = guest.file_entry(path.clone(), FileOp::Stat).await?.size;
        if let Some(range) = parse_range(range_header, size) {
            let (first, last) = range.into_inner();
            if first >= size {
                let content_range = [("content-range", format!("bytes */{size}"))];
                return Ok((StatusCode::RANGE_NOT_SATISFIABLE, content_range).into_response());
            }
            offset = first;
            length = last - first + 1;
            response = response
                .status(StatusCode::PARTIAL_CONTENT)
                .header("content-range", format!("bytes {first}-{last}/{size}"));
        }
    }

    // There is no Content-Length, because a file may grow, and the files in /proc claim to be empty.
    let (channel, _) = guest.start_file_op(path, FileOp::Read { offset }).await?;
    let chunks = stream::try_unfold(Download { channel, bytes_left: length }, Download::next_chunk);
    response.body(Body::from_stream(chunks)).map_err(|error| Kind::Internal.because(error.to_string()))
}

struct Download {
    channel: Channel,
    bytes_left: u64,
}

impl Download {
    async fn next_chunk(mut self) -> Result<Option<(Vec<u8>, Self)>> {
        if self.bytes_left == 0 {
            return Ok(None);
        }
        let Frame::Stdout(mut chunk) = self.channel.next_frame().await? else {
            return Err(unexpected_reply());
        };
        // An empty chunk marks the end of the file.
        if chunk.is_empty() {
            return Ok(None);
        }
        chunk.truncate(self.bytes_left.try_into().unwrap_or(usize::MAX));
        self.bytes_left -= chunk.len() as u64;
        Ok(Some((chunk, self)))
    }
}

/// Parses a `Range` header for a file of `size` bytes. Anything but one valid range gives `None`, and then the
/// whole file is sent.
fn parse_range(header: &str, size: u64) -> Option<RangeInclusive<u64>> {
    let range = match header.strip_prefix("bytes=")?.split_once('-')? {
        ("", suffix_length) => size.saturating_sub(suffix_length.parse().ok()?)..=u64::MAX,
        (first, "") => first.parse().ok()?..=u64::MAX,
        (first, last) => first.parse().ok()?..=last.parse().ok()?,
    };
    if range.is_empty() {
        return None;
    }
    let last_byte = size.saturating_sub(1);
    Some(*range.start()..=last_byte.min(*range.end()))
}

#[cfg(test)]
mod tests {
    use super::parse_range;

    #[test]
    fn one_range_is_honoured_and_anything_else_gives_the_whole_file() {
        assert_eq!(parse_range("bytes=2-4", 10), Some(2..=4));
        assert_eq!(parse_range("bytes=7-", 10), Some(7..=9));
        assert_eq!(parse_range("bytes=-3", 10), Some(7..=9));
        assert_eq!(parse_range("bytes=8-99", 10), Some(8..=9));
        for header in ["bytes=4-2", "bytes=1-2,4-5", "lines=1-2", "bytes=-"] {
            assert_eq!(parse_range(header, 10), None, "{header}");
        }
    }
}
