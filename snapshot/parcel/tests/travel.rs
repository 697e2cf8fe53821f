//! Folders arrive whole, or not at all.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::Cursor;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use parcel::{Bundle, Label, Shelf, open_folder, write_bundle};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn bundle_of(dir: &Path) -> Vec<u8> {
    let mut bundle = Vec::new();
    write_bundle(&mut bundle, 7, open_folder(dir).unwrap()).unwrap();
    bundle
}

fn unpack(bundle: &[u8], dir: &Path) -> std::io::Result<()> {
    Bundle::<_, u8>::open(bundle)?.unpack(dir)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_file_arrives_as_it_was_wherever_its_holes_are_and_damage_never_passes(
        writes in prop::collection::vec((0..400_000_u64, 0..3_u8, 1..90_000_usize), 0..5),
        length in 0..500_000_u64,
        place in any::<prop::sample::Index>(),
    ) {
        let root = tempfile::tempdir().unwrap();
        let [sparse, dense, arrived, broken] = ["sparse", "dense", "arrived", "broken"].map(|it| root.path().join(it));
        [&sparse, &dense].into_iter().try_for_each(fs::create_dir).unwrap();
        let file = File::create(sparse.join("file")).unwrap();
        writes.iter().try_for_each(|&(at, byte, count)| file.write_all_at(&vec![byte; count], at)).unwrap();
        file.set_len(length).unwrap();
        let content = fs::read(sparse.join("file")).unwrap();
        fs::write(dense.join("file"), &content).unwrap();

        let mut bundle = bundle_of(&sparse);
        prop_assert!(bundle == bundle_of(&dense));
        unpack(&bundle, &arrived).unwrap();
        prop_assert!(fs::read(arrived.join("file")).unwrap() == content);

        let place = place.index(bundle.len());
        prop_assert!(unpack(&bundle[..place], &broken).is_err() && !broken.exists());
        bundle[place] ^= 4;
        let is_intact = || fs::read_dir(&broken).unwrap().all(|it| fs::read(it.unwrap().path()).unwrap() == content);
        prop_assert!(unpack(&bundle, &broken).is_err() || is_intact());
    }
}

#[test]
fn a_bundle_cannot_name_a_path_and_a_newer_one_is_refused() {
    let dir = tempfile::tempdir().unwrap();
    let refusal = |text: &str| unpack(text.as_bytes(), &dir.path().join("x")).unwrap_err().to_string();
    for name in ["../out", "/abs", "", "."] {
        let head =
            format!("sandboxd bundle 1\n{{\"note\":7,\"files\":[{{\"name\":{name:?},\"hash\":\"a\"}}]}}\n");
        assert!(refusal(&head).contains("cannot name a file"), "{name}");
    }
    assert!(refusal("sandboxd bundle 2\n").contains("upgrade"));
    assert!(refusal("PK").contains("not a file that sandboxd has exported"));
}

#[test]
fn a_shelf_fetches_only_what_it_lacks_and_keeps_only_what_is_used() {
    let root = tempfile::tempdir().unwrap();
    let path = |name: &str| root.path().join(name);
    fs::create_dir(path("sent")).unwrap();
    ["memory-0", "disk0-image"]
        .into_iter()
        .try_for_each(|name| fs::write(path("sent").join(name), name))
        .unwrap();
    let parcels = Shelf::open(path("senders")).unwrap().label(open_folder(&path("sent")).unwrap()).unwrap();
    let (labels, fetches) = (Vec::from_iter(parcels.iter().map(|it| it.label.clone())), Cell::new(0));
    let fetch = |label: &Label| {
        fetches.set(fetches.get() + 1);
        let mut packed = Vec::new();
        parcels.iter().find(|it| it.label == *label).unwrap().pack(&mut packed).map(|()| Cursor::new(packed))
    };
    let assemble = |name| Shelf::open(path("shelf")).unwrap().assemble(&labels, &path(name), fetch).unwrap();

    assemble("first");
    assemble("second");
    let inodes = ["first", "second"].map(|name| path(name).join("memory-0").metadata().unwrap().ino());
    assert_eq!((fetches.get(), inodes[0]), (2, inodes[1]));
    ["first", "second"].into_iter().try_for_each(|name| fs::remove_dir_all(path(name))).unwrap();
    assemble("third");
    assert_eq!(fetches.get(), 3, "the image alone was kept");

    let swapped = |_: &Label| fetch(&labels[0]);
    let error = Shelf::open(path("new")).unwrap().assemble(&labels, &path("fourth"), swapped).unwrap_err();
    assert!(
        error.to_string().contains("checksum of memory-0 is wrong") && !path("fourth").exists(),
        "{error}"
    );
}

#[test]
fn a_bundle_of_format_1_opens_whole() {
    let (dir, path) = (
        tempfile::tempdir().unwrap(),
        concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/bundle-v1"),
    );
    let expected = [&vec![0; 200_000][..], b"after a hole"].concat();
    unpack(&fs::read(path).unwrap(), &dir.path().join("out")).unwrap();
    assert!(fs::read(dir.path().join("out/disk")).unwrap() == expected);
}
