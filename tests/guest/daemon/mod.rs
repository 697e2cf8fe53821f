//! `sandboxd serve` and its CLI. What E2B's SDKs can do is tested through them, in `tests/sdk`.

mod access;
mod adoption;
mod commands;
mod console;
mod damage;
mod fairness;
mod faults;
mod folders;
mod habits;
mod history;
mod hostile;
mod images;
mod load;
mod reboots;
mod restarts;
mod server;
mod service;
mod shortages;
mod soak;
mod space;
mod tree;
