//! What a VM's threads should be doing, and how they are told.

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::thread::Pid;

use crate::{Error, Exit, Protection, kick};

/// Locks past poisoning: a thread that panics stops the VM, and what it leaves is still fit to be read.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) struct Control {
    state: Mutex<State>,
    changed: Condvar,
    devices: devices::Waker,
    threads: usize,
}

#[derive(Default)]
struct State {
    /// False at first, so that no guest code runs until every thread is jailed.
    running: bool,
    parked: usize,
    exit: Option<Exit>,
    closed_on_exit: Vec<OwnedFd>,
    vcpu_threads: Vec<Pid>,
    missing: BTreeSet<Protection>,
    jail_error: Option<jailer::Error>,
}

impl Control {
    pub(crate) fn new(threads: usize, devices: devices::Waker) -> Self {
        Self { state: Mutex::default(), changed: Condvar::new(), devices, threads }
    }

    /// Called by a vCPU thread before it first parks.
    pub(crate) fn add_vcpu_thread(&self, thread: Pid) {
        lock(&self.state).vcpu_threads.push(thread);
    }

    /// Called by each thread before it first parks. A failure stops the VM.
    pub(crate) fn report_jail(&self, outcome: Result<Vec<Protection>, jailer::Error>) {
        match outcome {
            Ok(missing) => lock(&self.state).missing.extend(missing),
            Err(error) => {
                lock(&self.state).jail_error = Some(error);
                self.stop(Exit::Stopped);
            }
        }
    }

    pub(crate) fn missing_protections(&self) -> Vec<Protection> {
        lock(&self.state).missing.iter().copied().collect()
    }

    /// Parks the calling thread while the VM is paused. False means that the thread must end.
    pub(crate) fn may_run(&self) -> bool {
        let mut state = lock(&self.state);
        if !state.running {
            state.parked += 1;
            if state.parked == self.threads {
                self.changed.notify_all();
            }
            state = self.wait_until(state, |state| state.running || state.exit.is_some());
            state.parked -= 1;
        }
        state.exit.is_none()
    }

    /// Returns once every thread is parked.
    pub(crate) fn pause(&self) -> Result<(), Error> {
        let mut state = lock(&self.state);
        if std::mem::take(&mut state.running) {
            self.interrupt(&state);
        }
        state = self.wait_until(state, |state| state.parked == self.threads || state.exit.is_some());
        if let Some(error) = state.jail_error.take() {
            return Err(Error::Jail(error.into()));
        }
        state.exit.clone().map_or(Ok(()), |exit| Err(Error::Stopped(exit)))
    }

    pub(crate) fn resume(&self) {
        lock(&self.state).running = true;
        self.changed.notify_all();
    }

    /// Ends every thread. The first reason given is the one that counts.
    pub(crate) fn stop(&self, reason: Exit) {
        let mut state = lock(&self.state);
        if state.exit.is_none() {
            state.exit = Some(reason);
            state.closed_on_exit.clear();
            self.interrupt(&state);
            self.changed.notify_all();
        }
    }

    pub(crate) fn close_on_exit(&self, fd: OwnedFd) {
        let mut state = lock(&self.state);
        if state.exit.is_none() {
            state.closed_on_exit.push(fd);
        }
    }

    pub(crate) fn wait(&self, timeout: Duration) -> Option<Exit> {
        let waited =
            self.changed.wait_timeout_while(lock(&self.state), timeout, |state| state.exit.is_none());
        waited.unwrap_or_else(PoisonError::into_inner).0.exit.clone()
    }

    fn interrupt(&self, state: &State) {
        state.vcpu_threads.iter().copied().for_each(kick::send);
        self.devices.wake();
    }

    fn wait_until<'a>(
        &self,
        state: MutexGuard<'a, State>,
        done: impl Fn(&State) -> bool,
    ) -> MutexGuard<'a, State> {
        self.changed.wait_while(state, |state| !done(state)).unwrap_or_else(PoisonError::into_inner)
    }
}
