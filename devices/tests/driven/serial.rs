use devices::Serial;

use crate::driver::pattern;

const DATA: u8 = 0;
const INTERRUPT_ENABLE: u8 = 1;
const SCRATCH: u8 = 7;

#[test]
fn the_tail_is_the_last_64_kib() {
    let mut serial = Serial::new().unwrap();
    assert!(!serial.tail_ends_with(b"x"));
    let output = pattern(70_000);
    for &byte in &output {
        serial.write(DATA, byte);
    }
    assert_eq!(serial.tail(), output[70_000 - 65_536..]);
    assert!(serial.tail_ends_with(&output[69_990..]));
    assert!(!serial.tail_ends_with(&output[..10]));
}

#[test]
fn a_restored_port_has_its_registers_and_its_pending_interrupt() {
    let mut serial = Serial::new().unwrap();
    serial.write(SCRATCH, 42);
    serial.write(INTERRUPT_ENABLE, 2);
    let state = postcard::from_bytes(&postcard::to_stdvec(&serial.save()).unwrap()).unwrap();
    let mut restored = Serial::new().unwrap();
    restored.restore(&state).unwrap();
    assert_eq!(restored.read(SCRATCH), 42);
    assert_eq!(restored.interrupt().read().unwrap(), 1);
}
