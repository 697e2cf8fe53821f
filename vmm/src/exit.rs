//! Why a VM stopped.

use std::fmt;

/// Why a VM stopped.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum Exit {
    /// The guest powered off or halted.
    Shutdown,
    /// The guest asked for a reboot. Booting it again is the embedder's choice.
    Reboot,
    /// The guest's kernel panicked. [`Vm::console_tail`](crate::Vm::console_tail) holds the panic message.
    GuestPanic,
    /// The guest's CPU met an exception while handling a double fault.
    TripleFault,
    /// KVM could not run the guest.
    KvmError(String),
    /// One of the VM's own threads failed.
    VmmError(String),
    /// [`Vm::stop`](crate::Vm::stop) was called.
    Stopped,
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Shutdown => f.write_str("the guest shut down"),
            Self::Reboot => f.write_str("the guest asked for a reboot"),
            Self::GuestPanic => f.write_str("the guest's kernel panicked"),
            Self::TripleFault => f.write_str("the guest crashed with a triple fault"),
            Self::KvmError(cause) => write!(f, "KVM cannot run the guest: {cause}"),
            Self::VmmError(cause) => write!(f, "the VMM failed: {cause}"),
            Self::Stopped => f.write_str("it was told to stop"),
        }
    }
}
