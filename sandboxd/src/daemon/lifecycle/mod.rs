//! The life of each sandbox.
//!
//! A sandbox has one task, which owns its record and its VM, and exists before the VM does. [`Sandboxes`] finds the
//! task and queues a job for it. The job acts on the [`Vm`], asks [`State::after`] for the next state, stores the
//! record, and emits an [`Event`].

#![deny(clippy::wildcard_enum_match_arm)]

mod context;
mod egress;
mod handle;
mod hooks;
mod kvm;
mod managed;
mod record;
mod sandboxes;
mod state;
mod task;
mod timeline;
mod vm;

pub(super) use self::context::Services;
pub(super) use self::egress::AccessResolver;
pub(crate) use self::egress::{Egress, Grant, Proxy, ProxyTls};
pub(super) use self::handle::Reply;
pub(super) use self::hooks::Fence;
pub(crate) use self::hooks::{Event, Listener};
pub(super) use self::kvm::Kvm;
pub(super) use self::managed::{Checkpoint, Managed};
pub(crate) use self::record::{Idempotency, Ingress, NOT_RUNNING, PublishedPort, SandboxRecord, not_found};
pub(crate) use self::sandboxes::Sandboxes;
pub(super) use self::sandboxes::Shedder;
pub(crate) use self::state::{Cause, State};
pub(super) use self::timeline::{Ancestor, PointKind, check_kept_count};
pub(crate) use self::timeline::{Place, Timeline, sandbox_of_checkpoint};
pub(crate) use self::vm::{GuestSetup, Hypervisor, Origin, Vm};
#[cfg(test)]
pub(crate) use self::{
    state::ResumeAs,
    vm::{Exited, Reserve, VmRequest},
};
