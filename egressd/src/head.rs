//! Reads the text that opens a connection, and not a byte of what follows it.

use std::io;

use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;

const MAX_BYTES: usize = 64 << 10;

/// Returns all up to and including `end`.
pub async fn read_until(stream: &mut TcpStream, end: &[u8]) -> io::Result<Vec<u8>> {
    let mut head = Vec::new();
    let mut buffer = vec![0; 1024];
    while !head.ends_with(end) {
        if head.len() >= MAX_BYTES {
            return Err(io::Error::other("the answer is over 64 KiB long"));
        }
        let waiting = stream.peek(&mut buffer).await?;
        if waiting == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let known = head.len();
        head.extend(&buffer[..waiting]);
        if let Some(start) = memchr::memmem::find(&head, end) {
            head.truncate(start + end.len());
        }
        stream.read_exact(&mut buffer[..head.len() - known]).await?;
    }
    Ok(head)
}
