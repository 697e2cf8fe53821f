use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;

use devices::{FileDisk, read_exact_at, write_all_at};
use virtio_bindings::virtio_blk::*;
use vm_memory::VolatileSlice;

use crate::driver::*;

const OK: u8 = 0;
const IOERR: u8 = 1;
const UNSUPPORTED: u8 = 2;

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
    let mut driver = Driver::started(block(&[7; 16384], false).0);
    assert_eq!(discard(&mut driver, 8, 8), [OK]);
    let content = driver.call(0, &[&header(VIRTIO_BLK_T_IN, 0)], &[16384, 1]);
    assert_eq!(content[..16384], [[7; 4096], [0; 4096], [7; 4096], [7; 4096]].concat());
}

#[test]
fn a_read_only_disk_says_so_and_refuses_changes() {
    let mut driver = Driver::started(block(&[7; 4096], true).0);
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
    let mut driver = Driver::started(block(&[0; 512], false).0);
    for (kind, sector) in [(VIRTIO_BLK_T_IN, 0), (VIRTIO_BLK_T_IN, 1), (VIRTIO_BLK_T_GET_ID, 0)] {
        driver.submit(0, &[&header(kind, sector)], &[512, 1]);
    }
    driver.settle();
    assert_eq!(Vec::from_iter(driver.completed(0).iter().map(Vec::len)), [513, 0, 20]);
}

#[test]
fn file_transfers_take_more_slices_than_one_system_call_does() {
    let file = tempfile::tempfile().unwrap();
    let (mut data, mut copy) = (pattern(9000), vec![0; 9000]);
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
fn a_driver_over_its_rate_waits_and_is_then_served_unasked() {
    let mut driver =
        Driver::started(block(&pattern(4096), false).0.limited_to(std::num::NonZeroU64::new(64 << 10)));
    (0..3).for_each(|_| driver.submit(0, &[&header(VIRTIO_BLK_T_IN, 0)], &[512, 1]));
    let (start, waker, ram) = (std::time::Instant::now(), driver.event_loop.waker(), driver.ram.clone());
    let used =
        move || vm_memory::Bytes::read_obj::<u16>(&ram, vm_memory::GuestAddress(used_ring(0) + 2)).unwrap();
    std::thread::spawn(move || {
        while used() < 3 {
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        waker.wake();
    });
    driver.event_loop.run().unwrap();
    // Each counts as half a second's worth, and a quarter of a second is free.
    assert!(start.elapsed().as_millis() >= 750);
    assert_eq!(driver.completed(0).len(), 3);
}
