//! A small virtio-mmio driver. It runs the event loop by rounds on the test's thread, so tests are
//! deterministic.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;
use std::{io, thread};

use devices::*;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use rustix::time::{ClockId, clock_gettime};
pub use virtio_bindings::virtio_mmio::*;
use vm_memory::{ByteValued, Bytes, GuestAddress};

pub const RAM_SIZE: u64 = 8 << 20;
pub const QUEUE_LEN: u16 = 64;
pub const NEXT: u16 = 1;
pub const WRITE: u16 = 2;
pub const INDIRECT: u16 = 4;
pub const NEEDS_RESET: u32 = 64;
pub const MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
/// Buffers are allocated from this address to the end of RAM, and then from here again.
pub const HEAP: u64 = 1 << 20;

/// One row of a descriptor table, in the specification's order: address, length, flags, next.
pub type Descriptor = (u64, u32, u16, u16);

#[derive(Clone, Copy)]
struct Buffer {
    address: u64,
    len: u32,
    flags: u16,
}

/// A chain that the device has completed.
struct Completion {
    used_len: usize,
    /// The content of all the chain's writable buffers.
    bytes: Vec<u8>,
}

#[derive(Clone, Default)]
struct Ring {
    next_descriptor: u16,
    available: u16,
    used: u16,
    /// The writable buffers of each chain in flight, by its head.
    writable: HashMap<u16, Vec<Buffer>>,
}

pub struct Driver {
    pub mmio: Mmio,
    pub ram: GuestRam,
    pub event_loop: EventLoop,
    rings: [Ring; 3],
    heap: u64,
}

pub fn ram() -> GuestRam {
    GuestRam::from_ranges(&[(GuestAddress(0), usize::try_from(RAM_SIZE).unwrap())]).unwrap()
}

pub fn descriptor_table(queue: usize) -> u64 {
    0x10000 * (queue as u64 + 1)
}

pub fn available_ring(queue: usize) -> u64 {
    descriptor_table(queue) + 0x1000
}

pub fn used_ring(queue: usize) -> u64 {
    descriptor_table(queue) + 0x2000
}

impl Driver {
    /// A device that no driver has touched.
    pub fn new(device: impl Into<Device>) -> Self {
        let ram = ram();
        let mmio = Mmio::new(device, ram.clone()).unwrap();
        let event_loop = EventLoop::new(std::slice::from_ref(&mmio)).unwrap();
        Self { mmio, ram, event_loop, rings: Default::default(), heap: HEAP }
    }

    pub fn started(device: impl Into<Device>) -> Self {
        let mut driver = Self::new(device);
        driver.start();
        driver
    }

    /// Two devices that both run on the first driver's event loop.
    pub fn sharing_a_loop(first: impl Into<Device>, second: impl Into<Device>) -> (Self, Self) {
        let mut first = Self::new(first);
        let second = Self::new(second);
        first.event_loop = EventLoop::new(&[first.mmio.clone(), second.mmio.clone()]).unwrap();
        (first, second)
    }

    /// A copy of this driver and its RAM, attached to a new device.
    pub fn cloned_onto(&self, device: impl Into<Device>) -> Self {
        let clone = Self::new(device);
        clone.poke(0, &self.peek(0, u32::try_from(RAM_SIZE).unwrap()));
        Self { rings: self.rings.clone(), heap: self.heap, ..clone }
    }

    /// Replaces the device, and keeps the RAM.
    #[allow(dead_code, reason = "the fuzz targets use it")]
    pub fn replace_device(&mut self, device: impl Into<Device>) {
        self.mmio = Mmio::new(device, self.ram.clone()).unwrap();
        self.event_loop = EventLoop::new(std::slice::from_ref(&self.mmio)).unwrap();
    }

    /// The first `len` bytes of the last completed chain. Tolerates a corrupt used ring.
    #[allow(dead_code, reason = "the fuzz targets use it")]
    pub fn last_used_buffer(&self, queue: usize, len: u32) -> Option<Vec<u8>> {
        let index = self.load::<u16>(used_ring(queue) + 2).wrapping_sub(1) % QUEUE_LEN;
        let head = self.load::<u16>(used_ring(queue) + 4 + 8 * u64::from(index));
        let buffer = self.rings[queue].writable.get(&head)?.first()?;
        Some(self.peek(buffer.address, len))
    }

    pub fn get(&self, register: u32) -> u32 {
        let mut data = [0; 4];
        self.mmio.read(register.into(), &mut data);
        u32::from_le_bytes(data)
    }

    pub fn set(&self, register: u32, value: u32) {
        self.mmio.write(register.into(), &value.to_le_bytes());
    }

    pub fn config<const N: usize>(&self, offset: u32) -> [u8; N] {
        let mut data = [0; N];
        self.mmio.read((VIRTIO_MMIO_CONFIG + offset).into(), &mut data);
        data
    }

    pub fn offered(&self) -> u64 {
        let half = |select| {
            self.set(VIRTIO_MMIO_DEVICE_FEATURES_SEL, select);
            u64::from(self.get(VIRTIO_MMIO_DEVICE_FEATURES))
        };
        half(0) | half(1) << 32
    }

    /// Resets the device, negotiates `features` and sets up the queues, but does not set `DRIVER_OK`.
    pub fn prepare(&mut self, features: u64) {
        self.set(VIRTIO_MMIO_STATUS, 0);
        self.set(VIRTIO_MMIO_STATUS, 3);
        for (select, half) in [(0, features & 0xffff_ffff), (1, features >> 32)] {
            self.set(VIRTIO_MMIO_DRIVER_FEATURES_SEL, select);
            self.set(VIRTIO_MMIO_DRIVER_FEATURES, half.try_into().unwrap());
        }
        self.set(VIRTIO_MMIO_STATUS, 11);
        self.rings = Default::default();
        for queue in 0..self.rings.len() {
            self.poke(descriptor_table(queue), &[0; 0x3000]);
            self.set(VIRTIO_MMIO_QUEUE_SEL, queue.try_into().unwrap());
            self.set(VIRTIO_MMIO_QUEUE_NUM, QUEUE_LEN.into());
            self.set(VIRTIO_MMIO_QUEUE_DESC_LOW, descriptor_table(queue).try_into().unwrap());
            self.set(VIRTIO_MMIO_QUEUE_AVAIL_LOW, available_ring(queue).try_into().unwrap());
            self.set(VIRTIO_MMIO_QUEUE_USED_LOW, used_ring(queue).try_into().unwrap());
            self.set(VIRTIO_MMIO_QUEUE_READY, 1);
        }
    }

    pub fn start_with(&mut self, features: u64) {
        self.prepare(features);
        self.set(VIRTIO_MMIO_STATUS, 15);
        assert_eq!(self.get(VIRTIO_MMIO_STATUS), 15);
    }

    pub fn start(&mut self) {
        self.start_with(self.offered());
    }

    pub fn round(&mut self) {
        self.event_loop.waker().wake();
        self.event_loop.run().unwrap();
    }

    /// Runs enough rounds for the device to finish its work.
    pub fn settle(&mut self) {
        for _ in 0..8 {
            self.round();
        }
    }

    /// Fails if the loop, left to itself, keeps a CPU busy.
    pub fn assert_sleeps(&mut self) {
        self.settle();
        let waker = self.event_loop.waker();
        let cpu_time = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap();
        let timer = thread::spawn(move || {
            thread::sleep(Duration::from_millis(200));
            waker.wake();
        });
        let before = cpu_time();
        self.event_loop.run().unwrap();
        assert!(cpu_time() - before < Duration::from_millis(30));
        timer.join().unwrap();
    }

    pub fn poke(&self, address: u64, bytes: &[u8]) {
        self.ram.write_slice(bytes, GuestAddress(address)).unwrap();
    }

    pub fn peek(&self, address: u64, len: u32) -> Vec<u8> {
        let mut bytes = vec![0; len as usize];
        self.ram.read_slice(&mut bytes, GuestAddress(address)).unwrap();
        bytes
    }

    pub fn load<T: ByteValued>(&self, address: u64) -> T {
        self.ram.read_obj(GuestAddress(address)).unwrap()
    }

    pub fn write_table(&self, table: u64, descriptors: &[Descriptor]) {
        for (&(address, len, flags, next), at) in descriptors.iter().zip((table..).step_by(16)) {
            let fields =
                [&address.to_le_bytes()[..], &len.to_le_bytes(), &flags.to_le_bytes(), &next.to_le_bytes()];
            self.poke(at, &fields.concat());
        }
    }

    pub fn allocate(&mut self, len: u32) -> u64 {
        if self.heap + u64::from(len) > RAM_SIZE {
            self.heap = HEAP;
        }
        self.heap += u64::from(len);
        self.heap - u64::from(len)
    }

    /// Makes `head` available, and notifies only if the device has asked, as Linux does.
    pub fn offer(&mut self, queue: usize, head: u16) {
        let index = self.rings[queue].available;
        self.rings[queue].available = index.wrapping_add(1);
        self.poke(available_ring(queue) + 4 + 2 * u64::from(index % QUEUE_LEN), &head.to_le_bytes());
        self.poke(available_ring(queue) + 2, &index.wrapping_add(1).to_le_bytes());
        if self.load::<u16>(used_ring(queue) + 4 + 8 * u64::from(QUEUE_LEN)) == index {
            self.notify();
        }
    }

    pub fn notify(&self) {
        self.set(VIRTIO_MMIO_QUEUE_NOTIFY, 0);
    }

    /// Offers a chain through an indirect table, or directly if it is one buffer.
    pub fn submit(&mut self, queue: usize, readable: &[&[u8]], writable: &[u32]) {
        let mut buffers = Vec::new();
        for bytes in readable {
            let len = bytes.len().try_into().unwrap();
            let address = self.allocate(len);
            self.poke(address, bytes);
            buffers.push(Buffer { address, len, flags: 0 });
        }
        let writable: Vec<_> =
            writable.iter().map(|&len| Buffer { address: self.allocate(len), len, flags: WRITE }).collect();
        buffers.extend(&writable);
        let count = u16::try_from(buffers.len()).unwrap();
        let mut chain = Vec::new();
        for (Buffer { address, len, flags }, next) in buffers.into_iter().zip(1..) {
            if next < count {
                chain.push((address, len, flags | NEXT, next));
            } else {
                chain.push((address, len, flags, 0));
            }
        }
        if count > 1 {
            let table = self.allocate(16 * u32::from(count));
            self.write_table(table, &chain);
            chain = vec![(table, 16 * u32::from(count), INDIRECT, 0)];
        }
        let ring = &mut self.rings[queue];
        let head = ring.next_descriptor;
        ring.next_descriptor = (head + 1) % QUEUE_LEN;
        assert!(ring.writable.insert(head, writable).is_none(), "the queue is full");
        self.write_table(descriptor_table(queue) + 16 * u64::from(head), &chain);
        self.offer(queue, head);
    }

    pub fn in_flight(&self, queue: usize) -> usize {
        self.rings[queue].writable.len()
    }

    fn take_used(&mut self, queue: usize) -> Option<Completion> {
        let index = self.rings[queue].used;
        if self.load::<u16>(used_ring(queue) + 2) == index {
            return None;
        }
        self.rings[queue].used = index.wrapping_add(1);
        self.poke(available_ring(queue) + 4 + 2 * u64::from(QUEUE_LEN), &index.wrapping_add(1).to_le_bytes());
        let [head, len]: [u32; 2] = self.load(used_ring(queue) + 4 + 8 * u64::from(index % QUEUE_LEN));
        let buffers = self.rings[queue].writable.remove(&head.try_into().unwrap()).unwrap_or_default();
        let parts: Vec<_> = buffers.iter().map(|buffer| self.peek(buffer.address, buffer.len)).collect();
        Some(Completion { used_len: len as usize, bytes: parts.concat() })
    }

    /// What the device wrote into each chain that it has completed since the last call.
    pub fn completed(&mut self, queue: usize) -> Vec<Vec<u8>> {
        let mut replies = Vec::new();
        while let Some(Completion { used_len, bytes }) = self.take_used(queue) {
            replies.push(bytes[..used_len].to_vec());
        }
        replies
    }

    /// Submits a chain, and returns all its writable bytes once it is complete.
    pub fn call(&mut self, queue: usize, readable: &[&[u8]], writable: &[u32]) -> Vec<u8> {
        self.submit(queue, readable, writable);
        self.settle();
        let Some(completion) = self.take_used(queue) else {
            panic!("no completion: {:?}", self.mmio.fault())
        };
        completion.bytes
    }
}

/// Test data that no longer matches if it is shifted or reordered.
pub fn pattern(len: usize) -> Vec<u8> {
    (0..=250).cycle().take(len).collect()
}

pub fn socket_pair(kind: SocketType) -> (OwnedFd, OwnedFd) {
    socketpair(AddressFamily::UNIX, kind, SocketFlags::CLOEXEC, None).unwrap()
}

struct Recorder(Sender<(u64, u64)>);

impl Reclaim for Recorder {
    fn reclaim(&mut self, guest_address: u64, len: u64) -> io::Result<()> {
        self.0.send((guest_address, len)).map_err(io::Error::other)
    }
}

pub fn balloon() -> (Balloon, Receiver<(u64, u64)>) {
    let (sender, reclaimed) = channel();
    (Balloon::new(Box::new(Recorder(sender))), reclaimed)
}

pub fn block(content: &[u8], read_only: bool) -> (Block, std::fs::File) {
    let mut file = tempfile::tempfile().unwrap();
    io::Write::write_all(&mut file, content).unwrap();
    (Block::new(Box::new(FileDisk::new(file.try_clone().unwrap(), read_only).unwrap()), "root"), file)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Block,
    Net,
    Vsock,
    Rng,
    Balloon,
}

impl Kind {
    pub const ALL: [Self; 5] = [Self::Block, Self::Net, Self::Vsock, Self::Rng, Self::Balloon];

    pub fn device(self) -> Device {
        match self {
            Self::Block => {
                let (block, _file) = block(&pattern(4096), false);
                block.into()
            }
            Self::Net => {
                let (socket, _peer) = socket_pair(SocketType::SEQPACKET);
                Net::new(NetBackend::frames(socket).unwrap(), MAC, None).into()
            }
            Self::Vsock => {
                let (vsock, _handle) = Vsock::new().unwrap();
                vsock.into()
            }
            Self::Rng => Rng::new().into(),
            Self::Balloon => {
                let (balloon, _reclaimed) = balloon();
                balloon.into()
            }
        }
    }

    /// A queue that the device serves without waiting for the host.
    pub fn request_queue(self) -> usize {
        match self {
            Self::Block | Self::Rng => 0,
            Self::Net | Self::Vsock => 1,
            Self::Balloon => 2,
        }
    }

    /// Fails unless the device completes an ordinary request.
    pub fn exercise(self, driver: &mut Driver) {
        let queue = self.request_queue();
        match self {
            Self::Block => assert_eq!(driver.call(queue, &[&[0; 16]], &[512, 1])[..512], pattern(512)),
            Self::Net | Self::Vsock => {
                driver.call(queue, &[&[0; 64]], &[]);
            }
            Self::Rng | Self::Balloon => {
                driver.call(queue, &[], &[64]);
            }
        }
    }
}
