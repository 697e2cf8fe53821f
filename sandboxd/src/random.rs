//! Unguessable bytes and names.

use rustix::rand::{GetRandomFlags, getrandom};

pub(crate) const ID_LENGTH: usize = 20;

/// Up to 256 bytes, which the kernel always gives whole.
pub(crate) fn bytes<const N: usize>() -> [u8; N] {
    const { assert!(N <= 256) };
    let mut bytes = [0; N];
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))
        .expect("Linux has getrandom");
    bytes
}

/// 100 random bits, as lower-case letters and digits.
pub(crate) fn id() -> String {
    bytes::<ID_LENGTH>()
        .map(|byte| char::from(b"abcdefghijkmnpqrstuvwxyz23456789"[usize::from(byte % 32)]))
        .iter()
        .collect()
}

/// 200 random bits, for what grants access.
pub(crate) fn token() -> String {
    id() + &id()
}

/// Whether [`id`] could have made it.
pub(crate) fn is_id(text: &str) -> bool {
    text.len() == ID_LENGTH && text.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit())
}
