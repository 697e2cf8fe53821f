//! Which earlier capture of a VM its next snapshot, or its next fork, builds on.

use std::path::Path;

use snapshot::{Contents, Draft, Snapshot};

/// The parents of a VM's next snapshot and next fork.
///
/// Changes are numbered by generation, and each capture begins a new generation. A parent advances
/// only when a snapshot is complete, so the changes in a failed snapshot go into the next snapshot.
pub struct Lineage {
    /// The last stored snapshot, or what the VM started from.
    stored: Parent,
    /// The last fork, if it is newer. No stored snapshot can link to its layers.
    forked: Option<Parent>,
    /// The generation that changes now belong to.
    latest: u64,
}

struct Parent {
    contents: Contents,
    /// The first generation of changes that `contents` lacks.
    since: u64,
}

impl Lineage {
    /// The lineage of a VM that has just started from `contents`.
    pub fn new(contents: Contents) -> Self {
        Self::continued(contents, 0)
    }

    /// The lineage of a running VM, from any earlier [`parent`](Self::parent) and [`since`](Self::since) of that VM.
    ///
    /// Generations that a later capture has used may be used again. That only makes a capture offer more.
    pub fn continued(parent: Contents, since: u64) -> Self {
        Self { stored: Parent { contents: parent, since }, forked: None, latest: since }
    }

    /// What the next stored snapshot builds on.
    pub fn parent(&self) -> &Contents {
        &self.stored.contents
    }

    /// The first generation of changes that the parent lacks.
    pub fn since(&self) -> u64 {
        self.stored.since
    }

    /// Writes a snapshot to `dir`. It becomes the parent of the next fork, and if it is durable, of the next snapshot.
    ///
    /// `configure` sets the draft's options. `capture` is given the first generation of changes to
    /// include and the generation to begin. It fills the draft, and returns the machine state and metadata.
    pub fn seal<E: From<snapshot::Error>>(
        &mut self,
        dir: &Path,
        configure: fn(Draft) -> Draft,
        capture: impl FnOnce((u64, u64), &mut Draft) -> Result<(Vec<u8>, Vec<u8>), E>,
    ) -> Result<Snapshot, E> {
        let mut draft = configure(Draft::new(dir, self.stored.contents.clone())?);
        let durable = draft.is_durable();
        let mut since = self.stored.since;
        if !durable && let Some(forked) = &self.forked {
            draft.set_parent(forked.contents.clone());
            since = forked.since;
        }
        if !durable && self.latest == 0 {
            // The VM offers only pages written since its start, so comparing them would find little.
            draft.assume_changed();
        }
        self.latest += 1;
        let (state, metadata) = capture((since, self.latest), &mut draft)?;
        let snapshot = draft.publish(state, metadata)?;
        let parent = Parent { contents: snapshot.contents().clone(), since: self.latest };
        if durable {
            self.stored = parent;
            self.forked = None;
        } else {
            self.forked = Some(parent);
        }
        Ok(snapshot)
    }

    /// Like [`seal`](Self::seal), for the disks alone. No later snapshot builds on this one, as it lacks the memory.
    pub fn seal_disks<E: From<snapshot::Error>>(
        &mut self,
        dir: &Path,
        capture: impl FnOnce((u64, u64), &mut Draft) -> Result<(Vec<u8>, Vec<u8>), E>,
    ) -> Result<Snapshot, E> {
        let mut draft = Draft::new(dir, self.stored.contents.clone())?.disks_only();
        self.latest += 1;
        let (state, metadata) = capture((self.stored.since, self.latest), &mut draft)?;
        Ok(draft.publish(state, metadata)?)
    }
}

#[cfg(test)]
mod tests {
    use snapshot::{BLOCK, Sink, Space};

    use super::*;

    #[test]
    fn a_fork_builds_on_the_last_fork_and_a_stored_snapshot_never_does() {
        let dir = tempfile::tempdir().unwrap();
        let mut lineage = Lineage::new(Contents::blank(1 << 20, Vec::new()));
        let stored: fn(Draft) -> Draft = |draft| draft;
        let fork: fn(Draft) -> Draft = Draft::transient;
        // The first generation that each capture is asked for, and the layers that it ends with.
        let steps = [(fork, 0, 1), (fork, 1, 2), (stored, 0, 1), (fork, 3, 2), (fork, 4, 3), (stored, 3, 2)];
        for (page, (kind, expected_since, layers)) in (0..).zip(steps) {
            let snapshot = lineage.seal(&dir.path().join(page.to_string()), kind, |(since, _), draft| {
                assert_eq!(since, expected_since);
                draft.data(Space::Memory, page * BLOCK, &[7; 4096]).unwrap();
                Ok::<_, snapshot::Error>((Vec::new(), Vec::new()))
            });
            assert_eq!(snapshot.unwrap().contents().memory.layers().len(), layers);
        }
    }
}
