//! The signature of a download or upload URL, as E2B's SDKs make it.

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use ring::digest::{Context, SHA256};

/// What a signature covers, beside the sandbox's access token.
pub(super) struct SignedRequest<'a> {
    pub path: &'a [u8],
    pub is_write: bool,
    pub user: &'a str,
    /// In seconds since 1970.
    pub expiration: Option<i64>,
}

/// A signature that can be tried against many tokens. The cost of a try does not depend on the URL's length.
pub(super) struct Signature {
    /// A hash of the given digest, as two of these compare in constant time.
    given: blake3::Hash,
    /// SHA-256, having read all that comes before the token.
    before_token: Context,
    after_token: String,
}

impl Signature {
    /// Returns `None` for text that is no signature at all.
    pub(super) fn parse(text: &str, request: &SignedRequest<'_>) -> Option<Self> {
        // A plus sign that the client did not escape has been decoded as a space.
        let encoded = text.strip_prefix("v1_")?.replace(' ', "+");
        let digest = BASE64_STANDARD_NO_PAD.decode(encoded).ok()?;
        if digest.len() != SHA256.output_len() {
            return None;
        }
        let operation = if request.is_write { "write" } else { "read" };
        let mut before_token = Context::new(&SHA256);
        before_token.update(request.path);
        before_token.update(format!(":{operation}:{}:", request.user).as_bytes());
        let after_token = request.expiration.map(|seconds| format!(":{seconds}")).unwrap_or_default();
        Some(Self { given: blake3::hash(&digest), before_token, after_token })
    }

    pub(super) fn is_by(&self, access_token: &str) -> bool {
        let mut context = self.before_token.clone();
        context.update(access_token.as_bytes());
        context.update(self.after_token.as_bytes());
        blake3::hash(context.finish().as_ref()) == self.given
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const REQUEST: SignedRequest<'_> =
        SignedRequest { path: b"/a note", is_write: false, user: "root", expiration: Some(7) };

    #[test]
    fn one_signature_is_tried_against_many_tokens_and_fits_only_its_own() {
        let digest = ring::digest::digest(&SHA256, b"/a note:read:root:second:7");
        let text = format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(digest));
        let signature = Signature::parse(&text, &REQUEST).unwrap();
        assert_eq!(["first", "second", "third"].map(|token| signature.is_by(token)), [false, true, false]);
    }

    #[test]
    fn text_that_is_no_signature_is_tried_against_no_token() {
        for text in ["", "x", "v1_", "v1_AAAA", &format!("v2_{}", "A".repeat(43))] {
            assert!(Signature::parse(text, &REQUEST).is_none(), "{text}");
        }
    }
}
