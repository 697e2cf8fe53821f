//! Whatever a driver does to one device, another on the same loop works, and a reset revives the first.

use devices::{MMIO_SIZE, Net, NetBackend, Rng, Vsock};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rustix::net::{SendFlags, SocketType, send};

use crate::driver::*;

pub fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

pub fn any_kind() -> impl Strategy<Value = Kind> {
    prop::sample::select(&Kind::ALL[..])
}

#[derive(Clone, Debug)]
enum Defect {
    Loop { len: u16, indirect: bool },
    OutsideRam(u64),
    HugeLength(u32),
    HeadOutsideTable(u16),
    NextOutsideTable(u16),
    IndexJump(u16),
    RaggedTable(u32),
    TableOutsideRam(u64),
    NestedTable,
    WrongDirection,
}

fn any_defect() -> impl Strategy<Value = Defect> {
    let outside = || prop_oneof![RAM_SIZE - 15..RAM_SIZE + 64, RAM_SIZE.., u64::MAX - 64..];
    prop_oneof![
        (1..QUEUE_LEN, any::<bool>()).prop_map(|(len, indirect)| Defect::Loop { len, indirect }),
        outside().prop_map(Defect::OutsideRam),
        prop_oneof![8_u32 << 20.., Just(u32::MAX)].prop_map(Defect::HugeLength),
        (QUEUE_LEN..).prop_map(Defect::HeadOutsideTable),
        (QUEUE_LEN..).prop_map(Defect::NextOutsideTable),
        (QUEUE_LEN + 1..).prop_map(Defect::IndexJump),
        prop_oneof![0..16_u32, 17..32_u32, 1_u32 << 20..].prop_map(Defect::RaggedTable),
        outside().prop_map(Defect::TableOutsideRam),
        Just(Defect::NestedTable),
        Just(Defect::WrongDirection),
    ]
}

impl Defect {
    fn inject(&self, driver: &mut Driver, kind: Kind) {
        let queue = kind.request_queue();
        let direction = if matches!(kind, Kind::Rng | Kind::Balloon) { WRITE } else { 0 };
        let table = HEAP + 0x1000;
        let chain = match *self {
            Self::Loop { len, indirect } => {
                let ring: Vec<_> = (1..=len).map(|next| (HEAP, 64, direction | NEXT, next % len)).collect();
                driver.write_table(table, &ring);
                if indirect { vec![(table, 0xffff * 16, INDIRECT, 0)] } else { ring }
            }
            Self::OutsideRam(address) => vec![(address, 64, direction, 0)],
            Self::HugeLength(len) => vec![(HEAP, 64, direction | NEXT, 1), (HEAP, len, direction, 0)],
            Self::HeadOutsideTable(head) => return driver.offer(queue, head),
            Self::NextOutsideTable(next) => vec![(HEAP, 64, direction | NEXT, next)],
            Self::IndexJump(index) => return driver.poke(available_ring(queue) + 2, &index.to_le_bytes()),
            Self::RaggedTable(len) => {
                driver.write_table(table, &[(HEAP, 64, direction, 0)]);
                vec![(table, len, INDIRECT, 0)]
            }
            Self::TableOutsideRam(address) => {
                vec![(HEAP, 64, direction | NEXT, 1), (address, 16, INDIRECT, 0)]
            }
            Self::NestedTable => {
                driver.write_table(table, &[(table, 16, INDIRECT, 0)]);
                vec![(table, 16, INDIRECT, 0)]
            }
            Self::WrongDirection => vec![(HEAP, 64, direction ^ WRITE, 0)],
        };
        driver.write_table(descriptor_table(queue), &chain);
        driver.offer(queue, 0);
    }
}

fn with_bystander(device: impl Into<devices::Device>) -> (Driver, Driver) {
    let (mut victim, mut bystander) = Driver::sharing_a_loop(device, Rng::new());
    victim.start();
    bystander.start();
    (victim, bystander)
}

fn assert_contained(kind: Kind, mut victim: Driver, mut bystander: Driver) {
    bystander.submit(0, &[], &[8]);
    victim.settle();
    assert_eq!(bystander.completed(0).len(), 1);
    assert_eq!(bystander.mmio.fault(), None);
    victim.start();
    kind.exercise(&mut victim);
}

fn any_descriptor() -> impl Strategy<Value = Descriptor> {
    let address = prop_oneof![8 => HEAP..HEAP + 256, 1 => 0..RAM_SIZE + 64, 1 => any::<u64>()];
    let len = prop_oneof![8 => 0..128_u32, 2 => 0..1_u32 << 20, 1 => any::<u32>()];
    (address, len, prop_oneof![4 => 0..4_u16, 1 => any::<u16>()], 0..10_u16)
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn a_malformed_queue_stops_its_device_and_nothing_else(kind in any_kind(), defect in any_defect()) {
        let (mut victim, bystander) = with_bystander(kind.device());
        defect.inject(&mut victim, kind);
        victim.notify();
        victim.settle();
        prop_assert!(victim.mmio.fault().is_some());
        prop_assert_ne!(victim.get(VIRTIO_MMIO_STATUS) & NEEDS_RESET, 0);
        prop_assert_eq!(victim.get(VIRTIO_MMIO_INTERRUPT_STATUS), VIRTIO_MMIO_INT_CONFIG);
        prop_assert!(victim.mmio.interrupt().read().is_ok());

        victim.submit(kind.request_queue(), &[], &[64]);
        victim.notify();
        victim.settle();
        prop_assert!(victim.completed(kind.request_queue()).is_empty());
        assert_contained(kind, victim, bystander);
    }

    #[test]
    fn random_descriptors_in_any_queue_are_contained(
        kind in any_kind(),
        table in prop::collection::vec(any_descriptor(), 10),
        content in prop::collection::vec(prop_oneof![4 => Just(0), 1 => 0..12_u8, 1 => any::<u8>()], 384),
        offers in prop::collection::vec((0..3_usize, 0..10_u16), 1..6),
    ) {
        // The host has something to deliver, so that receive queues are walked too.
        let (ours, peer) = socket_pair(SocketType::SEQPACKET);
        send(&peer, &[1; 200], SendFlags::empty()).unwrap();
        let (vsock, handle) = Vsock::new().unwrap();
        let (stream, _) = socket_pair(SocketType::STREAM);
        handle.attach(1, stream.into()).unwrap();
        let (mut victim, bystander) = with_bystander(match kind {
            Kind::Net => Net::new(NetBackend::frames(ours).unwrap(), MAC, None).into(),
            Kind::Vsock => vsock.into(),
            _ => kind.device(),
        });
        victim.poke(HEAP, &content);
        for (queue, head) in offers {
            victim.write_table(descriptor_table(queue), &table);
            victim.offer(queue, head);
        }
        victim.settle();
        assert_contained(kind, victim, bystander);
    }

    #[test]
    fn random_register_accesses_are_contained(
        kind in any_kind(),
        running in any::<bool>(),
        accesses in prop::collection::vec(
            (
                prop_oneof![
                    8 => (0..0x2c_u64).prop_map(|n| n * 4),
                    2 => Just(0x70),
                    1 => 0..MMIO_SIZE,
                    1 => any::<u64>(),
                ],
                prop_oneof![0..16_u64, 0..RAM_SIZE, any::<u64>()],
                prop_oneof![6 => Just(4), 1 => 0..=8_usize],
            ),
            1..40,
        ),
    ) {
        let (mut victim, bystander) = with_bystander(kind.device());
        if !running {
            victim.prepare(victim.offered());
        }
        for (offset, value, len) in accesses {
            victim.mmio.write(offset, &value.to_le_bytes()[..len]);
            victim.mmio.read(offset, &mut [0; 8][..len]);
            victim.round();
        }
        victim.set(VIRTIO_MMIO_STATUS, 15);
        assert_contained(kind, victim, bystander);
    }
}

#[test]
fn a_badly_placed_queue_stops_its_device_at_the_start() {
    let ram_end = u32::try_from(RAM_SIZE).unwrap();
    for (register, value) in [
        (VIRTIO_MMIO_QUEUE_NUM, 0),
        (VIRTIO_MMIO_QUEUE_NUM, 48),
        (VIRTIO_MMIO_QUEUE_NUM, 512),
        (VIRTIO_MMIO_QUEUE_DESC_LOW, 0x10008),
        (VIRTIO_MMIO_QUEUE_AVAIL_HIGH, u32::MAX),
        (VIRTIO_MMIO_QUEUE_USED_LOW, ram_end - 8),
    ] {
        let mut driver = Driver::new(Rng::new());
        driver.prepare(driver.offered());
        driver.set(VIRTIO_MMIO_QUEUE_SEL, 0);
        driver.set(register, value);
        driver.set(VIRTIO_MMIO_STATUS, 15);
        assert_eq!(driver.get(VIRTIO_MMIO_STATUS), 15 | NEEDS_RESET);
    }
}
