use devices::{DeviceState, StateError};
use proptest::prelude::*;

use crate::driver::*;
use crate::malformed::{any_kind, seeded};

/// A driver whose device has served one request.
fn used(kind: Kind) -> Driver {
    let mut driver = Driver::started(kind.device());
    kind.exercise(&mut driver);
    driver
}

#[test]
fn every_device_carries_on_after_a_restore_and_so_does_the_original() {
    for kind in Kind::ALL {
        let mut original = used(kind);
        let state = original.mmio.save();
        let stored: DeviceState = postcard::from_bytes(&postcard::to_stdvec(&state).unwrap()).unwrap();
        let mut clone = original.cloned_onto(kind.device());
        clone.mmio.restore(&stored).unwrap();
        assert_eq!(clone.mmio.save(), state);
        assert_eq!(clone.mmio.interrupt().read().unwrap(), 1, "{kind:?} repeats its pending interrupt");
        kind.exercise(&mut clone);
        kind.exercise(&mut original);
    }
}

#[test]
fn a_request_whose_notification_was_lost_in_the_save_is_served() {
    let mut original = used(Kind::Rng);
    original.submit(0, &[], &[8]);
    let mut clone = original.cloned_onto(Kind::Rng.device());
    clone.mmio.restore(&original.mmio.save()).unwrap();
    clone.settle();
    assert_eq!(clone.completed(0).len(), 1);
}

#[test]
fn a_stopped_device_stays_stopped() {
    let mut original = used(Kind::Rng);
    original.offer(0, QUEUE_LEN);
    original.settle();
    let clone = original.cloned_onto(Kind::Rng.device());
    clone.mmio.restore(&original.mmio.save()).unwrap();
    assert_eq!(clone.mmio.fault().unwrap(), original.mmio.fault().unwrap());
}

#[test]
fn state_is_refused_by_a_device_that_cannot_honour_it() {
    let state = used(Kind::Block).mmio.save();
    let restore = |driver: Driver| driver.mmio.restore(&state).unwrap_err();
    assert!(matches!(restore(Driver::new(Kind::Rng.device())), StateError::WrongDevice { .. }));
    let (read_only_disk, _file) = block(&[], true);
    assert!(matches!(restore(Driver::new(read_only_disk)), StateError::MissingFeatures(_)));
    assert_eq!(restore(used(Kind::Block)), StateError::InUse);
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn corrupt_state_is_refused_or_harmless(
        kind in any_kind(),
        damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..3),
    ) {
        let mut bytes = postcard::to_stdvec(&used(kind).mmio.save()).unwrap();
        for (index, byte) in damage {
            *index.get_mut(&mut bytes) = byte;
        }
        let mut driver = Driver::new(kind.device());
        let fresh = driver.mmio.save();
        if postcard::from_bytes(&bytes).is_ok_and(|state| driver.mmio.restore(&state).is_err()) {
            prop_assert_eq!(driver.mmio.save(), fresh);
        }
        driver.settle();
        driver.start();
        kind.exercise(&mut driver);
    }
}
