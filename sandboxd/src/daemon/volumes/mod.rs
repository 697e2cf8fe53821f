//! Tenants' volumes: folders that the daemon keeps, and that outlive sandboxes.
//!
//! `TENANT/NAME/volume.json` describes a volume, and `TENANT/NAME/files` holds its contents. The database knows nothing
//! of volumes, so nodes that share the directory agree on them.

mod contents;
mod trees;

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub(crate) use self::contents::{Contents, Described, NewAttributes, Upload};
use super::clock::now;
use super::layout::children;
use super::refusal::{Kind, Refusal, Result};
use crate::error::Doing;
use crate::files::{sync_dir_and_ancestors, write_private};
use crate::random;
use crate::text::check_name;

const VERSION: u32 = 1;
const DESCRIPTION: &str = "volume.json";
const FILES: &str = "files";
const MAX_VOLUMES_PER_TENANT: usize = 1000;
// No volume's name starts with a dot.
const BEING_MADE: &str = ".new-";
const BEING_REMOVED: &str = ".removed-";

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Volume {
    version: u32,
    pub id: String,
    pub tenant: String,
    /// As it was first typed. Letter case does not tell volumes apart.
    pub name: String,
    secret: String,
    pub created: i64,
}

impl Volume {
    /// Lets its holder use the volume's contents. It names the volume, so that no search is needed.
    pub(crate) fn token(&self) -> String {
        format!("{}~{}~{}", self.tenant, self.name, self.secret)
    }
}

/// Every call blocks.
pub(crate) struct Volumes {
    /// Has no symlink in it. `None` in a cluster whose nodes share no directory.
    dir: Option<PathBuf>,
}

fn not_found(wanted: &str) -> Refusal {
    Kind::NotFound.because(format!("the volume {:.200} was not found", format!("{wanted:?}")))
}

impl Volumes {
    pub(super) fn new(dir: Option<PathBuf>) -> Self {
        // On the emulated host, file servers write past the cache of shared files.
        Self { dir: dir.map(|dir| if crate::is_emulated() { emulator::uncached(&dir) } else { dir }) }
    }

    fn tenants_dir(&self, tenant: &str) -> Result<PathBuf> {
        let why = "this cluster has no volumes, as its nodes share no directory; the chart's volumes.claim gives them one";
        Ok(self.dir.as_ref().ok_or_else(|| Kind::Unsupported.because(why))?.join(tenant))
    }

    fn dir_of(&self, tenant: &str, name: &str) -> Result<PathBuf> {
        Ok(self.tenants_dir(tenant)?.join(check_name("a volume", name)?.to_ascii_lowercase()))
    }

    pub(super) fn files_of(&self, volume: &Volume) -> Result<PathBuf> {
        Ok(self.dir_of(&volume.tenant, &volume.name)?.join(FILES))
    }

    fn dirs_of(&self, tenant: &str) -> Result<Vec<PathBuf>> {
        let mut dirs = children(&self.tenants_dir(tenant)?);
        dirs.retain(|dir| !has_prefix(dir, "."));
        Ok(dirs)
    }

    pub(crate) fn list(&self, tenant: &str) -> Result<Vec<Volume>> {
        let mut volumes = Vec::new();
        for dir in self.dirs_of(tenant)? {
            volumes.extend(read(&dir)?);
        }
        Ok(volumes)
    }

    pub(crate) fn named(&self, tenant: &str, name: &str) -> Result<Volume> {
        read(&self.dir_of(tenant, name)?)?.ok_or_else(|| not_found(name))
    }

    /// Finds a volume by its id, or else by its name.
    pub(crate) fn find(&self, tenant: &str, wanted: &str) -> Result<Volume> {
        let wanted = wanted.trim();
        let volumes = self.list(tenant)?;
        let by_id = volumes.iter().find(|volume| volume.id == wanted);
        let by_name = volumes.iter().find(|volume| volume.name.eq_ignore_ascii_case(wanted));
        by_id.or(by_name).cloned().ok_or_else(|| not_found(wanted))
    }

    pub(crate) fn authenticate(&self, id: &str, token: &str) -> Result<Volume> {
        let wrong =
            || Kind::Unauthenticated.because("the volume's token is wrong, or the volume was removed");
        let mut parts = token.split('~');
        let tenant = check_name("a tenant", parts.next().unwrap_or_default()).map_err(|_| wrong())?;
        let volume = match self.named(tenant, parts.next().unwrap_or_default()) {
            Err(refusal) if matches!(refusal.kind, Kind::NotFound | Kind::Invalid) => return Err(wrong()),
            found => found?,
        };
        // Hashes are compared in constant time.
        if blake3::hash(token.as_bytes()) != blake3::hash(volume.token().as_bytes()) || volume.id != id {
            return Err(wrong());
        }
        Ok(volume)
    }

    pub(super) fn create(&self, tenant: &str, name: &str) -> Result<Volume> {
        let dir = self.dir_of(tenant, name)?;
        let exists = || Kind::Conflict.because(format!("the volume {} exists already", name.trim()));
        if dir.exists() {
            return Err(exists());
        }
        if self.dirs_of(tenant)?.len() >= MAX_VOLUMES_PER_TENANT {
            return Err(Kind::Quota.because(format!("a tenant has at most {MAX_VOLUMES_PER_TENANT} volumes")));
        }
        let volume = Volume {
            version: VERSION,
            id: random::id(),
            tenant: tenant.into(),
            name: name.trim().into(),
            secret: random::token(),
            created: now(),
        };
        let draft = dir.with_file_name(format!("{BEING_MADE}{}", volume.id));
        let publish = || {
            DirBuilder::new().recursive(true).mode(0o700).create(&draft).on("create", &draft)?;
            DirBuilder::new().mode(0o755).create(draft.join(FILES)).on("write in", &draft)?;
            write_private(
                &draft.join(DESCRIPTION),
                &serde_json::to_vec(&volume).expect("plain data always encodes"),
            )?;
            // This fails if another caller has made the volume meanwhile, as that directory is not empty.
            fs::rename(&draft, &dir).on("create", &dir)
        };
        if let Err(error) = publish() {
            let _ = fs::remove_dir_all(&draft);
            return Err(if dir.exists() { exists() } else { error.into() });
        }
        sync_dir_and_ancestors(&dir)?;
        Ok(volume)
    }

    pub(super) fn remove(&self, volume: &Volume) -> Result<()> {
        let dir = self.dir_of(&volume.tenant, &volume.name)?;
        let doomed = dir.with_file_name(format!("{BEING_REMOVED}{}", volume.id));
        fs::rename(&dir, &doomed).on("remove", &dir)?;
        sync_dir_and_ancestors(&doomed)?;
        Ok(trees::remove(&doomed).on("remove", &doomed)?)
    }

    /// Finishes the removals that a crash has cut short. Returns how many there were.
    pub(super) fn prune(&self) -> usize {
        let all = self.dir.iter().flat_map(|dir| super::layout::grandchildren(dir));
        all.filter(|dir| has_prefix(dir, BEING_REMOVED) && trees::remove(dir).is_ok()).count()
    }

    /// The space that the tenant's volumes take.
    pub(super) fn bytes_of(&self, tenant: &str) -> u64 {
        self.tenants_dir(tenant).map_or(0, |dir| trees::measure(&dir))
    }
}

fn has_prefix(path: &Path, prefix: &str) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
}

/// `None` if there is no such volume.
fn read(dir: &Path) -> Result<Option<Volume>> {
    let path = dir.join(DESCRIPTION);
    let bytes = match fs::read(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        read => read.on("read", &path)?,
    };
    let volume: Volume = serde_json::from_slice(&bytes).on("read", &path)?;
    if volume.version > VERSION {
        let why =
            format!("the volume {} has the newer format {}; upgrade to use it", volume.name, volume.version);
        return Err(Kind::Conflict.because(why));
    }
    Ok(Some(volume))
}
