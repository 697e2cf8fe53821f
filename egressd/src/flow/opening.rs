//! What a guest's first bytes say of a connection.

use rustls::server::Acceptor;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::policy::normal_name;

const MAX_OPENING: usize = 64 << 10;

#[derive(Clone)]
pub enum Opening {
    /// A hello, with its server name.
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
    /// To find HTTP takes waiting for a whole line of text, so it is done only where it matters.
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
                Ok(0) if self.bytes[0] != 0x16 => Some(Opening::Other),
                _ => return Err("the guest closed the connection in its opening".into()),
            };
        }
    }

    fn examine(&mut self) -> Result<Option<Opening>, String> {
        let mut fresh = &self.bytes[self.examined..];
        match self.bytes[..] {
            [0x16] => return Ok(None),
            [0x16, 0..=3, ..] => {}
            _ if !self.find_http => return Ok(Some(Opening::Other)),
            _ => {
                self.examined = self.bytes.len();
                let ends_line =
                    |byte: &u8| *byte == b'\n' || (byte.is_ascii_control() && !byte.is_ascii_whitespace());
                if self.bytes[0].is_ascii() && !fresh.iter().any(ends_line) {
                    return Ok(None);
                }
                // Servers skip empty lines before a request.
                let text = self.bytes.trim_ascii_start();
                let line = text.iter().position(ends_line).map(|end| &text[..end]);
                let is_http =
                    line.is_some_and(|line| line.windows(5).any(|word| word.eq_ignore_ascii_case(b"HTTP/")));
                let decided = line.is_some() || !self.bytes[0].is_ascii();
                return Ok(decided.then_some(if is_http { Opening::Http } else { Opening::Other }));
            }
        }
        self.examined = self.bytes.len();
        let malformed = || "denied: the TLS hello is malformed, or older than TLS 1.2".to_owned();
        while !fresh.is_empty() {
            self.hello.read_tls(&mut fresh).ok().filter(|&count| count > 0).ok_or_else(malformed)?;
            if let Some(accepted) = self.hello.accept().map_err(|_| malformed())? {
                return Ok(Some(Opening::Tls(accepted.client_hello().server_name().and_then(normal_name))));
            }
        }
        Ok(None)
    }

    pub fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }
}
