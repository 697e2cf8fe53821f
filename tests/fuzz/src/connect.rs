//! The envelopes of a Connect stream, cut anywhere.

#[path = "../../../sandboxd/src/api/guest/envelopes.rs"]
mod envelopes;

use self::envelopes::{Envelopes, wrap};

fn read<'a>(pieces: impl Iterator<Item = &'a [u8]>) -> (Vec<bytes::BytesMut>, Option<bool>) {
    let (mut envelopes, mut messages) = (Envelopes::default(), Vec::new());
    for piece in pieces {
        envelopes.push(piece);
        while let Some(message) = envelopes.pop().transpose() {
            let Ok(message) = message else { return (messages, None) };
            messages.push(message);
        }
    }
    (messages, Some(envelopes.is_empty()))
}

/// Where the stream is cut changes nothing, and the messages are all that it held.
pub fn run(bytes: &[u8]) {
    let Some((&size, stream)) = bytes.split_first() else { return };
    let (messages, is_whole) = read([stream].into_iter());
    assert_eq!(read(stream.chunks(usize::from(size) + 1)), (messages.clone(), is_whole));
    let again = Vec::from_iter(messages.iter().flat_map(|message| wrap(0, message)));
    assert!(stream.starts_with(&again) && (again.len() == stream.len()) == (is_whole == Some(true)));
    messages.iter().for_each(|message| drop(serde_json::from_slice::<serde_json::Value>(message)));
}
