//! `node.json`: which ledger a data directory belongs to, and how the folder first joins a ledger.

use std::fs;
use std::path::{Path, PathBuf};

use cluster::Ledger;
use serde::{Deserialize, Serialize};

use super::entries::{parse_body, retry_lost_races_blocking, to_body};
use crate::daemon::database::DATABASE_FILE;
use crate::daemon::refusal::{Kind, Result};
use crate::error::Doing;
use crate::files::write_private;
use crate::random;

pub(crate) const NODE_FILE: &str = "node.json";
/// The folder, in the data directory, of the gateway's certificate authority.
pub(crate) const AUTHORITY_DIR: &str = "authority";
/// The kind of a ledger's first entry, whose id is empty.
pub(super) const CHARTER: &str = "charter";
const VERSION: u32 = 1;

/// A ledger's first entry.
#[derive(Serialize, Deserialize)]
pub(super) struct Charter {
    /// Tells this ledger from any other, and from an earlier ledger in the same place.
    pub id: String,
    /// The gateway's certificate authority. All nodes share it, as guests that move must go on trusting it.
    authority: String,
}

#[derive(Serialize, Deserialize)]
pub(super) struct NodeFile {
    version: u32,
    /// This node's id.
    pub id: String,
    /// The id of the ledger that has all of this folder's records.
    pub ledger: Option<String>,
    /// Whether this folder has all of that ledger's records.
    pub loaded: bool,
    /// The id of a ledger that this folder has begun to found, and that may lack the folder's records.
    founding: Option<String>,
    /// The name and the store of the cluster that this folder was last a node of.
    cluster: Option<String>,
    /// The id of the ledger that has been joined, but that still lacks this folder's records.
    #[serde(skip)]
    pub unfilled: Option<String>,
    #[serde(skip)]
    data_dir: PathBuf,
}

impl NodeFile {
    pub(super) fn new(data_dir: &Path, id: String) -> Self {
        Self {
            version: VERSION,
            id,
            ledger: None,
            loaded: false,
            founding: None,
            cluster: None,
            unfilled: None,
            data_dir: data_dir.into(),
        }
    }

    /// `None` if the folder has never had a store.
    pub(super) fn read(data_dir: &Path) -> Result<Option<Self>> {
        let path = data_dir.join(NODE_FILE);
        if !path.exists() {
            return Ok(None);
        }
        match serde_json::from_slice::<Self>(&fs::read(&path).on("read", &path)?) {
            Ok(file) if file.version <= VERSION => Ok(Some(Self { data_dir: data_dir.into(), ..file })),
            _ => {
                Err(Kind::Internal.because(format!("{} is damaged, or from a later release", path.display())))
            }
        }
    }

    fn write(&self) -> Result<()> {
        let json = format!("{}\n", to_body(self)?);
        Ok(write_private(&self.data_dir.join(NODE_FILE), json.as_bytes())?)
    }

    /// Whether the folder's records, administrators' keys among them, may go into a ledger that lacks them. When a
    /// cluster's entries have been lost, its first node founds the ledger again and the other nodes follow.
    fn may_fill(&self, ledger_id: &str, cluster: Option<&str>) -> bool {
        let is_founder = self.founding.as_deref() == Some(ledger_id);
        let is_same_cluster = cluster.is_some() && self.cluster.as_deref() == cluster;
        is_founder || is_same_cluster
    }

    /// Founds the ledger, or else replaces the folder's certificate authority with the ledger's.
    pub(super) fn join(&mut self, ledger: &Ledger, cluster: Option<String>) -> Result<()> {
        let authority_dir = self.data_dir.join(AUTHORITY_DIR);
        let authority_path = authority_dir.join(egressd::Authority::FILE);
        egressd::Authority::open(authority_dir)?;
        let authority = fs::read_to_string(&authority_path).on("read", &authority_path)?;
        let proposal = Charter { id: random::id(), authority };
        let charter = retry_lost_races_blocking(|| self.read_or_found(ledger, &proposal))?;

        if self.ledger.as_ref() != Some(&charter.id) {
            let has_records = self.data_dir.join(DATABASE_FILE).exists();
            if has_records && !self.may_fill(&charter.id, cluster.as_deref()) {
                return Err(Kind::Invalid.because(format!(
                    "{} has records of its own, and so has the store or the cluster; start one of them empty",
                    self.data_dir.display()
                )));
            }
            self.loaded = has_records;
            if has_records {
                self.unfilled = Some(charter.id);
            } else {
                self.ledger = Some(charter.id);
            }
        }
        self.cluster = cluster;
        if self.unfilled.is_none() {
            self.founding = None;
        }
        if charter.authority != proposal.authority {
            write_private(&authority_path, charter.authority.as_bytes())?;
        }
        self.write()
    }

    fn read_or_found(&mut self, ledger: &Ledger, proposal: &Charter) -> Result<Charter> {
        let mut entry = ledger.get(CHARTER, "")?;
        if !entry.exists() {
            self.founding = Some(proposal.id.clone());
            self.write()?;
            entry.body = to_body(proposal)?;
            ledger.put(&mut entry)?;
        }
        parse_body(&entry.body)
    }

    /// Records that the ledger now has all of the folder's records.
    pub(super) fn mark_filled(&mut self) -> Result<()> {
        self.ledger = self.unfilled.take();
        self.founding = None;
        self.write()
    }

    /// Records that the folder now has all of the ledger's records.
    pub(super) fn mark_loaded(&mut self) -> Result<()> {
        self.loaded = true;
        self.write()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_go_only_into_a_ledger_that_the_folder_founded_or_that_of_its_own_cluster() {
        let stored = r#"{"version":1,"id":"a","ledger":"old","loaded":true,"founding":null,"cluster":"staging in s3://b"}"#;
        let mut file: NodeFile = serde_json::from_str(stored).unwrap();
        assert!(file.may_fill("new", Some("staging in s3://b")));
        assert!(!file.may_fill("new", Some("production in s3://b")));
        assert!(!file.may_fill("new", None));
        file.cluster = None;
        assert!(!file.may_fill("new", Some("staging in s3://b")));
        assert!(!file.may_fill("new", None));
        file.founding = Some("new".into());
        assert!(file.may_fill("new", None));
    }
}
