//! Checks a data directory that no daemon is using: the database against the files, and layers against checksums.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use snapshot::CheckedLayers;

use super::catalog::{SharedTag, SnapshotRecord};
use super::database::{DATABASE_FILE, Database, Record, Table};
use super::images::Images;
use super::layout::{self, children, grandchildren};
use super::lifecycle::SandboxRecord;
use super::refusal::{Kind, Result};
use super::replication::NODE_FILE;
use super::tenants::{Key, KeySessions, StoredSecret, Tenant};
use crate::error::Doing;
use crate::{Cache, Error, Snapshot, text};

/// Something that is not as it should be.
pub(crate) struct Fault {
    pub what: String,
    /// What does not work because of the fault, or would be lost.
    pub effect: String,
    /// `None` if nothing here can mend the fault.
    pub repair: Option<Repair>,
}

/// None of these deletes what a record needs.
pub(crate) enum Repair {
    /// For what no record names, or what is made again when it is needed.
    Remove(PathBuf),
    /// Gives a snapshot the name that its sandbox's record has.
    Rename { from: PathBuf, to: PathBuf },
    /// Copies the image of this snapshot into the data directory.
    BringInImage(PathBuf),
}

impl Repair {
    pub(crate) fn describe(&self) -> String {
        match self {
            Self::Remove(path) => format!("remove {}", path.display()),
            Self::Rename { from, .. } => format!("use the snapshot {} in its place", from.display()),
            Self::BringInImage(_) => "copy the image into the data directory".into(),
        }
    }

    pub(crate) fn apply(&self, data_dir: &Path) -> std::result::Result<(), Error> {
        match self {
            Self::Remove(path) if path.is_dir() => fs::remove_dir_all(path).on("remove", path),
            Self::Remove(path) => fs::remove_file(path).on("remove", path),
            Self::Rename { from, to } => rename_durably(from, to).on("rename", from),
            Self::BringInImage(snapshot) => Images::new(data_dir).bring_in(snapshot),
        }
    }
}

fn rename_durably(from: &Path, to: &Path) -> io::Result<()> {
    fs::rename(from, to)?;
    File::open(to.parent().unwrap_or(to))?.sync_all()
}

pub(crate) struct Report {
    pub snapshots_checked: usize,
    pub faults: Vec<Fault>,
}

/// The caller must have locked `data_dir`.
pub(crate) fn check(data_dir: &Path) -> Result<Report> {
    if !data_dir.join(DATABASE_FILE).exists() {
        return Err(Kind::NotFound.because(format!("{} has no {DATABASE_FILE}", data_dir.display())));
    }
    let mut checker = Checker {
        data_dir,
        database: Database::open(data_dir)?,
        has_store: data_dir.join(NODE_FILE).exists(),
        layers: CheckedLayers::default(),
        report: Report { snapshots_checked: 0, faults: Vec::new() },
    };
    for fault in checker.database.integrity_faults()? {
        checker.add(format!("the database is damaged: {fault}"), "any record may be missing or wrong", None);
    }
    checker.records::<Tenant>()?;
    checker.records::<Key>()?;
    checker.records::<KeySessions>()?;
    checker.records::<StoredSecret>()?;
    checker.records::<SharedTag>()?;
    let sandboxes = checker.records::<SandboxRecord>()?;
    let snapshots = checker.records::<SnapshotRecord>()?;
    // A record that cannot be read may need any file.
    let has_every_record = checker.report.faults.is_empty();

    for record in &sandboxes {
        checker.check_sandbox(record);
    }
    for record in &snapshots {
        checker.check_tenants_snapshot(record);
    }
    checker.check_templates();
    if has_every_record {
        checker.find_strays(layout::SANDBOXES, &sandboxes);
        checker.find_strays(layout::SNAPSHOTS, &snapshots);
    }
    Ok(checker.report)
}

struct Checker<'a> {
    data_dir: &'a Path,
    database: Arc<Database>,
    /// With an object store, this host fetches files only when it needs them.
    has_store: bool,
    /// So that a layer which many snapshots share is read once.
    layers: CheckedLayers,
    report: Report,
}

impl Checker<'_> {
    fn add(&mut self, what: String, effect: impl Into<String>, repair: Option<Repair>) {
        self.report.faults.push(Fault { what, effect: effect.into(), repair });
    }

    fn records<T: Record>(&mut self) -> Result<Vec<Arc<T>>> {
        let (table, unreadable) = Table::<T>::load_readable(&self.database)?;
        for id in unreadable {
            let what = format!(
                "the record of the {} {id} cannot be read; is master.key the database's own?",
                T::KIND
            );
            self.add(what, "the daemon cannot start", None);
        }
        Ok(table.all())
    }

    /// Reads the whole snapshot. The error says what is wrong with it.
    fn read(&mut self, dir: &Path) -> std::result::Result<(), String> {
        self.report.snapshots_checked += 1;
        let read = Snapshot::open(dir).and_then(|snapshot| self.layers.check(snapshot.contents()));
        read.map_err(|error| text::explain(&error))
    }

    /// Checks a snapshot that a record needs, and returns whether it is whole. `effect` is that of its loss.
    fn check_needed(&mut self, dir: &Path, effect: &str) -> bool {
        if let Err(what) = self.read(dir) {
            self.add(what, effect, None);
            return false;
        }
        if let Some(image) = Images::outside_image(dir) {
            let what = format!("{} needs {}, outside the data directory", dir.display(), image.display());
            self.add(what, format!("if that image goes, {effect}"), Some(Repair::BringInImage(dir.into())));
        }
        true
    }

    fn check_sandbox(&mut self, record: &SandboxRecord) {
        let own_dir = self.data_dir.join(layout::SANDBOXES).join(&record.id);
        let needed = record.state.snapshot().map(|number| own_dir.join(number.to_string()));
        let mut others = children(&own_dir);
        others.retain(|dir| Some(dir) != needed.as_ref());
        for point in record.timeline.points.iter().filter(|point| point.folder != record.state.snapshot()) {
            let Some(number) = point.folder else { continue };
            let kept = own_dir.join(number.to_string());
            others.retain(|dir| *dir != kept);
            let effect =
                format!("the checkpoint {} of the tenant {} cannot be used", point.id, record.tenant);
            self.check_needed(&kept, &effect);
        }
        if let Some(needed) = needed {
            let loss =
                if record.state.has_vm() { "has no checkpoint to go back to" } else { "cannot resume" };
            let effect = format!("the sandbox {} of the tenant {} {loss}", record.id, record.tenant);
            if !needed.exists() {
                if !self.has_store || record.epoch.is_none() {
                    let repair =
                        self.newest_whole(others).map(|from| Repair::Rename { from, to: needed.clone() });
                    self.add(format!("{} is missing", needed.display()), effect, repair);
                }
                return;
            }
            // Beside a damaged snapshot, another may be all that is left.
            if !self.check_needed(&needed, &effect) {
                return;
            }
        }
        for stray in others {
            self.add_stray(stray);
        }
    }

    fn newest_whole(&mut self, mut dirs: Vec<PathBuf>) -> Option<PathBuf> {
        let number = |dir: &PathBuf| dir.file_name()?.to_str()?.parse::<u64>().ok();
        dirs.retain(|dir| number(dir).is_some());
        dirs.sort_by_key(number);
        dirs.into_iter().rev().find(|dir| self.read(dir).is_ok())
    }

    fn check_tenants_snapshot(&mut self, record: &SnapshotRecord) {
        let dir = self.data_dir.join(layout::SNAPSHOTS).join(&record.id);
        if dir.exists() || !self.has_store {
            let name = record.name.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
            let effect =
                format!("the snapshot {}{name} of the tenant {} cannot be used", record.id, record.tenant);
            self.check_needed(&dir, &effect);
        }
    }

    fn check_templates(&mut self) {
        for tenant_dir in children(&self.data_dir.join(layout::TENANTS)) {
            let tenant = tenant_dir.file_name().unwrap_or_default().display().to_string();
            let mut cache = Cache::default();
            cache.catalog_dir = tenant_dir;
            for tagged in cache.all_tags() {
                let dir = cache.build_dir(&tagged.build);
                if dir.exists() || !self.has_store {
                    let name = format!("{}:{}", tagged.name, tagged.tag);
                    self.check_needed(
                        &dir,
                        &format!("the template {name} of the tenant {tenant} cannot be used"),
                    );
                }
            }
        }
        for dir in grandchildren(&self.data_dir.join(layout::TEMPLATE_SNAPSHOTS)) {
            if let Err(what) = self.read(&dir) {
                self.add(
                    what,
                    "a template must boot again, to take this snapshot anew",
                    Some(Repair::Remove(dir)),
                );
            }
        }
    }

    /// Finds the directories in `folder` that have the name of no record.
    fn find_strays<T: Record>(&mut self, folder: &str, records: &[Arc<T>]) {
        let parent = self.data_dir.join(folder);
        let named: BTreeSet<_> = records.iter().map(|record| parent.join(record.id())).collect();
        for stray in children(&parent).into_iter().filter(|dir| !named.contains(dir)) {
            self.add_stray(stray);
        }
    }

    fn add_stray(&mut self, path: PathBuf) {
        self.add(
            format!("no record names {}", path.display()),
            "it only takes space",
            Some(Repair::Remove(path)),
        );
    }
}
