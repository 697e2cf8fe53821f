//! The device thread's loop: wait, then give one turn to each device that has work.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use event_manager::{EventManager, EventOps, Events, MutEventSubscriber, SubscriberId, SubscriberOps};

use crate::device::{Turn, epoll_error};
use crate::mmio::Mmio;
use crate::signal::Signal;

const EVENTS_PER_WAIT: usize = 64;

/// Collects a device's events, so that it gets one turn however many of its descriptors are ready.
/// The loop keeps a clone, as asking the manager for the inbox would hash an id in every round.
#[derive(Clone, Default)]
struct Inbox(Arc<Mutex<Vec<Events>>>);

impl Inbox {
    fn events(&self) -> MutexGuard<'_, Vec<Events>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl MutEventSubscriber for Inbox {
    fn process(&mut self, events: Events, _: &mut EventOps<'_>) {
        self.events().push(events);
    }

    fn init(&mut self, _: &mut EventOps<'_>) {}
}

struct Member {
    device: Mmio,
    inbox: Inbox,
    id: SubscriberId,
    last_turn: Turn,
}

/// Does the I/O of a set of devices, on the thread that calls [`run`](Self::run).
pub struct EventLoop {
    inboxes: EventManager<Inbox>,
    members: Vec<Member>,
    waker: Waker,
    waker_inbox: Inbox,
}

/// Makes [`EventLoop::run`] return.
#[derive(Clone)]
pub struct Waker(Arc<Signal>);

impl Waker {
    /// Ends the current run, or the next run if none is in progress. Wakes that a run has not yet seen
    /// count as one wake.
    pub fn wake(&self) {
        self.0.raise();
    }
}

impl EventLoop {
    /// A loop for `devices`. A device belongs to one loop for its whole life.
    pub fn new(devices: &[Mmio]) -> io::Result<Self> {
        let mut inboxes = EventManager::new_with_capacity(EVENTS_PER_WAIT).map_err(epoll_error)?;
        let waker = Waker(Arc::new(Signal::new()?));
        let waker_inbox = Inbox::default();
        let id = inboxes.add_subscriber(waker_inbox.clone());
        inboxes.event_ops(id).and_then(|mut ops| ops.add(waker.0.edges())).map_err(epoll_error)?;
        let mut event_loop = Self { inboxes, members: Vec::new(), waker, waker_inbox };
        event_loop.add(devices)?;
        Ok(event_loop)
    }

    /// Adds `devices` to the loop.
    pub fn add(&mut self, devices: &[Mmio]) -> io::Result<()> {
        for device in devices {
            let inbox = Inbox::default();
            let id = self.inboxes.add_subscriber(inbox.clone());
            device.watch(&mut self.inboxes.event_ops(id).map_err(epoll_error)?)?;
            self.members.push(Member { device: device.clone(), inbox, id, last_turn: Turn::Idle });
        }
        Ok(())
    }

    /// A handle that ends [`run`](Self::run) from any thread.
    pub fn waker(&self) -> Waker {
        self.waker.clone()
    }

    /// Serves the devices until a [`Waker`] is woken. No request is half done when it returns, and a
    /// later call carries on.
    pub fn run(&mut self) -> io::Result<()> {
        let mut events = Vec::new();
        loop {
            let woken = self.round(&mut events).map_err(epoll_error)?;
            if woken {
                return Ok(());
            }
        }
    }

    /// The timeout for `epoll_wait`: the milliseconds until a device wants a turn, or -1 if all are idle.
    fn timeout_ms(&self) -> i32 {
        let waits = self.members.iter().filter_map(|member| match member.last_turn {
            Turn::Idle => None,
            Turn::Later(time) => {
                Some(time.saturating_duration_since(Instant::now()).as_micros().div_ceil(1000))
            }
            Turn::Unfinished => Some(0),
        });
        match waits.min() {
            Some(wait) => wait.try_into().unwrap_or(i32::MAX),
            None => -1,
        }
    }

    /// Waits once, and gives a turn to each device that has work. Returns whether the waker was woken.
    fn round(&mut self, events: &mut Vec<Events>) -> event_manager::Result<bool> {
        let timeout_ms = self.timeout_ms();
        self.inboxes.run_with_timeout(timeout_ms)?;
        for member in &mut self.members {
            events.append(&mut member.inbox.events());
            if !events.is_empty() || member.last_turn != Turn::Idle {
                member.last_turn = member.device.take_turn(events, &mut self.inboxes.event_ops(member.id)?);
                events.clear();
            }
        }
        Ok(self.waker_inbox.events().pop().is_some())
    }
}
