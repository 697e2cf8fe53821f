//! Commands that outlive the connection that started them. The host can list them, feed them and listen again.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::sync::{Arc, Mutex};

use guest_protocol::wire::{self, Reply};
use rustix::event::{PollFd, PollFlags, Timespec};

use crate::children::not_running;
use crate::family::Family;
use crate::lock;
use crate::stdin::Stdin;

const MAX_LISTENERS: usize = 64;

pub struct Job {
    pid: u32,
    label: String,
    pub family: Option<Arc<Family>>,
    pub stdin: Arc<Stdin>,
    /// The host's connections that get the job's output. `None` once they have been sent its exit status.
    listeners: Mutex<Option<Vec<File>>>,
}

static JOBS: Mutex<BTreeMap<u32, Arc<Job>>> = Mutex::new(BTreeMap::new());

pub fn add(pid: u32, label: String, stdin: Arc<Stdin>, family: Option<Arc<Family>>) -> Arc<Job> {
    let job = Arc::new(Job { pid, label, family, stdin, listeners: Mutex::new(Some(Vec::new())) });
    lock(&JOBS).insert(pid, Arc::clone(&job));
    job
}

pub fn find(pid: u32) -> io::Result<Arc<Job>> {
    lock(&JOBS).get(&pid).cloned().ok_or_else(|| not_running(pid))
}

pub fn list() -> Vec<(u32, String)> {
    lock(&JOBS).values().map(|job| (job.pid, job.label.clone())).collect()
}

impl Job {
    /// Sends `host` the job's output from now on, and then its exit status.
    pub fn attach(&self, host: &File) -> io::Result<()> {
        let mut listeners = lock(&self.listeners);
        let listeners = listeners.as_mut().ok_or_else(|| not_running(self.pid))?;
        // A listener sends nothing, so one that can be read has hung up.
        listeners.retain(|old| {
            rustix::event::poll(&mut [PollFd::new(old, PollFlags::IN)], Some(&Timespec::default())) == Ok(0)
        });
        if listeners.len() == MAX_LISTENERS {
            return Err(io::Error::other(format!(
                "process {} already has {MAX_LISTENERS} listeners",
                self.pid
            )));
        }
        wire::send(host, &Reply::Started { pid: self.pid })?;
        listeners.push(host.try_clone()?);
        Ok(())
    }

    /// Calls `send` for each listener, and drops those for which it fails.
    pub fn broadcast(&self, send: impl Fn(&File) -> io::Result<()>) {
        let mut listeners = lock(&self.listeners);
        if let Some(listeners) = listeners.as_mut() {
            listeners.retain(|host| send(host).is_ok());
        }
    }

    pub fn finish(&self, end: &Reply) {
        lock(&JOBS).remove(&self.pid);
        let mut listeners = lock(&self.listeners);
        for host in listeners.take().unwrap_or_default() {
            let _ = wire::send(host, end);
        }
    }
}
