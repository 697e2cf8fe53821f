//! The table of running commands, and the reaping of every process that ends.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Write};
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard};

use guest_protocol::WindowSize;
use rustix::process::{Pid, Signal, WaitOptions};
use rustix::termios::Winsize;

use crate::family::Family;
use crate::{Doing, jobs, sys};

struct Child {
    /// When the process ends, this pipe gets its exit code and its signal, a byte each.
    ended: PipeWriter,
    terminal: Option<Arc<File>>,
    family: Option<Arc<Family>>,
}

static CHILDREN: Mutex<BTreeMap<u32, Child>> = Mutex::new(BTreeMap::new());

fn table() -> MutexGuard<'static, BTreeMap<u32, Child>> {
    crate::lock(&CHILDREN)
}

/// Returns the process's ID, and a pipe that becomes readable when the process ends.
pub fn spawn(
    command: &mut Command,
    terminal: Option<Arc<File>>,
    family: Option<Arc<Family>>,
) -> io::Result<(u32, PipeReader)> {
    let (reader, ended) = io::pipe()?;
    // Held across the spawn, so that the reaper cannot take the child before it is listed.
    let mut children = table();
    let pid = command.spawn()?.id();
    children.insert(pid, Child { ended, terminal, family });
    Ok((pid, reader))
}

pub fn reap_forever() -> ! {
    loop {
        sys::wait_for_child_signal();
        let mut children = table();
        while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
            if let Some(mut child) = children.remove(&pid.as_raw_pid().cast_unsigned()) {
                let low_byte = |value: Option<i32>| value.unwrap_or(0).to_le_bytes()[0];
                let code = low_byte(status.exit_status());
                let signal = low_byte(status.terminating_signal());
                // Nobody listens if the host has hung up.
                let _ = child.ended.write_all(&[code, signal]);
            }
        }
    }
}

pub fn not_running(pid: u32) -> io::Error {
    io::Error::new(io::ErrorKind::NotFound, format!("no command with process ID {pid} is running"))
}

/// Signals a command's process group. SIGKILL also reaches the descendants that have left the group.
pub fn signal(pid: u32, number: i32) -> io::Result<()> {
    let signal =
        Signal::from_named_raw(number).ok_or_else(|| io::Error::other(format!("unknown signal {number}")))?;
    // Held until the signal is sent, so that the process cannot be reaped and its ID reused meanwhile.
    let children = table();
    let family = match children.get(&pid) {
        Some(child) => child.family.clone(),
        // A job lasts for as long as a descendant holds its output.
        None => jobs::find(pid)?.family.clone(),
    };
    send(pid, family.as_deref(), signal)
}

/// Kills a job whose time is up. If the command itself has exited, what it has detached from its group lives on.
pub fn time_out(pid: u32) -> io::Result<()> {
    let children = table();
    let family = children.get(&pid).and_then(|child| child.family.as_deref());
    send(pid, family, Signal::KILL)
}

/// Signals the process group of `pid`. SIGKILL also goes to all of `family`.
fn send(pid: u32, family: Option<&Family>, signal: Signal) -> io::Result<()> {
    let group = Pid::from_raw(pid.cast_signed()).ok_or_else(|| not_running(pid))?;
    let sent = rustix::process::kill_process_group(group, signal).doing("send the signal");
    match family {
        Some(family) if signal == Signal::KILL => family.kill().or(sent),
        _ => sent,
    }
}

pub fn resize(pid: u32, size: WindowSize) -> io::Result<()> {
    let children = table();
    let child = children.get(&pid).ok_or_else(|| not_running(pid))?;
    match &child.terminal {
        Some(terminal) => set_size(terminal, size),
        None => Err(io::Error::other(format!("process {pid} has no terminal"))),
    }
}

pub fn set_size(terminal: &File, size: WindowSize) -> io::Result<()> {
    let size = Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
    rustix::termios::tcsetwinsize(terminal, size).doing("set the terminal's size")
}
