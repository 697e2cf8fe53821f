//! One record of the ledger, and its stored form: a version byte, then JSON, compressed and sealed.

use parcel::Label;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Error, Result, SharedKey};

const FORMAT: u8 = 1;
/// A quarter of what Kubernetes allows, as every node is sent every change.
const MAX_SEALED: usize = 256 << 10;

/// The node that alone may change an entry.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    /// Its id.
    pub node: String,
    /// Grows with each change of hands, so a node that has lost the entry cannot take it for its own again.
    pub epoch: u64,
}

/// One record. A field that is added needs a default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// Lower-case letters.
    pub kind: String,
    /// Unique within its kind.
    pub id: String,
    /// The caller's own. It is null until its files have first been stored.
    pub body: Value,
    /// Without one, any node may change it.
    pub owner: Option<Owner>,
    /// Its folder, all of which is in the store.
    pub files: Vec<Label>,
    /// The kind of host that `files` came from. Empty while there are none.
    pub cpu: String,
    /// The hashes of layers that are on their way, which no collection may take.
    pub pending: Vec<String>,
    /// In seconds since 1970.
    pub(crate) written: u64,
    /// As it was read. A write succeeds only if that is still so.
    #[serde(skip)]
    pub(crate) version: Option<String>,
}

pub(super) fn name_of(kind: &str, id: &str) -> String {
    format!("{kind}-{}", &blake3::hash(id.as_bytes()).to_hex()[..32])
}

impl Entry {
    /// One that is not in the ledger yet.
    pub fn new(kind: &str, id: &str) -> Self {
        Self { kind: kind.into(), id: id.into(), ..Self::default() }
    }

    /// Whether it is in the ledger.
    pub fn exists(&self) -> bool {
        self.version.is_some()
    }

    /// Whether it is a day old, which is longer than any upload is waited for.
    pub fn is_abandoned(&self) -> bool {
        crate::now() > self.written + 24 * 3600
    }

    pub(super) fn name(&self) -> String {
        name_of(&self.kind, &self.id)
    }

    pub(super) fn encode(&self, key: &SharedKey) -> Result<Vec<u8>> {
        let packed = serde_json::to_vec(self).ok().and_then(|json| zstd::encode_all(&json[..], 1).ok());
        let sealed = packed.and_then(|it| key.seal(&self.name(), it)).filter(|it| it.len() < MAX_SEALED);
        let large = || Error::Invalid(format!("the {}'s record is over 256 KiB when compressed", self.kind));
        Ok([vec![FORMAT], sealed.ok_or_else(large)?].concat())
    }

    pub(super) fn decode(key: &SharedKey, name: &str, bytes: &[u8], version: Option<String>) -> Result<Self> {
        let unreadable = |why| Error::Unreadable(format!("cannot read the shared record {name}: {why}"));
        let [FORMAT, sealed @ ..] = bytes else {
            return Err(unreadable("it has a newer format; upgrade to read it"));
        };
        let packed =
            key.open(name, sealed).ok_or_else(|| unreadable("it was sealed with another shared key"))?;
        let entry = zstd::decode_all(&packed[..]).ok().and_then(|json| serde_json::from_slice(&json).ok());
        Ok(Self { version, ..entry.ok_or_else(|| unreadable("it is malformed"))? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_opens_whole_but_only_with_its_key_and_under_its_name() {
        let (key, name) =
            (SharedKey::new("the key of a fixture, and of nothing else").unwrap(), name_of("thing", "id"));
        let expected = Entry {
            body: serde_json::json!({ "any": ["thing"] }),
            owner: Some(Owner { node: "abcde".into(), epoch: 2 }),
            files: vec![Label { name: "manifest".into(), hash: "0123".into() }],
            cpu: "cpu".into(),
            pending: vec!["4567".into()],
            written: 9,
            ..Entry::new("thing", "id")
        };
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/entry-v1");
        let stored = std::fs::read(path).unwrap();
        assert_eq!(Entry::decode(&key, &name, &stored, None).unwrap(), expected);
        assert!(Entry::decode(&key, &name_of("thing", "other"), &stored, None).is_err());
        assert!(Entry::decode(&SharedKey::new(&"x".repeat(32)).unwrap(), &name, &stored, None).is_err());
        assert!(Entry::decode(&key, &name, &[2], None).unwrap_err().to_string().contains("upgrade"));
    }
}
