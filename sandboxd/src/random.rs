//! Unguessable bytes and names.

use rustix::rand::{GetRandomFlags, getrandom};

pub(crate) const ID_LENGTH: usize = 20;
/// Without l, o, 0 and 1, which are easy to confuse.
const ID_ALPHABET: &[u8; 32] = b"abcdefghijkmnpqrstuvwxyz23456789";

/// Up to 256 random bytes. The kernel never cuts a request of that size short.
pub(crate) fn bytes<const N: usize>() -> [u8; N] {
    const { assert!(N <= 256) };
    let mut bytes = [0; N];
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))
        .expect("Linux has getrandom");
    bytes
}

/// 100 random bits, as lower-case letters and digits.
pub(crate) fn id() -> String {
    bytes::<ID_LENGTH>().iter().map(|byte| char::from(ID_ALPHABET[usize::from(byte % 32)])).collect()
}

/// 200 random bits, for keys and access tokens.
#[cfg(feature = "cli")]
pub(crate) fn token() -> String {
    id() + &id()
}

/// Whether `text` has the form of an [`id`].
#[cfg(feature = "cli")]
pub(crate) fn is_id(text: &str) -> bool {
    text.len() == ID_LENGTH && text.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit())
}
