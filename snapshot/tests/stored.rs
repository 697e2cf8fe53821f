//! Snapshots on disk: what they hold, what they share, and what is refused.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use snapshot::{CheckedLayers, Contents, Draft, Error, Image, Inventory, Sink, Snapshot, Space};

const PAGE: usize = 4096;
const PAGES: usize = 80;

fn blank(dir: &Path) -> Contents {
    let path = dir.join("image");
    fs::write(&path, [9; PAGE]).unwrap();
    let image = Image::new(File::open(&path).unwrap(), &path).unwrap();
    Contents::blank((PAGES * PAGE) as u64, vec![Arc::new(image)])
}

/// Offers all of memory, as a VM whose every page is dirty would.
fn seal(dir: &Path, parent: &Contents, memory: &[u8]) -> Snapshot {
    let mut draft = Draft::new(dir, parent.clone()).unwrap();
    draft.data(Space::Memory, 0, memory).unwrap();
    draft.publish(b"state".to_vec(), b"note".to_vec()).unwrap()
}

fn memory_of(snapshot: &Snapshot) -> Vec<u8> {
    let mut bytes = vec![1; PAGES * PAGE];
    snapshot.contents().memory.read_at(0, &mut bytes).unwrap();
    bytes
}

fn rewrite(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    // A snapshot's files are read-only.
    fs::remove_file(path).unwrap();
    fs::write(path, bytes).unwrap();
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 24, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]
    #[test]
    fn a_chain_of_any_length_reads_as_plain_memory_without_its_ancestors(
        steps in prop::collection::vec((0..PAGES, 1..9usize, 0..4u8, prop::bool::weighted(0.03)), 1..45)
    ) {
        // In memory, as the thousands of syncs would otherwise wait for the disk.
        let dir = tempfile::tempdir_in("/dev/shm").unwrap();
        let mut parent = blank(dir.path());
        let mut model = vec![0; PAGES * PAGE];
        for (step, (page, count, byte, flatten)) in steps.into_iter().enumerate() {
            model[page * PAGE..(page + count).min(PAGES) * PAGE].fill(byte);
            let mut snapshot = seal(&dir.path().join(step.to_string()), &parent, &model);
            if flatten {
                snapshot = snapshot.compact(dir.path().join(format!("flat{step}"))).unwrap();
            }
            snapshot.verify().unwrap();
            prop_assert!(memory_of(&Snapshot::open(snapshot.dir()).unwrap()) == model);
            fs::remove_dir_all(snapshot.dir()).unwrap();
            parent = snapshot.contents().clone();
        }
    }

    #[test]
    fn any_damaged_byte_is_noticed(position: prop::sample::Index, flip in 1..=255u8, in_manifest: bool) {
        let dir = tempfile::tempdir().unwrap();
        let snapshot = seal(&dir.path().join("s"), &blank(dir.path()), &[5; PAGE]);
        rewrite(&snapshot.dir().join(if in_manifest { "manifest" } else { "memory-0" }), |bytes| {
            let tail = bytes.len().saturating_sub(200);
            *position.get_mut(&mut bytes[tail..]) ^= flip;
        });
        prop_assert!(Snapshot::open(snapshot.dir()).and_then(|snapshot| snapshot.verify()).is_err());
    }
}

#[test]
fn a_diff_stores_only_what_differs_and_shares_the_rest() {
    let dir = tempfile::tempdir().unwrap();
    let mut memory = vec![1; PAGES * PAGE];
    let first = seal(&dir.path().join("first"), &blank(dir.path()), &memory);
    memory[5 * PAGE] = 2;
    let second = seal(&dir.path().join("second"), first.contents(), &memory);
    let stat = |snapshot: &Snapshot, name| fs::metadata(snapshot.dir().join(name)).unwrap();
    assert_eq!(stat(&first, "memory-0").ino(), stat(&second, "memory-0").ino());
    assert!(stat(&second, "memory-1").len() < 2 * PAGE as u64);
    assert_eq!(stat(&second, "").permissions().mode() & 0o077, 0);
    assert_eq!(stat(&second, "memory-1").mode() & 0o222, 0);
    assert_eq!(second.state(), b"state");
    assert_eq!(second.note(), b"note");
}

#[test]
fn each_kind_of_damage_is_refused_by_name() {
    type Damage = fn(&mut Vec<u8>);
    let cases: [(&str, Damage, &str); 7] = [
        ("manifest", |bytes| bytes.truncate(40), "manifest is truncated"),
        ("manifest", |bytes| bytes[20] ^= 1, "manifest is corrupt"),
        ("manifest", |bytes| bytes[8] = 2, "newer format 2"),
        ("manifest", |bytes| bytes.fill(b'x'), "not in sandboxd's format"),
        ("memory-0", |bytes| bytes.truncate(PAGE), "memory-0 is truncated"),
        ("memory-0", |bytes| bytes[7] ^= 1, "memory-0 is corrupt: its data"),
        ("disk0-image", |bytes| bytes[7] ^= 1, "the image has changed"),
    ];
    for (name, damage, expected) in cases {
        let dir = tempfile::tempdir().unwrap();
        let snapshot = seal(&dir.path().join("s"), &blank(dir.path()), &[5; PAGE]);
        rewrite(&snapshot.dir().join(name), damage);
        let error = Snapshot::open(snapshot.dir()).and_then(|snapshot| snapshot.verify()).unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
}

#[test]
fn blocks_out_of_place_are_refused_and_an_abandoned_draft_leaves_nothing() {
    let dir = tempfile::tempdir().unwrap();
    let mut draft = Draft::new(dir.path().join("s"), blank(dir.path())).unwrap();
    draft.data(Space::Memory, 8192, &[1; PAGE]).unwrap();
    for (space, offset, length) in [
        (Space::Memory, 0, PAGE),
        (Space::Memory, 20_000, PAGE),
        (Space::Memory, 16_384, 7),
        (Space::Memory, u64::MAX - 4095, PAGE),
        (Space::Disk(0), 4096, PAGE),
        (Space::Disk(1), 0, PAGE),
    ] {
        assert!(draft.data(space, offset, &vec![1; length]).is_err(), "{space:?} {offset}");
    }
    assert!(matches!(Draft::new(dir.path().join("s"), blank(dir.path())), Err(Error::Exists(_))));
    drop(draft);
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
    assert!(matches!(Draft::new(dir.path(), blank(dir.path())), Err(Error::Exists(_))));
}

#[test]
fn an_image_that_is_gone_is_copied_from_its_descriptor() {
    let dir = tempfile::tempdir().unwrap();
    let parent = blank(dir.path());
    fs::remove_file(dir.path().join("image")).unwrap();
    let snapshot = seal(&dir.path().join("s"), &parent, &[]);
    assert_eq!(fs::read(snapshot.dir().join("disk0-image")).unwrap(), [9; PAGE]);
}

#[test]
fn what_a_transient_snapshot_held_gets_a_checksum_when_it_is_stored() {
    let dir = tempfile::tempdir().unwrap();
    let mut memory = vec![0; PAGES * PAGE];
    memory[..PAGE].fill(1);
    let first = seal(&dir.path().join("first"), &blank(dir.path()), &memory);
    let first = first.with_resident(std::slice::from_ref(&(0..4 * PAGE as u64))).unwrap();
    assert!(memory_of(&first) == memory);
    assert_eq!(first.files().len(), 4);
    let mut draft = Draft::new(dir.path().join("fork"), first.contents().clone()).unwrap().transient();
    draft.assume_changed();
    memory[..2 * PAGE].fill(0);
    memory[PAGE] = 2;
    draft.data(Space::Memory, 0, &memory).unwrap();
    let fork = draft.publish(Vec::new(), Vec::new()).unwrap();
    assert!(memory_of(&fork) == memory);
    assert!(!dir.path().join("fork").exists());
    memory[2 * PAGE] = 3;
    let stored = seal(&dir.path().join("stored"), fork.contents(), &memory);
    stored.verify().unwrap();
    assert!(memory_of(&stored) == memory);
}

#[test]
fn a_resident_copy_cannot_be_written_and_is_not_stored() {
    let dir = tempfile::tempdir().unwrap();
    let first = seal(&dir.path().join("first"), &blank(dir.path()), &[5; PAGE]);
    let resident = first.with_resident(std::slice::from_ref(&(0..PAGE as u64))).unwrap();
    let copy = std::os::fd::AsRawFd::as_raw_fd(resident.contents().memory.layers()[1].file());
    assert!(fs::write(format!("/proc/self/fd/{copy}"), "x").is_err());
    let second = seal(&dir.path().join("second"), resident.contents(), &[5; PAGE]);
    assert_eq!(second.contents().memory.layers().len(), 1);
    assert!(memory_of(&second) == memory_of(&first));
}

#[test]
fn layers_that_later_layers_cover_are_merged_away_and_the_layers_under_them_stay_shared() {
    const MIB: usize = 1 << 20;
    let dir = tempfile::tempdir_in("/dev/shm").unwrap();
    let mut memory = vec![0; 32 * MIB];
    memory[..MIB].fill(9);
    let first = seal(&dir.path().join("first"), &Contents::blank(32 << 20, Vec::new()), &memory);
    let stored_mib = |snapshot: &Snapshot| {
        let layers = snapshot.contents().memory.layers().iter();
        layers.map(|layer| layer.file().metadata().unwrap().len()).sum::<u64>() >> 20
    };
    let mut last = first.clone();
    for round in 1..=6 {
        memory[16 * MIB..28 * MIB].fill(round);
        last = seal(&dir.path().join(round.to_string()), last.contents(), &memory);
        assert!(stored_mib(&last) <= 25, "{}", stored_mib(&last));
    }
    memory[16 * MIB..].fill(0);
    last = seal(&dir.path().join("freed"), last.contents(), &memory);
    assert_eq!(stored_mib(&last), 1);
    let bottom = |snapshot: &Snapshot| fs::metadata(snapshot.dir().join("memory-0")).unwrap().ino();
    assert_eq!(bottom(&last), bottom(&first));
    let mut found = vec![1; memory.len()];
    last.contents().memory.read_at(0, &mut found).unwrap();
    assert!(found == memory);
}

#[test]
fn many_small_steps_copy_a_large_layer_at_most_once_wherever_it_lies() {
    const LARGE: usize = 300 * PAGE;
    for large_step in [1, 14] {
        let dir = tempfile::tempdir_in("/dev/shm").unwrap();
        let mut memory = vec![0; LARGE + 80 * PAGE];
        let mut parent = Contents::blank(memory.len() as u64, Vec::new());
        let mut files = BTreeMap::new();
        for step in 0..80 {
            memory[LARGE + step * PAGE] = 1;
            if step == large_step {
                memory[..LARGE].fill(2);
            }
            parent = seal(&dir.path().join(step.to_string()), &parent, &memory).contents().clone();
            let stored = parent.memory.layers().iter().map(|layer| layer.file().metadata().unwrap());
            files.extend(stored.map(|file| (file.ino(), file.len())));
        }
        let written: u64 = files.values().sum();
        assert!(written < 3 * LARGE as u64, "{written} bytes, with the large layer at {large_step}");
        let mut found = vec![9; memory.len()];
        parent.memory.read_at(0, &mut found).unwrap();
        assert!(found == memory);
    }
}

#[test]
fn a_layer_is_checked_unless_it_is_known_to_be_intact_and_has_not_changed_since() {
    let dir = tempfile::tempdir().unwrap();
    let parent = blank(dir.path());
    let snapshot = seal(&dir.path().join("s"), &parent, &[5; PAGE]);
    let checked = CheckedLayers::default();
    checked.trust_new(snapshot.contents(), &parent);

    let path = snapshot.dir().join("memory-0");
    fs::set_permissions(&path, fs::Permissions::from_mode(0o644)).unwrap();
    let layer = File::options().write(true).open(&path).unwrap();
    let written = layer.metadata().unwrap().modified().unwrap();
    layer.write_all_at(&[6], 0).unwrap();
    layer.set_modified(written).unwrap();
    checked.check(snapshot.contents()).expect("the data is not read again");
    assert!(CheckedLayers::default().check(snapshot.contents()).is_err());

    layer.set_modified(written + std::time::Duration::from_secs(1)).unwrap();
    let child = seal(&dir.path().join("child"), snapshot.contents(), &[]);
    checked.trust_new(child.contents(), snapshot.contents());
    let error = checked.check(child.contents()).unwrap_err();
    assert!(error.to_string().contains("memory-0 is corrupt"), "{error}");
}

#[test]
fn an_inventory_finds_nameless_layers_among_other_files_and_takes_no_copy_for_them() {
    let dir = tempfile::tempdir().unwrap();
    let first = seal(&dir.path().join("first"), &blank(dir.path()), &[5; PAGE]);
    let twin = seal(&dir.path().join("twin"), &blank(dir.path()), &[5; PAGE]);
    let resident = first.with_resident(std::slice::from_ref(&(0..PAGE as u64))).unwrap();
    fs::remove_dir_all(first.dir()).unwrap();
    let inventory = Inventory::of(resident.contents()).unwrap();
    let files_of = |snapshot: &Snapshot| {
        Vec::from_iter(snapshot.files().into_iter().rev().map(|file| file.try_clone().unwrap()))
    };
    assert!(inventory.open(&files_of(&twin)).is_err());
    let second = seal(&dir.path().join("second"), &inventory.open(&files_of(&resident)).unwrap(), &[]);
    assert_eq!(second.contents().memory.layers().len(), 1);
    assert!(memory_of(&second) == memory_of(&first));
}

#[test]
fn scattered_zeros_do_not_cut_dense_memory_into_extents() {
    let dir = tempfile::tempdir().unwrap();
    let pages = |data_in_four: usize| -> Vec<u8> {
        (0..256).flat_map(|page| [u8::from(page % 4 < data_in_four); 4096]).collect()
    };
    let mut draft = Draft::new(dir.path().join("s"), Contents::blank(2 << 20, Vec::new())).unwrap();
    draft.data(Space::Memory, 0, &pages(3)).unwrap();
    draft.data(Space::Memory, 1 << 20, &pages(1)).unwrap();
    let snapshot = draft.publish(Vec::new(), Vec::new()).unwrap();

    let memory = &snapshot.contents().memory;
    assert_eq!(memory.pieces(0..1 << 20).count(), 1);
    assert_eq!(memory.pieces(1 << 20..2 << 20).count(), 64, "sparse memory stays sparse");
    let mut found = vec![0; 2 << 20];
    memory.read_at(0, &mut found).unwrap();
    assert!(found == [pages(3), pages(1)].concat());
}

#[test]
fn a_merge_for_space_does_not_copy_the_new_layer() {
    let dir = tempfile::tempdir().unwrap();
    let mut contents = Contents::blank(16 << 20, Vec::new());
    for (name, byte, length) in [("first", 1, 13 << 20), ("second", 2, 12 << 20)] {
        let mut draft = Draft::new(dir.path().join(name), contents).unwrap();
        draft.data(Space::Memory, 0, &vec![byte; length]).unwrap();
        contents = draft.publish(Vec::new(), Vec::new()).unwrap().contents().clone();
    }
    let second = Snapshot::open(dir.path().join("second")).unwrap();
    second.verify().unwrap();
    let layer_mib = |name| std::fs::metadata(second.dir().join(name)).unwrap().len() >> 20;
    assert_eq!([layer_mib("memory-0"), layer_mib("memory-1")], [1, 12]);
    let mut at_the_seam = [0; 2];
    second.contents().memory.read_at((12 << 20) - 1, &mut at_the_seam).unwrap();
    assert_eq!(at_the_seam, [2, 1]);
}

#[test]
fn a_fork_keeps_what_lies_under_a_resident_copy() {
    let dir = tempfile::tempdir().unwrap();
    let all = 0..12 << 20;
    let mut draft = Draft::new(dir.path().join("template"), Contents::blank(all.end, Vec::new())).unwrap();
    draft.data(Space::Memory, 0, &vec![7; 12 << 20]).unwrap();
    let resident = draft.publish(Vec::new(), Vec::new()).unwrap().with_resident(&[all]).unwrap();

    let fork = Draft::new(dir.path().join("fork"), resident.contents().clone()).unwrap().transient();
    let fork = fork.publish(Vec::new(), Vec::new()).unwrap();
    let stored = Draft::new(dir.path().join("stored"), fork.contents().clone()).unwrap();
    let mut first = [0];
    stored.publish(Vec::new(), Vec::new()).unwrap().contents().memory.read_at(0, &mut first).unwrap();
    assert_eq!(first, [7]);
}
