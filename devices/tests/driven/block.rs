use std::fs::File;
use std::io::ErrorKind;
use std::num::NonZeroU64;
use std::os::unix::fs::FileExt;
use std::thread;
use std::time::{Duration, Instant};

use devices::{Block, FileDisk, read_exact_at, write_all_at};
use virtio_bindings::virtio_blk::*;
use vm_memory::{Bytes, GuestAddress, VolatileSlice};

use crate::driver::*;

const OK: u8 = 0;
const IOERR: u8 = 1;
const UNSUPPORTED: u8 = 2;

fn disk(content: &[u8], read_only: bool) -> Block {
    let (device, _file) = block(content, read_only);
    device
}

fn header(kind: u32, sector: u64) -> Vec<u8> {
    [u64::from(kind).to_le_bytes(), sector.to_le_bytes()].concat()
}

fn discard(driver: &mut Driver, sector: u64, sectors: u64) -> Vec<u8> {
    driver.call(0, &[&header(VIRTIO_BLK_T_DISCARD, 0), &sector.to_le_bytes(), &sectors.to_le_bytes()], &[1])
}

#[test]
fn a_write_is_read_back_whatever_the_descriptor_boundaries() {
    let (block, file) = block(&[0; 8192], false);
    let mut driver = Driver::started(block);
    assert_eq!(u64::from_le_bytes(driver.config(0)), 16);
    let data = pattern(1024);
    let request = [header(VIRTIO_BLK_T_OUT, 3), data.clone()].concat();
    assert_eq!(driver.call(0, &[&request[..5], &request[5..100], &request[100..]], &[1]), [OK]);
    assert_eq!(driver.call(0, &[&header(VIRTIO_BLK_T_FLUSH, 0)], &[1]), [OK]);
    assert_eq!(driver.call(0, &[&header(VIRTIO_BLK_T_IN, 3)], &[7, 1018]), [&data[..], &[OK]].concat());
    let mut stored = [0; 1024];
    file.read_exact_at(&mut stored, 3 * 512).unwrap();
    assert_eq!(stored[..], data);
}

#[test]
fn a_discard_punches_a_hole() {
    let mut driver = Driver::started(disk(&[7; 16384], false));
    assert_eq!(discard(&mut driver, 8, 8), [OK]);
    let content = driver.call(0, &[&header(VIRTIO_BLK_T_IN, 0)], &[16384, 1]);
    assert_eq!(content[..16384], [[7; 4096], [0; 4096], [7; 4096], [7; 4096]].concat());
}

#[test]
fn a_read_only_disk_says_so_and_refuses_changes() {
    let mut driver = Driver::started(disk(&[7; 4096], true));
    assert_ne!(driver.offered() & 1 << VIRTIO_BLK_F_RO, 0);
    assert_eq!(driver.call(0, &[&header(VIRTIO_BLK_T_OUT, 0), &[0; 512]], &[1]), [IOERR]);
    assert_eq!(discard(&mut driver, 0, 8), [UNSUPPORTED]);
    assert_eq!(driver.call(0, &[&header(VIRTIO_BLK_T_IN, 0)], &[512, 1])[..512], [7; 512]);
}

#[test]
fn bad_requests_and_host_errors_fail_alone() {
    let (block, file) = block(&[0; 4096], false);
    let mut driver = Driver::started(block);
    for (sector, len) in [(8, 512), (7, 1024), (u64::MAX, 512), (1 << 55, 512), (0, 100)] {
        assert_eq!(driver.call(0, &[&header(VIRTIO_BLK_T_IN, sector)], &[len, 1]).pop(), Some(IOERR));
        assert_eq!(
            driver.call(0, &[&header(VIRTIO_BLK_T_OUT, sector), &pattern(len as usize)], &[1]),
            [IOERR]
        );
    }
    assert_eq!(discard(&mut driver, 4, 8), [IOERR]);
    assert_eq!(driver.call(0, &[&header(99, 0)], &[1]), [UNSUPPORTED]);
    file.set_len(100).unwrap();
    assert_eq!(driver.call(0, &[&header(VIRTIO_BLK_T_IN, 0)], &[512, 1]).pop(), Some(IOERR));
    assert_eq!(driver.call(0, &[&header(VIRTIO_BLK_T_GET_ID, 0)], &[20, 1])[..5], *b"root\0");
}

#[test]
fn the_used_length_covers_only_bytes_that_were_written() {
    let mut driver = Driver::started(disk(&[0; 512], false));
    for (kind, sector) in [(VIRTIO_BLK_T_IN, 0), (VIRTIO_BLK_T_IN, 1), (VIRTIO_BLK_T_GET_ID, 0)] {
        driver.submit(0, &[&header(kind, sector)], &[512, 1]);
    }
    driver.settle();
    assert_eq!(Vec::from_iter(driver.completed(0).iter().map(Vec::len)), [513, 0, 20]);
}

#[test]
fn file_transfers_take_more_slices_than_one_system_call_does() {
    let file = tempfile::tempfile().unwrap();
    let mut data = pattern(9000);
    let mut copy = vec![0; 9000];
    write_all_at(&file, 5, &data.chunks_mut(3).map(VolatileSlice::from).collect::<Vec<_>>()).unwrap();
    let into: Vec<_> = copy.chunks_mut(7).map(VolatileSlice::from).collect();
    assert_eq!(read_exact_at(&file, 6, &into).unwrap_err().kind(), ErrorKind::UnexpectedEof);
    read_exact_at(&file, 5, &into).unwrap();
    assert_eq!(copy, data);
}

#[test]
fn a_directory_is_not_a_disk() {
    let directory = tempfile::tempdir().unwrap();
    assert!(FileDisk::new(File::open(directory.path()).unwrap(), true).is_err());
}

#[test]
fn requests_over_the_rate_limit_wait_and_are_then_served_without_a_notification() {
    let mut driver = Driver::started(disk(&pattern(4096), false).limited_to(NonZeroU64::new(64 << 10)));
    for _ in 0..3 {
        driver.submit(0, &[&header(VIRTIO_BLK_T_IN, 0)], &[512, 1]);
    }
    let start = Instant::now();
    let waker = driver.event_loop.waker();
    let ram = driver.ram.clone();
    let used_index = GuestAddress(used_ring(0) + 2);
    thread::spawn(move || {
        while ram.read_obj::<u16>(used_index).unwrap() < 3 {
            thread::sleep(Duration::from_millis(5));
        }
        waker.wake();
    });
    driver.event_loop.run().unwrap();
    // Each request counts as half a second's worth, and a quarter of a second is free.
    assert!(start.elapsed().as_millis() >= 750);
    assert_eq!(driver.completed(0).len(), 3);
}
