//! A guest that has replaced its kernel, and writes junk to every device's registers and rings.
//!
//! Our own kernel gives root no way to do that, so this one is a loop that plays a list of writes.

use std::os::unix::net::UnixDatagram;

use vmm::{Config, Disk, Exit, Net, Vm};

use crate::fixtures::*;

const LOADED_AT: u32 = 1 << 20;
const TABLES: u32 = LOADED_AT + 0x1000;
const WRITES: u32 = TABLES + 0x6000;
const FIRST_DEVICE: u32 = 3 << 30;
const DEVICES: u32 = 5;
const RINGS: u32 = 32 << 20;
const RAM: u32 = 64 << 20;

// Registers of virtio-mmio.
const DRIVER_FEATURES: u32 = 0x20;
const DRIVER_FEATURES_SELECT: u32 = 0x24;
const QUEUE_SELECT: u32 = 0x30;
const QUEUE_SIZE: u32 = 0x38;
const QUEUE_READY: u32 = 0x44;
const QUEUE_NOTIFY: u32 = 0x50;
const STATUS: u32 = 0x70;
const QUEUE_DESCRIPTORS: u32 = 0x80;
const QUEUE_AVAILABLE: u32 = 0x90;
const QUEUE_USED: u32 = 0xa0;
const REGISTERS_END: u32 = 0x110;

/// mov al, 0xfe; out 0x64, al
const REBOOT: &[u8] = &[0xb0, 0xfe, 0xe6, 0x64];
/// again: hlt; jmp again
const HALT: &[u8] = &[0xf4, 0xeb, 0xfd];

/// A 32-bit write to a guest-physical address.
struct Write {
    address: u32,
    value: u32,
}

/// Where one queue's parts are, a page each.
struct Queue {
    descriptors: u32,
    available: u32,
    used: u32,
    buffer: u32,
}

impl Queue {
    fn of(device: u32, index: u32) -> Self {
        let start = RINGS + (device * 3 + index) * 0x4000;
        Self { descriptors: start, available: start + 0x1000, used: start + 0x2000, buffer: start + 0x3000 }
    }
}

/// An ELF kernel that makes each write and reads it back, and then runs the code of `ending`.
fn kernel(writes: &[Write], ending: &[u8]) -> Vec<u8> {
    let load = |opcode, value: u32| [&[opcode][..], &value.to_le_bytes()].concat();
    let mut image = [
        load(0xb8, TABLES),                           // mov eax, TABLES
        vec![0x0f, 0x22, 0xd8],                       // mov cr3, rax
        load(0xbe, WRITES),                           // mov esi, WRITES
        load(0xb9, writes.len().try_into().unwrap()), // mov ecx, count
        vec![0xad, 0x89, 0xc7, 0xad],                 // next: lodsd; mov edi, eax; lodsd
        vec![0x89, 0x07, 0x8b, 0x07],                 // mov [rdi], eax; mov eax, [rdi]
        vec![0xff, 0xc9, 0x75, 0xf4],                 // dec ecx; jnz next
        ending.to_vec(),
    ]
    .concat();
    // Page tables for the first 4 GiB.
    let tables = [
        vec![u64::from(TABLES) + 0x1003],
        (2..6).map(|page| u64::from(TABLES) + (page << 12) + 3).collect(),
        (0..2048).map(|page| page << 21 | 0x83).collect(),
    ];
    for table in tables {
        image.resize(image.len().next_multiple_of(0x1000), 0);
        image.extend(table.into_iter().flat_map(u64::to_le_bytes));
    }
    for write in writes {
        image.extend(write.address.to_le_bytes());
        image.extend(write.value.to_le_bytes());
    }
    let address = u64::from(LOADED_AT);
    let size = image.len() as u64;
    // A 64-bit x86 executable, with one segment that follows these 120 bytes.
    let file_header = [0x0001_0102_464c_457f, 0, 0x0001_003e_0002, address, 64, 0, 0x0038_0040 << 32, 1];
    let segment_header = [1, 120, address, address, size, size, 0];
    file_header.into_iter().chain(segment_header).flat_map(u64::to_le_bytes).chain(image).collect()
}

/// Starts a device properly, so that it reads the junk that follows.
fn attack(device: u32, rng: &mut Rng) -> Vec<Write> {
    let register = |offset: u32, value| Write { address: FIRST_DEVICE + device * 0x1000 + offset, value };
    let mut writes = vec![
        register(STATUS, 0),
        register(STATUS, 3),
        register(DRIVER_FEATURES_SELECT, 1),
        register(DRIVER_FEATURES, 1),
        register(DRIVER_FEATURES_SELECT, 0),
        register(DRIVER_FEATURES, rng.any() & 0x3000_0000),
        register(STATUS, 11),
    ];
    for index in 0..3 {
        let queue = Queue::of(device, index);
        writes.extend([
            register(QUEUE_SELECT, index),
            register(QUEUE_SIZE, 8),
            register(QUEUE_DESCRIPTORS, queue.descriptors),
            register(QUEUE_AVAILABLE, queue.available),
            register(QUEUE_USED, queue.used),
            register(QUEUE_READY, 1),
            Write { address: queue.available, value: 0 },
        ]);
    }
    writes.push(register(STATUS, 15));
    for offered in 1..8 {
        let index = rng.any() % 3;
        let queue = Queue::of(device, index);
        let any = rng.any();
        for descriptor in (0..8).map(|number| queue.descriptors + number * 16) {
            let address =
                rng.pick(&[queue.buffer, queue.buffer, queue.descriptors, RAM - 8, FIRST_DEVICE, any | RAM]);
            let length = rng.pick(&[0, 1, 16, 44, 513, 4096, any]);
            let flags_and_next = rng.any() & 0x7_0007;
            writes.extend([
                Write { address: descriptor, value: address },
                Write { address: descriptor + 8, value: length },
                Write { address: descriptor + 12, value: flags_and_next },
            ]);
        }
        let available_index = rng.pick(&[offered, offered, offered, any]);
        let junk = rng.pick(&[0, 1, RAM - 4, u32::MAX, any | RINGS]);
        writes.extend([
            Write { address: queue.buffer, value: any % 16 },
            Write { address: queue.available + 4 + offered / 2 * 4, value: any & 0x7_0007 },
            Write { address: queue.available, value: available_index << 16 },
            register(QUEUE_NOTIFY, index),
            register(rng.any() % REGISTERS_END, junk),
        ]);
    }
    writes
}

#[test]
fn junk_in_every_register_and_ring_ends_only_its_own_vm() {
    let dir = tempfile::tempdir().unwrap();
    let neighbour = sandbox(&small());
    sh(&neighbour, "echo unharmed >/dev/shm/note");
    let image = random_bytes(1 << 20);
    std::fs::write(dir.path().join("disk"), &image).unwrap();
    let boot = |seed, ending| {
        let mut rng = Rng::new(seed);
        let writes = Vec::from_iter((0..8 * DEVICES).flat_map(|round| attack(round % DEVICES, &mut rng)));
        std::fs::write(dir.path().join("kernel"), kernel(&writes, ending)).unwrap();
        let (ours, theirs) = UnixDatagram::pair().unwrap();
        let config = Config::new(dir.path().join("kernel"))
            .memory_mib(RAM >> 20)
            .balloon(true)
            .net(Net::frames(theirs));
        let vm = Vm::boot(config.disk(Disk::copy_on_write(dir.path().join("disk"), dir.path()))).unwrap();
        (vm, ours)
    };

    let seeds = scaled(8, 100);
    let mut finished = 0;
    for seed in 0..seeds {
        let (vm, _network) = boot(seed, REBOOT);
        // A device may be made to overwrite the loop itself.
        let exit = vm.wait_timeout(TIMEOUT / 20);
        assert!(!matches!(exit, Some(Exit::VmmError(_))), "seed {seed}: {exit:?}");
        finished += u64::from(exit == Some(Exit::Reboot));
    }
    assert!(finished * 2 > seeds, "only {finished} played all their writes");

    // A VM that has stopped reports no faults, so this one stays up.
    let (vm, _network) = boot(0, HALT);
    eventually(|| !vm.device_faults().is_empty());

    assert!(std::fs::read(dir.path().join("disk")).unwrap() == image);
    assert_eq!(sh(&neighbour, "cat /dev/shm/note"), "unharmed");
}
