//! The hypervisor that runs real VMs.

use std::collections::BTreeSet;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use egressd::Access;
use tokio::io::AsyncReadExt;

use super::record::SandboxRecord;
use super::vm::{Exited, Hypervisor, Origin, Reserve, Vm, VmRequest, has_memory};
use crate::daemon::refusal::{Kind, Result};
use crate::sandbox::{Consumption, Scope, WorkerFiles, WorkersDir};
use crate::worker::Adoption;
use crate::{Cache, Error, Mount, Options, Sandbox, Snapshot, random, text};

pub(crate) struct Kvm {
    /// The isolation, the gateway and the scratch folder, which all sandboxes share.
    pub options: Options,
    pub workers: Arc<WorkersDir>,
    /// How long a VM runs on with no daemon. With zero, new VMs end with this daemon.
    pub orphan_timeout: Duration,
}

impl Hypervisor for Kvm {
    fn start(&self, request: VmRequest<'_>) -> Result<Arc<dyn Vm>> {
        let VmRequest { record, origin, access, mounts, setup } = request;
        let mut options = record
            .sizes()
            .apply_to(self.options.clone())
            .hostname(&record.id)
            .access(access)
            .env("E2B_SANDBOX", "true")
            .env("E2B_SANDBOX_ID", &record.id)
            .env("E2B_TEMPLATE_ID", &record.template);
        options.mounts = mounts;
        for (name, value) in setup.env {
            options = options.env(name, value);
        }
        let sandbox = match origin {
            Origin::Template { template, cold } => Sandbox::create(&template, &options.cold(cold))?,
            Origin::Snapshot(snapshot) if has_memory(&snapshot) => Sandbox::restore(&snapshot, &options)?,
            Origin::Snapshot(snapshot) | Origin::Disk(snapshot) => {
                let id = record.id.clone();
                let cache =
                    Cache::default().on_progress(move |line| tracing::warn!(sandbox = id, line, "rebooting"));
                Sandbox::reboot(&snapshot, &cache, &options)?
            }
        };
        if setup.user.is_some() || setup.workdir.is_some() {
            sandbox.ensure_dir(setup.user, setup.workdir.unwrap_or_else(|| "/".into()))?;
        }
        if self.orphan_timeout.is_zero() {
            return Ok(Arc::new(KvmVm { sandbox, files: None }));
        }
        let files = self.workers.files_of(&random::id());
        sandbox.outlive_process(&files, self.orphan_timeout).inspect_err(|_| files.remove())?;
        Ok(Arc::new(KvmVm { sandbox, files: Some(files) }))
    }

    fn orphans(&self) -> Result<BTreeSet<String>> {
        Ok(self.workers.names()?)
    }

    fn adopt(
        &self,
        worker: &str,
        record: &SandboxRecord,
        access: Access,
        mounts: Vec<Mount>,
    ) -> Result<Adoption<Arc<dyn Vm>>> {
        let files = self.workers.files_of(worker);
        let mut options = self.options.clone().access(access);
        options.mounts = mounts;
        let is_paused = !record.state.is_running();
        Ok(match Sandbox::adopt(&files, &options, self.orphan_timeout, is_paused)? {
            Adoption::Adopted(sandbox) => Adoption::Adopted(Arc::new(KvmVm { sandbox, files: Some(files) })),
            Adoption::Gone(why) => Adoption::Gone(why),
        })
    }

    fn end_orphan(&self, worker: &str) -> Result<()> {
        Ok(Sandbox::end_orphan(&self.workers.files_of(worker))?)
    }
}

struct KvmVm {
    sandbox: Sandbox,
    /// `None` if the VM ends with this daemon.
    files: Option<WorkerFiles>,
}

impl Vm for KvmVm {
    fn worker(&self) -> Option<String> {
        self.files.as_ref().map(|files| files.name.clone())
    }

    fn private_mib(&self) -> Option<u64> {
        self.sandbox.private_mib()
    }

    fn consumption(&self) -> Consumption {
        self.sandbox.consumption()
    }

    fn pause(&self) -> Result<()> {
        Ok(self.sandbox.pause()?)
    }

    fn resume(&self) -> Result<()> {
        Ok(self.sandbox.resume()?)
    }

    fn snapshot(&self, dir: &Path, scope: Scope, reserve: Reserve) -> Result<()> {
        match self.sandbox.save(dir, scope, reserve == Reserve::Use) {
            Ok(_) => Ok(()),
            Err(Error::Agent(error)) => Err(Kind::Capacity.because(format!(
                "the guest's agent does not answer, so the sandbox is left as it was: {error}"
            ))),
            Err(error) => Err(error.into()),
        }
    }

    fn transient_snapshot(&self) -> Result<Snapshot> {
        Ok(self.sandbox.transient_snapshot()?)
    }

    fn set_access(&self, access: Access) -> Result<()> {
        Ok(self.sandbox.set_access(access)?)
    }

    fn connect_to_agent(&self) -> Result<UnixStream> {
        Ok(self.sandbox.agent()?)
    }

    fn stop(&self) {
        self.sandbox.end();
        if let Some(files) = &self.files {
            files.remove();
        }
    }

    fn stop_without_waiting(&self) {
        self.sandbox.begin_to_end();
        self.stop();
    }

    fn exit_reason(&self) -> Option<String> {
        self.sandbox.ended().map(|error| text::explain(&error))
    }

    fn exited(&self) -> Exited {
        let socket = self.sandbox.exit_notifier();
        Box::pin(async move {
            match socket.and_then(tokio::net::UnixStream::from_std) {
                // A byte, the end of the stream and an error all mean the same.
                Ok(mut socket) => _ = socket.read_u8().await,
                // The host is out of descriptors. The task asks again after its next job.
                Err(_) => std::future::pending().await,
            }
        })
    }
}
