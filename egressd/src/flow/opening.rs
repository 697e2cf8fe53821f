//! What a guest's first bytes say of a connection.

use rustls::server::Acceptor;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::policy::normal_name;

const MAX_OPENING: usize = 64 << 10;
/// The first byte of a TLS handshake record.
const TLS_HANDSHAKE: u8 = 0x16;

#[derive(Clone)]
pub enum Opening {
    /// A TLS ClientHello, with its server name.
    Tls(Option<String>),
    Http,
    Other,
    /// The guest closed without a byte.
    Closed,
}

/// Keeps all its state, so a read may be cancelled or repeated.
pub struct Reader {
    find_http: bool,
    bytes: Vec<u8>,
    examined: usize,
    hello: Acceptor,
    found: Option<Opening>,
}

impl Reader {
    /// Recognising HTTP means waiting for a whole line of text, so `find_http` is set only where it matters.
    pub fn new(find_http: bool) -> Self {
        Self { find_http, bytes: Vec::new(), examined: 0, hello: Acceptor::default(), found: None }
    }

    pub async fn read(&mut self, stream: &mut (impl AsyncRead + Unpin)) -> Result<Opening, String> {
        loop {
            if let Some(found) = &self.found {
                return Ok(found.clone());
            }
            if self.bytes.len() >= MAX_OPENING {
                return Err("denied: the TLS hello or first line is longer than 64 KiB".into());
            }
            self.bytes.reserve(2048);
            self.found = match stream.read_buf(&mut self.bytes).await {
                Ok(1..) => self.examine()?,
                Ok(0) if self.bytes.is_empty() => Some(Opening::Closed),
                Ok(0) if self.bytes[0] != TLS_HANDSHAKE => Some(Opening::Other),
                _ => return Err("the guest closed the connection in its opening".into()),
            };
        }
    }

    /// Looks at the bytes that were just read. `None` if more are needed.
    fn examine(&mut self) -> Result<Option<Opening>, String> {
        match self.bytes[..] {
            [TLS_HANDSHAKE] => Ok(None),
            // The second byte is the major version.
            [TLS_HANDSHAKE, 0..=3, ..] => self.examine_tls(),
            _ if self.find_http => Ok(self.examine_text()),
            _ => Ok(Some(Opening::Other)),
        }
    }

    fn examine_tls(&mut self) -> Result<Option<Opening>, String> {
        let mut fresh = &self.bytes[self.examined..];
        self.examined = self.bytes.len();
        let malformed = || "denied: the TLS hello is malformed, or older than TLS 1.2".to_owned();
        while !fresh.is_empty() {
            let Ok(1..) = self.hello.read_tls(&mut fresh) else { return Err(malformed()) };
            if let Some(accepted) = self.hello.accept().map_err(|_| malformed())? {
                return Ok(Some(Opening::Tls(accepted.client_hello().server_name().and_then(normal_name))));
            }
        }
        Ok(None)
    }

    fn examine_text(&mut self) -> Option<Opening> {
        let fresh = &self.bytes[self.examined..];
        self.examined = self.bytes.len();
        let ends_line =
            |byte: &u8| *byte == b'\n' || (byte.is_ascii_control() && !byte.is_ascii_whitespace());
        let may_be_text = self.bytes[0].is_ascii();
        if may_be_text && !fresh.iter().any(ends_line) {
            return None;
        }
        // Servers skip empty lines before a request.
        let text = self.bytes.trim_ascii_start();
        let Some(end) = text.iter().position(ends_line) else {
            return if may_be_text { None } else { Some(Opening::Other) };
        };
        let is_http = text[..end].windows(5).any(|word| word.eq_ignore_ascii_case(b"HTTP/"));
        Some(if is_http { Opening::Http } else { Opening::Other })
    }

    pub fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }
}
