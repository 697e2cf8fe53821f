//! The MultiProcessor Specification 1.4 table, from which Linux learns of its CPUs and its I/O APIC.
//! It stands in for ACPI, whose interpreter would lengthen every boot.

const LOCAL_APIC: u32 = 0xfee0_0000;
const IO_APIC: u32 = 0xfec0_0000;
const REVISION: u8 = 4;
const POINTER_SIZE: u32 = 16;
const HEADER_SIZE: u16 = 44;
const ISA_IRQS: u8 = 16;

// The first byte of an entry is its type. A processor entry has 20 bytes, and the others have 8.
const PROCESSOR: u8 = 0;
const BUS: u8 = 1;
const IO_APIC_ENTRY: u8 = 2;
const IO_INTERRUPT: u8 = 3;
const LOCAL_INTERRUPT: u8 = 4;

const ENABLED: u8 = 1;
const BOOT_PROCESSOR: u8 = 2;

/// The floating pointer and the table behind it, to be placed at `address`.
pub(super) fn build(address: u32, cpus: u8) -> Vec<u8> {
    let io_apic_id = 0;
    let mut entries: Vec<u8> = Vec::new();
    for id in 0..cpus {
        let flags = if id == 0 { ENABLED | BOOT_PROCESSOR } else { ENABLED };
        entries.extend([PROCESSOR, id, 0x14, flags]);
        // The signature and features, which Linux takes from CPUID.
        entries.extend([0; 16]);
    }
    entries.extend([BUS, 0]);
    entries.extend(b"ISA   ");
    entries.extend([IO_APIC_ENTRY, io_apic_id, 0x11, ENABLED]);
    entries.extend(IO_APIC.to_le_bytes());
    for irq in 0..ISA_IRQS {
        entries.extend([IO_INTERRUPT, 0, 0, 0, 0, irq, io_apic_id, irq]);
    }
    // Every local APIC has the 8259 on its first pin and NMI on its second.
    entries.extend([LOCAL_INTERRUPT, 3, 0, 0, 0, 0, 0xff, 0]);
    entries.extend([LOCAL_INTERRUPT, 1, 0, 0, 0, 0, 0xff, 1]);
    let short_entries = 4 + u16::from(ISA_IRQS);

    let mut table = b"PCMP".to_vec();
    table.extend((HEADER_SIZE + 20 * u16::from(cpus) + 8 * short_entries).to_le_bytes());
    table.extend([REVISION, 0]);
    table.extend(b"SANDBOXDmicroVM     ");
    table.extend([0; 6]);
    table.extend((u16::from(cpus) + short_entries).to_le_bytes());
    table.extend(LOCAL_APIC.to_le_bytes());
    table.extend([0; 4]);
    table.extend(entries);
    table[7] = checksum(&table);

    let mut pointer = b"_MP_".to_vec();
    pointer.extend((address + POINTER_SIZE).to_le_bytes());
    pointer.extend([1, REVISION, 0, 0, 0, 0, 0, 0]);
    pointer[10] = checksum(&pointer);
    [pointer, table].concat()
}

/// The byte that makes the sum zero.
fn checksum(bytes: &[u8]) -> u8 {
    bytes.iter().fold(0, |sum, &byte| sum.wrapping_sub(byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_is_consistent_and_fits_its_kibibyte_for_every_cpu_count() {
        for cpus in 1..=32 {
            let bytes = build(0x9_fc00, cpus);
            let (pointer, table) = bytes.split_at(16);
            assert_eq!(checksum(pointer), 0);
            assert_eq!(checksum(table), 0);
            assert_eq!(usize::from(u16::from_le_bytes([table[4], table[5]])), table.len());
            assert!(bytes.len() <= 1024);
        }
    }
}
