//! Shows what a sandbox has changed in a copy-on-write mount. The guest reports that, and is hostile.

use std::net::Shutdown;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use axum::extract::{Path, State};

use super::ApiState;
use super::extract::{Caller, Json, Query};
use super::guest::Channel;
use crate::daemon::{Kind, Lane, MountRecord, MountSource, Result, SandboxRecord};
use crate::error::Doing;
use crate::sandbox::Failure;
use crate::sandbox::changes::Changes;
use crate::sandbox::changes::patch::quote;
use crate::sandbox::mount::check_path;
use crate::schema::console::{ChangedFile, Diff, DiffQuery};
use crate::{FilePatch, MountMode, text};

const MAX_FILES: usize = 1000;
const MAX_PATCH_BYTES: usize = 8 << 20;
const TIMEOUT: Duration = Duration::from_secs(120);

pub(super) async fn get(
    State(api): ApiState,
    caller: Caller,
    Path(id): Path<String>,
    Query(query): Query<DiffQuery>,
) -> Result<Json<Diff>> {
    let record = api.daemon.sandboxes.find(&caller.tenant, &id)?;
    let mount = choose(&record, query.path.as_deref())?.clone();
    let _only_diff_of_tenant = api.diffs.lock(&record.tenant).await;

    let agent = Channel::open(&api, &record).await?.into_stream().into_std().doing("use a socket")?;
    agent.set_nonblocking(false).doing("use a socket")?;
    let same_connection = agent.try_clone().doing("use a socket")?;
    let compare = move || {
        compare(agent, &mount).map_err(|error| {
            let cause = text::last_lines(&format!("{:.4096}", error.to_string()), 1);
            Kind::Unreachable.because(format!("cannot get the changes in {}: {cause}", mount.path))
        })
    };
    let comparing = api.daemon.tenants.threads.run(&record.tenant, Lane::Traffic, compare);
    let Ok(diff) = tokio::time::timeout(TIMEOUT, comparing).await else {
        // This ends the thread's next read.
        let _ = same_connection.shutdown(Shutdown::Both);
        return Err(
            Kind::Deadline.because("the sandbox has not sent its changes in 2 minutes; try `sandboxd diff`")
        );
    };
    Ok(Json(diff?))
}

fn choose<'a>(record: &'a SandboxRecord, path: Option<&str>) -> Result<&'a MountRecord> {
    let mut mounts =
        Vec::from_iter(record.mounts.iter().filter(|mount| mount.mode == MountMode::CopyOnWrite));
    if mounts.is_empty() {
        return Err(Kind::Invalid.because("the sandbox has no cow mount"));
    }
    let paths = Vec::from_iter(mounts.iter().map(|mount| mount.path.as_str())).join(", ");
    if let Some(path) = path.map(check_path).transpose()? {
        mounts.retain(|mount| mount.path == path);
    }
    match mounts[..] {
        [mount] => Ok(mount),
        _ => Err(Kind::Invalid.because(format!("`path` must be one of the sandbox's cow mounts: {paths}"))),
    }
}

/// Both sides come from the guest, so the daemon opens no file of the host. It blocks.
fn compare(agent: UnixStream, mount: &MountRecord) -> std::result::Result<Diff, Failure> {
    let mut changes = Changes::fetch_bounded(agent, &mount.path)?;
    let (MountSource::Host(source) | MountSource::Volume(source)) = &mount.source;
    let mut diff = Diff { path: mount.path.clone(), files: Vec::new(), truncated: false };
    let mut patch_bytes = 0;
    let outcome = changes.each_patch(None, source.as_ref(), true, |patch| {
        let file = describe(&patch);
        patch_bytes += file.patch.as_ref().map_or(0, String::len);
        if diff.files.len() == MAX_FILES || patch_bytes > MAX_PATCH_BYTES {
            diff.truncated = true;
            return Err("the diff is full".into());
        }
        diff.files.push(file);
        Ok(())
    });
    if !diff.truncated {
        outcome?;
    }
    Ok(diff)
}

fn describe(patch: &FilePatch) -> ChangedFile {
    ChangedFile {
        path: quote(patch.path.as_os_str().as_bytes()),
        binary: patch.is_binary,
        insertions: patch.insertions,
        deletions: patch.deletions,
        patch: (!patch.is_binary).then(|| String::from_utf8_lossy(&patch.text).into_owned()),
    }
}
