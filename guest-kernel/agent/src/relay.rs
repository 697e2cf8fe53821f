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
    /// The exit status. A job's listeners get it only after all its output, as E2B's SDKs expect.
    end: Option<Reply>,
    /// `None` once the host has hung up or has been sent the exit status.
    host: Option<File>,
    stdin: Option<Arc<File>>,
    on_terminal: bool,
    /// Input that the command has not taken yet. No more is read from the host meanwhile.
    pending: VecDeque<u8>,
    at_line_start: bool,
    /// Each of these is `None` once it has ended.
    stdout: Option<Arc<File>>,
    stderr: Option<Arc<File>>,
    /// Becomes readable when the process ends, and is `None` once it has been read.
    ended: Option<PipeReader>,
    oom_kills_before: u64,
    buffer: Vec<u8>,
}

#[derive(Clone, Copy)]
enum Output {
    Stdout,
    Stderr,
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
    let Running { pid, streams, ended, family } = match launch::start(command) {
        Ok(running) => running,
        Err(refusal) => return wire::send(&host, &refusal),
    };
    let deadline = detached.as_ref().and_then(|job| Instant::now().checked_add(job.timeout?));
    let mut relay = Relay {
        pid,
        deadline,
        job: None,
        end: None,
        host: None,
        stdin: None,
        on_terminal: command.terminal.is_some(),
        pending: VecDeque::new(),
        at_line_start: true,
        stdout: Some(streams.stdout),
        stderr: streams.stderr,
        ended: Some(ended),
        oom_kills_before,
        buffer: Vec::new(),
    };
    if let Some(detached) = detached {
        // This closes the command's stdin, unless the job is to keep it.
        let stdin = detached.stdin.then_some(streams.stdin);
        let job = jobs::add(pid, detached.label, stdin, family.clone());
        // The job goes on even if the host has hung up already.
        let _ = job.attach(&host);
        drop(host);
        relay.job = Some(job);
    } else {
        let is_listening = wire::send(&host, &Reply::Started { pid }).is_ok();
        relay.host = is_listening.then_some(host);
        relay.stdin = Some(streams.stdin);
    }
    // Allocated only now, so that the host does not wait for it.
    relay.buffer = vec![0; wire::CHUNK];
    while relay.ended.is_some() || relay.stdout.is_some() || relay.stderr.is_some() {
        relay.step()?;
    }
    if let Some(job) = &relay.job
        && let Some(end) = &relay.end
    {
        job.finish(end);
    }
    Ok(())
}

impl Relay {
    /// Waits until a stream is ready or the deadline comes, and serves every stream that is ready.
    fn step(&mut self) -> io::Result<()> {
        let has_pending = !self.pending.is_empty();
        let sources = [
            (self.host.as_ref().filter(|_| !has_pending).map(AsFd::as_fd), PollFlags::IN),
            (self.stdin.as_ref().filter(|_| has_pending).map(AsFd::as_fd), PollFlags::OUT),
            (self.stdout.as_ref().map(AsFd::as_fd), PollFlags::IN),
            (self.stderr.as_ref().map(AsFd::as_fd), PollFlags::IN),
            (self.ended.as_ref().map(AsFd::as_fd), PollFlags::IN),
        ];
        let mut polled: Vec<_> =
            sources.iter().filter_map(|&(fd, flags)| Some(PollFd::from_borrowed_fd(fd?, flags))).collect();
        if self.deadline.take_if(|deadline| *deadline <= Instant::now()).is_some() {
            // The command may have just ended by itself.
            let _ = children::time_out(self.pid);
        }
        let left = self
            .deadline
            .and_then(|deadline| deadline.saturating_duration_since(Instant::now()).try_into().ok());
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut polled, left.as_ref()))?;
        // A source that was not polled has no events.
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
        if !stdout.is_empty() {
            self.forward(Output::Stdout);
        }
        if !stderr.is_empty() {
            self.forward(Output::Stderr);
        }
        if ended.is_empty() { Ok(()) } else { self.finish() }
    }

    fn take_input(&mut self) {
        let Some(Ok((Kind::Stdin, bytes))) = self.host.as_ref().map(wire::read_frame) else {
            self.hang_up();
            return;
        };
        if self.stdin.is_none() {
            return;
        }
        if !bytes.is_empty() {
            self.at_line_start = matches!(bytes.last(), Some(b'\n' | b'\r'));
            self.pending = bytes.into();
        } else if self.on_terminal {
            // A terminal cannot be half closed. Ctrl-D ends an unfinished line first, and only then the input.
            let presses = if self.at_line_start { 1 } else { 2 };
            self.pending = vec![END_OF_FILE_KEY; presses].into();
        } else {
            self.close_input();
        }
    }

    fn give_input(&mut self) {
        match self.stdin.as_deref().map(|mut stdin| stdin.write(self.pending.make_contiguous())) {
            Some(Ok(written)) => {
                self.pending.drain(..written);
            }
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
    fn forward(&mut self, output: Output) -> usize {
        let (kind, source) = match output {
            Output::Stdout => (Kind::Stdout, &mut self.stdout),
            Output::Stderr => (Kind::Stderr, &mut self.stderr),
        };
        let Some(mut file) = source.as_deref() else { return 0 };
        let length = match file.read(&mut self.buffer) {
            Ok(length @ 1..) => length,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return 0,
            _ => {
                *source = None;
                return 0;
            }
        };
        let send = |host: &File| wire::write_frame(host, kind, &self.buffer[..length]);
        if let Some(job) = &self.job {
            job.broadcast(send);
        }
        if let Some(host) = &self.host
            && send(host).is_err()
        {
            self.hang_up();
        }
        length
    }

    /// Passes on what the command wrote before it ended.
    fn forward_left_over(&mut self, output: Output) {
        let mut taken = 0;
        while taken < MAX_LEFT_OVER {
            match self.forward(output) {
                0 => return,
                length => taken += length,
            }
        }
    }

    fn finish(&mut self) -> io::Result<()> {
        let mut bytes = [0; 2];
        if let Some(mut ended) = self.ended.take() {
            ended.read_exact(&mut bytes)?;
        }
        self.forward_left_over(Output::Stdout);
        self.forward_left_over(Output::Stderr);
        let status = match bytes {
            [code, 0] => Status::Exited(code),
            [_, signal] => Status::Signalled(signal),
        };
        let out_of_memory =
            status.code() == Status::Signalled(SIGKILL).code() && oom_kills() > self.oom_kills_before;
        let end = Reply::Exited(if out_of_memory { Status::OutOfMemory } else { status });
        if let Some(host) = &self.host {
            // The host may have just hung up.
            let _ = wire::send(host, &end);
        }
        if self.on_terminal || matches!(status, Status::Signalled(_)) {
            if let Some(job) = self.job.take() {
                job.finish(&end);
            }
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
