//! Records the cells that pass to a sandbox's code interpreter. The request and the answer pass unchanged.

use std::sync::Arc;

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::Method;
use axum::response::Response;
use http_body_util::BodyExt;
use serde::Deserialize;

use crate::api::Api;
use crate::api::extract::read_body;
use crate::daemon::{Ending, Result, RunRecorder, SandboxRecord};
use crate::schema::INTERPRETER_PORT;

/// A longer request is streamed, and recorded without its code.
const MAX_REQUEST_BYTES: u64 = 1 << 20;
/// How much of each line of the answer is looked at.
const LINE_START_BYTES: usize = 128;
// How the interpreter's server begins these two events.
const ERROR_EVENT: &[u8] = br#"{"type": "error", "name": ""#;
const END_EVENT: &[u8] = br#"{"type": "end_of_execution""#;

/// The fields of a request to `/execute` that are recorded. Its variables are not.
#[derive(Default, Deserialize)]
struct Execute {
    code: Option<String>,
    language: Option<String>,
}

pub(in crate::api) struct CellTap {
    /// `None` once the cell has ended.
    recorder: Option<RunRecorder>,
    events: Events,
}

impl CellTap {
    /// `None` unless the request runs a cell, and the history is on.
    pub(in crate::api) async fn open(
        api: &Api,
        sandbox: &Arc<SandboxRecord>,
        port: u16,
        request: &mut Request,
    ) -> Result<Option<Self>> {
        let is_cell = port == INTERPRETER_PORT
            && request.method() == Method::POST
            && request.uri().path() == "/execute";
        if !is_cell || api.daemon.journal.is_none() {
            return Ok(None);
        }
        let mut cell = Execute::default();
        if request.body().size_hint().exact().is_some_and(|length| length <= MAX_REQUEST_BYTES) {
            let body = read_body(std::mem::take(request.body_mut())).await?;
            // The interpreter refuses a request that makes no sense.
            cell = serde_json::from_slice(&body).unwrap_or_default();
            *request.body_mut() = body.into();
        }
        let Some(mut recorder) =
            RunRecorder::for_cell(&api.daemon, sandbox, cell.code, cell.language.as_deref())
        else {
            return Ok(None);
        };
        recorder.start(None);
        Ok(Some(Self { recorder: Some(recorder), events: Events::default() }))
    }

    /// Records the cell's end as the answer's body is read.
    pub(in crate::api) fn follow(mut self, response: Response) -> Response {
        let status = response.status();
        if !status.is_success() {
            self.end(Ending::Error(format!("HTTP status {}", status.as_u16())));
            return response;
        }
        response.map(|body| {
            Body::new(body.map_frame(move |frame| {
                if let Some(ending) = frame.data_ref().and_then(|bytes| self.events.scan(bytes)) {
                    self.end(ending);
                }
                frame
            }))
        })
    }

    fn end(&mut self, ending: Ending) {
        if let Some(recorder) = self.recorder.take() {
            recorder.end(ending);
        }
    }
}

/// Reads the start of each line of JSON in the interpreter's answer.
#[derive(Default)]
struct Events {
    line_start: Vec<u8>,
    /// The name of the cell's exception. Its message may quote data, and is not kept.
    error: Option<String>,
}

impl Events {
    /// Returns how the cell ended, if `bytes` complete its last event.
    fn scan(&mut self, bytes: &[u8]) -> Option<Ending> {
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            let room = LINE_START_BYTES - self.line_start.len();
            self.line_start.extend(piece.iter().take(room));
            if !piece.ends_with(b"\n") {
                continue;
            }
            if let Some(rest) = self.line_start.strip_prefix(ERROR_EVENT) {
                let name = rest.split(|&byte| byte == b'"').next().unwrap_or_default();
                self.error = Some(String::from_utf8_lossy(name).into_owned());
            } else if self.line_start.starts_with(END_EVENT) {
                return Some(self.error.take().map_or(Ending::Ok, Ending::Error));
            }
            self.line_start.clear();
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_name_of_an_exception_is_taken_however_the_answer_is_split() {
        let long = "x".repeat(500);
        let answer = format!(
            "{{\"type\": \"stdout\", \"text\": \"{long}\"}}\n\
             {{\"type\": \"error\", \"name\": \"KeyError\", \"value\": \"{long}\"}}\n\
             {{\"type\": \"end_of_execution\"}}\n"
        );
        for size in [1, 7, 200, 5000] {
            let mut events = Events::default();
            let endings: Vec<_> =
                answer.as_bytes().chunks(size).filter_map(|chunk| events.scan(chunk)).collect();
            assert!(matches!(endings.as_slice(), [Ending::Error(name)] if name == "KeyError"), "{size}");
        }
    }
}
