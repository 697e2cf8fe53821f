//! `sandboxd serve` and its CLI. What E2B's SDKs can do is tested through them, in `tests/sdk`.

mod access;
mod commands;
mod faults;
mod hostile;
mod load;
mod restarts;
mod server;
mod soak;
