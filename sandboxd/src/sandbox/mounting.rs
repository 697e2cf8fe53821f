//! Connects a guest's mounts to file servers: at first, and again whenever the guest has lost its servers.

use std::os::unix::net::UnixStream;
use std::time::Duration;

use guest_kernel::AGENT_PORT;
use guest_kernel::files::Mount as MountRequest;
use guest_kernel::wire::{self, Reply, Request};
use shared_folders::Identity;

use super::metadata::{Metadata, MountPoint};
use super::mount::{Mount, MountMode, Source, check_path};
use super::{Options, Sandbox};
use crate::worker::FileServer;
use crate::{Error, lock};

const MOUNT_TIMEOUT: Duration = Duration::from_secs(120);

pub(super) struct Served {
    mount: Mount,
    /// `None` while the source cannot be opened.
    server: Option<FileServer>,
    /// The folder that was last found at the source's path.
    folder: Option<Identity>,
}

impl Served {
    fn new(mount: Mount, server: Option<FileServer>) -> Self {
        Self { folder: mount.identity(), mount, server }
    }
}

/// A sandbox's sources, opened before its VM starts so that a missing one costs nothing.
pub(crate) struct OpenMounts {
    /// Those that the guest has already.
    known: Vec<(Mount, Source)>,
    /// The others, each after those that it lies within.
    new: Vec<(Mount, Source)>,
}

impl OpenMounts {
    /// Opens the mounts of `options`, which must include every mount in `metadata`.
    pub(crate) fn of(options: &Options, metadata: &Metadata) -> Result<Self, Error> {
        for MountPoint { path, mode, .. } in &metadata.mounts {
            if !options.mounts.iter().any(|mount| mount.path == *path && mount.mode == *mode) {
                return Err(Error::Invalid(format!(
                    "the snapshot has a mount at {path}:{mode}; give it a source again"
                )));
            }
        }
        let mut mounts = Self { known: Vec::new(), new: Vec::new() };
        for mount in &options.mounts {
            let source = mount.open()?;
            match metadata.mounts.iter().find(|point| point.path == mount.path) {
                Some(point) if point.is_file != source.rules.only.is_some() => {
                    let was = if point.is_file { "file" } else { "folder" };
                    let why = format!(
                        "{} is mounted at {}, and must be a {was}",
                        mount.source.display(),
                        mount.path
                    );
                    return Err(Error::Invalid(why));
                }
                Some(_) => mounts.known.push((mount.clone(), source)),
                None => mounts.new.push((mount.clone(), source)),
            }
        }
        mounts.new.sort_by(|(one, _), (other, _)| one.path.cmp(&other.path));
        Ok(mounts)
    }

    /// Like [`of`](Self::of), for a guest that boots from the snapshot's disk and so has no mount yet.
    pub(crate) fn for_reboot(options: &Options, metadata: &Metadata) -> Result<Self, Error> {
        let Self { mut known, new } = Self::of(options, metadata)?;
        // The agent finds a mount's changes by the order of mounting.
        known.sort_by_key(|(mount, _)| metadata.mounts.iter().position(|point| point.path == mount.path));
        known.extend(new);
        Ok(Self { known: Vec::new(), new: known })
    }
}

impl Sandbox {
    /// Does not wait for the guest, which may need its mounts before it can answer anything.
    pub(super) fn reconnect_mounts(&self, mounts: &mut OpenMounts) -> Result<(), Error> {
        for (mount, source) in mounts.known.drain(..) {
            let server = self.reconnect(&mount, source)?;
            lock(&self.mounts).push(Served::new(mount, Some(server)));
        }
        Ok(())
    }

    pub(crate) fn add_mounts(&self, mounts: OpenMounts) -> Result<(), Error> {
        for (mount, source) in mounts.new {
            let point = MountPoint {
                path: mount.path.clone(),
                mode: mount.mode,
                is_file: source.rules.only.is_some(),
            };
            let guest = self.ask_to_mount(&point, mount.user.clone())?;
            let server = self.start_server(&mount, source, guest)?;
            lock(&self.mounts).push(Served::new(mount, Some(server)));
            lock(&self.lifecycle).metadata.add_mount(point);
        }
        Ok(())
    }

    pub(crate) fn copy_on_write_mount(&self, path: &str) -> Result<Mount, Error> {
        let path = check_path(path)?;
        let mounts = lock(&self.mounts);
        let is_wanted = |mount: &&Mount| mount.path == path && mount.mode == MountMode::CopyOnWrite;
        let found = mounts.iter().map(|served| &served.mount).find(is_wanted);
        found
            .cloned()
            .ok_or_else(|| Error::NotFound(format!("the sandbox has no copy-on-write mount at {path}")))
    }

    /// Returns the connection that the mount's requests come on.
    fn ask_to_mount(&self, point: &MountPoint, user: Option<String>) -> Result<UnixStream, Error> {
        let request = Request::Mount(MountRequest {
            path: point.path.clone(),
            is_file: point.is_file,
            is_read_only: point.mode == MountMode::ReadOnly,
            is_copy_on_write: point.mode == MountMode::CopyOnWrite,
            user,
        });
        let (reply, guest) = self.call(Some(MOUNT_TIMEOUT), |stream| {
            wire::send(&stream, &request)?;
            let reply = wire::receive(&stream)?;
            stream.set_read_timeout(None)?;
            Ok((reply, stream))
        })?;
        match reply {
            Reply::Done => Ok(guest),
            Reply::Failed(why) if why.starts_with(wire::UNREADABLE_REQUEST) => {
                Err(Error::Invalid("the snapshot's guest is from a release that had no mounts".into()))
            }
            refusal => Err(Error::Invalid(guest_kernel::Error::from(refusal).to_string())),
        }
    }

    fn start_server(&self, mount: &Mount, source: Source, guest: UnixStream) -> Result<FileServer, Error> {
        FileServer::start(&self.isolation, guest, source.dir, source.rules, mount.allowance.clone())
    }

    fn reconnect(&self, mount: &Mount, source: Source) -> Result<FileServer, Error> {
        self.start_server(mount, source, self.offer_connection(&mount.path, true)?)
    }

    fn offer_connection(&self, path: &str, is_served: bool) -> Result<UnixStream, Error> {
        let guest = self.worker.connect(AGENT_PORT)?;
        wire::send(&guest, &Request::Reconnect { path: path.into(), is_served })
            .map_err(guest_kernel::Error::from)?;
        Ok(guest)
    }

    /// Serves the mounts of a VM that runs already, and so cannot be refused. A mount that has no source fails.
    #[cfg(feature = "cli")]
    pub(super) fn adopt_mounts(&self, options: &Options, points: &[MountPoint]) {
        for point in points {
            match options.mounts.iter().find(|mount| mount.path == point.path) {
                Some(mount) => lock(&self.mounts).push(Served::new(mount.clone(), self.serve_or_cut(mount))),
                // A failure means that the VM has ended.
                None => _ = self.offer_connection(&point.path, false),
            }
        }
    }

    fn serve_or_cut(&self, mount: &Mount) -> Option<FileServer> {
        let served = mount.open().and_then(|source| self.reconnect(mount, source));
        served.inspect_err(|_| _ = self.offer_connection(&mount.path, false)).ok()
    }

    /// Replaces each server that has died, and serves each source that has come back or been replaced.
    pub(super) fn mend_mounts(&self) {
        for Served { mount, server, folder } in lock(&self.mounts).iter_mut() {
            let is_replaced = mount.identity().is_some_and(|found| folder.replace(found) != Some(found));
            match server {
                Some(running) if !running.has_ended() && !is_replaced => {}
                Some(_) => *server = self.serve_or_cut(mount),
                None => *server = mount.open().and_then(|source| self.reconnect(mount, source)).ok(),
            }
        }
    }
}
