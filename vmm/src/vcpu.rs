//! The loop of a vCPU thread.

use kvm_ioctls::{VcpuExit, VcpuFd};

use crate::bus::Bus;
use crate::{Exit, kick};

/// At a limit on tasks, KVM returns `EAGAIN` before it checks for a kick, so endless retries would hang
/// a pause.
const MAX_RETRIES: u32 = 10_000;

/// Runs the guest until it stops the VM, or until a kick (`None`).
///
/// KVM completes a port or memory access only on the next entry. Returning for a kick alone means that
/// a parked vCPU is never half-way through an instruction.
pub(crate) fn run(vcpu: &mut VcpuFd, bus: &Bus) -> Option<Exit> {
    let mut retries = 0;
    loop {
        match vcpu.run() {
            Ok(VcpuExit::MmioRead(address, data)) => bus.read_memory(address, data),
            Ok(VcpuExit::MmioWrite(address, data)) => bus.write_memory(address, data),
            Ok(VcpuExit::IoIn(port, data)) => bus.read_port(port, data),
            Ok(VcpuExit::IoOut(port, data)) => {
                if let Some(exit) = bus.write_port(port, data) {
                    return Some(exit);
                }
            }
            Ok(VcpuExit::Shutdown) => return Some(Exit::TripleFault),
            Ok(VcpuExit::InternalError) => {
                return Some(Exit::KvmError("it cannot emulate what the guest did".into()));
            }
            Ok(VcpuExit::FailEntry(reason, _)) => {
                return Some(Exit::KvmError(format!("the CPU refused to enter it, with reason {reason:#x}")));
            }
            Ok(other) => return Some(Exit::KvmError(format!("unexpected exit {other:?}"))),
            // A secondary vCPU has just been started by the first, or else KVM cannot start its own task.
            Err(error) if error.errno() == libc::EAGAIN && retries < MAX_RETRIES => retries += 1,
            Err(error) if error.errno() == libc::EINTR => {
                kick::clear_pending();
                return None;
            }
            Err(error) => return Some(Exit::KvmError(error.to_string())),
        }
    }
}
