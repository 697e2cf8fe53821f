//! Pauses, resumes and stops a VM's threads, through state that they all share.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};
use rustix::thread::Pid;

use crate::{Error, Exit, Protection, kick};

/// Ignores poisoning: a thread that panics stops the VM, and the data that it leaves can still be read.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) struct Control {
    state: Mutex<State>,
    changed: Condvar,
    device_waker: devices::Waker,
    thread_count: usize,
}

#[derive(Default)]
struct State {
    /// False at first, so that no guest code runs until every thread is jailed.
    running: bool,
    parked: usize,
    exit: Option<Exit>,
    closed_on_exit: Vec<OwnedFd>,
    /// An eventfd that is raised at the exit. `None` until somebody asks for it.
    exit_event: Option<OwnedFd>,
    vcpu_threads: Vec<Pid>,
    missing_protections: BTreeSet<Protection>,
    jail_error: Option<jailer::Error>,
}

impl Control {
    pub(crate) fn new(thread_count: usize, device_waker: devices::Waker) -> Self {
        Self { state: Mutex::default(), changed: Condvar::new(), device_waker, thread_count }
    }

    /// Called by a vCPU thread before it first parks.
    pub(crate) fn add_vcpu_thread(&self, thread: Pid) {
        lock(&self.state).vcpu_threads.push(thread);
    }

    /// Called by each thread before it first parks. A failure stops the VM.
    pub(crate) fn report_jail(&self, outcome: Result<Vec<Protection>, jailer::Error>) {
        match outcome {
            Ok(missing) => lock(&self.state).missing_protections.extend(missing),
            Err(error) => {
                lock(&self.state).jail_error = Some(error);
                self.stop(Exit::Stopped);
            }
        }
    }

    pub(crate) fn missing_protections(&self) -> Vec<Protection> {
        lock(&self.state).missing_protections.iter().copied().collect()
    }

    /// Parks the calling thread while the VM is paused. False means that the thread must end.
    pub(crate) fn may_run(&self) -> bool {
        let mut state = lock(&self.state);
        if !state.running {
            state.parked += 1;
            if state.parked == self.thread_count {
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
        if state.running {
            state.running = false;
            self.interrupt(&state);
        }
        state = self.wait_until(state, |state| state.parked == self.thread_count || state.exit.is_some());
        if let Some(error) = state.jail_error.take() {
            return Err(Error::Jail(error.into()));
        }
        match &state.exit {
            Some(exit) => Err(Error::Stopped(exit.clone())),
            None => Ok(()),
        }
    }

    pub(crate) fn resume(&self) {
        lock(&self.state).running = true;
        self.changed.notify_all();
    }

    /// Ends every thread. Only the first call's reason is kept.
    pub(crate) fn stop(&self, reason: Exit) {
        let mut state = lock(&self.state);
        if state.exit.is_none() {
            state.exit = Some(reason);
            state.closed_on_exit.clear();
            if let Some(event) = &state.exit_event {
                raise_for_ever(event);
            }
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

    /// A descriptor that is readable from the VM's stop on.
    pub(crate) fn exit_event(&self) -> io::Result<OwnedFd> {
        let mut state = lock(&self.state);
        if let Some(event) = &state.exit_event {
            return event.try_clone();
        }
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK | EventfdFlags::SEMAPHORE)?;
        if state.exit.is_some() {
            raise_for_ever(&event);
        }
        state.exit_event.insert(event).try_clone()
    }

    /// Waits for the VM to stop. Returns `None` if it has not stopped after `timeout`.
    pub(crate) fn wait(&self, timeout: Duration) -> Option<Exit> {
        let state = lock(&self.state);
        let waited = self.changed.wait_timeout_while(state, timeout, |state| state.exit.is_none());
        let (state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        state.exit.clone()
    }

    /// Makes every thread return from its work and call [`may_run`](Self::may_run).
    fn interrupt(&self, state: &State) {
        for &thread in &state.vcpu_threads {
            kick::send(thread);
        }
        self.device_waker.wake();
    }

    fn wait_until<'a>(
        &self,
        state: MutexGuard<'a, State>,
        done: impl Fn(&State) -> bool,
    ) -> MutexGuard<'a, State> {
        self.changed.wait_while(state, |state| !done(state)).unwrap_or_else(PoisonError::into_inner)
    }
}

/// Each read of a semaphore takes only 1 from its count, so no reader can hide the exit from another.
fn raise_for_ever(event: &OwnedFd) {
    const COUNT: u64 = 1 << 62;
    // This fails only if the count would overflow, and then the event is readable already.
    let _ = rustix::io::write(event, &COUNT.to_ne_bytes());
}

#[cfg(test)]
mod tests {
    use rustix::io::{Errno, read};

    use super::*;

    fn control() -> Control {
        Control::new(1, devices::EventLoop::new(&[]).unwrap().waker())
    }

    #[test]
    fn the_exit_event_is_readable_from_the_stop_on_however_often_it_is_read() {
        let watched_early = control();
        let early = watched_early.exit_event().unwrap();
        assert_eq!(read(&early, &mut [0_u8; 8]), Err(Errno::AGAIN));
        watched_early.stop(Exit::Shutdown);
        let watched_late = control();
        watched_late.stop(Exit::Shutdown);
        let late = watched_late.exit_event().unwrap();
        for event in [&early, &early, &late, &late] {
            assert_eq!(read(event, &mut [0_u8; 8]), Ok(8));
        }
    }
}
