//! The gateway's recent decisions, for each sandbox.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Mutex;

use egressd::AuditRecord;

use crate::lock;

const AUDIT_RECORDS: usize = 1000;

/// Each sandbox's last thousand decisions, in memory.
#[derive(Default)]
pub(crate) struct AuditTrails(Mutex<BTreeMap<String, VecDeque<AuditRecord>>>);

impl AuditTrails {
    pub(crate) fn add(&self, record: &AuditRecord) {
        let mut record = record.clone();
        // A guest chooses the path, and a thousand long ones would add up.
        record.path = record.path.map(|path| path.chars().take(512).collect());
        record.reason = record.reason.chars().take(1024).collect();
        if let Some(trail) = lock(&self.0).get_mut(&record.sandbox) {
            trail.drain(..trail.len().saturating_sub(AUDIT_RECORDS - 1));
            trail.push_back(record);
        }
    }

    pub(super) fn open(&self, id: &str) {
        lock(&self.0).entry(id.into()).or_default();
    }

    pub(super) fn close(&self, id: &str) {
        lock(&self.0).remove(id);
    }

    pub(crate) fn of(&self, id: &str) -> Vec<AuditRecord> {
        lock(&self.0).get(id).into_iter().flatten().cloned().collect()
    }
}
