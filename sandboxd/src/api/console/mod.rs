//! The web console's side of the daemon: its files, its sign-in, and what keeps guests out of its origin.
//!
//! The console is a client of the public API like any other. It has no cookie, which a browser would also send to a
//! guest's port. The page keeps a session's token in the storage of its own origin, and sends the token in a header.

mod assets;
pub(super) mod origin;
pub(super) mod sign_in;

pub(super) use self::assets::router;
