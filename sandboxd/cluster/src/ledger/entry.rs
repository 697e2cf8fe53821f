//! One record of the ledger, and its stored form: a version byte, then JSON that is compressed and encrypted.

use parcel::FileDigest;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::backend::RawEntry;
use crate::{Error, Result, SharedKey};

const FORMAT: u8 = 1;
/// A quarter of what Kubernetes allows, as every node is sent every change.
const MAX_SEALED_BYTES: usize = 256 << 10;
/// Longer than any upload is waited for.
const ABANDONED_AFTER_SECONDS: u64 = 24 * 3600;

/// The only node that may change an entry.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    /// The node's id.
    pub node: String,
    /// The fencing epoch. It grows with each change of owner, so a node can tell that it has lost the entry even if
    /// the entry has since come back to it.
    pub epoch: u64,
}

/// Identifies an entry.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EntryKey {
    /// The entry's kind.
    pub kind: String,
    /// The entry's id.
    pub id: String,
}

/// One record. A new field needs a default, so that stored entries stay readable.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// The type of record, in lower-case letters.
    pub kind: String,
    /// Unique among the entries of one kind.
    pub id: String,
    /// The caller's data. Null until the entry's files have first been stored.
    pub body: Value,
    /// Any node may change an entry that has no owner.
    pub owner: Option<Owner>,
    /// The files of the entry's folder. All of them are in the bucket.
    pub files: Vec<FileDigest>,
    /// The CPU type of the host that `files` came from. Empty while there are no files.
    pub cpu: String,
    /// The hashes of the layers that are being uploaded, which garbage collection must keep.
    pub pending: Vec<String>,
    /// The Unix time of the last write, in seconds.
    pub(crate) written: u64,
    /// The version that was read. A write succeeds only if the stored version is still the same.
    #[serde(skip)]
    pub(crate) version: Option<String>,
}

/// The name under which an entry is stored.
pub(super) fn name_of(kind: &str, id: &str) -> String {
    format!("{kind}-{}", &blake3::hash(id.as_bytes()).to_hex()[..32])
}

impl Entry {
    /// An entry that is not in the ledger yet.
    pub fn new(kind: &str, id: &str) -> Self {
        Self { kind: kind.into(), id: id.into(), ..Self::default() }
    }

    /// Whether the entry is in the ledger.
    pub fn exists(&self) -> bool {
        self.version.is_some()
    }

    /// Whether the entry was last written more than a day ago.
    pub fn is_abandoned(&self) -> bool {
        crate::now() > self.written + ABANDONED_AFTER_SECONDS
    }

    pub(super) fn name(&self) -> String {
        name_of(&self.kind, &self.id)
    }

    pub(super) fn encode(&self, key: &SharedKey) -> Result<RawEntry> {
        let too_large =
            || Error::Invalid(format!("the {}'s record is over 256 KiB when compressed", self.kind));
        let name = self.name();
        let json = serde_json::to_vec(self).map_err(|_| too_large())?;
        let compressed = zstd::encode_all(&json[..], 1).map_err(|_| too_large())?;
        let sealed = key.seal(&name, compressed).ok_or_else(too_large)?;
        if sealed.len() >= MAX_SEALED_BYTES {
            return Err(too_large());
        }
        let mut bytes = vec![FORMAT];
        bytes.extend(sealed);
        Ok(RawEntry { name, bytes, version: self.version.clone() })
    }

    pub(super) fn decode(key: &SharedKey, raw: RawEntry) -> Result<Self> {
        let RawEntry { name, bytes, version } = raw;
        let unreadable = |why| Error::Unreadable(format!("cannot read the shared record {name}: {why}"));
        let [FORMAT, sealed @ ..] = &bytes[..] else {
            return Err(unreadable("it has a newer format; upgrade to read it"));
        };
        let Some(compressed) = key.open(&name, sealed) else {
            return Err(unreadable("it was sealed with another shared key"));
        };
        let json = zstd::decode_all(&compressed[..]).map_err(|_| unreadable("it is malformed"))?;
        let entry = serde_json::from_slice(&json).map_err(|_| unreadable("it is malformed"))?;
        Ok(Self { version, ..entry })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(key: &str, id: &str, bytes: &[u8]) -> Result<Entry> {
        let raw = RawEntry { name: name_of("thing", id), bytes: bytes.to_vec(), version: None };
        Entry::decode(&SharedKey::new(key).unwrap(), raw)
    }

    #[test]
    fn format_1_opens_whole_but_only_with_its_key_and_under_its_name() {
        let key = "the key of a fixture, and of nothing else";
        let expected = Entry {
            body: serde_json::json!({ "any": ["thing"] }),
            owner: Some(Owner { node: "abcde".into(), epoch: 2 }),
            files: vec![FileDigest { name: "manifest".into(), hash: "0123".into() }],
            cpu: "cpu".into(),
            pending: vec!["4567".into()],
            written: 9,
            ..Entry::new("thing", "id")
        };
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/entry-v1");
        let stored = std::fs::read(path).unwrap();
        assert_eq!(decode(key, "id", &stored).unwrap(), expected);
        assert!(decode(key, "other", &stored).is_err());
        assert!(decode(&"x".repeat(32), "id", &stored).is_err());
        assert!(decode(key, "id", &[2]).unwrap_err().to_string().contains("upgrade"));
    }
}
