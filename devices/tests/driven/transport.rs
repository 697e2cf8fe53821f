use devices::{Mmio, Rng};
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;

use crate::driver::*;

#[test]
fn features_that_were_not_offered_and_legacy_drivers_are_refused() {
    let mut driver = Driver::new(Rng::new());
    for features in [driver.offered() | 1, driver.offered() & !(1 << VIRTIO_F_VERSION_1)] {
        driver.prepare(features);
        assert_eq!(driver.get(VIRTIO_MMIO_STATUS), 3);
    }
}

#[test]
fn entropy_is_fresh_and_at_most_a_page_a_request() {
    let mut driver = Driver::started(Rng::new());
    driver.submit(0, &[], &[16, 16]);
    driver.submit(0, &[], &[1 << 20]);
    driver.settle();
    let replies = driver.completed(0);
    assert_eq!(replies[0].len(), 32);
    assert_eq!(replies[1].len(), 4096);
    assert_ne!(replies[0], replies[1][..32]);
}

#[test]
fn a_completion_interrupts_only_when_the_driver_has_asked() {
    let mut driver = Driver::started(Rng::new());
    driver.submit(0, &[], &[8]);
    driver.settle();
    assert_eq!(driver.mmio.interrupt().read().unwrap(), 1);
    assert_eq!(driver.get(VIRTIO_MMIO_INTERRUPT_STATUS), VIRTIO_MMIO_INT_VRING);
    driver.set(VIRTIO_MMIO_INTERRUPT_ACK, VIRTIO_MMIO_INT_VRING);

    // The first completion has not been collected, so the driver's event index has not moved.
    driver.submit(0, &[], &[8]);
    driver.settle();
    assert_eq!(driver.get(VIRTIO_MMIO_INTERRUPT_STATUS), 0);
    assert_eq!(driver.completed(0).len(), 2);
    driver.call(0, &[], &[8]);
    assert_eq!(driver.mmio.interrupt().read().unwrap(), 1);
}

#[test]
fn ring_indices_wrap() {
    let mut driver = Driver::started(Rng::new());
    for _ in 0..1100 {
        for _ in 0..60 {
            driver.submit(0, &[], &[1]);
        }
        driver.round();
        assert_eq!(driver.mmio.interrupt().read().unwrap(), 1);
        assert_eq!(driver.completed(0).len(), 60);
    }
}

#[test]
fn a_busy_device_yields_to_the_others_and_to_the_waker() {
    let (device, _file) = block(&pattern(1 << 20), true);
    let (mut disk, mut rng) = Driver::sharing_a_loop(device, Rng::new());
    disk.start();
    rng.start();
    for _ in 0..6 {
        disk.submit(0, &[&[0; 16]], &[1 << 20, 1]);
    }
    rng.submit(0, &[], &[8]);
    disk.round();
    assert_eq!(disk.completed(0).len(), 2);
    assert_eq!(rng.completed(0).len(), 1);
    disk.settle();
    assert_eq!(disk.completed(0).len(), 4);
}

#[test]
fn idle_devices_sleep() {
    for kind in Kind::ALL {
        let mut driver = Driver::started(kind.device());
        kind.exercise(&mut driver);
        driver.assert_sleeps();
    }
}

#[test]
fn handles_cross_threads() {
    fn shared<T: Clone + Send + Sync>() {}
    fn sent<T: Send>() {}
    shared::<(Mmio, devices::Waker, devices::VsockHandle)>();
    sent::<(devices::EventLoop, devices::Serial, devices::Device)>();
}
