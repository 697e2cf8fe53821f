//! A command's standard input, which the connection that started the command shares with later connections.

use std::fs::File;
use std::io::{self, Write};
use std::sync::{Arc, Mutex};

use rustix::event::{PollFd, PollFlags};

use crate::lock;

/// Holds `None` once it is closed.
pub struct Stdin(Mutex<Option<Arc<File>>>);

impl Stdin {
    pub fn new(file: Arc<File>) -> Self {
        Self(Mutex::new(Some(file)))
    }

    /// The pipe or the terminal, which does not block; `None` once the input is closed.
    pub fn file(&self) -> Option<Arc<File>> {
        lock(&self.0).clone()
    }

    pub fn close(&self) {
        *lock(&self.0) = None;
    }

    /// Waits until the command has taken all of `bytes`. Empty `bytes` close the input.
    pub fn feed(&self, mut bytes: &[u8]) -> io::Result<()> {
        if bytes.is_empty() {
            self.close();
            return Ok(());
        }
        let closed = || io::Error::new(io::ErrorKind::InvalidInput, "the process's stdin is not open");
        let file = self.file().ok_or_else(closed)?;
        while !bytes.is_empty() {
            let mut ready = [PollFd::new(&file, PollFlags::OUT)];
            rustix::io::retry_on_intr(|| rustix::event::poll(&mut ready, None))?;
            if ready[0].revents() != PollFlags::OUT {
                return Err(closed());
            }
            match (&*file).write(bytes) {
                Ok(written) => bytes = &bytes[written..],
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}
