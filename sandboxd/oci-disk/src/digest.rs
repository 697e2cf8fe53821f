//! The digests that name an image's parts.

use std::fmt;
use std::io::{self, Read};

use ring::digest::{Algorithm, Context, SHA256, SHA512};
use serde::Deserialize;

use crate::{Error, Result, refuse};

/// `ALGORITHM:HEX`. Its form is checked, so it is safe in a path or a URL.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Digest(String);

impl TryFrom<String> for Digest {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let (algorithm, hex) = text.split_once(':').unwrap_or_default();
        let is_known = matches!((algorithm, hex.len()), ("sha256", 64) | ("sha512", 128));
        let is_hex = hex.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        if !is_known || !is_hex {
            return refuse(format!("{} is not a SHA-256 or SHA-512 digest", crate::quoted(text)));
        }
        Ok(Self(text))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

pub(crate) fn sha256(bytes: &[u8]) -> [u8; 32] {
    ring::digest::digest(&SHA256, bytes).as_ref().try_into().unwrap_or_default()
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

impl Digest {
    /// Where a layout keeps the blob.
    pub(crate) fn path(&self) -> String {
        format!("blobs/{}", self.0.replace(':', "/"))
    }

    pub(crate) fn checking<R: Read>(&self, inner: R) -> Checked<R> {
        let algorithm: &Algorithm = if self.0.starts_with("sha256") { &SHA256 } else { &SHA512 };
        Checked { inner, context: Context::new(algorithm), expected: self.clone() }
    }
}

/// Hashes what is read through it.
pub(crate) struct Checked<R> {
    inner: R,
    context: Context,
    expected: Digest,
}

impl<R: Read> Read for Checked<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.inner.read(buffer)?;
        self.context.update(&buffer[..length]);
        Ok(length)
    }
}

impl<R: Read> Checked<R> {
    /// Reads the rest, and compares the hash with the expected digest.
    pub(crate) fn finish(mut self) -> Result<()> {
        io::copy(&mut self, &mut io::sink())?;
        let found = hex(self.context.finish().as_ref());
        if !self.expected.0.ends_with(&found) {
            return refuse(format!(
                "wrong digest: it should be {}, but its bytes give {found}",
                self.expected
            ));
        }
        Ok(())
    }
}
