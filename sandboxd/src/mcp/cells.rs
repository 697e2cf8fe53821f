//! The tool `run_code`, which is a client of the sandbox's code interpreter.

use std::fmt;
use std::time::Duration;

use axum::body::Body;
use axum::http::Request;
use http_body_util::BodyExt;
use rmcp::model::ContentBlock;
use schemars::JsonSchema;
use serde::de::{IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use super::Failure;
use super::call::{Call, DEFAULT_TIMEOUT, Outcome, Stop, cancelled, timeout_or};
use super::daemon::with_json;
use super::results::{Clipped, result};
use crate::schema::INTERPRETER_PORT;

const MAX_EVENT_BYTES: usize = 32 << 20;
const MAX_IMAGES: usize = 16;
/// Of all a cell's images together, in base64.
const MAX_IMAGE_BYTES: usize = 32 << 20;

#[derive(Deserialize, JsonSchema)]
pub(super) struct RunCode {
    code: String,
    /// python (the default), javascript, typescript or bash; r or java if the template has them.
    language: Option<String>,
    /// The code is interrupted after this many seconds: 300 by default.
    timeout_seconds: Option<u32>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct CellResult {
    /// The first and last 32 KiB of what the cell printed, its results' text and any traceback, in their order.
    output: String,
    /// The name and the message of the exception that ended the cell.
    error: Option<String>,
    /// Whether the cell was interrupted at its timeout.
    timed_out: bool,
    /// How many images the result's content has.
    images: usize,
}

/// A request to the code interpreter.
#[derive(Serialize)]
struct Execute {
    code: String,
    language: Option<String>,
}

pub(super) async fn run_code(call: Call, arguments: RunCode) -> Outcome {
    let limit = timeout_or(arguments.timeout_seconds, DEFAULT_TIMEOUT);
    // These headers make the daemon pass the request on to the interpreter's port in the sandbox.
    let head = Request::post("/execute")
        .header("e2b-sandbox-id", &call.sandbox.id)
        .header("e2b-sandbox-port", INTERPRETER_PORT)
        .header("x-access-token", &call.sandbox.envd_access_token);
    let request = with_json(head, &Execute { code: arguments.code, language: arguments.language })?;
    let mut cell = Cell::default();
    let execute = async {
        let response = call.session.daemon.send(request).await?;
        read_events(response.into_body(), |event| {
            call.show(event.text.as_str().as_bytes());
            cell.add(&event);
        })
        .await
    };
    // Hanging up is what interrupts the code.
    match call.within(limit, execute).await {
        Ok(Ok(())) => cell.into_result(None),
        Ok(Err(failure)) if failure.to_string().contains("port is not open") => {
            Err("this sandbox's template has no code interpreter; use run_command".into())
        }
        Ok(Err(failure)) => Err(failure),
        Err(Stop::TimedOut) => cell.into_result(Some(limit)),
        Err(Stop::Cancelled) => Err(cancelled()),
    }
}

/// Calls `each` with every line of JSON as the line arrives.
async fn read_events(mut body: Body, mut each: impl FnMut(CellEvent)) -> Result<(), Failure> {
    let mut line = Vec::new();
    while let Some(frame) = body.frame().await {
        let chunk = frame?.into_data().unwrap_or_default();
        for piece in chunk.split_inclusive(|&byte| byte == b'\n') {
            line.extend_from_slice(piece);
            if line.len() > MAX_EVENT_BYTES {
                return Err("a result is over the limit of 32 MiB".into());
            }
            if line.ends_with(b"\n") {
                each(serde_json::from_slice(&line)?);
                line.clear();
            }
        }
    }
    Ok(())
}

/// A string in an event. The cell's code can put any JSON there, and anything but a string counts as absent.
#[derive(Default)]
struct Text(Option<String>);

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self(None))
    }
}

/// Skips what is no string. Parsing that into a tree could take a hundred times its size.
impl<'de> Visitor<'de> for Text {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any JSON")
    }

    fn visit_str<E>(self, text: &str) -> Result<Self, E> {
        Ok(Self(Some(text.into())))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Self, A::Error> {
        IgnoredAny.visit_seq(items).map(|_| self)
    }

    fn visit_map<A: MapAccess<'de>>(self, entries: A) -> Result<Self, A::Error> {
        IgnoredAny.visit_map(entries).map(|_| self)
    }

    fn visit_unit<E>(self) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_bool<E>(self, _: bool) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_i64<E>(self, _: i64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_u64<E>(self, _: u64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_f64<E>(self, _: f64) -> Result<Self, E> {
        Ok(self)
    }
}

impl Text {
    fn as_str(&self) -> &str {
        self.0.as_deref().unwrap_or_default()
    }
}

/// One line of the interpreter's answer.
#[derive(Default, Deserialize)]
#[serde(default)]
struct CellEvent {
    /// `stdout`, `stderr`, `result` or `error`. Other events are ignored.
    #[serde(rename = "type")]
    kind: Text,
    text: Text,
    // A result's images, in base64.
    png: Text,
    jpeg: Text,
    gif: Text,
    // An error's parts.
    name: Text,
    value: Text,
    traceback: Text,
}

impl CellEvent {
    /// The image's base64, and its media type.
    fn image(&self) -> Option<(&str, &'static str)> {
        for (media_type, data) in
            [("image/png", &self.png), ("image/jpeg", &self.jpeg), ("image/gif", &self.gif)]
        {
            if let Text(Some(data)) = data {
                return Some((data.trim(), media_type));
            }
        }
        None
    }
}

/// The output of one run of code in the interpreter.
#[derive(Default)]
struct Cell {
    text: Clipped,
    images: Vec<ContentBlock>,
    image_bytes: usize,
    error: Option<String>,
}

impl Cell {
    fn add(&mut self, event: &CellEvent) {
        match event.kind.as_str() {
            "stdout" | "stderr" => self.print(event.text.as_str()),
            "result" => match event.image() {
                Some((data, media_type)) if self.has_room_for(data) => {
                    self.image_bytes += data.len();
                    self.images.push(ContentBlock::image(data, media_type));
                }
                _ => self.print(&format!("{}\n", event.text.as_str())),
            },
            "error" => {
                let error = format!("{}: {}", event.name.as_str(), event.value.as_str());
                self.print(&format!("{}\n{error}\n", event.traceback.as_str()));
                self.error = Some(format!("{error:.4096}"));
            }
            _ => {}
        }
    }

    fn has_room_for(&self, image: &str) -> bool {
        self.images.len() < MAX_IMAGES && self.image_bytes + image.len() <= MAX_IMAGE_BYTES
    }

    fn print(&mut self, text: &str) {
        self.text.add(text.as_bytes());
    }

    fn into_result(mut self, interrupted_after: Option<Duration>) -> Outcome {
        if let Some(timeout) = interrupted_after {
            self.print(&format!("interrupted after {timeout:?}"));
        }
        let cell = CellResult {
            output: self.text.text(),
            error: self.error,
            timed_out: interrupted_after.is_some(),
            images: self.images.len(),
        };
        let mut content = Vec::new();
        if !cell.output.is_empty() {
            content.push(ContentBlock::text(&cell.output));
        }
        content.extend(self.images);
        if content.is_empty() {
            content.push(ContentBlock::text("done, with no output"));
        }
        result(cell.timed_out || cell.error.is_some(), content, &cell)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_cell_keeps_text_and_images_and_ignores_what_is_neither() {
        let lines = r#"{"type": "stdout", "text": "a"}
            {"type": "result", "text": "figure", "png": "AAAA\n"}
            {"type": "result", "text": "42", "png": {"not": "an image"}, "is_main_result": true}
            {"type": "end_of_execution", "text": [{"": 0}], "png": null, "gif": 1.5, "name": true, "value": -1}
        "#;
        let chunks = lines.as_bytes().chunks(50).map(Ok::<_, Failure>);
        let mut cell = Cell::default();
        read_events(Body::from_stream(futures_util::stream::iter(chunks)), |event| cell.add(&event))
            .await
            .unwrap();
        let expected = vec![ContentBlock::text("a42\n"), ContentBlock::image("AAAA", "image/png")];
        assert_eq!(cell.into_result(None).unwrap().content, expected);
    }
}
