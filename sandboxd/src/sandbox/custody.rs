//! Lets a sandbox's VM outlive this process, and takes over a VM that has outlived another process.
//!
//! A record holds all that only this process knows. What has no name, such as the layers of a fork and the gateway's
//! end of the network, the worker keeps open. The record identifies each such file, as a worker is not trusted.

use std::fs::File;
use std::os::fd::AsFd;
use std::time::Duration;

use egressd::{Link, Saved};
use guest_kernel::Setup;
use serde::{Deserialize, Serialize};
use snapshot::{Contents, FileId, Inventory};
use vmm::Protection;
use vmm::worker::Lineage;

use super::workers_dir::WorkerFiles;
use super::{Lifecycle, Metadata, Sandbox, network};
use crate::error::Doing;
use crate::worker::{Adoption, Orphan, ProcessRecord, Terms};
use crate::{Error, Options, lock, random, text};

/// The version of the record, of the gateway's journal, and of the protocol that the worker speaks.
const VERSION: u32 = 1;

/// Stored as JSON.
#[derive(Clone, Serialize, Deserialize)]
struct Record {
    version: u32,
    /// The directory that the record was written in. A copy of the data directory has no claim to the worker.
    dir: FileId,
    key: [u8; 32],
    process: ProcessRecord,
    missing_protections: Vec<Protection>,
    /// The gateway's end of the frame socket.
    frames: FileId,
    /// The file that takes the guest's writes.
    #[serde(default)]
    scratch: Option<FileId>,
    /// The gateway's journal, once there is one, is newer than the network's state in here.
    metadata: Metadata,
    /// The parent of the next snapshot, and the first generation of changes that the parent lacks.
    parent: Inventory,
    since: u64,
}

#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

impl Record {
    /// `None` if the record is a copy, or is missing or damaged, as after a crash of the host.
    fn read(files: &WorkerFiles) -> Result<Option<Self>, Error> {
        let Some(bytes) = files.read_record()? else { return Ok(None) };
        if let Ok(Versioned { version }) = serde_json::from_slice(&bytes)
            && version > VERSION
        {
            let why =
                format!("the worker {} has the newer format {version}; upgrade to adopt it", files.name);
            return Err(Error::Vm(why));
        }
        Ok(serde_json::from_slice(&bytes).ok().filter(|record: &Self| record.dir == files.dir_id()))
    }

    fn write(&self, files: &WorkerFiles) -> Result<(), Error> {
        files.write_record(&serde_json::to_vec(self).doing("describe the VM's worker")?)
    }
}

/// What a sandbox that outlives this process has on record.
pub(super) struct Custody {
    files: WorkerFiles,
    record: Record,
    /// The contents that the record names, which the worker holds open.
    parent: Contents,
}

impl Sandbox {
    /// From now on only [`end`](Self::end) ends the VM, or `orphan_timeout` passing with no daemon.
    pub(crate) fn outlive_process(&self, files: &WorkerFiles, orphan_timeout: Duration) -> Result<(), Error> {
        let mut lifecycle = lock(&self.lifecycle);
        let parent = lifecycle.lineage.parent().clone();
        let frames = self.gateways_socket()?;
        self.link.keep_journal(files.journal_path());
        let record = Record {
            version: VERSION,
            dir: files.dir_id(),
            key: random::bytes(),
            process: self.worker.process_record()?,
            missing_protections: self.missing_protections(),
            frames: FileId::of(&frames).doing("identify the network's socket")?,
            scratch: lock(&self.scratch_file).as_ref().and_then(|file| FileId::of(file).ok()),
            metadata: Metadata { network: self.link.save(), ..lifecycle.metadata.clone() },
            parent: inventory_of(&parent)?,
            since: lifecycle.lineage.since(),
        };
        record.write(files)?;
        self.hold(&frames, &[&parent])?;
        self.worker.outlive(&files.listen()?, Terms { key: record.key, orphan_timeout })?;
        lifecycle.custody = Some(Custody { files: files.clone(), record, parent });
        Ok(())
    }

    fn gateways_socket(&self) -> Result<File, Error> {
        Ok(self.link.clone_socket().doing("share the network's socket")?.into())
    }

    fn hold(&self, frames: &File, contents: &[&Contents]) -> Result<(), Error> {
        // A copy, so that nobody who measures the file waits for the worker to read this.
        let scratch = lock(&self.scratch_file).clone();
        let mut fds = vec![frames.as_fd()];
        fds.extend(scratch.as_ref().map(AsFd::as_fd));
        fds.extend(contents.iter().flat_map(|contents| contents.files()).map(AsFd::as_fd));
        self.worker.hold(&fds)
    }

    /// Records the parent of the next snapshot. After a failure the record still has an ancestor, which serves too.
    pub(super) fn record_lineage(&self, lifecycle: &mut Lifecycle) -> Result<(), Error> {
        let Lifecycle { custody: Some(custody), lineage, .. } = lifecycle else { return Ok(()) };
        let parent = lineage.parent();
        let record =
            Record { parent: inventory_of(parent)?, since: lineage.since(), ..custody.record.clone() };
        let frames = self.gateways_socket()?;
        // Whenever this process ends, the worker has the files that the record then names.
        self.hold(&frames, &[&custody.parent, parent])?;
        record.write(&custody.files)?;
        custody.record = record;
        custody.parent = parent.clone();
        self.hold(&frames, &[parent])
    }

    /// Takes over the VM of an earlier process, with the access in `options`, and leaves it paused or running.
    pub(crate) fn adopt(
        files: &WorkerFiles,
        options: &Options,
        orphan_timeout: Duration,
        is_paused: bool,
    ) -> Result<Adoption<Self>, Error> {
        let gone = || Ok(Adoption::Gone("its worker has ended".into()));
        let Some(record) = Record::read(files)? else { return gone() };
        let Some(orphan) = Orphan::find(&record.process, &files.socket_path())? else { return gone() };
        let _deadline = orphan.start_deadline()?;
        let terms = Terms { key: record.key, orphan_timeout };
        let size = record.metadata.size();
        let (worker, held) =
            match orphan.adopt(&record.process, terms, size, record.missing_protections.clone())? {
                Adoption::Adopted(adopted) => adopted,
                Adoption::Gone(why) => return Ok(Adoption::Gone(why)),
            };
        let (frames, parent) = match pick_files(&record, &held) {
            Ok(picked) => picked,
            Err(error) if error.is_exhaustion() => return Err(error),
            Err(error) => return Ok(Adoption::Gone(text::explain(&error))),
        };
        let link = rejoin_gateway(files, &record, options, frames)?;
        let lineage = Lineage::continued(parent.clone(), record.since);
        let sandbox = Self::new(worker, link, lineage, record.metadata.clone(), options);
        sandbox.watch_scratch_file(record.scratch.and_then(|id| id.find(&held).ok()));
        sandbox.adopt_mounts(options, &record.metadata.mounts);
        lock(&sandbox.lifecycle).custody = Some(Custody { files: files.clone(), record, parent });
        // The last daemon may have ended in the midst of a pause, a snapshot or a change of access.
        let settled =
            sandbox.force_state(is_paused).and_then(|()| sandbox.set_access(options.access.clone()));
        match settled {
            Err(error) if error.is_exhaustion() => Err(error),
            // The caller learns of a guest's end in the usual way, and a guest may refuse to answer.
            Ok(()) | Err(_) => Ok(Adoption::Adopted(sandbox)),
        }
    }

    /// Ends the VM that an earlier process left, if that VM still runs, and removes its files.
    pub(crate) fn end_orphan(files: &WorkerFiles) -> Result<(), Error> {
        if let Some(record) = Record::read(files)? {
            Orphan::end(&record.process, &files.socket_path())?;
        }
        files.remove();
        Ok(())
    }
}

impl Custody {
    pub(super) fn record_placeholders(&mut self, metadata: &Metadata) -> Result<(), Error> {
        if self.record.metadata.placeholders == metadata.placeholders {
            return Ok(());
        }
        let mut record = self.record.clone();
        record.metadata.placeholders = metadata.placeholders.clone();
        record.write(&self.files)?;
        self.record = record;
        Ok(())
    }
}

/// Gives the guest its network back, with the addresses that it knows. Its open connections are reset.
fn rejoin_gateway(
    files: &WorkerFiles,
    record: &Record,
    options: &Options,
    frames: File,
) -> Result<Link, Error> {
    let mut metadata = record.metadata.clone();
    let journal = files.journal_path();
    match Saved::from_journal(&journal).on("read", &journal) {
        Ok(Some(newer)) => metadata.network = newer,
        Err(error) if error.is_exhaustion() => return Err(error),
        // After damage, an address that the guest remembers may stand for another name that the guest may reach.
        Ok(None) | Err(_) => {}
    }
    let (access, _) = network::keep_placeholders(options.access.clone(), &mut metadata, Setup::new())?;
    let link = network::join(&options.chosen_gateway()?, access, &mut metadata, frames.into())?;
    link.keep_journal(journal);
    // The link may have answered a waiting query already. If this fails, the next entry writes it whole.
    let _ = link.write_journal();
    Ok(link)
}

fn inventory_of(contents: &Contents) -> Result<Inventory, Error> {
    Inventory::of(contents).doing("identify the VM's layers")
}

/// Finds the gateway's socket and the parent of the next snapshot among the files that a worker has handed over.
fn pick_files(record: &Record, held: &[File]) -> Result<(File, Contents), Error> {
    let frames = record.frames.find(held).doing("take the network's socket from the worker")?;
    Ok((frames, record.parent.open(held)?))
}
