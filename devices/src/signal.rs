//! Wake-ups between threads, and interrupts to the guest.

use std::io;

use event_manager::{EventSet, Events};
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

pub(crate) struct Signal(EventFd);

impl Signal {
    pub fn new() -> io::Result<Self> {
        EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC).map(Self)
    }

    pub fn raise(&self) {
        // Fails only when the 64-bit counter is full, and then the signal is already raised.
        let _ = self.0.write(1);
    }

    pub fn eventfd(&self) -> &EventFd {
        &self.0
    }

    /// Every write to an eventfd is an edge, so a watcher never needs to read the counter.
    pub fn edges(&self) -> Events {
        Events::new(&self.0, EventSet::IN | EventSet::EDGE_TRIGGERED)
    }
}
