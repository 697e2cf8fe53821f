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
use crate::family::Family;
use crate::jobs::{self, Job};
use crate::launch::{self, Running};
use crate::memory::{self, oom_kills};
use crate::stdin::Stdin;

/// After a command's end, at most this much is still taken from each stream: all that a pipe can hold.
/// Waiting for the pipe's end instead would wait for the command's background children.
const MAX_LEFT_OVER: usize = 1 << 20;
const SIGKILL: u8 = 9;

struct Relay {
    pid: u32,
    deadline: Option<Instant>,
    job: Option<Arc<Job>>,
    /// Whether the job lasts until all that share its output have closed it, as E2B's SDKs expect.
    job_outlasts_exit: bool,
    /// The exit status; `None` while the command runs.
    end: Option<Reply>,
    /// `None` once the host has hung up or has been sent the exit status.
    host: Option<File>,
    stdin: Arc<Stdin>,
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

/// How a command relates to the connection that starts it.
pub enum Mode {
    /// The connection alone carries the command's streams.
    Plain,
    /// Like `Plain`, for a template's server.
    Server,
    /// The connection carries the command's streams, and the command is also a [job](crate::jobs).
    Job { label: String, timeout: Option<Duration> },
    /// The command is a job, and the connection is only its first listener.
    DetachedJob { label: String, stdin: bool, timeout: Option<Duration> },
}

/// Returns when the command and all that share its output have ended.
pub fn run(host: File, command: &Command, mode: Mode) -> io::Result<()> {
    memory::make_room();
    let oom_kills_before = oom_kills();
    let Running { pid, streams, ended, family } = match launch::start(command, matches!(mode, Mode::Server)) {
        Ok(running) => running,
        Err(refusal) => return wire::send(&host, &refusal),
    };
    let mut relay = Relay {
        pid,
        deadline: None,
        job: None,
        job_outlasts_exit: false,
        end: None,
        host: None,
        stdin: Arc::new(Stdin::new(streams.stdin)),
        on_terminal: command.terminal.is_some(),
        pending: VecDeque::new(),
        at_line_start: true,
        stdout: Some(streams.stdout),
        stderr: streams.stderr,
        ended: Some(ended),
        oom_kills_before,
        buffer: Vec::new(),
    };
    match mode {
        Mode::Plain | Mode::Server => relay.connect(host),
        Mode::Job { label, timeout } => {
            relay.add_job(label, timeout, family.clone());
            relay.connect(host);
        }
        Mode::DetachedJob { label, stdin, timeout } => {
            if !stdin {
                relay.close_input();
            }
            relay.job_outlasts_exit = !relay.on_terminal;
            let job = relay.add_job(label, timeout, family.clone());
            // The job goes on even if the host has hung up already.
            let _ = job.attach(&host);
            drop(host);
        }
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
    /// Makes `host` the connection that carries the command's streams.
    fn connect(&mut self, host: File) {
        if wire::send(&host, &Reply::Started { pid: self.pid }).is_ok() {
            self.host = Some(host);
        } else {
            self.hang_up();
        }
    }

    fn add_job(&mut self, label: String, timeout: Option<Duration>, family: Option<Arc<Family>>) -> &Job {
        self.deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        self.job.insert(jobs::add(self.pid, label, Arc::clone(&self.stdin), family))
    }

    /// Waits until a stream is ready or the deadline comes, and serves every stream that is ready.
    fn step(&mut self) -> io::Result<()> {
        // Held only while there is input to write, so that another connection can close it.
        let stdin_file = if self.pending.is_empty() { None } else { self.stdin.file() };
        if stdin_file.is_none() {
            self.pending.clear();
        }
        let sources = [
            (self.host.as_ref().filter(|_| stdin_file.is_none()).map(AsFd::as_fd), PollFlags::IN),
            (stdin_file.as_ref().map(AsFd::as_fd), PollFlags::OUT),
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
        } else if !stdin.is_empty()
            && let Some(file) = &stdin_file
        {
            self.give_input(file);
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
        if !bytes.is_empty() {
            self.at_line_start = wire::ends_line(&bytes);
            self.pending = bytes.into();
        } else if self.on_terminal {
            self.pending.extend(wire::end_of_file_keys(self.at_line_start));
        } else {
            self.close_input();
        }
    }

    fn give_input(&mut self, mut stdin: &File) {
        match stdin.write(self.pending.make_contiguous()) {
            Ok(written) => {
                self.pending.drain(..written);
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(_) => self.close_input(),
        }
    }

    fn close_input(&mut self) {
        self.stdin.close();
        self.pending.clear();
    }

    /// Output is still read from here on, so that background processes do not block or die of SIGPIPE.
    fn hang_up(&mut self) {
        self.host = None;
        // A job keeps its input for the next client.
        if self.job.is_none() {
            self.close_input();
        }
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
        if !self.job_outlasts_exit || matches!(status, Status::Signalled(_)) {
            if let Some(job) = self.job.take() {
                job.finish(&end);
            }
            self.deadline = None;
        }
        if let Some(host) = &self.host {
            // The host may have just hung up.
            let _ = wire::send(host, &end);
        }
        self.end = Some(end);
        self.hang_up();
        Ok(())
    }
}
