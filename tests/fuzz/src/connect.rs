//! The envelopes of a Connect stream, cut anywhere.

#[path = "../../../sandboxd/src/api/guest/envelopes.rs"]
mod envelopes;

use bytes::BytesMut;

use self::envelopes::{Envelopes, wrap};

#[derive(Debug, PartialEq)]
struct Parsed {
    messages: Vec<BytesMut>,
    end: End,
}

#[derive(Debug, PartialEq)]
enum End {
    AfterAMessage,
    InsideAMessage,
    Refused,
}

fn parse<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> Parsed {
    let mut envelopes = Envelopes::default();
    let mut messages = Vec::new();
    for piece in pieces {
        envelopes.push(piece);
        loop {
            match envelopes.pop() {
                Ok(Some(message)) => messages.push(message),
                Ok(None) => break,
                Err(_) => return Parsed { messages, end: End::Refused },
            }
        }
    }
    let end = if envelopes.is_empty() { End::AfterAMessage } else { End::InsideAMessage };
    Parsed { messages, end }
}

/// Where the stream is cut changes nothing, and the messages are all that the stream held.
/// The first byte chooses the size of the pieces.
pub fn run(bytes: &[u8]) {
    let Some((&size, stream)) = bytes.split_first() else { return };
    let parsed = parse([stream]);
    assert_eq!(parse(stream.chunks(usize::from(size) + 1)), parsed);

    let encoded: Vec<u8> = parsed.messages.iter().flat_map(|message| wrap(0, message)).collect();
    assert!(stream.starts_with(&encoded));
    assert_eq!(encoded.len() == stream.len(), parsed.end == End::AfterAMessage);
    for message in &parsed.messages {
        let _ = serde_json::from_slice::<serde_json::Value>(message);
    }
}
