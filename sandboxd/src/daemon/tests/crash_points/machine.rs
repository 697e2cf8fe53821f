//! A host whose files are under the supervisor, so that it can lose power.

use std::fs;
use std::panic::resume_unwind;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock, Mutex, mpsc};
use std::thread;

use fastrand::Rng;

use super::calls;
use super::disk::Disk;
use super::seccomp::Listener;
use super::supervisor::{Crash, Supervisor, Trace};
use crate::daemon::tests::host::{GATEWAY, Host};
use crate::lock;

/// Work for the supervisor's own files, which must not run under the filter.
type Job = Box<dyn FnOnce() + Send>;

pub(super) struct Machine {
    pub host: Host,
    /// The data directory's parent, so that the data directory's own entry can be lost too.
    root: PathBuf,
    supervisor: Arc<Mutex<Supervisor>>,
    jobs: mpsc::Sender<Job>,
}

/// Runs `test` on a thread of its own. Only that thread, and those that it starts, are under the filter.
pub(super) fn with_machine(test: impl FnOnce(&mut Machine) + Send) {
    // All tests share the gateway's threads, so those must not inherit the filter.
    LazyLock::force(&GATEWAY);
    let root = tempfile::tempdir_in("/dev/shm").unwrap();
    let root_path = root.path().canonicalize().unwrap();
    let supervisor = Arc::new(Mutex::new(Supervisor::new(root_path.clone())));
    let send_listener = start_answering(Arc::clone(&supervisor));
    let (jobs, queue) = mpsc::channel::<Job>();

    thread::scope(|scope| {
        let filtered = scope.spawn(move || {
            let listener =
                Listener::install(calls::numbers()).expect("this test needs seccomp's notifications");
            send_listener.send(listener).unwrap();
            let data_dir =
                tempfile::Builder::new().prefix("data").rand_bytes(0).tempdir_in(&root_path).unwrap();
            test(&mut Machine { host: Host::unstarted(data_dir), root: root_path, supervisor, jobs });
        });
        for job in queue {
            job();
        }
        if let Err(panic) = filtered.join() {
            resume_unwind(panic);
        }
    });
}

/// Starts the thread that answers the calls of the listener that it is sent.
fn start_answering(supervisor: Arc<Mutex<Supervisor>>) -> mpsc::Sender<Listener> {
    let (sender, receiver) = mpsc::channel::<Listener>();
    thread::spawn(move || {
        let Ok(listener) = receiver.recv() else { return };
        while let Some(request) = listener.receive() {
            let answer = lock(&supervisor).answer(&request);
            listener.answer(&request, answer);
        }
    });
    sender
}

impl Machine {
    /// Runs `work` outside the filter, while the daemon's calls wait.
    pub(super) fn supervise<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Supervisor) -> T + Send + 'static,
    ) -> T {
        let supervisor = Arc::clone(&self.supervisor);
        let (sender, result) = mpsc::channel();
        self.jobs.send(Box::new(move || _ = sender.send(work(&mut lock(&supervisor))))).unwrap();
        result.recv().unwrap()
    }

    /// Counts the steps of `operation`, and injects the fault that `trace` has.
    pub(super) fn trace<T>(&mut self, trace: Trace, operation: impl FnOnce(&mut Self) -> T) -> (T, Trace) {
        self.supervise(|supervisor| supervisor.trace = Some(trace));
        let outcome = operation(self);
        (outcome, self.supervise(|supervisor| supervisor.trace.take().unwrap()))
    }

    /// The disk, with the page cache, as it is now.
    pub(super) fn disk(&self) -> Disk {
        let root = self.root.clone();
        self.supervise(move |supervisor| {
            supervisor.disk.scan(&root);
            supervisor.disk.clone()
        })
    }

    pub(super) fn crash(&mut self, crash: Crash, rng: &mut Rng) {
        self.crash_with(self.disk(), crash, rng);
    }

    /// Ends the daemon and its VMs, and leaves the files that `crash` leaves of `disk`.
    pub(super) fn crash_with(&mut self, mut disk: Disk, crash: Crash, rng: &mut Rng) {
        self.host.crash();
        let root = self.root.clone();
        let data_dir = self.host.data_dir();
        let mut rng = rng.fork();
        self.supervise(move |supervisor| {
            match crash {
                Crash::Daemon => disk.restore(&root),
                Crash::PowerCut(unsynced) => {
                    disk.cut_power(unsynced, &mut rng);
                    disk.restore(&root);
                    disk = Disk::holding(&root);
                }
            }
            supervisor.disk = disk;
            // As `sandboxd serve` does, with no sync.
            fs::create_dir_all(data_dir).unwrap();
        });
    }
}
