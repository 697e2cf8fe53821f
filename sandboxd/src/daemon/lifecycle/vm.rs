//! The traits between a sandbox's task and its VM, and their implementation on KVM.

use std::os::unix::net::UnixStream;
use std::path::Path;
use std::pin::Pin;
use std::sync::Arc;

use egressd::Access;
use tokio::io::AsyncReadExt;

use super::record::SandboxRecord;
use crate::daemon::labels::Labels;
use crate::daemon::refusal::Result;
use crate::{Options, Sandbox, Snapshot, Template, text};

/// What a VM starts from.
pub(crate) enum Origin {
    /// With `cold`, the template is booted, and its snapshot is not used.
    Template {
        template: Template,
        cold: bool,
    },
    Snapshot(Snapshot),
}

pub(crate) struct VmRequest<'a> {
    pub record: &'a SandboxRecord,
    pub origin: Origin,
    pub access: Access,
    pub setup: GuestSetup,
}

/// What a create asks of its guest. A fork or a resume asks nothing, as its snapshot has all of this.
#[derive(Default)]
pub(crate) struct GuestSetup {
    /// Variables for the guest's commands, beside those that a snapshot already has.
    pub env: Labels,
    /// A user that the guest must have.
    pub user: Option<String>,
    /// A directory that is made for the user if it is missing.
    pub workdir: Option<String>,
}

pub(crate) trait Hypervisor: Send + Sync {
    /// Blocks until the VM can run commands.
    fn start(&self, request: VmRequest<'_>) -> Result<Arc<dyn Vm>>;
}

pub(crate) type Exited = Pin<Box<dyn Future<Output = ()> + Send>>;

/// Every call but the last two may block.
pub(crate) trait Vm: Send + Sync {
    /// Pausing a paused VM does nothing.
    fn pause(&self) -> Result<()>;

    fn resume(&self) -> Result<()>;

    /// Stores the VM in the new folder `dir`. A running VM runs on.
    fn snapshot(&self, dir: &Path) -> Result<()>;

    /// A snapshot that lasts only while it is open, for forks.
    fn transient_snapshot(&self) -> Result<Snapshot>;

    /// Replaces what the guest may reach, and the secrets that the gateway adds for it.
    fn set_access(&self, access: Access) -> Result<()>;

    fn connect_to_agent(&self) -> Result<UnixStream>;

    /// Ends the VM, even while others refer to it.
    fn stop(&self);

    /// Why the VM has ended, if it has.
    fn exit_reason(&self) -> Option<String>;

    /// Completes when the VM has ended.
    fn exited(&self) -> Exited;
}

/// Starts real VMs.
pub(crate) struct Kvm {
    /// The isolation, the gateway and the scratch folder, which all sandboxes share.
    pub options: Options,
}

impl Hypervisor for Kvm {
    fn start(&self, request: VmRequest<'_>) -> Result<Arc<dyn Vm>> {
        let VmRequest { record, origin, access, setup } = request;
        let mut options = record
            .sizes()
            .apply_to(self.options.clone())
            .hostname(&record.id)
            .access(access)
            .env("E2B_SANDBOX", "true")
            .env("E2B_SANDBOX_ID", &record.id)
            .env("E2B_TEMPLATE_ID", &record.template);
        for (name, value) in setup.env {
            options = options.env(name, value);
        }
        let sandbox = match origin {
            Origin::Template { template, cold } => Sandbox::create(&template, &options.cold(cold))?,
            Origin::Snapshot(snapshot) => Sandbox::restore(&snapshot, &options)?,
        };
        if setup.user.is_some() || setup.workdir.is_some() {
            sandbox.ensure_dir(setup.user, setup.workdir.unwrap_or_else(|| "/".into()))?;
        }
        Ok(Arc::new(KvmVm(sandbox)))
    }
}

struct KvmVm(Sandbox);

impl Vm for KvmVm {
    fn pause(&self) -> Result<()> {
        Ok(self.0.pause()?)
    }

    fn resume(&self) -> Result<()> {
        Ok(self.0.resume()?)
    }

    fn snapshot(&self, dir: &Path) -> Result<()> {
        self.0.snapshot(dir)?;
        Ok(())
    }

    fn transient_snapshot(&self) -> Result<Snapshot> {
        Ok(self.0.transient_snapshot()?)
    }

    fn set_access(&self, access: Access) -> Result<()> {
        Ok(self.0.set_access(access)?)
    }

    fn connect_to_agent(&self) -> Result<UnixStream> {
        Ok(self.0.agent()?)
    }

    fn stop(&self) {
        self.0.end();
    }

    fn exit_reason(&self) -> Option<String> {
        self.0.ended().map(|error| text::explain(&error))
    }

    fn exited(&self) -> Exited {
        let socket = self.0.exit_notifier();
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
