//! Folders arrive whole, or not at all.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::Cursor;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use parcel::{Bundle, FileDigest, LayerCache, open_folder, write_bundle};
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
        position in any::<prop::sample::Index>(),
    ) {
        let root = tempfile::tempdir().unwrap();
        let sparse = root.path().join("sparse");
        let dense = root.path().join("dense");
        let arrived = root.path().join("arrived");
        let broken = root.path().join("broken");
        fs::create_dir(&sparse).unwrap();
        fs::create_dir(&dense).unwrap();
        let file = File::create(sparse.join("file")).unwrap();
        for (offset, byte, count) in writes {
            file.write_all_at(&vec![byte; count], offset).unwrap();
        }
        file.set_len(length).unwrap();
        let content = fs::read(sparse.join("file")).unwrap();
        fs::write(dense.join("file"), &content).unwrap();

        let mut bundle = bundle_of(&sparse);
        prop_assert!(bundle == bundle_of(&dense));
        unpack(&bundle, &arrived).unwrap();
        prop_assert!(fs::read(arrived.join("file")).unwrap() == content);

        let position = position.index(bundle.len());
        prop_assert!(unpack(&bundle[..position], &broken).is_err() && !broken.exists());
        bundle[position] ^= 4;
        let is_intact = || fs::read_dir(&broken).unwrap().all(|entry| fs::read(entry.unwrap().path()).unwrap() == content);
        prop_assert!(unpack(&bundle, &broken).is_err() || is_intact());
    }
}

#[test]
fn a_bundle_cannot_name_a_path_and_a_newer_one_is_refused() {
    let dir = tempfile::tempdir().unwrap();
    let error_of = |text: &str| unpack(text.as_bytes(), &dir.path().join("x")).unwrap_err().to_string();
    for name in ["../out", "/abs", "", "."] {
        let header =
            format!("sandboxd bundle 1\n{{\"note\":7,\"files\":[{{\"name\":{name:?},\"hash\":\"a\"}}]}}\n");
        assert!(error_of(&header).contains("cannot name a file"), "{name}");
    }
    assert!(error_of("sandboxd bundle 2\n").contains("upgrade"));
    assert!(error_of("PK").contains("not a file that sandboxd has exported"));
}

#[test]
fn a_layer_cache_fetches_only_what_it_lacks_and_keeps_only_what_is_used() {
    let root = tempfile::tempdir().unwrap();
    let path = |name: &str| root.path().join(name);
    fs::create_dir(path("sent")).unwrap();
    for name in ["memory-0", "disk0-image"] {
        fs::write(path("sent").join(name), name).unwrap();
    }
    let sender = LayerCache::open(path("sender")).unwrap();
    let files = sender.hash_files(open_folder(&path("sent")).unwrap()).unwrap();
    let digests: Vec<_> = files.iter().map(|file| file.digest().clone()).collect();
    let fetches = Cell::new(0);
    let fetch = |digest: &FileDigest| {
        fetches.set(fetches.get() + 1);
        let file = files.iter().find(|file| file.digest() == digest).unwrap();
        let mut packed = Vec::new();
        file.pack(&mut packed)?;
        Ok(Cursor::new(packed))
    };
    let assemble = |name| {
        let receiver = LayerCache::open(path("receiver")).unwrap();
        receiver.assemble(&digests, &path(name), fetch).unwrap();
    };
    let memory_inode = |name| path(name).join("memory-0").metadata().unwrap().ino();

    assemble("first");
    assemble("second");
    assert_eq!(fetches.get(), 2);
    assert_eq!(memory_inode("first"), memory_inode("second"));

    fs::remove_dir_all(path("first")).unwrap();
    fs::remove_dir_all(path("second")).unwrap();
    assemble("third");
    assert_eq!(fetches.get(), 3, "the image alone was kept");

    let fetch_wrong_file = |_: &FileDigest| fetch(&digests[0]);
    let empty = LayerCache::open(path("empty")).unwrap();
    let error = empty.assemble(&digests, &path("fourth"), fetch_wrong_file).unwrap_err();
    assert!(error.to_string().contains("checksum of memory-0 is wrong"), "{error}");
    assert!(!path("fourth").exists());
}

#[test]
fn a_bundle_of_format_1_opens_whole() {
    let dir = tempfile::tempdir().unwrap();
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/bundle-v1");
    let expected = [&vec![0; 200_000][..], b"after a hole"].concat();
    unpack(&fs::read(fixture).unwrap(), &dir.path().join("out")).unwrap();
    assert!(fs::read(dir.path().join("out/disk")).unwrap() == expected);
}
