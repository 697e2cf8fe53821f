//! Starts every thread of a VM, each in the jail of its kind.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use jailer::{AllowList, ThreadJail};

use crate::control::{Control, lock};
use crate::error::Doing;
use crate::{Error, Exit, kick};

const STACK_SIZE: usize = 512 * 1024;

const KVM_RUN: u32 = 0xae80;
const TUNSETOFFLOAD: u32 = 0x4004_54d0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    /// Runs guest code and answers its register accesses.
    Vcpu,
    /// Serves the virtqueues, on descriptors that are already open.
    Devices,
}

impl Kind {
    pub(crate) fn allow_list(self) -> AllowList {
        // Any thread may stop the VM: it writes to an eventfd and kicks the vCPUs of this process.
        let any_thread = AllowList::new()
            .call(libc::SYS_write)
            .call_with(libc::SYS_tgkill, &[(0, std::process::id()), (2, kick::SIGNAL.cast_unsigned())]);
        match self {
            Self::Vcpu => any_thread.ioctl(KVM_RUN).call(libc::SYS_rt_sigtimedwait),
            Self::Devices => any_thread
                .calls(&[libc::SYS_epoll_ctl, libc::SYS_epoll_pwait, libc::SYS_epoll_wait])
                .calls(&[libc::SYS_read, libc::SYS_readv, libc::SYS_writev])
                .calls(&[libc::SYS_pread64, libc::SYS_pwrite64])
                .calls(&[libc::SYS_preadv, libc::SYS_pwritev, libc::SYS_fallocate, libc::SYS_fdatasync])
                .calls(&[libc::SYS_recvfrom, libc::SYS_recvmsg, libc::SYS_sendmsg, libc::SYS_sendto])
                .calls(&[libc::SYS_fstatfs, libc::SYS_shutdown])
                .call_with(libc::SYS_socketpair, &[(0, libc::AF_UNIX.cast_unsigned())])
                .ioctl(TUNSETOFFLOAD),
        }
    }

    pub(crate) fn jail(self) -> Result<Arc<ThreadJail>, Error> {
        ThreadJail::new(self.allow_list()).map(Arc::new).map_err(|error| Error::Jail(error.into()))
    }
}

type Run = dyn FnMut() -> Option<Exit> + Send;

/// Hands a thread its work, which does not yet exist when the thread starts.
#[derive(Clone, Default)]
pub(crate) struct WorkSlot(Arc<Mutex<Option<Box<Run>>>>);

impl WorkSlot {
    /// `run` is called whenever the VM is meant to be running. It returns `None` when it was interrupted, or
    /// the reason to stop the VM.
    pub(crate) fn fill(self, run: impl FnMut() -> Option<Exit> + Send + 'static) {
        *lock(&self.0) = Some(Box::new(run));
    }
}

/// The threads of one VM. Dropping this stops and joins them.
pub(crate) struct Threads {
    pub(crate) control: Arc<Control>,
    handles: Vec<JoinHandle<()>>,
}

impl Threads {
    pub(crate) fn new(control: Control) -> Self {
        Self { control: Arc::new(control), handles: Vec::new() }
    }

    /// Starts a thread, which enters its jail and parks. Fill the returned slot before the VM runs.
    pub(crate) fn start(
        &mut self,
        kind: Kind,
        name: String,
        jail: Option<Arc<ThreadJail>>,
    ) -> Result<WorkSlot, Error> {
        let control = Arc::clone(&self.control);
        let slot = WorkSlot::default();
        let work = slot.clone();
        let body = move || thread_main(kind, &control, jail, &work);
        let handle = thread::Builder::new().name(name).stack_size(STACK_SIZE).spawn(body);
        self.handles.push(handle.doing("start a thread for the VM")?);
        Ok(slot)
    }
}

fn thread_main(kind: Kind, control: &Control, jail: Option<Arc<ThreadJail>>, work: &WorkSlot) {
    kick::block_all_signals();
    if kind == Kind::Vcpu {
        control.add_vcpu_thread(rustix::thread::gettid());
    }
    if let Some(jail) = jail {
        control.report_jail(jail.enter());
    }
    // The thread parks here until the VM is assembled, and by then the slot is filled.
    if !control.may_run() {
        return;
    }
    let Some(mut run) = lock(&work.0).take() else { return };
    while control.may_run() {
        match catch_unwind(AssertUnwindSafe(&mut run)) {
            Ok(None) => {}
            Ok(Some(exit)) => control.stop(exit),
            Err(_) => control.stop(Exit::VmmError(format!("a thread of kind {kind:?} panicked"))),
        }
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.control.stop(Exit::Stopped);
        for handle in self.handles.drain(..) {
            // A panic has already become the VM's exit reason.
            let _ = handle.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io;
    use std::os::unix::net::{UnixDatagram, UnixStream};
    use std::sync::mpsc;
    use std::time::Duration;

    use super::*;

    fn run_on(kind: Kind, run: impl FnMut() -> Option<Exit> + Send + 'static) -> Exit {
        let mut threads = Threads::new(Control::new(1, devices::EventLoop::new(&[]).unwrap().waker()));
        threads.start(kind, "test".into(), Some(kind.jail().unwrap())).unwrap().fill(run);
        threads.control.pause().unwrap();
        threads.control.resume();
        threads.control.wait(Duration::MAX).unwrap()
    }

    #[test]
    fn forbidden_calls_fail_on_each_kind_of_thread_and_the_process_lives() {
        for kind in [Kind::Vcpu, Kind::Devices] {
            let (socket, _peer) = UnixStream::pair().unwrap();
            let (sender, results) = mpsc::channel();
            let exit = run_on(kind, move || {
                let attempts = [
                    ("open", std::fs::File::open("/etc/passwd").map(drop)),
                    ("socket", UnixDatagram::unbound().map(drop)),
                    ("spawn", std::process::Command::new("/bin/true").status().map(drop)),
                    ("thread", thread::Builder::new().spawn(|| ()).map(drop)),
                    ("ioctl", rustix::io::ioctl_fionread(&socket).map(drop).map_err(io::Error::from)),
                    (
                        "kill",
                        rustix::process::test_kill_process(rustix::process::getpid())
                            .map_err(io::Error::from),
                    ),
                ];
                sender.send(attempts).unwrap();
                Some(Exit::Shutdown)
            });
            assert_eq!(exit, Exit::Shutdown);
            for (call, result) in results.recv().unwrap() {
                assert_eq!(
                    result.map_err(|e| e.raw_os_error()),
                    Err(Some(libc::EPERM)),
                    "{call} on {kind:?}"
                );
            }
        }
    }

    #[test]
    fn a_panic_on_a_jailed_thread_stops_only_its_vm() {
        assert!(matches!(run_on(Kind::Devices, || panic!("a bug")), Exit::VmmError(_)));
    }
}
