//! Carries a running command's streams and its end over one connection.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, PipeReader, Read, Write};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use guest_protocol::wire::{self, Kind, Reply};
use guest_protocol::{Command, Status};
use rustix::event::{PollFd, PollFlags};

use crate::children;
use crate::jobs::{self, Job};
use crate::launch::{self, Running};

/// After a command's end, at most this much is still taken from each stream: all that a pipe can hold.
/// Waiting for the pipe's end instead would wait for the command's background children.
const MAX_LEFT_OVER: usize = 1 << 20;
const END_OF_FILE_KEY: u8 = 4;
const SIGKILL: u8 = 9;

struct Relay {
    pid: u32,
    deadline: Option<Instant>,
    job: Option<Arc<Job>>,
    /// A job that has exited is told so only at the end of its output, as E2B's SDKs expect.
    end: Option<Reply>,
    /// `None` once the host has hung up or has been told the end.
    host: Option<File>,
    stdin: Option<Arc<File>>,
    on_terminal: bool,
    /// Input that the command has not taken yet. No more is read from the host meanwhile.
    pending: VecDeque<u8>,
    at_line_start: bool,
    outputs: [(Kind, Option<Arc<File>>); 2],
    ended: Option<PipeReader>,
    oom_kills_before: u64,
    buffer: Vec<u8>,
}

/// What makes a command a [job](crate::jobs).
pub struct Detached {
    pub label: String,
    pub stdin: bool,
    pub timeout: Option<Duration>,
}

/// Returns when the command and all that share its output have ended.
pub fn run(host: File, command: &Command, detached: Option<Detached>) -> io::Result<()> {
    let oom_kills_before = oom_kills();
    let Running { pid, streams, ended } = match launch::start(command) {
        Ok(running) => running,
        Err(refusal) => return wire::send(&host, &refusal),
    };
    let deadline = detached.as_ref().and_then(|job| Instant::now().checked_add(job.timeout?));
    let (host, stdin, job) = match detached {
        None => {
            (wire::send(&host, &Reply::Started { pid }).is_ok().then_some(host), Some(streams.stdin), None)
        }
        Some(Detached { label, stdin, .. }) => {
            let job = jobs::add(pid, label, Some(streams.stdin).filter(|_| stdin));
            // The job goes on even if the host has hung up already.
            let _ = job.attach(&{ host });
            (None, None, Some(job))
        }
    };
    let mut relay = Relay {
        pid,
        deadline,
        job,
        end: None,
        host,
        stdin,
        on_terminal: command.terminal.is_some(),
        pending: VecDeque::new(),
        at_line_start: true,
        outputs: [(Kind::Stdout, Some(streams.stdout)), (Kind::Stderr, streams.stderr)],
        ended: Some(ended),
        oom_kills_before,
        buffer: vec![0; wire::CHUNK],
    };
    while relay.ended.is_some() || relay.outputs.iter().any(|(_, output)| output.is_some()) {
        relay.step()?;
    }
    relay.job.zip(relay.end).inspect(|(job, end)| job.finish(end));
    Ok(())
}

impl Relay {
    fn step(&mut self) -> io::Result<()> {
        let waiting = !self.pending.is_empty();
        let sources = [
            (self.host.as_ref().filter(|_| !waiting).map(AsFd::as_fd), PollFlags::IN),
            (self.stdin.as_ref().filter(|_| waiting).map(AsFd::as_fd), PollFlags::OUT),
            (self.outputs[0].1.as_ref().map(AsFd::as_fd), PollFlags::IN),
            (self.outputs[1].1.as_ref().map(AsFd::as_fd), PollFlags::IN),
            (self.ended.as_ref().map(AsFd::as_fd), PollFlags::IN),
        ];
        let mut polled: Vec<_> =
            sources.iter().filter_map(|&(fd, flags)| Some(PollFd::from_borrowed_fd(fd?, flags))).collect();
        if self.deadline.take_if(|deadline| *deadline <= Instant::now()).is_some() {
            // It may have just ended by itself.
            let _ = children::signal(self.pid, SIGKILL.into());
        }
        let left = self
            .deadline
            .and_then(|deadline| deadline.saturating_duration_since(Instant::now()).try_into().ok());
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut polled, left.as_ref()))?;
        let mut results = polled.iter().map(PollFd::revents);
        let [host, stdin, stdout, stderr, ended] =
            sources.map(|(fd, _)| fd.and_then(|_| results.next()).unwrap_or(PollFlags::empty()));

        if !host.is_empty() {
            self.take_input();
        }
        if stdin.contains(PollFlags::HUP) {
            // A terminal that nobody holds stays full for ever.
            self.close_input();
        } else if !stdin.is_empty() {
            self.give_input();
        }
        for (index, events) in [stdout, stderr].into_iter().enumerate() {
            if !events.is_empty() {
                self.forward(index);
            }
        }
        if ended.is_empty() { Ok(()) } else { self.finish() }
    }

    fn take_input(&mut self) {
        match self.host.as_ref().map(wire::read_frame) {
            Some(Ok((Kind::Stdin, _))) if self.stdin.is_none() => {}
            // A terminal cannot be half closed. Its key ends an unfinished line first, and only then the input.
            Some(Ok((Kind::Stdin, bytes))) if bytes.is_empty() && self.on_terminal => {
                self.pending = vec![END_OF_FILE_KEY; if self.at_line_start { 1 } else { 2 }].into();
            }
            Some(Ok((Kind::Stdin, bytes))) if bytes.is_empty() => self.close_input(),
            Some(Ok((Kind::Stdin, bytes))) => {
                self.at_line_start = matches!(bytes.last(), Some(b'\n' | b'\r'));
                self.pending = bytes.into();
            }
            _ => self.hang_up(),
        }
    }

    fn give_input(&mut self) {
        match self.stdin.as_deref().map(|mut stdin| stdin.write(self.pending.make_contiguous())) {
            Some(Ok(written)) => drop(self.pending.drain(..written)),
            Some(Err(error)) if error.kind() == io::ErrorKind::WouldBlock => {}
            _ => self.close_input(),
        }
    }

    fn close_input(&mut self) {
        self.stdin = None;
        self.pending.clear();
    }

    /// Output is still read from here on, so that background processes do not block or die of SIGPIPE.
    fn hang_up(&mut self) {
        self.host = None;
        self.close_input();
    }

    /// Passes on one read's worth of output, and returns its length.
    fn forward(&mut self, index: usize) -> usize {
        let (kind, output) = &mut self.outputs[index];
        match output.as_deref().map(|mut output| output.read(&mut self.buffer)) {
            Some(Ok(length @ 1..)) => {
                if let Some(job) = &self.job {
                    job.tell(|host| wire::write_frame(host, *kind, &self.buffer[..length]));
                }
                if self
                    .host
                    .as_ref()
                    .is_some_and(|host| wire::write_frame(host, *kind, &self.buffer[..length]).is_err())
                {
                    self.hang_up();
                }
                return length;
            }
            Some(Err(error)) if error.kind() == io::ErrorKind::WouldBlock => {}
            _ => *output = None,
        }
        0
    }

    fn finish(&mut self) -> io::Result<()> {
        let mut bytes = [0; 2];
        self.ended.take().map_or(Ok(()), |mut ended| ended.read_exact(&mut bytes))?;
        for index in 0..self.outputs.len() {
            let mut taken = 0;
            while let length @ 1.. = self.forward(index) {
                taken += length;
                if taken >= MAX_LEFT_OVER {
                    break;
                }
            }
        }
        let status = match bytes {
            [code, 0] => Status::Exited(code),
            [_, signal] => Status::Signalled(signal),
        };
        let starved =
            status.code() == Status::Signalled(SIGKILL).code() && oom_kills() > self.oom_kills_before;
        let end = Reply::Exited(if starved { Status::OutOfMemory } else { status });
        if let Some(host) = &self.host {
            // The host may have just hung up.
            let _ = wire::send(host, &end);
        }
        if self.on_terminal || matches!(status, Status::Signalled(_)) {
            self.job.take().inspect(|job| job.finish(&end));
            self.deadline = None;
        }
        self.end = Some(end);
        self.hang_up();
        Ok(())
    }
}

fn oom_kills() -> u64 {
    let counters = std::fs::read_to_string("/proc/vmstat").unwrap_or_default();
    let count = counters.split_once("\noom_kill ").and_then(|(_, rest)| rest.lines().next()?.parse().ok());
    count.unwrap_or(0)
}
