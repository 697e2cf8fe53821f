use crate::driver::*;

const REPORTING: usize = 2;

#[test]
fn the_whole_pages_of_a_report_are_reclaimed() {
    let (balloon, reclaimed) = balloon();
    let mut driver = Driver::started(balloon);
    let report = [
        (HEAP, 2 << 20, WRITE | NEXT, 1),
        (0x40_0001, 0x2000, WRITE | NEXT, 2),
        (0x50_0800, 0x900, WRITE, 0),
    ];
    driver.write_table(descriptor_table(REPORTING), &report);
    driver.offer(REPORTING, 0);
    driver.settle();
    assert_eq!(driver.completed(REPORTING).len(), 1);
    assert_eq!(reclaimed.try_iter().collect::<Vec<_>>(), [(HEAP, 2 << 20), (0x40_1000, 0x1000)]);
}

#[test]
fn a_report_that_leaves_ram_reclaims_nothing() {
    let (balloon, reclaimed) = balloon();
    let mut driver = Driver::started(balloon);
    driver.write_table(descriptor_table(REPORTING), &[(RAM_SIZE - 0x1000, 0x2000, WRITE, 0)]);
    driver.offer(REPORTING, 0);
    driver.settle();
    assert!(driver.mmio.fault().is_some());
    assert!(reclaimed.try_recv().is_err());
}

#[test]
fn inflating_and_deflating_are_only_acknowledged() {
    let (balloon, reclaimed) = balloon();
    let mut driver = Driver::started(balloon);
    assert_eq!(driver.config(0), [0; 4]);
    driver.call(0, &[&256_u32.to_le_bytes()], &[]);
    driver.call(1, &[&256_u32.to_le_bytes()], &[]);
    assert!(reclaimed.try_recv().is_err());
}
