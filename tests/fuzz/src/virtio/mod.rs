//! A driver that does anything to one device's registers and rings, while the host uses the device's other end.

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../../../devices/tests/driven/driver.rs"]
mod driver;
mod host;

use arbitrary::Arbitrary;

pub use self::driver::Kind;
use self::driver::{Driver, HEAP, RAM_SIZE, VIRTIO_MMIO_STATUS, descriptor_table, pattern};
use self::host::{Host, VSOCK_PORT};

/// Fewer than a queue holds, as the driver counts the chains that the device never completes.
const MAX_STEPS: usize = 48;
const DESCRIPTOR_SIZE: u64 = 16;
/// ACKNOWLEDGE, DRIVER, FEATURES_OK and DRIVER_OK.
const STATUS_STARTED: u32 = 15;
const SECTOR_SIZE: u32 = 512;
const BLOCK_WRITE: u8 = 1;
const HOST_CID: u64 = 2;
const GUEST_CID: u64 = 3;
const VSOCK_STREAM: u16 = 1;
const VSOCK_RECEIVE_QUEUE: usize = 0;
const VSOCK_TRANSMIT_QUEUE: usize = 1;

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
    SetRegister {
        register: u8,
        value: u32,
    },
    Restart {
        declined_features: u64,
    },
    /// Writes into a queue's descriptor table, available ring or used ring.
    WriteRing {
        queue: u8,
        ring: u8,
        offset: u8,
        bytes: &'a [u8],
    },
    WriteDescriptor {
        table: Address,
        buffer: Address,
        length: u32,
        shift: u8,
        flags: u8,
        next: u8,
    },
    /// Makes any descriptor available.
    Offer {
        queue: u8,
        head: u8,
    },
    /// Makes a well-formed chain available.
    Submit {
        queue: u8,
        readable: [&'a [u8]; 2],
        writable: [Option<u16>; 3],
    },
    BlockRequest(BlockRequest),
    VsockPacket(VsockPacket<'a>),
    /// Runs the device's event loop once.
    Round,
    /// Saves the device's state, and restores it into a new device.
    Restore {
        damage: Option<Damage>,
    },
    HostConnects,
    HostWrites {
        socket: u8,
        count: u16,
    },
    HostReads {
        socket: u8,
    },
    HostShutsDown {
        socket: u8,
    },
    HostCloses {
        socket: u8,
    },
}

#[derive(Arbitrary)]
enum Address {
    Table { queue: u8, index: u8 },
    Heap { offset: u16 },
    NearTheEnd { gap: u8 },
    Any(u64),
}

/// A block request with a plausible header.
#[derive(Arbitrary)]
struct BlockRequest {
    kind: u8,
    sector: u8,
    sectors: u8,
    discard_range: Option<[u8; 16]>,
}

/// A vsock packet with a plausible header.
#[derive(Arbitrary)]
struct VsockPacket<'a> {
    /// The guest's port. With `None`, the packet answers the last that the device sent.
    port: Option<u8>,
    operation: u8,
    flags: u8,
    buffer_size: u32,
    forwarded_count: u32,
    data: &'a [u8],
}

/// Bits to flip in one byte of the saved state.
#[derive(Arbitrary)]
struct Damage {
    offset: u16,
    bits: u8,
}

#[derive(Clone, Copy, Default)]
struct Ports {
    guest: u32,
    host: u32,
}

/// One device, with both of its ends.
struct Rig {
    kind: Kind,
    driver: Driver,
    host: Host,
    /// The ports of the last vsock packet that the device sent.
    last_ports: Ports,
}

impl Address {
    fn get(&self) -> u64 {
        match *self {
            Self::Table { queue, index } => {
                descriptor_table(usize::from(queue % 4)) + DESCRIPTOR_SIZE * u64::from(index % 64)
            }
            Self::Heap { offset } => HEAP + u64::from(offset),
            Self::NearTheEnd { gap } => RAM_SIZE - u64::from(gap),
            Self::Any(address) => address,
        }
    }
}

fn queue_index(queue: u8) -> usize {
    usize::from(queue % 3)
}

impl Rig {
    fn take(&mut self, step: Step<'_>) {
        let driver = &mut self.driver;
        match step {
            Step::Read { offset, length } => {
                driver.mmio.read((offset % 0x200).into(), &mut vec![0; usize::from(length % 9)]);
            }
            Step::Write { offset, bytes } => {
                driver.mmio.write((offset % 0x200).into(), &bytes[..bytes.len().min(8)]);
            }
            Step::SetRegister { register, value } => driver.set(u32::from(register % 0x40) * 4, value),
            Step::Restart { declined_features } => {
                driver.prepare(driver.offered() & !declined_features);
                driver.set(VIRTIO_MMIO_STATUS, STATUS_STARTED);
            }
            Step::WriteRing { queue, ring, offset, bytes } => {
                // The driver puts a queue's three parts in consecutive pages.
                let start = descriptor_table(queue_index(queue)) + u64::from(ring % 3) * 0x1000;
                driver.poke(start + u64::from(offset) * 2, bytes);
            }
            Step::WriteDescriptor { table, buffer, length, shift, flags, next } => {
                if table.get() < RAM_SIZE - DESCRIPTOR_SIZE {
                    let descriptor = (buffer.get(), length >> (shift % 32), flags.into(), next.into());
                    driver.write_table(table.get(), &[descriptor]);
                }
            }
            Step::Offer { queue, head } => {
                driver.offer(queue_index(queue), head.into());
                driver.notify();
            }
            Step::Submit { queue, readable, writable } => {
                let readable: Vec<_> = readable.into_iter().filter(|bytes| !bytes.is_empty()).collect();
                let writable: Vec<_> = writable.into_iter().flatten().map(u32::from).collect();
                driver.submit(queue_index(queue), &readable, &writable);
            }
            Step::BlockRequest(request) => self.submit_block_request(&request),
            Step::VsockPacket(packet) => self.submit_vsock_packet(&packet),
            Step::Round => self.round(),
            Step::Restore { damage } => self.restore(damage),
            Step::HostConnects => self.host.connect(),
            Step::HostWrites { socket, count } => self.host.write(socket, count.into()),
            Step::HostReads { socket } => self.host.read(socket),
            Step::HostShutsDown { socket } => self.host.shut_down(socket),
            Step::HostCloses { socket } => self.host.close(socket),
        }
    }

    /// Each chain ends with one writable byte, for the status.
    fn submit_block_request(&mut self, request: &BlockRequest) {
        let kind = request.kind % 16;
        let header = [u64::from(kind).to_le_bytes(), u64::from(request.sector).to_le_bytes()].concat();
        let length = u32::from(request.sectors % 16) * SECTOR_SIZE;
        if let Some(range) = &request.discard_range {
            self.driver.submit(0, &[&header, range], &[1]);
        } else if kind == BLOCK_WRITE {
            self.driver.submit(0, &[&header, &pattern(length as usize)], &[1]);
        } else {
            self.driver.submit(0, &[&header], &[length, 1]);
        }
    }

    fn submit_vsock_packet(&mut self, packet: &VsockPacket<'_>) {
        let ports = match packet.port {
            Some(port) => Ports { guest: u32::from(port % 4), host: VSOCK_PORT },
            None => self.last_ports,
        };
        let mut bytes = Vec::new();
        bytes.extend(GUEST_CID.to_le_bytes());
        bytes.extend(HOST_CID.to_le_bytes());
        bytes.extend(ports.guest.to_le_bytes());
        bytes.extend(ports.host.to_le_bytes());
        bytes.extend(u32::try_from(packet.data.len()).unwrap().to_le_bytes());
        bytes.extend(VSOCK_STREAM.to_le_bytes());
        bytes.extend(u16::from(packet.operation % 9).to_le_bytes());
        bytes.extend(u32::from(packet.flags).to_le_bytes());
        bytes.extend(packet.buffer_size.to_le_bytes());
        bytes.extend(packet.forwarded_count.to_le_bytes());
        bytes.extend(packet.data);
        self.driver.submit(VSOCK_TRANSMIT_QUEUE, &[&bytes], &[]);
    }

    fn round(&mut self) {
        self.driver.round();
        self.host.accept_all();
        // A packet's header begins with two CIDs of 8 bytes, the source's port and the destination's port.
        if let Some(header) = self.driver.last_used_buffer(VSOCK_RECEIVE_QUEUE, 24)
            && self.kind == Kind::Vsock
        {
            let port_at = |offset: usize| u32::from_le_bytes(*header[offset..].first_chunk().unwrap());
            self.last_ports = Ports { host: port_at(16), guest: port_at(20) };
        }
    }

    /// Damaged state may fail to decode or be refused.
    fn restore(&mut self, damage: Option<Damage>) {
        let mut saved = postcard::to_stdvec(&self.driver.mmio.save()).unwrap();
        if let Some(damage) = damage {
            let index = usize::from(damage.offset) % saved.len();
            saved[index] ^= damage.bits;
        }
        self.driver.replace_device(self.host.plug_in(self.kind));
        if let Ok(state) = postcard::from_bytes(&saved) {
            let _ = self.driver.mmio.restore(&state);
        }
    }

    fn assert_works_after_a_reset(&mut self) {
        self.host.close_all();
        self.driver.start();
        if self.kind == Kind::Block {
            // The steps may have written to the disk, so only the read's status is known.
            let data_and_status = self.driver.call(0, &[&[0; 16]], &[SECTOR_SIZE, 1]);
            assert_eq!(data_and_status[SECTOR_SIZE as usize], 0);
        } else {
            self.kind.exercise(&mut self.driver);
        }
    }
}

/// Whatever was done to it, the device keeps within its RAM and its disk, and works again after a reset.
pub fn run(kind: Kind, bytes: &[u8]) {
    let mut host = Host::default();
    let driver = Driver::started(host.plug_in(kind));
    let mut rig = Rig { kind, driver, host, last_ports: Ports::default() };
    for step in crate::steps(bytes, MAX_STEPS) {
        rig.take(step);
    }
    rig.driver.round();
    rig.driver.round();
    rig.host.assert_device_kept_within_bounds();
    rig.assert_works_after_a_reset();
}
