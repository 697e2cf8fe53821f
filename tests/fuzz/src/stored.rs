//! Snapshots' manifests and layers, and exported bundles. Checksums are made right, so that parsers are reached.

use std::fs;
use std::path::Path;

use arbitrary::{Arbitrary, Unstructured};
use parcel::Bundle;
use serde::Serialize;
use snapshot::Snapshot;

const BLOCK_SIZE: usize = 4096;
const MAX_LAYERS: usize = 4;
const FORMAT_VERSION: u32 = 1;
const BUNDLE_MAGIC: &[u8] = b"sandboxd bundle 1\n";

type Checksum = [u8; 32];

#[derive(Arbitrary)]
enum Input<'a> {
    /// A well-formed manifest takes only the memory's size from the input.
    Snapshot {
        manifest: Record<'a, Number>,
        layers: Vec<Layer<'a>>,
    },
    Bundle {
        length: Number,
        pieces: Vec<Piece<'a>>,
    },
    RawBundle(&'a [u8]),
}

/// A manifest, or a layer's index.
#[derive(Arbitrary)]
enum Record<'a, T> {
    WellFormed(T),
    /// Any bytes, with the right header and checksum.
    Checksummed(&'a [u8]),
    /// Any bytes after the magic number.
    Raw(&'a [u8]),
}

/// A small number, or one near a power of two.
#[derive(Arbitrary, Clone, Copy)]
struct Number {
    small: i8,
    exponent: Option<u8>,
}

#[derive(Arbitrary)]
struct Layer<'a> {
    data_blocks: u8,
    index: Record<'a, Vec<Run<Number>>>,
}

/// A part of the one file in a bundle.
#[derive(Arbitrary)]
struct Piece<'a> {
    offset: Number,
    bytes: &'a [u8],
}

/// This type and the next three have the fields of the `snapshot` crate's private ones.
#[derive(Arbitrary, Serialize)]
struct Run<N> {
    gap: N,
    length: N,
    has_data: bool,
}

#[derive(Serialize)]
struct Index {
    data_checksum: Checksum,
    runs: Vec<Run<u64>>,
}

#[derive(Default, Serialize)]
struct Manifest<'a> {
    state: &'a [u8],
    note: &'a [u8],
    memory_size: u64,
    memory: &'a [LayerEntry],
    disks: &'a [()],
}

#[derive(Serialize)]
struct LayerEntry {
    id: Checksum,
    length: u64,
}

/// A record as it is stored.
struct Encoded {
    bytes: Vec<u8>,
    checksum: Checksum,
}

impl Number {
    fn get(self) -> u64 {
        match self.exponent {
            Some(exponent) => (1_u64 << (exponent % 64)).wrapping_add_signed(self.small.into()),
            None => self.small.unsigned_abs().into(),
        }
    }
}

impl<T> Record<'_, T> {
    /// `complete` makes the stored value of a well-formed record.
    fn encode<S: Serialize>(&self, magic: &[u8], complete: impl FnOnce(&T) -> S) -> Encoded {
        let body = match self {
            Self::WellFormed(value) => postcard::to_stdvec(&complete(value)).unwrap(),
            Self::Checksummed(bytes) => bytes.to_vec(),
            Self::Raw(bytes) => return Encoded { bytes: [magic, bytes].concat(), checksum: [0; 32] },
        };
        let length = u32::try_from(body.len()).unwrap();
        let mut bytes = [magic, &FORMAT_VERSION.to_le_bytes(), &length.to_le_bytes(), &body].concat();
        let checksum = *blake3::hash(&bytes).as_bytes();
        bytes.extend(checksum);
        Encoded { bytes, checksum }
    }
}

fn write_layer(path: &Path, layer: &Layer<'_>) -> LayerEntry {
    let data = vec![1; usize::from(layer.data_blocks % 8) * BLOCK_SIZE];
    let stored_run =
        |run: &Run<Number>| Run { gap: run.gap.get(), length: run.length.get(), has_data: run.has_data };
    let index = layer.index.encode(b"sbxlayer", |runs| Index {
        data_checksum: *blake3::hash(&data).as_bytes(),
        runs: runs.iter().map(stored_run).collect(),
    });
    let file = [&data[..], &index.bytes, &data.len().to_le_bytes()].concat();
    fs::write(path, &file).unwrap();
    LayerEntry { id: index.checksum, length: file.len() as u64 }
}

fn write_snapshot(dir: &Path, manifest: &Record<'_, Number>, layers: &[Layer<'_>]) {
    let mut entries = Vec::new();
    for (level, layer) in layers.iter().take(MAX_LAYERS).enumerate() {
        entries.push(write_layer(&dir.join(format!("memory-{level}")), layer));
    }
    let manifest = manifest.encode(b"sbxsnap\n", |size| Manifest {
        memory_size: size.get(),
        memory: &entries,
        ..Manifest::default()
    });
    fs::write(dir.join("manifest"), manifest.bytes).unwrap();
}

/// The pieces of a snapshot that opens are in order, lie within its memory, and can be read.
fn use_snapshot(dir: &Path) {
    let Ok(snapshot) = Snapshot::open(dir) else { return };
    let _ = snapshot.verify();
    let memory = &snapshot.contents().memory;
    let end_of_last_block = memory.size().saturating_add(BLOCK_SIZE as u64 - 1);
    let mut previous_end = 0;
    for piece in memory.pieces(0..u64::MAX) {
        assert!(previous_end <= piece.range.start, "{:?}", piece.range);
        assert!(piece.range.end <= end_of_last_block, "{:?}", piece.range);
        memory.read_at(piece.range.start, &mut [0; 16]).unwrap();
        previous_end = piece.range.end;
    }
    let _ = snapshot.compact(dir.join("compacted"));
}

/// A bundle of one file, whose hash is right.
fn bundle(length: Number, pieces: &[Piece<'_>]) -> Vec<u8> {
    let mut packed = b"sbxparcel 1\n".to_vec();
    packed.extend(length.get().to_le_bytes());
    for piece in pieces {
        packed.extend(piece.offset.get().to_le_bytes());
        packed.extend(piece.bytes);
    }
    // This offset ends the file.
    packed.extend(u64::MAX.to_le_bytes());
    let hash = blake3::hash(&packed);
    let head = format!(r#"{{"note": 0, "files": [{{"name": "a", "hash": "{hash}"}}]}}"#);
    let compressed = zstd::encode_all(&packed[..], 1).unwrap();
    [BUNDLE_MAGIC, head.as_bytes(), b"\n", &compressed].concat()
}

fn unpack(bytes: &[u8], dir: &Path) {
    if let Ok(bundle) = Bundle::<_, u8>::open(bytes) {
        let _ = bundle.unpack(&dir.join("out"));
    }
}

pub fn run(bytes: &[u8]) {
    let Ok(input) = Input::arbitrary_take_rest(Unstructured::new(bytes)) else { return };
    let dir = tempfile::tempdir().unwrap();
    match input {
        Input::Snapshot { manifest, layers } => {
            write_snapshot(dir.path(), &manifest, &layers);
            use_snapshot(dir.path());
        }
        Input::Bundle { length, pieces } => unpack(&bundle(length, &pieces), dir.path()),
        Input::RawBundle(bytes) => unpack(&[BUNDLE_MAGIC, bytes].concat(), dir.path()),
    }
}
