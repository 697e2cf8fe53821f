//! Hides secrets that a server echoes. Each byte becomes a `*`, so lengths stay true.

use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::header::{HeaderMap, HeaderValue};
use memchr::memmem::Finder;

use super::Claim;

pub struct Mask {
    secrets: Vec<Finder<'static>>,
    /// The end of the data so far, as it came, if a secret may begin there.
    held: Bytes,
    /// How much of `held` belongs to a secret that was already found.
    held_hidden: usize,
}

impl Mask {
    pub fn new(secrets: &[Bytes]) -> Self {
        let secrets = secrets.iter().map(|secret| Finder::new(secret).into_owned()).collect();
        Self { secrets, held: Bytes::new(), held_hidden: 0 }
    }

    /// Where secrets start and end, even where they overlap.
    fn find(&self, data: &[u8]) -> Vec<Range<usize>> {
        let mut found = Vec::new();
        for secret in &self.secrets {
            let mut from = 0;
            while let Some(offset) = data.get(from..).and_then(|rest| secret.find(rest)) {
                let start = from + offset;
                found.push(start..start + secret.needle().len());
                from = start + 1;
            }
        }
        found
    }

    pub fn headers(&self, headers: &mut HeaderMap) {
        if self.secrets.is_empty() {
            return;
        }
        for value in headers.values_mut() {
            let found = self.find(value.as_bytes());
            if !found.is_empty() {
                let hidden = hide(Bytes::copy_from_slice(value.as_bytes()), &found);
                *value = HeaderValue::from_bytes(&hidden).unwrap_or(HeaderValue::from_static("*"));
            }
        }
        // A header's name has been lowercased, and cannot be masked in place.
        let lowered: Vec<_> =
            self.secrets.iter().map(|secret| secret.needle().to_ascii_lowercase()).collect();
        let holds_secret =
            |name: &str| lowered.iter().any(|secret| memchr::memmem::find(name.as_bytes(), secret).is_some());
        for name in headers.keys().filter(|name| holds_secret(name.as_str())).cloned().collect::<Vec<_>>() {
            headers.remove(name);
        }
    }

    /// Returns all that is safe to send so far.
    fn push(&mut self, data: Bytes) -> Bytes {
        let mut data = if self.held.is_empty() { data } else { [&self.held[..], &data].concat().into() };
        let mut found = self.find(&data);
        if self.held_hidden > 0 {
            found.push(0..self.held_hidden);
        }
        let safe = self.safe_length(&data);
        self.held = data.split_off(safe);
        let overhangs =
            found.iter().filter(|range| range.start <= safe).map(|range| range.end.saturating_sub(safe));
        self.held_hidden = overhangs.max().unwrap_or(0);
        hide(data, &found)
    }

    /// How much of `data` comes before the earliest place where an unfinished secret may begin.
    fn safe_length(&self, data: &[u8]) -> usize {
        let unfinished_start = |secret: &[u8]| {
            let earliest = data.len().saturating_sub(secret.len() - 1);
            (earliest..data.len()).find(|&start| secret.starts_with(&data[start..]))
        };
        self.secrets.iter().filter_map(|secret| unfinished_start(secret.needle())).min().unwrap_or(data.len())
    }

    /// Returns what was held back, once the body has ended.
    fn finish(&mut self) -> Bytes {
        let data = std::mem::take(&mut self.held);
        let mut found = self.find(&data);
        found.push(0..std::mem::take(&mut self.held_hidden));
        hide(data, &found)
    }
}

fn hide(data: Bytes, ranges: &[Range<usize>]) -> Bytes {
    if ranges.is_empty() {
        return data;
    }
    let length = data.len();
    let mut data = Vec::from(data);
    for range in ranges {
        data[range.start.min(length)..range.end.min(length)].fill(b'*');
    }
    data.into()
}

/// A response's body, on its way to the guest.
pub struct Masked {
    body: Incoming,
    mask: Mask,
    ended: bool,
    trailers: Option<HeaderMap>,
    _claim: Claim,
}

impl Masked {
    pub fn new(body: Incoming, mask: Mask, claim: Claim) -> Self {
        Self { body, mask, ended: false, trailers: None, _claim: claim }
    }
}

impl Body for Masked {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        while !self.ended {
            let frame = ready!(Pin::new(&mut self.body).poll_frame(context)).transpose()?;
            let data = match frame.map(Frame::into_data) {
                Some(Ok(data)) => self.mask.push(data),
                Some(Err(last_frame)) => {
                    self.trailers = last_frame.into_trailers().ok();
                    self.ended = true;
                    self.mask.finish()
                }
                None => {
                    self.ended = true;
                    self.mask.finish()
                }
            };
            if !data.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(data))));
            }
        }
        let Some(mut trailers) = self.trailers.take() else { return Poll::Ready(None) };
        self.mask.headers(&mut trailers);
        Poll::Ready(Some(Ok(Frame::trailers(trailers))))
    }

    fn is_end_stream(&self) -> bool {
        self.mask.held.is_empty() && self.trailers.is_none() && (self.ended || self.body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        match self.body.size_hint().exact() {
            Some(left) => SizeHint::with_exact(left.saturating_add(self.mask.held.len() as u64)),
            None => SizeHint::default(),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(4000) })]

        #[test]
        fn exactly_the_secrets_are_hidden_however_the_body_is_cut(secrets in vec("[ab]{1,6}", 1..3), chunks in vec("[abc]{0,7}", 0..9)) {
            let whole = chunks.concat();
            let mut expected = whole.clone().into_bytes();
            for secret in &secrets {
                for at in (0..whole.len()).filter(|&at| whole[at..].starts_with(secret)) {
                    expected[at..at + secret.len()].fill(b'*');
                }
            }
            let mut mask = Mask::new(&secrets.into_iter().map(Bytes::from).collect::<Vec<_>>());
            let mut sent: Vec<u8> = chunks.into_iter().flat_map(|chunk| mask.push(chunk.into())).collect();
            sent.extend(mask.finish());
            prop_assert_eq!(sent, expected);
        }
    }

    #[test]
    fn an_event_is_not_held_back() {
        assert_eq!(Mask::new(&["secret".into()]).push("data: sec\n\n".into()), "data: sec\n\n");
    }
}
