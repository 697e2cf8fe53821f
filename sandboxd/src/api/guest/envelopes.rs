//! The framing of a Connect stream: each message is behind a byte of flags and its length.

use bytes::{Buf, BytesMut};

const HEAD: usize = 5;
const MAX_MESSAGE: usize = 4 << 20;

/// What has come of a client's stream, and is not yet a whole message.
#[derive(Default)]
pub(super) struct Envelopes(BytesMut);

impl Envelopes {
    pub(super) fn push(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    /// The next message, if all of it has come.
    pub(super) fn pop(&mut self) -> Result<Option<BytesMut>, &'static str> {
        let Some(&[flags, a, b, c, d]) = self.0.first_chunk() else { return Ok(None) };
        let length = u32::from_be_bytes([a, b, c, d]) as usize;
        if flags != 0 || length > MAX_MESSAGE {
            return Err("a message is compressed, or over 4 MiB");
        }
        Ok((self.0.len() >= HEAD + length).then(|| {
            self.0.advance(HEAD);
            self.0.split_to(length)
        }))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

pub(super) fn wrap(flags: u8, message: &[u8]) -> Vec<u8> {
    [&[flags][..], &u32::try_from(message.len()).unwrap_or(u32::MAX).to_be_bytes(), message].concat()
}
