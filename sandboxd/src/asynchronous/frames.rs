//! Reads an agent's frames from a tokio stream.

use std::io;

use guest_kernel::wire::{self, HEADER, Kind};
use tokio::io::{AsyncRead, AsyncReadExt};

/// Nothing past the current frame is read, so the stream can be handed on.
#[derive(Debug, Default)]
pub(crate) struct FrameReader {
    /// What has arrived of the current frame.
    partial: Vec<u8>,
}

impl FrameReader {
    /// Returns the next frame's kind and payload. This is safe to cancel.
    pub(crate) async fn read(
        &mut self,
        stream: &mut (impl AsyncRead + Unpin),
    ) -> io::Result<(Kind, Vec<u8>)> {
        self.read_up_to(HEADER, stream).await?;
        let header = *self.partial.first_chunk().expect("the header has been read");
        let (kind, length) = wire::parse_header(header)?;
        self.read_up_to(HEADER + length, stream).await?;
        let mut payload = std::mem::take(&mut self.partial);
        payload.drain(..HEADER);
        Ok((kind, payload))
    }

    async fn read_up_to(&mut self, length: usize, stream: &mut (impl AsyncRead + Unpin)) -> io::Result<()> {
        while self.partial.len() < length {
            let missing = length - self.partial.len();
            self.partial.reserve(missing);
            let mut limited = (&mut *stream).take(missing as u64);
            if limited.read_buf(&mut self.partial).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;

    #[tokio::test]
    async fn a_read_that_is_cancelled_after_every_byte_loses_none() {
        let mut bytes = Vec::new();
        wire::write_frame(&mut bytes, Kind::Stdout, b"one").unwrap();
        wire::write_frame(&mut bytes, Kind::Stderr, b"").unwrap();
        let (mut agent, mut host) = tokio::io::duplex(1);
        let mut reader = FrameReader::default();
        let mut frames = Vec::new();
        for byte in bytes {
            agent.write_u8(byte).await.unwrap();
            tokio::select! {
                biased;
                frame = reader.read(&mut host) => frames.push(frame.unwrap()),
                () = std::future::ready(()) => {}
            }
        }
        assert_eq!(frames, [(Kind::Stdout, b"one".to_vec()), (Kind::Stderr, Vec::new())]);
        drop(agent);
        assert_eq!(reader.read(&mut host).await.unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
    }
}
