//! A driver that does anything to one device's registers and rings, while the host uses its other end.

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../../devices/tests/driven/driver.rs"]
mod driver;

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::Receiver;

use arbitrary::Arbitrary;
use devices::{Device, Net, NetBackend, Vsock, VsockHandle};
use rustix::net::{RecvFlags, SendFlags, Shutdown, SocketType};

pub use self::driver::Kind;
use self::driver::*;

const VSOCK_PORT: u32 = 1;
/// Fewer than a queue holds, as the driver counts what the device never completes.
const MAX_STEPS: usize = 48;

#[derive(Arbitrary)]
enum Address {
    Table(u8, u8),
    Heap(u16),
    NearTheEnd(u8),
    Any(u64),
}

#[derive(Arbitrary)]
enum Step<'a> {
    Read {
        offset: u16,
        length: u8,
    },
    Write {
        offset: u16,
        bytes: &'a [u8],
    },
    Set {
        register: u8,
        value: u32,
    },
    Restart {
        declined: u64,
    },
    Poke {
        queue: u8,
        ring: u8,
        offset: u8,
        bytes: &'a [u8],
    },
    Describe {
        table: Address,
        buffer: Address,
        length: u32,
        shift: u8,
        flags: u8,
        next: u8,
    },
    Offer {
        queue: u8,
        head: u8,
    },
    Submit {
        queue: u8,
        readable: [&'a [u8]; 2],
        writable: [Option<u16>; 3],
    },
    /// A block request whose header makes some sense.
    Request {
        kind: u8,
        sector: u8,
        sectors: u8,
        discard: Option<[u8; 16]>,
    },
    /// Likewise a vsock packet. It may answer the last that the device sent.
    Packet {
        port: Option<u8>,
        operation: u8,
        flags: u8,
        credit: [u32; 2],
        data: &'a [u8],
    },
    Round,
    Restore {
        damage: Option<(u16, u8)>,
    },
    HostConnects,
    HostWrites {
        socket: u8,
        count: u16,
    },
    HostReads(u8),
    HostShutsDown(u8),
    HostCloses(u8),
}

impl Address {
    fn get(&self) -> u64 {
        match *self {
            Self::Table(queue, index) => {
                descriptor_table(usize::from(queue % 4)) + 16 * u64::from(index % 64)
            }
            Self::Heap(offset) => HEAP + u64::from(offset),
            Self::NearTheEnd(gap) => RAM_SIZE - u64::from(gap),
            Self::Any(address) => address,
        }
    }
}

#[derive(Default)]
struct Host {
    sockets: Vec<OwnedFd>,
    vsock: Option<(VsockHandle, Receiver<UnixStream>)>,
    reclaimed: Option<Receiver<(u64, u64)>>,
    disk: Option<std::fs::File>,
    /// The source's and the destination's port, for an answer.
    last_ports: [u8; 8],
}

impl Host {
    fn plug_in(&mut self, kind: Kind) -> Device {
        match kind {
            Kind::Net => {
                let (ours, theirs) = socket_pair(SocketType::SEQPACKET);
                self.sockets = vec![ours];
                Net::new(NetBackend::frames(theirs).unwrap(), MAC, None).into()
            }
            Kind::Vsock => {
                let (device, handle) = Vsock::new().unwrap();
                self.vsock = Some((handle.clone(), handle.listen(VSOCK_PORT).unwrap()));
                device.into()
            }
            Kind::Balloon => {
                let (device, reclaimed) = balloon();
                self.reclaimed = Some(reclaimed);
                device.into()
            }
            Kind::Block => {
                let (device, file) = block(&pattern(4096), false);
                self.disk = Some(file);
                device.into()
            }
            Kind::Rng => kind.device(),
        }
    }

    fn socket(&self, index: u8) -> Option<&OwnedFd> {
        self.sockets.get(usize::from(index).checked_rem(self.sockets.len())?)
    }

    fn check(&self) {
        for (address, length) in self.reclaimed.iter().flat_map(Receiver::try_iter) {
            assert!(address.checked_add(length).is_some_and(|end| end <= RAM_SIZE), "reclaimed outside RAM");
        }
        assert!(self.disk.iter().all(|file| file.metadata().unwrap().len() == 4096), "the disk changed size");
    }
}

fn take(step: Step<'_>, kind: Kind, driver: &mut Driver, host: &mut Host) {
    let queue_of = |queue: u8| usize::from(queue % 3);
    match step {
        Step::Read { offset, length } => {
            driver.mmio.read((offset % 0x200).into(), &mut [0; 9][..usize::from(length % 9)])
        }
        Step::Write { offset, bytes } => {
            driver.mmio.write((offset % 0x200).into(), &bytes[..bytes.len().min(8)])
        }
        Step::Set { register, value } => driver.set(u32::from(register % 0x40) * 4, value),
        Step::Restart { declined } => {
            driver.prepare(driver.offered() & !declined);
            driver.set(VIRTIO_MMIO_STATUS, 15);
        }
        Step::Poke { queue, ring, offset, bytes } => {
            driver.poke(
                descriptor_table(queue_of(queue)) + u64::from(ring % 3) * 0x1000 + u64::from(offset) * 2,
                bytes,
            );
        }
        Step::Describe { table, buffer, length, shift, flags, next } if table.get() < RAM_SIZE - 16 => {
            driver.write_table(
                table.get(),
                &[(buffer.get(), length >> (shift % 32), flags.into(), next.into())],
            );
        }
        Step::Describe { .. } => {}
        Step::Offer { queue, head } => {
            driver.offer(queue_of(queue), head.into());
            driver.notify();
        }
        Step::Submit { queue, readable, writable } => {
            let readable = Vec::from_iter(readable.into_iter().filter(|bytes| !bytes.is_empty()));
            driver.submit(
                queue_of(queue),
                &readable,
                &Vec::from_iter(writable.into_iter().flatten().map(u32::from)),
            );
        }
        Step::Request { kind, sector, sectors, discard } => {
            let header = [u64::from(kind % 16), sector.into()].map(u64::to_le_bytes).concat();
            let length = u32::from(sectors % 16) * 512;
            match (kind % 16, discard) {
                (_, Some(range)) => driver.submit(0, &[&header, &range], &[1]),
                (1, _) => driver.submit(0, &[&header, &pattern(length as usize)], &[1]),
                _ => driver.submit(0, &[&header], &[length, 1]),
            }
        }
        Step::Packet { port, operation, flags, credit, data } => {
            let own = |port: u8| [u32::from(port % 4), VSOCK_PORT].map(u32::to_le_bytes).concat();
            let (length, kind) = (u32::try_from(data.len()).unwrap(), 1 | u32::from(operation % 9) << 16);
            let rest = [length, kind, flags.into(), credit[0], credit[1]].map(u32::to_le_bytes).concat();
            let header =
                [[3_u64, 2].map(u64::to_le_bytes).concat(), port.map_or(host.last_ports.into(), own), rest];
            driver.submit(1, &[&[&header.concat(), data].concat()], &[]);
        }
        Step::Round => {
            driver.round();
            host.sockets.extend(host.vsock.iter().flat_map(|(_, calls)| calls.try_iter()).map(OwnedFd::from));
            // The latest buffer in which the device may have put a packet.
            if let Some(header) = driver.last_used_buffer(0, 24).filter(|_| kind == Kind::Vsock) {
                host.last_ports.copy_from_slice(&[&header[20..], &header[16..20]].concat());
            }
        }
        Step::Restore { damage } => {
            let mut saved = postcard::to_stdvec(&driver.mmio.save()).unwrap();
            let length = saved.len();
            damage.inspect(|&(at, bits)| saved[usize::from(at) % length] ^= bits);
            let (fresh, state) = (host.plug_in(kind), postcard::from_bytes(&saved));
            driver.replace_device(fresh);
            let _ = state.map(|state| driver.mmio.restore(&state));
        }
        Step::HostConnects => {
            let (ours, theirs) = UnixStream::pair().unwrap();
            if host.vsock.as_ref().is_some_and(|(handle, _)| handle.attach(VSOCK_PORT, theirs).is_ok()) {
                host.sockets.push(ours.into());
            }
        }
        Step::HostWrites { socket, count } => {
            let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
            let _ =
                host.socket(socket).map(|socket| rustix::net::send(socket, &vec![7; count.into()], flags));
        }
        Step::HostReads(socket) => {
            _ = host.socket(socket).map(|it| rustix::net::recv(it, &mut [0; 4096], RecvFlags::DONTWAIT))
        }
        Step::HostShutsDown(socket) => {
            _ = host.socket(socket).map(|it| rustix::net::shutdown(it, Shutdown::Write))
        }
        Step::HostCloses(socket) if usize::from(socket) < host.sockets.len() => {
            drop(host.sockets.remove(socket.into()))
        }
        Step::HostCloses(_) => {}
    }
}

/// Whatever was done to it, the device keeps within its RAM and its disk, and works again after a reset.
pub fn run(kind: Kind, bytes: &[u8]) {
    let mut host = Host::default();
    let mut driver = Driver::started(host.plug_in(kind));
    crate::steps(bytes, MAX_STEPS).for_each(|step| take(step, kind, &mut driver, &mut host));
    (0..2).for_each(|_| driver.round());
    host.check();
    host.sockets.clear();
    driver.start();
    match kind {
        Kind::Block => assert_eq!(driver.call(0, &[&[0; 16]], &[512, 1])[512], 0),
        _ => kind.exercise(&mut driver),
    }
}
