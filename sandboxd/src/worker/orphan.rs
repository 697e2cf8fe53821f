//! The worker's own side of adoption: waits for the next daemon, while the VM runs on.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, Instant};

use rustix::event::{Timespec, epoll};

use super::wire::{self, Request, Terms};

/// How long a peer has to ask for the adoption, before the next peer gets its turn.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// `epoll_pwait` takes its timeout as 32 bits of milliseconds.
const LONGEST_WAIT: Duration = Duration::from_secs(3600);

/// Where the next daemon finds this worker.
pub(super) struct Rendezvous {
    /// Bound by the daemon, in a directory that only its user can enter.
    pub listener: UnixListener,
    pub terms: Terms,
}

/// A daemon that has shown the key.
pub(super) struct Adopter {
    pub socket: UnixStream,
    pub exit_notifier: Option<OwnedFd>,
}

impl Rendezvous {
    /// Fails if no daemon with the key comes in time.
    pub(super) fn wait_for_daemon(&mut self) -> io::Result<Adopter> {
        let deadline = Instant::now() + self.terms.orphan_timeout;
        loop {
            wait_until_readable(&self.listener, deadline)?;
            let (socket, _) = self.listener.accept()?;
            if let Ok(adopter) = self.admit(socket) {
                return Ok(adopter);
            }
        }
    }

    fn admit(&mut self, socket: UnixStream) -> io::Result<Adopter> {
        wait_until_readable(&socket, Instant::now() + REQUEST_TIMEOUT)?;
        let mut buffer = Vec::new();
        let mut message = wire::receive(&socket, &mut buffer)?;
        match message.head {
            // Hashes are compared in constant time.
            Request::Adopt(terms) if blake3::Hash::from(terms.key) == self.terms.key => {
                self.terms = terms;
                Ok(Adopter { socket, exit_notifier: message.fds.pop() })
            }
            _ => Err(io::ErrorKind::PermissionDenied.into()),
        }
    }
}

/// Uses epoll, as the jail allows no other way to wait.
fn wait_until_readable(socket: impl AsFd, deadline: Instant) -> io::Result<()> {
    let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
    epoll::add(&epoll, socket, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
    while let Some(left) = deadline.checked_duration_since(Instant::now()) {
        let timeout = Timespec::try_from(left.min(LONGEST_WAIT)).map_err(io::Error::other)?;
        let mut events = [MaybeUninit::uninit()];
        match epoll::wait(&epoll, &mut events, Some(&timeout)) {
            Ok(([], _)) | Err(rustix::io::Errno::INTR) => {}
            Ok(_) => return Ok(()),
            Err(error) => return Err(error.into()),
        }
    }
    Err(io::ErrorKind::TimedOut.into())
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn only_a_peer_with_the_key_adopts_and_the_wait_for_one_ends() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("socket");
        let terms = Terms { key: [1; 32], orphan_timeout: Duration::from_secs(600) };
        let mut rendezvous = Rendezvous { listener: UnixListener::bind(&path).unwrap(), terms };
        let send = |request: Request| {
            let socket = UnixStream::connect(&path).unwrap();
            wire::send(&socket, &request, &[], &[]).unwrap();
            socket
        };
        drop(UnixStream::connect(&path).unwrap());
        let refused = [send(Request::Adopt(Terms { key: [2; 32], ..terms })), send(Request::Resume)];
        let daemon = send(Request::Adopt(Terms { orphan_timeout: Duration::from_millis(1), ..terms }));

        let adopter = rendezvous.wait_for_daemon().unwrap();
        wire::send(&adopter.socket, &7_u8, &[], &[]).unwrap();
        assert_eq!(wire::receive::<u8>(&daemon, &mut Vec::new()).unwrap().head, 7);
        for mut socket in refused {
            assert_eq!(socket.read(&mut [0]).unwrap(), 0);
        }
        assert_eq!(rendezvous.wait_for_daemon().err().unwrap().kind(), io::ErrorKind::TimedOut);
    }
}
