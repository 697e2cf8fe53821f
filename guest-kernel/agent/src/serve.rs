//! Accepts the host's connections and answers its requests, each connection on its own thread.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::thread;
use std::time::Duration;

use guest_protocol::wire::{self, Fault, Reply, Request};
use guest_protocol::{AGENT_PORT, READY_PORT};

use crate::account::Account;
use crate::relay::{self, Mode};
use crate::{Doing, children, files, jobs, mounts, ports, settings, sys, trees, usage};

const STACK_SIZE: usize = 256 * 1024;

fn spawn(body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().stack_size(STACK_SIZE).spawn(body)?;
    Ok(())
}

fn serve_on_new_thread(host: File) -> io::Result<()> {
    spawn(move || {
        // Whatever error ends a connection, the host sees it close.
        let _ = answer(host);
    })
}

pub fn forever() -> io::Result<()> {
    sys::block_child_signal();
    let listener = sys::listen_on_vsock(AGENT_PORT).doing("listen on vsock")?;
    spawn(|| children::reap_forever())?;
    // A host that does not listen there has another way to learn that the agent is ready.
    if let Ok(connection) = sys::connect_to_host(READY_PORT) {
        serve_on_new_thread(connection.into())?;
    }
    loop {
        let accepted = match sys::accept_from_host(&listener) {
            Ok(Some(connection)) => serve_on_new_thread(connection),
            Ok(None) => Ok(()),
            Err(error) => Err(error),
        };
        if accepted.is_err() {
            // Out of memory or descriptors, for now.
            thread::sleep(Duration::from_millis(50));
        }
    }
}

fn answer(host: File) -> io::Result<()> {
    loop {
        let done = |()| Reply::Done;
        let outcome = match wire::receive(&host) {
            Ok(Request::Run(command)) => return relay::run(host, &command, Mode::Plain),
            Ok(Request::RunServer(command)) => return relay::run(host, &command, Mode::Server),
            Ok(Request::RunJob { command, label, timeout }) => {
                return relay::run(host, &command, Mode::Job { label, timeout });
            }
            Ok(Request::Start { command, label, stdin, timeout }) => {
                return relay::run(host, &command, Mode::DetachedJob { label, stdin, timeout });
            }
            // These take the connection over, unless they fail.
            Ok(Request::Attach { pid }) => match jobs::find(pid).and_then(|job| job.attach(&host)) {
                Ok(()) => return Ok(()),
                Err(error) => Err(error),
            },
            Ok(Request::Dial { port }) => match ports::dial(&host, port) {
                Ok(()) => return Ok(()),
                Err(error) => Err(error),
            },
            Ok(Request::DialAt { address, port }) => {
                match ports::dial_any(&host, &[(address, port).into()]) {
                    Ok(()) => return Ok(()),
                    Err(error) => Err(error),
                }
            }
            Ok(Request::File { user, path, op }) => {
                let reply = match Account::find(user.as_deref()) {
                    Ok(account) => {
                        let path = account.resolve(OsStr::from_bytes(&path).as_ref());
                        files::perform(&host, &account, &path, op).unwrap_or_else(refusal)
                    }
                    Err(unknown_user) => *unknown_user,
                };
                // The connection ends here: after a failed write, the rest of the data is still on its way.
                return wire::send(&host, &reply);
            }
            Ok(Request::Unpack { owner }) => {
                let reply = match Account::find(owner.as_deref()) {
                    Ok(account) => trees::unpack(&host, &account).map_or_else(refusal, done),
                    Err(unknown_user) => *unknown_user,
                };
                return wire::send(&host, &reply);
            }
            Ok(Request::Pack { user, path, follows_top }) => {
                let reply = match Account::find(user.as_deref()) {
                    Ok(account) => {
                        let path = account.resolve(OsStr::from_bytes(&path).as_ref());
                        trees::pack(&host, &path, follows_top).map_or_else(refusal, done)
                    }
                    Err(unknown_user) => *unknown_user,
                };
                return wire::send(&host, &reply);
            }
            Ok(Request::Mount(mount)) => {
                let reply = match Account::find(mount.user.as_deref()) {
                    Ok(account) => match mounts::mount(&host, &mount, &account) {
                        Ok(mounted) => return mounted.serve(host),
                        Err(error) => refusal(error),
                    },
                    Err(unknown_user) => *unknown_user,
                };
                return wire::send(&host, &reply);
            }
            Ok(Request::Reconnect { path, is_served }) => {
                return mounts::reconnect(&path, is_served.then_some(host));
            }
            Ok(Request::Changes { path }) => match mounts::store_of(&path) {
                Ok(store) => return mounts::serve_store(&host, store),
                Err(error) => Err(error),
            },
            Ok(Request::Rebase { path, files }) => mounts::rebase(&path, &files).map(done),
            Ok(Request::Setup(settings)) => settings::apply_all(settings).map(done),
            Ok(Request::Signal { pid, signal }) => children::signal(pid, signal).map(done),
            Ok(Request::Resize { pid, size }) => children::resize(pid, size).map(done),
            Ok(Request::Input { pid, bytes }) => {
                jobs::find(pid).and_then(|job| job.stdin.feed(&bytes)).map(done)
            }
            Ok(Request::Jobs) => Ok(Reply::Jobs(jobs::list())),
            Ok(Request::Usage) => usage::measure().map(Reply::Usage),
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                let reply = Reply::Failed(format!("{}: {error}", wire::UNREADABLE_REQUEST));
                return wire::send(&host, &reply);
            }
            Err(error) => return Err(error),
        };
        wire::send(&host, &outcome.unwrap_or_else(refusal))?;
    }
}

fn refusal(error: io::Error) -> Reply {
    let fault = match error.kind() {
        ErrorKind::NotFound => Fault::NotFound,
        ErrorKind::AlreadyExists => Fault::Exists,
        ErrorKind::StorageFull => Fault::DiskFull,
        ErrorKind::ConnectionRefused => Fault::ClosedPort,
        ErrorKind::DirectoryNotEmpty
        | ErrorKind::InvalidFilename
        | ErrorKind::InvalidInput
        | ErrorKind::IsADirectory
        | ErrorKind::NotADirectory => Fault::Invalid,
        _ => return Reply::Failed(error.to_string()),
    };
    Reply::Refused { fault, why: error.to_string() }
}
