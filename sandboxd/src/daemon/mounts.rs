//! What a sandbox was asked to mount, who may ask for what, and what that means to the library.

use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::admission::Admission;
use super::grants::Grants;
use super::refusal::{Kind, Refusal, Result};
use super::volumes::{Contents, Volume, Volumes};
use crate::error::Doing;
use crate::sandbox::mount::{check_path, check_paths};
use crate::text::check_name;
use crate::worker::Allowance;
use crate::{Mount, MountMode};

/// As in Linux.
const MAX_SYMLINKS: u32 = 40;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum MountSource {
    /// An absolute path on the daemon's host. Once checked, it has no symlink in it.
    Host(String),
    /// A volume's name.
    Volume(String),
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct MountRecord {
    pub source: MountSource,
    pub path: String,
    pub mode: MountMode,
    /// Whether an administrator's key asked for it.
    pub by_admin: bool,
}

impl MountRecord {
    pub(super) fn is_same_as(&self, other: &Self) -> bool {
        self.source == other.source && self.path == other.path && self.mode == other.mode
    }
}

/// One `--allow-mount`.
#[derive(Clone)]
pub(crate) struct MountRoot {
    /// `None` allows administrators' keys.
    tenant: Option<String>,
    /// Absolute, and with no symlink in it.
    dir: PathBuf,
    /// Absolute, and otherwise as it was given.
    typed: PathBuf,
}

impl MountRoot {
    /// Leaves out each root that is reached through a symlink within a root, as a guest may have made that.
    pub(super) fn trustworthy(roots: &[Self]) -> Vec<Self> {
        let is_trusted = |root: &&Self| {
            let others: Vec<_> = roots.iter().filter(|other| other.typed != root.typed).collect();
            let is_doubtful = passes_symlink_within(&root.typed, &others, MAX_SYMLINKS);
            if is_doubtful {
                let dir = root.typed.display();
                tracing::warn!(%dir, "--allow-mount is ignored, as it passes a symlink that a sandbox could have made");
            }
            !is_doubtful
        };
        roots.iter().filter(is_trusted).cloned().collect()
    }
}

fn passes_symlink_within(path: &Path, roots: &[&MountRoot], links_left: u32) -> bool {
    path.ancestors().any(|step| {
        let (Ok(target), Some(Ok(dir))) = (step.read_link(), step.parent().map(Path::canonicalize)) else {
            return false;
        };
        links_left == 0
            || roots.iter().any(|root| dir.starts_with(&root.dir))
            || passes_symlink_within(&dir.join(target), roots, links_left - 1)
    })
}

impl FromStr for MountRoot {
    type Err = String;

    /// Parses `DIR` or `TENANT=DIR`. A directory that is missing is kept as it is, since the daemon must start all the same.
    fn from_str(text: &str) -> std::result::Result<Self, String> {
        let named =
            text.split_once('=').and_then(|(tenant, dir)| Some((check_name("a tenant", tenant).ok()?, dir)));
        let (tenant, dir) = match named {
            Some((tenant, dir)) => (Some(tenant.to_ascii_lowercase()), dir),
            None => (None, text),
        };
        let dir = crate::files::expand_home(Path::new(dir.trim()));
        let typed: PathBuf =
            std::path::absolute(dir).map_err(|error| error.to_string())?.components().collect();
        Ok(Self { tenant, dir: typed.canonicalize().unwrap_or_else(|_| typed.clone()), typed })
    }
}

pub(crate) struct Mounts {
    pub(super) roots: Vec<MountRoot>,
    pub volumes: Arc<Volumes>,
    pub(super) admission: Arc<Admission>,
    pub(super) grants: Arc<Grants>,
    pub(super) data_dir: PathBuf,
    /// Where volumes are, if that is not in the data directory.
    pub(super) volume_dir: Option<PathBuf>,
}

fn not_allowed(path: &str) -> Refusal {
    Kind::Forbidden.because(format!(
        "this key may not mount {path:.1000}; `sandboxd serve --allow-mount DIR` allows a folder to administrators, \
         and `--allow-mount TENANT=DIR` to a tenant"
    ))
}

/// Every call may block.
impl Mounts {
    fn check_right(&self, tenant: &str, is_admin: bool, path: &str) -> Result<()> {
        let is_plain = Path::new(path).components().all(|part| part != Component::ParentDir);
        let allows = |root: &MountRoot| {
            Path::new(path).starts_with(&root.dir)
                && root.tenant.as_ref().map_or(is_admin, |named| named == tenant)
        };
        if is_plain && self.roots.iter().any(allows) { Ok(()) } else { Err(not_allowed(path)) }
    }

    /// Refuses a caller who could not have asked for these mounts.
    pub(crate) fn check_rights(&self, tenant: &str, is_admin: bool, mounts: &[MountRecord]) -> Result<()> {
        for mount in mounts {
            if let MountSource::Host(path) = &mount.source {
                self.check_right(tenant, is_admin, path)?;
            }
        }
        Ok(())
    }

    /// Returns the mounts of a new sandbox, as they are to be recorded. `asked` come before those of its snapshot.
    pub(super) fn check(
        &self,
        tenant: &str,
        is_admin: bool,
        asked: Vec<MountRecord>,
        inherited: &[MountRecord],
    ) -> Result<Vec<MountRecord>> {
        let mut mounts = Vec::new();
        for MountRecord { source, path, mode, .. } in asked {
            let source = match source {
                MountSource::Host(path) => MountSource::Host(self.resolve_symlinks(tenant, is_admin, &path)?),
                MountSource::Volume(name) => MountSource::Volume(check_name("a volume", &name)?.into()),
            };
            mounts.push(MountRecord { source, path: check_path(&path)?, mode, by_admin: is_admin });
        }
        for mount in inherited {
            if mounts.iter().all(|asked| asked.path != mount.path) {
                mounts.push(MountRecord { by_admin: is_admin, ..mount.clone() });
            }
        }
        check_paths(mounts.iter().map(|mount| mount.path.as_str()))?;
        self.check_rights(tenant, is_admin, &mounts)?;
        for mount in &mounts {
            if let MountSource::Volume(name) = &mount.source {
                self.ensure_volume(tenant, name)?;
            }
        }
        Ok(mounts)
    }

    /// A refusal tells nothing of what is, or is not, outside the caller's folders.
    fn resolve_symlinks(&self, tenant: &str, is_admin: bool, typed: &str) -> Result<String> {
        if !typed.starts_with('/') {
            return Err(Kind::Invalid.because(format!("the source {typed:.1000} must be an absolute path")));
        }
        let resolved = Path::new(typed).canonicalize().map_err(|error| {
            match self.check_right(tenant, is_admin, typed) {
                Ok(()) => Kind::Invalid.because(format!("cannot mount {typed:.1000}: {error}")),
                Err(refusal) => refusal,
            }
        })?;
        let resolved = resolved.into_os_string().into_string().map_err(|_| not_allowed(typed))?;
        self.check_right(tenant, is_admin, &resolved).map_err(|_| not_allowed(typed))?;
        Ok(resolved)
    }

    /// The daemon's own directories within the sources of these `cow` mounts, in which `apply` must not write.
    pub(crate) fn hidden_in(&self, mounts: &[MountRecord]) -> Vec<PathBuf> {
        let mut hidden = Vec::new();
        for mount in mounts.iter().filter(|mount| mount.mode == MountMode::CopyOnWrite) {
            let MountSource::Host(source) = &mount.source else { continue };
            let own =
                [Some(self.data_dir.clone()), self.volume_dir.clone(), Some(emulator::default_cache_dir())];
            let own = own.into_iter().filter_map(|dir| dir?.canonicalize().ok());
            hidden.extend(own.filter(|dir| dir.starts_with(source)));
        }
        hidden
    }

    pub(crate) fn create_volume(&self, tenant: &str, name: &str) -> Result<Volume> {
        self.admission.check_storage(tenant)?;
        self.volumes.create(tenant, name)
    }

    fn ensure_volume(&self, tenant: &str, name: &str) -> Result<()> {
        match self.volumes.named(tenant, name) {
            Err(missing) if missing.kind == Kind::NotFound => match self.create_volume(tenant, name) {
                Err(exists) if exists.kind == Kind::Conflict => Ok(()),
                created => created.map(|_| ()),
            },
            found => found.map(|_| ()),
        }
    }

    /// Checks the right to a mount again, as the operator may have taken it away.
    pub(super) fn resolve(&self, tenant: &str, owner: Option<&str>, record: &MountRecord) -> Result<Mount> {
        let mut mount = match &record.source {
            MountSource::Host(path) => {
                self.check_right(tenant, record.by_admin, path)?;
                let mut mount =
                    Mount::resolved(path.into(), &record.path)?.hiding_our_own().hide(&self.data_dir);
                mount.hidden.extend(self.volume_dir.clone());
                mount.allowance = self.allowance(path.as_ref(), None);
                mount
            }
            MountSource::Volume(name) => self.mount_of(&self.volumes.named(tenant, name)?, &record.path)?,
        };
        mount.user = owner.map(String::from);
        Ok(mount.mode(record.mode))
    }

    fn mount_of(&self, volume: &Volume, path: &str) -> Result<Mount> {
        let files = self.volumes.files_of(volume)?;
        let mut mount = Mount::resolved(files.canonicalize().on("use", &files)?, path)?;
        mount.allowance = self.allowance(&files, Some(&volume.tenant));
        mount.is_metered = true;
        Ok(mount)
    }

    pub(crate) fn contents_of(&self, volume: &Volume) -> Result<Contents> {
        Contents::open(&self.mount_of(volume, "/volume")?)
    }

    /// Keeps writes out of the data disk's reserve, and within the storage quota of `charged_tenant`.
    fn allowance(&self, source: &Path, charged_tenant: Option<&str>) -> Option<Allowance> {
        let device = |path: &Path| path.metadata().ok().map(|metadata| metadata.dev());
        let is_on_data_disk = source.starts_with(&self.data_dir) || device(source) == device(&self.data_dir);
        if !is_on_data_disk && charged_tenant.is_none() {
            return None;
        }
        let admission = Arc::clone(&self.admission);
        let tenant = charged_tenant.map(String::from);
        let grants = Arc::clone(&self.grants);
        Some(Arc::new(move || {
            let room = {
                let admission = Arc::clone(&admission);
                let tenant = tenant.clone();
                move || {
                    let on_disk = if is_on_data_disk { admission.bytes_above_reserve() } else { u64::MAX };
                    tenant
                        .as_ref()
                        .map_or(u64::MAX, |tenant| admission.bytes_below_quota(tenant))
                        .min(on_disk)
                }
            };
            let spend = {
                let admission = Arc::clone(&admission);
                let tenant = tenant.clone();
                move |bytes| tenant.iter().for_each(|tenant| admission.count_as_stored(tenant, bytes))
            };
            let mut writer = grants.writer(tenant.as_deref().unwrap_or_default(), room, spend);
            Box::new(move |wanted| writer.renew(wanted))
        }))
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_root_is_dropped_if_a_guest_could_have_made_a_symlink_on_the_way_to_it() {
        let dir = tempfile::tempdir().unwrap();
        let top = dir.path().canonicalize().unwrap();
        for name in ["outer", "secret"] {
            std::fs::create_dir(top.join(name)).unwrap();
        }
        symlink("../secret", top.join("outer/planted")).unwrap();
        symlink("outer/planted", top.join("indirect")).unwrap();
        symlink("outer", top.join("own")).unwrap();
        let roots = ["own", "outer/planted", "indirect"]
            .map(|name| top.join(name).to_str().unwrap().parse().unwrap());
        let kept: Vec<_> = MountRoot::trustworthy(&roots).into_iter().map(|root| root.dir).collect();
        assert_eq!(kept, [top.join("outer")]);
    }
}
