//! The zygote's own side, which is a part of the `sandboxd` program.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use jailer::Nursery;
use rustix::process::WaitOptions;

use super::serve::serve;
use super::zygote::{Reply, VERSION};
use super::{file_server, wire};
use crate::text;

/// Forks a worker for each request on stdin, until stdin closes.
pub(crate) fn main() -> io::Result<()> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    // Workers keep the standard streams, and must not be able to ask for siblings.
    rustix::stdio::dup2_stdin(io::stdout())?;
    // Workers inherit this. Should the kernel have to kill for memory, it then takes a VM before the daemon.
    let _ = std::fs::write("/proc/self/oom_score_adj", "500");
    // A worker cannot make a listener, so it can accept only on the listener that its daemon gives it.
    let allowed = vmm::worker::allow_list().call(libc::SYS_accept4);
    let nursery = Nursery::new(allowed).map_err(|error| text::explain(&error));
    let mut buffer = Vec::new();
    while let Ok(request) = wire::receive::<String>(&socket, &mut buffer) {
        let forked = match &nursery {
            _ if request.head != VERSION => Err(format!("the program is not sandboxd {}", request.head)),
            Err(why) => Err(why.clone()),
            Ok(nursery) if request.bytes.is_empty() => fork_worker(nursery, request.fds),
            Ok(nursery) => fork_file_server(nursery, request.bytes, request.fds),
        };
        match forked {
            Ok(pidfd) => wire::send(&socket, &Reply::Ok(()), &[], &[pidfd.as_fd()])?,
            Err(why) => wire::send(&socket, &Reply::Err(why), &[], &[])?,
        }
    }
    // The zygote outlasts its workers, so that they are not left to a PID 1 that may not reap them.
    while rustix::process::wait(WaitOptions::empty()).is_ok() {}
    Ok(())
}

/// `fds` are the worker's socket and, if it has one, its cgroup. Returns a pidfd of the worker.
fn fork_worker(nursery: &Nursery, fds: Vec<OwnedFd>) -> Result<OwnedFd, String> {
    let mut fds = fds.into_iter();
    let socket = fds.next().ok_or("no socket came")?;
    let cgroup = fds.next();
    let forked = nursery.fork(cgroup.as_ref().map(AsFd::as_fd), socket, |socket, pagemap, missing| {
        // A failure closes the socket, which is how the other end learns of it.
        let _ = serve(socket.into(), &pagemap, missing);
    });
    forked.map_err(|error| text::explain(&error))
}

fn fork_file_server(nursery: &Nursery, settings: &[u8], fds: Vec<OwnedFd>) -> Result<OwnedFd, String> {
    let settings = postcard::from_bytes(settings).map_err(|error| error.to_string())?;
    let fds = fds.try_into().map_err(|_| "too few descriptors came")?;
    let forked =
        nursery.fork_for_folder(fds, |fds, descriptors| file_server::serve(settings, fds, descriptors));
    forked.map_err(|error| text::explain(&error))
}
