//! The framing of a Connect stream. An envelope is a byte of flags, a big-endian 32-bit length, and a message.

use bytes::{Buf, BytesMut};

const HEADER_BYTES: usize = 5;
const MAX_MESSAGE_BYTES: usize = 4 << 20;

/// The bytes of a client's stream that have arrived, and have not yet been taken as messages.
#[derive(Default)]
pub(super) struct Envelopes {
    buffer: BytesMut,
}

impl Envelopes {
    pub(super) fn push(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    /// Takes the next message, if all of it has arrived.
    pub(super) fn pop(&mut self) -> Result<Option<BytesMut>, &'static str> {
        let Some(&[flags, length @ ..]) = self.buffer.first_chunk::<HEADER_BYTES>() else {
            return Ok(None);
        };
        let length = u32::from_be_bytes(length) as usize;
        if flags != 0 || length > MAX_MESSAGE_BYTES {
            return Err("a message is compressed, or over 4 MiB");
        }
        if self.buffer.len() < HEADER_BYTES + length {
            return Ok(None);
        }
        self.buffer.advance(HEADER_BYTES);
        Ok(Some(self.buffer.split_to(length)))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.buffer.is_empty()
    }
}

/// Puts a message in an envelope.
pub(super) fn wrap(flags: u8, message: &[u8]) -> Vec<u8> {
    let length = u32::try_from(message.len()).unwrap_or(u32::MAX);
    let mut envelope = Vec::with_capacity(HEADER_BYTES + message.len());
    envelope.push(flags);
    envelope.extend_from_slice(&length.to_be_bytes());
    envelope.extend_from_slice(message);
    envelope
}
