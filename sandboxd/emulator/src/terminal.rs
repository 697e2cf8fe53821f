//! The caller's terminal outside, and the PTY that stands for it inside.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::pty::{self, OpenptFlags};
use rustix::stdio::{stdin, stdout};
use rustix::termios::{self, InputModes, OptionalActions, Termios, Winsize};

use crate::wire::WindowSize;

/// Keeps stdin in raw mode, so that every key reaches the inner PTY, until dropped.
pub struct RawMode(Termios);

impl RawMode {
    /// Returns `None` if stdin is not a terminal.
    pub fn enter() -> io::Result<Option<Self>> {
        let Ok(saved) = termios::tcgetattr(stdin()) else { return Ok(None) };
        let mut raw = saved.clone();
        raw.make_raw();
        termios::tcsetattr(stdin(), OptionalActions::Now, &raw)?;
        Ok(Some(Self(saved)))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // A terminal that has hung up needs no restoring.
        let _ = termios::tcsetattr(stdin(), OptionalActions::Now, &self.0);
    }
}

/// The size of our terminal, or 24 by 80 if we have none.
pub fn window_size() -> WindowSize {
    match termios::tcgetwinsize(stdout()).or_else(|_| termios::tcgetwinsize(stdin())) {
        Ok(size) => WindowSize { rows: size.ws_row, columns: size.ws_col },
        Err(_) => WindowSize { rows: 24, columns: 80 },
    }
}

/// Whether `fd` is our terminal and we are a background job, which a read would stop with SIGTTIN.
pub fn would_stop_reader(fd: BorrowedFd) -> bool {
    termios::tcgetsid(fd).is_ok_and(|session| rustix::process::getsid(None) == Ok(session))
        && termios::tcgetpgrp(fd).is_ok_and(|group| group != rustix::process::getpgrp())
}

pub(crate) struct Pty {
    pub(crate) master: OwnedFd,
    pub(crate) slave: OwnedFd,
}

pub(crate) fn open_pty(size: WindowSize) -> io::Result<Pty> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = pty::openpt(flags)?;
    pty::unlockpt(&master)?;
    let slave = pty::ioctl_tiocgptpeer(&master, flags)?;
    let mut modes = termios::tcgetattr(&slave)?;
    modes.input_modes |= InputModes::IUTF8;
    termios::tcsetattr(&slave, OptionalActions::Now, &modes)?;
    resize(&master, size)?;
    Ok(Pty { master, slave })
}

pub(crate) fn resize(pty: impl AsFd, size: WindowSize) -> io::Result<()> {
    let size = Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
    Ok(termios::tcsetwinsize(pty, size)?)
}

/// Writes without buffering, and waits if another process has made the descriptor non-blocking.
pub fn write_all(to: BorrowedFd, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match rustix::io::write(to, bytes) {
            Ok(count) => bytes = &bytes[count..],
            Err(Errno::INTR | Errno::AGAIN) => {
                retry_on_intr(|| poll(&mut [PollFd::new(&to, PollFlags::OUT)], None))?;
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}
