//! The outer half of the relay: one run, from the boot to the exit code.

use std::ffi::OsString;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant, SystemTime};
use std::{env, fs, io, thread};

use rustix::process::{self, Resource};
use rustix::stdio::{stderr, stdin, stdout};
use rustix::termios::isatty;
use signal_hook::consts::{SIGHUP, SIGINT, SIGPIPE, SIGQUIT, SIGTERM, SIGWINCH};
use signal_hook::iterator::{Handle, Signals};

use crate::error::{During, Error, Result};
use crate::forward::{self, Forwards};
use crate::host::Host;
use crate::kernel::Kernel;
use crate::link::Link;
use crate::publish::Listeners;
use crate::qemu::Qemu;
use crate::terminal::{self, RawMode};
use crate::wire::{FIRST_CONNECTION, Identity, Launch, Message, OpenFilesLimit, STDERR, STDIN, STDOUT};

/// Where `init.sh` mounts the scratch disk. Only in /dev can it hide none of the shared files.
const SCRATCH: &str = "/dev/scratch";
/// With several CPUs, QEMU now and then aborts while the kernel maps its devices, or a CPU loses its timer
/// and the boot stalls. Nothing has run by then, so we boot again. The last try suits the slowest machine.
const BOOT_TIMEOUT_SECS: [u64; 5] = [60, 60, 120, 120, 600];
/// How long the output of a command that our signal killed may wait for its reader.
const OUTPUT_GRACE: Duration = Duration::from_secs(2);

enum Event {
    Prepared(Result<Kernel>),
    Signal(i32),
    Message(Message),
    OutputEnded(io::Result<()>),
    LinkBroke,
}

enum Boot {
    Ready(Qemu),
    Signalled(i32),
    Failed(Error),
}

pub(crate) fn run(host: &Host, program: OsString, args: Vec<OsString>) -> Result<u8> {
    let (sender, events) = mpsc::channel();
    let _signals = SignalWatch::start(sender.clone()).during("watch for signals")?;
    let forwards = Forwards::bind(host.forwards.iter().copied())?;

    // On a thread of its own, so that a signal need not wait for a download.
    let settings = host.clone();
    let prepared = sender.clone();
    thread::spawn(move || notify(&prepared, Event::Prepared(settings.kernel())));
    let kernel = loop {
        match events.recv() {
            Ok(Event::Prepared(kernel)) => break kernel?,
            Ok(Event::Signal(signal)) if signal != SIGWINCH => return Ok(killed_by(signal)),
            _ => {}
        }
    };

    let mut timeouts = BOOT_TIMEOUT_SECS.into_iter().map(Duration::from_secs);
    let (qemu, link) = loop {
        let (qemu, port) = Qemu::start(host.machine, &kernel, &host.cache()?)?;
        let link = Link::new(port);
        listen(&link, host.outward_ports.clone(), sender.clone());
        match await_boot(qemu, &events, timeouts.next().unwrap_or_default()) {
            Boot::Ready(qemu) => break (qemu, link),
            Boot::Signalled(signal) => return Ok(killed_by(signal)),
            Boot::Failed(error) if timeouts.len() == 0 => return Err(error),
            Boot::Failed(_) => {}
        }
    };

    let launch = describe_launch(host, program, args)?;
    let _raw = if host.terminal { RawMode::enter().during("put the terminal in raw mode")? } else { None };
    let mut outputs = vec![(STDOUT, stdout())];
    if !launch.merge_stderr {
        outputs.push((STDERR, stderr()));
    }
    for &(id, fd) in &outputs {
        let ended = sender.clone();
        link.add_sink(id, fd, move |_, result| notify(&ended, Event::OutputEnded(result)))
            .during("relay the command's output")?;
    }
    link.send(Message::Launch(Box::new(launch)));
    link.add_source(STDIN, stdin()).during("relay the command's input")?;
    forwards.serve(&link, FIRST_CONNECTION);
    supervise(host, qemu, &link, &events, outputs.len())
}

fn notify(events: &Sender<Event>, event: Event) {
    // Nobody listens once the run has ended.
    let _ = events.send(event);
}

/// After a failed boot this waits for its link to break, or the next boot would take that event for its own.
fn await_boot(mut qemu: Qemu, events: &Receiver<Event>, timeout: Duration) -> Boot {
    let deadline = Instant::now() + timeout;
    let mut stalled = false;
    loop {
        let left = if stalled { Duration::MAX } else { deadline.saturating_duration_since(Instant::now()) };
        match events.recv_timeout(left) {
            Ok(Event::Message(Message::Ready)) if !stalled => return Boot::Ready(qemu),
            Ok(Event::Signal(signal)) if signal != SIGWINCH => return Boot::Signalled(signal),
            Ok(Event::LinkBroke) if stalled => {
                return Boot::Failed(
                    qemu.into_error(&format!("did not boot in {} seconds", timeout.as_secs())),
                );
            }
            Ok(Event::LinkBroke) => return Boot::Failed(qemu.into_error("stopped while booting")),
            Ok(_) => {}
            Err(_) => {
                stalled = true;
                qemu.stop();
            }
        }
    }
}

/// The emulated host may connect to the `allowed` ports of our loopback, and to no other.
fn listen(link: &Arc<Link>, allowed: Vec<u16>, events: Sender<Event>) {
    let link = link.clone();
    thread::spawn(move || {
        link.listen(|message| match message {
            Message::Connect(id, port) if allowed.contains(&port) => forward::connect(&link, id, port),
            Message::Connect(id, _) => link.reject_connection(id),
            message => notify(&events, Event::Message(message)),
        });
        notify(&events, Event::LinkBroke);
    });
}

/// Passes signals on until the command has ended and its output is written.
fn supervise(
    host: &Host,
    qemu: Qemu,
    link: &Arc<Link>,
    events: &Receiver<Event>,
    mut open_outputs: usize,
) -> Result<u8> {
    let mut exit = None;
    let mut last_signal = None;
    let mut written = Ok(());
    let mut published = Listeners::default();
    loop {
        let event = match exit {
            Some(code) if open_outputs == 0 => {
                return written.during("write the command's output").map(|()| code);
            }
            Some(code) if last_signal.map(killed_by) == exit => match events.recv_timeout(OUTPUT_GRACE) {
                Ok(event) => event,
                Err(_) => return Ok(code),
            },
            _ => events.recv().unwrap_or(Event::LinkBroke),
        };
        match event {
            Event::Signal(SIGWINCH) => link.send(Message::Resize(terminal::window_size())),
            Event::Signal(signal) if exit.is_some() => return Ok(killed_by(signal)),
            Event::Signal(signal) => {
                last_signal = Some(signal);
                link.send(Message::Signal(signal));
            }
            Event::OutputEnded(result) => {
                open_outputs -= 1;
                // A pipe tells its writer that the reader has gone, but a PTY does not.
                if result.is_err() && host.terminal {
                    link.send(Message::Signal(SIGPIPE));
                }
                if result.as_ref().is_err_and(|error| error.kind() != io::ErrorKind::BrokenPipe) {
                    written = result;
                }
            }
            Event::Message(Message::Exited(code)) => exit = Some(code),
            Event::Message(Message::Failed(reason)) => return Err(Error::Inside(reason)),
            Event::Message(Message::Publish { id, address, inner_port }) if host.may_publish => {
                published.add(link, id, address, inner_port);
            }
            Event::Message(Message::Unpublish(id)) => published.remove(id),
            Event::LinkBroke => return Err(qemu.into_error("stopped while the command was running")),
            Event::Message(_) | Event::Prepared(_) => {}
        }
    }
}

fn killed_by(signal: i32) -> u8 {
    u8::try_from(128 + signal).unwrap_or(u8::MAX)
}

fn describe_launch(host: &Host, program: OsString, args: Vec<OsString>) -> Result<Launch> {
    // A later value of a variable replaces an earlier one.
    let mut env: Vec<_> = env::vars_os().filter(|(key, _)| key != "SANDBOXD_CLOCK").collect();
    env.extend([("TMPDIR".into(), SCRATCH.into()), ("SANDBOXD_EMULATED".into(), "1".into())]);
    env.extend(host.variables.iter().cloned());
    if host.machine.counted {
        env.push(("SANDBOXD_CLOCK".into(), "counted".into()));
    }

    let groups = process::getgroups().during("list this user's groups")?;
    let open_files = process::getrlimit(Resource::Nofile);
    let file_id = |fd| rustix::fs::fstat(fd).map(|stat| (stat.st_dev, stat.st_ino));
    Ok(Launch {
        program,
        args,
        env,
        cwd: env::current_dir().during("find the current directory")?.into(),
        identity: Identity {
            uid: process::geteuid().as_raw(),
            gid: process::getegid().as_raw(),
            groups: groups.into_iter().map(|group| group.as_raw()).collect(),
        },
        outward_ports: host.outward_ports.clone(),
        may_publish: host.may_publish,
        umask: own_status("Umask:", 8).and_then(|mask| mask.try_into().ok()).unwrap_or(0o022),
        open_files: OpenFilesLimit { soft: open_files.current, hard: open_files.maximum },
        hostname: rustix::system::uname().nodename().to_bytes().into(),
        since_epoch: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
        terminal: host.terminal.then(terminal::window_size),
        merge_stderr: file_id(stdout()) == file_id(stderr()) || (host.terminal && isatty(stderr())),
    })
}

/// Reads a number from /proc/self/status, because the system calls for these values also change them.
fn own_status(field: &str, radix: u32) -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let value = status.lines().find_map(|line| line.strip_prefix(field))?;
    u64::from_str_radix(value.trim(), radix).ok()
}

/// Turns signals into events until dropped.
struct SignalWatch(Handle);

impl SignalWatch {
    fn start(events: Sender<Event>) -> io::Result<Self> {
        let mut signals = Signals::new([SIGINT, SIGTERM, SIGQUIT, SIGWINCH])?;
        let under_nohup = own_status("SigIgn:", 16).is_some_and(|ignored| ignored & (1 << (SIGHUP - 1)) != 0);
        if !under_nohup {
            signals.add_signal(SIGHUP)?;
        }
        let watch = Self(signals.handle());
        thread::spawn(move || {
            for signal in signals.forever() {
                notify(&events, Event::Signal(signal));
            }
        });
        Ok(watch)
    }
}

impl Drop for SignalWatch {
    fn drop(&mut self) {
        self.0.close();
    }
}
