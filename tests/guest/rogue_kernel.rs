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

/// An ELF kernel that makes each write and reads it back, and then asks for a reboot.
fn kernel(writes: &[[u32; 2]]) -> Vec<u8> {
    let load = |opcode, value: u32| [&[opcode][..], &value.to_le_bytes()].concat();
    let mut image = [
        load(0xb8, TABLES),                           // mov eax, TABLES
        vec![0x0f, 0x22, 0xd8],                       // mov cr3, rax
        load(0xbe, WRITES),                           // mov esi, WRITES
        load(0xb9, writes.len().try_into().unwrap()), // mov ecx, count
        vec![0xad, 0x89, 0xc7, 0xad],                 // next: lodsd; mov edi, eax; lodsd
        vec![0x89, 0x07, 0x8b, 0x07],                 // mov [rdi], eax; mov eax, [rdi]
        vec![0xff, 0xc9, 0x75, 0xf4],                 // dec ecx; jnz next
        vec![0xb0, 0xfe, 0xe6, 0x64],                 // mov al, 0xfe; out 0x64, al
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
    image.extend(writes.as_flattened().iter().flat_map(|word| word.to_le_bytes()));
    let (address, size) = (LOADED_AT.into(), image.len() as u64);
    let header = [0x0001_0102_464c_457f, 0, 0x0001_003e_0002, address, 64, 0, 0x0038_0040 << 32, 1];
    header
        .into_iter()
        .chain([1, 120, address, address, size, size, 0])
        .flat_map(u64::to_le_bytes)
        .chain(image)
        .collect()
}

/// Starts a device properly, so that it reads the junk that follows.
fn assault(device: u32, dice: &mut Dice) -> Vec<[u32; 2]> {
    let register = |offset: u32, value| [FIRST_DEVICE + device * 0x1000 + offset, value];
    let ring = |queue: u32, part: u32| RINGS + (device * 3 + queue) * 0x4000 + part * 0x1000;
    let mut writes = Vec::from(
        [(0x70, 0), (0x70, 3), (0x24, 1), (0x20, 1), (0x24, 0), (0x20, dice.any() & 0x3000_0000), (0x70, 11)]
            .map(|(at, it)| register(at, it)),
    );
    for queue in 0..3 {
        let placed = [
            (0x30, queue),
            (0x38, 8),
            (0x80, ring(queue, 0)),
            (0x90, ring(queue, 1)),
            (0xa0, ring(queue, 2)),
            (0x44, 1),
        ];
        writes.extend(placed.map(|(offset, value)| register(offset, value)));
        writes.push([ring(queue, 1), 0]);
    }
    writes.push(register(0x70, 15));
    for offered in 1..8 {
        let (queue, any) = (dice.any() % 3, dice.any());
        for descriptor in (0..8).map(|index| ring(queue, 0) + index * 16) {
            let address = dice.pick(&[
                ring(queue, 3),
                ring(queue, 3),
                ring(queue, 0),
                RAM - 8,
                FIRST_DEVICE,
                any | RAM,
            ]);
            let (length, flags) = (dice.pick(&[0, 1, 16, 44, 513, 4096, any]), dice.any() & 0x7_0007);
            writes.extend([[descriptor, address], [descriptor + 8, length], [descriptor + 12, flags]]);
        }
        writes.extend([[ring(queue, 3), any % 16], [ring(queue, 1) + 4 + offered / 2 * 4, any & 0x7_0007]]);
        writes.extend([
            [ring(queue, 1), dice.pick(&[offered, offered, offered, any]) << 16],
            register(0x50, queue),
        ]);
        let junk = dice.pick(&[0, 1, RAM - 4, u32::MAX, any | RINGS]);
        writes.push(register(dice.any() % 0x110, junk));
    }
    writes
}

#[test]
fn junk_in_every_register_and_ring_ends_only_its_own_vm() {
    let (dir, neighbour) = (tempfile::tempdir().unwrap(), sandbox(&small()));
    sh(&neighbour, "echo unharmed >/dev/shm/note");
    let (image, mut finished, mut stopped) = (noise(1 << 20), 0, 0);
    std::fs::write(dir.path().join("disk"), &image).unwrap();
    for seed in 0..scaled(8, 100) {
        let mut dice = Dice::new(seed);
        let writes = Vec::from_iter((0..8 * DEVICES).flat_map(|round| assault(round % DEVICES, &mut dice)));
        std::fs::write(dir.path().join("kernel"), kernel(&writes)).unwrap();
        let (_ours, theirs) = UnixDatagram::pair().unwrap();
        let config = Config::new(dir.path().join("kernel"))
            .memory_mib(RAM >> 20)
            .balloon(true)
            .net(Net::frames(theirs));
        let vm = Vm::boot(config.disk(Disk::copy_on_write(dir.path().join("disk"), dir.path()))).unwrap();
        // A device may be made to overwrite the loop itself.
        let exit = vm.wait_timeout(PATIENCE / 20);
        assert!(!matches!(exit, Some(Exit::VmmError(_))), "seed {seed}: {exit:?}");
        stopped += vm.device_faults().len();
        finished += u64::from(exit == Some(Exit::Reboot));
    }
    assert!(finished * 2 > scaled(8, 100), "only {finished} played all their writes");
    assert!(stopped > 0, "no device ever read the junk");
    assert!(std::fs::read(dir.path().join("disk")).unwrap() == image);
    assert_eq!(sh(&neighbour, "cat /dev/shm/note"), "unharmed");
}
