//! The host's end of the device under test.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::Receiver;

use devices::{Device, Net, NetBackend, Vsock, VsockHandle};
use rustix::net::{RecvFlags, SendFlags, Shutdown, SocketType};

use super::driver::{Kind, MAC, RAM_SIZE, balloon, block, pattern, socket_pair};

/// The port that the host listens on, and the guest's port that the host connects to.
pub const VSOCK_PORT: u32 = 1;
const DISK_SIZE: usize = 4096;

/// Each `socket` parameter chooses one of the open sockets. An error on a socket is no finding, as the device may have
/// closed its end.
#[derive(Default)]
pub struct Host {
    sockets: Vec<OwnedFd>,
    vsock: Option<VsockEnd>,
    /// The address and length of each range that the balloon has given back.
    reclaimed: Option<Receiver<(u64, u64)>>,
    disk: Option<File>,
}

struct VsockEnd {
    handle: VsockHandle,
    incoming: Receiver<UnixStream>,
}

impl Host {
    /// Makes a new device, and keeps its other end.
    pub fn plug_in(&mut self, kind: Kind) -> Device {
        match kind {
            Kind::Net => {
                let (ours, theirs) = socket_pair(SocketType::SEQPACKET);
                self.sockets = vec![ours];
                Net::new(NetBackend::frames(theirs).unwrap(), MAC, None).into()
            }
            Kind::Vsock => {
                let (device, handle) = Vsock::new().unwrap();
                let incoming = handle.listen(VSOCK_PORT).unwrap();
                self.vsock = Some(VsockEnd { handle, incoming });
                device.into()
            }
            Kind::Balloon => {
                let (device, reclaimed) = balloon();
                self.reclaimed = Some(reclaimed);
                device.into()
            }
            Kind::Block => {
                let (device, file) = block(&pattern(DISK_SIZE), false);
                self.disk = Some(file);
                device.into()
            }
            Kind::Rng => kind.device(),
        }
    }

    pub fn accept_all(&mut self) {
        if let Some(vsock) = &self.vsock {
            self.sockets.extend(vsock.incoming.try_iter().map(OwnedFd::from));
        }
    }

    pub fn connect(&mut self) {
        let Some(vsock) = &self.vsock else { return };
        let (ours, theirs) = UnixStream::pair().unwrap();
        if vsock.handle.attach(VSOCK_PORT, theirs).is_ok() {
            self.sockets.push(ours.into());
        }
    }

    fn socket(&self, index: u8) -> Option<&OwnedFd> {
        if self.sockets.is_empty() {
            return None;
        }
        Some(&self.sockets[usize::from(index) % self.sockets.len()])
    }

    pub fn write(&self, socket: u8, count: usize) {
        if let Some(socket) = self.socket(socket) {
            let _ = rustix::net::send(socket, &vec![7; count], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
    }

    pub fn read(&self, socket: u8) {
        if let Some(socket) = self.socket(socket) {
            let _ = rustix::net::recv(socket, &mut [0; 4096], RecvFlags::DONTWAIT);
        }
    }

    pub fn shut_down(&self, socket: u8) {
        if let Some(socket) = self.socket(socket) {
            let _ = rustix::net::shutdown(socket, Shutdown::Write);
        }
    }

    pub fn close(&mut self, socket: u8) {
        if usize::from(socket) < self.sockets.len() {
            self.sockets.remove(socket.into());
        }
    }

    pub fn close_all(&mut self) {
        self.sockets.clear();
    }

    pub fn assert_device_kept_within_bounds(&self) {
        if let Some(reclaimed) = &self.reclaimed {
            for (address, length) in reclaimed.try_iter() {
                assert!(
                    address.checked_add(length).is_some_and(|end| end <= RAM_SIZE),
                    "reclaimed outside RAM"
                );
            }
        }
        if let Some(disk) = &self.disk {
            assert_eq!(disk.metadata().unwrap().len(), DISK_SIZE as u64, "the disk changed size");
        }
    }
}
