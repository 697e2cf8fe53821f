//! Snapshots' manifests and layers, and exported bundles. Checksums are made right, so that parsers are reached.

use std::fs;
use std::path::Path;

use arbitrary::{Arbitrary, Unstructured};
use parcel::Bundle;
use snapshot::Snapshot;

/// Bytes as they come, or a record that has the right shape.
#[derive(Arbitrary)]
enum Record<'a, T> {
    Shaped(T),
    Sealed(&'a [u8]),
    Raw(&'a [u8]),
}

/// Small, or next to a power of two.
#[derive(Arbitrary, Clone, Copy)]
struct Number(i8, Option<u8>);

/// Each one's gap, its length, and whether it has data.
type Runs = Vec<(Number, Number, bool)>;

#[derive(Arbitrary)]
enum Input<'a> {
    Snapshot { manifest: Record<'a, Number>, layers: Vec<(u8, Record<'a, Runs>)> },
    Bundle { length: Number, pieces: Vec<(Number, &'a [u8])> },
    RawBundle(&'a [u8]),
}

impl Number {
    fn get(self) -> u64 {
        self.1.map_or(self.0.unsigned_abs().into(), |power| {
            (1_u64 << (power % 64)).wrapping_add_signed(self.0.into())
        })
    }
}

impl<T> Record<'_, T> {
    /// Returns its stored form and its checksum.
    fn seal(&self, magic: &[u8], shape: impl Fn(&T) -> Vec<u8>) -> (Vec<u8>, [u8; 32]) {
        let record = match self {
            Self::Shaped(value) => shape(value),
            Self::Sealed(bytes) => bytes.to_vec(),
            Self::Raw(bytes) => return ([magic, bytes].concat(), [0; 32]),
        };
        let head = [1, u32::try_from(record.len()).unwrap()].map(u32::to_le_bytes).concat();
        let covered = [magic, &head, &record].concat();
        let checksum = *blake3::hash(&covered).as_bytes();
        ([&covered[..], &checksum].concat(), checksum)
    }
}

fn use_snapshot(dir: &Path) {
    let Ok(snapshot) = Snapshot::open(dir) else { return };
    let (memory, _) = (&snapshot.contents().memory, snapshot.verify());
    let mut end = 0;
    for piece in memory.pieces(0..u64::MAX) {
        assert!(
            end <= piece.range.start && piece.range.end <= memory.size().saturating_add(4095),
            "{:?}",
            piece.range
        );
        memory.read_at(piece.range.start, &mut [0; 16]).unwrap();
        end = piece.range.end;
    }
    let _ = snapshot.compact(dir.join("compacted"));
}

pub fn run(bytes: &[u8]) {
    let (Ok(input), dir) =
        (Input::arbitrary_take_rest(Unstructured::new(bytes)), tempfile::tempdir().unwrap())
    else {
        return;
    };
    let unpack =
        |bundle: &[u8]| drop(Bundle::<_, u8>::open(bundle).and_then(|it| it.unpack(&dir.path().join("out"))));
    match input {
        Input::Snapshot { manifest, layers } => {
            let mut entries = Vec::new();
            for (level, (blocks, index)) in layers.iter().take(4).enumerate() {
                let data = vec![1; usize::from(blocks % 8) * 4096];
                let (index, id) = index.seal(b"sbxlayer", |runs| {
                    let runs = Vec::from_iter(
                        runs.iter().map(|&(gap, length, has_data)| (gap.get(), length.get(), has_data)),
                    );
                    postcard::to_stdvec(&(blake3::hash(&data).as_bytes(), runs)).unwrap()
                });
                let file = [&data[..], &index, &data.len().to_le_bytes()].concat();
                entries.push((id, file.len()));
                fs::write(dir.path().join(format!("memory-{level}")), file).unwrap();
            }
            let shape = |size: &Number| postcard::to_stdvec(&("", "", size.get(), &entries, "")).unwrap();
            fs::write(dir.path().join("manifest"), manifest.seal(b"sbxsnap\n", shape).0).unwrap();
            use_snapshot(dir.path());
        }
        Input::Bundle { length, pieces } => {
            let pieces =
                pieces.iter().flat_map(|(offset, bytes)| [&offset.get().to_le_bytes()[..], bytes].concat());
            let packed =
                [&b"sbxparcel 1\n"[..], &length.get().to_le_bytes(), &Vec::from_iter(pieces), &[0xff; 8]]
                    .concat();
            let head = serde_json::json!({ "note": 0, "files": [{ "name": "a", "hash": blake3::hash(&packed).to_string() }] });
            unpack(
                &[format!("sandboxd bundle 1\n{head}\n").into(), zstd::encode_all(&packed[..], 1).unwrap()]
                    .concat(),
            );
        }
        Input::RawBundle(bytes) => unpack(&[b"sandboxd bundle 1\n", bytes].concat()),
    }
}
