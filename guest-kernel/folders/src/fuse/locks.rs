//! Passes locks on to the server, so that they also hold against the host and against other sandboxes.
//!
//! Each owner of locks on a file has a handle of its own. What it holds is remembered, to be taken again from a new server.

use std::time::{Duration, Instant};

use super::abi::{self, LockIn};
use super::file_system::FileSystem;
use crate::held_locks::with_lock;
use crate::protocol::{Access, Handle, Lock, LockKind, LockRange, Reply, Request};
use crate::{Errno, Result};

/// The server cannot tell when a lock becomes free, so a waiter asks again this often.
const WAIT_INTERVAL: Duration = Duration::from_millis(50);
/// How soon an idle holder of locks notices that it has a new server.
const HOLD_INTERVAL: Duration = Duration::from_secs(1);

/// A request that waits for a lock.
pub(super) struct Waiter {
    pub unique: u64,
    pub node: u64,
    pub request: LockIn,
}

struct Holder {
    node: u64,
    /// The kernel's token for a process, or for an open file.
    owner: u64,
    pid: u32,
    is_flock: bool,
    /// The holder's own handle.
    handle: Handle,
    /// The open file through which it last locked.
    through: Handle,
    held: Vec<Lock>,
    /// Whether the server lacks some of `held`.
    is_lost: bool,
}

#[derive(Default)]
pub(super) struct Locks {
    holders: Vec<Holder>,
    waiters: Vec<Waiter>,
    /// When the waiters should ask again.
    next_try: Option<Instant>,
    /// The count of servers at which `is_lost` was last right.
    servers: u64,
}

fn lock_of(request: &LockIn) -> Lock {
    let kind = match request.lock.kind {
        libc::F_RDLCK => LockKind::Shared,
        libc::F_WRLCK => LockKind::Exclusive,
        _ => LockKind::Unlocked,
    };
    let is_flock = request.flags & abi::LOCK_IS_FLOCK != 0;
    Lock {
        kind,
        range: (!is_flock).then_some(LockRange { first: request.lock.first, last: request.lock.last }),
    }
}

impl FileSystem {
    /// The index of the request's holder, which is made if need be.
    fn holder(&mut self, node: u64, request: &LockIn) -> Result<usize> {
        let is_flock = lock_of(request).range.is_none();
        let is_wanted = |holder: &Holder| {
            holder.node == node && holder.owner == request.owner && holder.is_flock == is_flock
        };
        if let Some(index) = self.locks.holders.iter().position(is_wanted) {
            return Ok(index);
        }
        let handle = self.new_handle();
        // An exclusive lock on a range needs a file that is open for writing, and the owner may ask for one later.
        if is_flock || self.open_as(handle, node, Access::Write).is_err() {
            self.open_as(handle, node, Access::Read)?;
        }
        self.locks.holders.push(Holder {
            node,
            owner: request.owner,
            pid: request.lock.pid,
            is_flock,
            handle,
            through: request.handle,
            held: Vec::new(),
            is_lost: false,
        });
        Ok(self.locks.holders.len() - 1)
    }

    fn call_as_holder(
        &mut self,
        index: usize,
        request: impl Fn(Handle) -> Request<'static>,
    ) -> Result<Reply> {
        let handle = self.locks.holders[index].handle;
        match self.try_handle(handle, request(handle)) {
            Err(Errno::BADF) => {
                self.locks.holders[index].is_lost = true;
                self.restore_locks();
                self.take_again(index);
                self.try_handle(handle, request(handle))
            }
            outcome => outcome,
        }
    }

    pub(super) fn set_lock(&mut self, node: u64, request: &LockIn) -> Result<()> {
        let lock = lock_of(request);
        self.take_lost_locks();
        let index = self.holder(node, request)?;
        // Opening the file may have met a new server, which must first hear of the older locks.
        self.restore_locks();
        self.call_as_holder(index, |handle| Request::Lock(handle, lock))?;
        let holder = &mut self.locks.holders[index];
        holder.held = with_lock(&holder.held, lock);
        holder.through = request.handle;
        if lock.kind == LockKind::Unlocked {
            self.locks.next_try = None;
        } else {
            holder.pid = request.lock.pid;
            // The last holder may have been another machine, which has changed the file.
            self.cache.drop_attributes(self.nodes.get(node)?.reported.id);
            self.stale_nodes.push(node);
        }
        Ok(())
    }

    pub(super) fn test_lock(&mut self, node: u64, request: &LockIn) -> Result<abi::FileLock> {
        let index = self.holder(node, request)?;
        self.restore_locks();
        let reply = self.call_as_holder(index, |handle| Request::TestLock(handle, lock_of(request)))?;
        let Reply::Conflict(Some(conflict @ Lock { kind, range: Some(range) })) = reply else {
            return Ok(abi::FileLock { kind: libc::F_UNLCK, ..Default::default() });
        };
        let has_it = |holder: &&Holder| holder.node == node && holder.held.contains(&conflict);
        Ok(abi::FileLock {
            first: range.first,
            last: range.last,
            kind: if kind == LockKind::Shared { libc::F_RDLCK } else { libc::F_WRLCK },
            // A holder outside the guest has no process ID here.
            pid: self.locks.holders.iter().find(has_it).map_or(0, |holder| holder.pid),
        })
    }

    /// A process loses its locks on a file when it closes any descriptor of that file.
    pub(super) fn release_locks_of(&mut self, node: u64, owner: u64) {
        self.release_holders(|holder| holder.node == node && holder.owner == owner && !holder.is_flock);
    }

    pub(super) fn release_locks_through(&mut self, handle: Handle) {
        self.release_holders(|holder| holder.through == handle);
    }

    fn release_holders(&mut self, is_released: impl Fn(&Holder) -> bool) {
        let released: Vec<_> = self.locks.holders.extract_if(.., |holder| is_released(holder)).collect();
        for holder in released {
            // A close has no answer, and the lock must be free by the time that the process goes on.
            if let Some(&Lock { range, .. }) = holder.held.first() {
                let range = range.map(|_| LockRange { first: 0, last: i64::MAX });
                let _ = self.try_handle(
                    holder.handle,
                    Request::Lock(holder.handle, Lock { kind: LockKind::Unlocked, range }),
                );
            }
            self.close(holder.handle);
            self.locks.next_try = None;
        }
    }

    pub(super) fn wait(&mut self, waiter: Waiter) {
        self.locks.waiters.push(waiter);
        self.locks.next_try.get_or_insert_with(|| Instant::now() + WAIT_INTERVAL);
    }

    /// Whether the request was waiting.
    pub(super) fn stop_waiting(&mut self, unique: u64) -> bool {
        self.locks.waiters.extract_if(.., |waiter| waiter.unique == unique).count() > 0
    }

    pub(super) fn are_waiters_due(&self) -> bool {
        !self.locks.waiters.is_empty() && self.locks.next_try.is_none_or(|time| time <= Instant::now())
    }

    /// Returns the requests whose wait is over, and their outcomes.
    pub(super) fn retry_waiters(&mut self) -> Vec<(u64, Result<()>)> {
        let mut ended = Vec::new();
        for waiter in std::mem::take(&mut self.locks.waiters) {
            match self.set_lock(waiter.node, &waiter.request) {
                Err(Errno::AGAIN) => self.locks.waiters.push(waiter),
                outcome => ended.push((waiter.unique, outcome)),
            }
        }
        self.locks.next_try = Some(Instant::now() + WAIT_INTERVAL);
        ended
    }

    /// How long we may sleep with no request. `None` means for ever.
    pub(super) fn lock_check_interval(&self) -> Option<Duration> {
        if !self.locks.waiters.is_empty() {
            return Some(WAIT_INTERVAL);
        }
        self.locks.holders.iter().any(|holder| !holder.held.is_empty()).then_some(HOLD_INTERVAL)
    }

    pub(super) fn check_server(&mut self) {
        // Any request finds out that the server has gone.
        let _ = self.files.call(Request::Space);
        self.restore_locks();
        self.take_lost_locks();
    }

    /// Takes every lock again if the server is a new one.
    pub(super) fn restore_locks(&mut self) {
        let servers = self.files.servers();
        if std::mem::replace(&mut self.locks.servers, servers).max(1) != servers {
            for holder in &mut self.locks.holders {
                holder.is_lost = true;
            }
            self.take_lost_locks();
        }
    }

    fn take_lost_locks(&mut self) {
        for index in 0..self.locks.holders.len() {
            self.take_again(index);
        }
    }

    /// Another may have the lock by now, such as the sandbox that this one was forked from. Then it stays lost.
    fn take_again(&mut self, index: usize) {
        let holder = &self.locks.holders[index];
        if !holder.is_lost {
            return;
        }
        let handle = holder.handle;
        let held = holder.held.clone();
        let mut outcome = self.reopen(handle);
        for lock in held {
            outcome = outcome.and(self.try_handle(handle, Request::Lock(handle, lock)).map(|_| ()));
        }
        self.locks.holders[index].is_lost = outcome.is_err();
    }
}
