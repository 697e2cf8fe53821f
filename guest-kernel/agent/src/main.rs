//! The guest's PID 1. It mounts the root disk, runs processes for the host, and reaps orphans.

mod account;
mod boot;
mod children;
mod family;
mod files;
mod jobs;
mod launch;
mod memory;
mod mounts;
mod network;
mod ports;
mod relay;
mod serve;
mod settings;
mod stdin;
mod step_mounts;
mod sys;
mod trees;
mod upload;
mod usage;
mod watch;

use std::io;
use std::process::ExitCode;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Says what was being done when a call failed.
trait Doing<T> {
    fn doing(self, action: &str) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, action: &str) -> io::Result<T> {
        self.map_err(|error| {
            let error = error.into();
            io::Error::new(error.kind(), format!("cannot {action}: {error}"))
        })
    }
}

/// A panic ends the guest, so no lock is ever left poisoned.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn main() -> ExitCode {
    if std::process::id() != 1 {
        eprintln!("this program runs only as a guest's PID 1");
        return ExitCode::FAILURE;
    }
    std::panic::set_hook(Box::new(|panic| log_fatal(panic)));
    if let Err(error) = boot::prepare().and_then(|()| serve::forever()) {
        log_fatal(&error);
    }
    // When PID 1 exits the kernel panics, which the host sees.
    ExitCode::FAILURE
}

/// Logs at emergency level, the only level that reaches the host when the console is off.
fn log_fatal(why: &dyn std::fmt::Display) {
    let _ = std::fs::write("/dev/kmsg", format!("<0>agent: {why}\n"));
}
