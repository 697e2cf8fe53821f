//! Messages and any number of byte streams over one port, the same on both sides.
//!
//! Each stream has a window of bytes in flight, so a stalled sink holds up its own source and
//! nothing else, and the thread that reads the port never has to wait.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use rustix::io::Errno;

use crate::terminal;
use crate::wire::{self, Frame, Message, StreamId};

const WINDOW_BYTES: usize = 512 << 10;
const CHUNK_BYTES: usize = 64 << 10;
/// No event tells a running job that it has been brought to the foreground.
const FOREGROUND_CHECK: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000_000 };

pub(crate) struct Link {
    port: File,
    writing: Mutex<()>,
    sources: Mutex<HashMap<StreamId, Arc<Source>>>,
    sinks: Mutex<HashMap<StreamId, mpsc::Sender<Vec<u8>>>>,
    closed: AtomicBool,
}

struct Source {
    in_flight: AtomicUsize,
    refused: AtomicBool,
    /// An eventfd that wakes the pump when one of the other fields changes.
    changed: OwnedFd,
}

impl Source {
    fn wake(&self) {
        // An eventfd refuses a write only when it is already readable.
        let _ = rustix::io::write(&self.changed, &1_u64.to_ne_bytes());
    }

    fn refuse(&self) {
        self.refused.store(true, SeqCst);
        self.wake();
    }
}

impl Link {
    pub(crate) fn new(port: impl Into<OwnedFd>) -> Arc<Self> {
        Arc::new(Self {
            port: File::from(port.into()),
            writing: Mutex::default(),
            sources: Mutex::default(),
            sinks: Mutex::default(),
            closed: AtomicBool::new(false),
        })
    }

    pub(crate) fn send(&self, message: Message) {
        self.send_frame(&Frame::Message(message), &[]);
    }

    fn send_frame(&self, frame: &Frame, payload: &[u8]) {
        let _writing = lock(&self.writing);
        // A broken port is reported once, by `listen`.
        let _ = wire::encode(frame, payload).and_then(|bytes| (&self.port).write_all(&bytes));
    }

    /// Serves the streams and hands over each message until the port breaks, then ends every stream.
    pub(crate) fn listen(&self, mut on_message: impl FnMut(Message)) -> io::Error {
        let mut port = BufReader::with_capacity(CHUNK_BYTES, &self.port);
        let error = loop {
            let (frame, payload) = match wire::decode(&mut port) {
                Ok(decoded) => decoded,
                Err(error) => break error,
            };
            match frame {
                Frame::Message(message) => on_message(message),
                Frame::Data(id) => {
                    if let Some(sink) = lock(&self.sinks).get(&id) {
                        // What was in flight when the sink broke has nowhere to go.
                        let _ = sink.send(payload);
                    }
                }
                Frame::End(id) => {
                    lock(&self.sinks).remove(&id);
                }
                Frame::Taken(id, count) => {
                    if let Some(source) = lock(&self.sources).get(&id) {
                        source.in_flight.fetch_sub(count, SeqCst);
                        source.wake();
                    }
                }
                Frame::Refused(id) => {
                    if let Some(source) = lock(&self.sources).get(&id) {
                        source.refuse();
                    }
                }
            }
        };
        self.closed.store(true, SeqCst);
        lock(&self.sinks).clear();
        for source in lock(&self.sources).values() {
            source.refuse();
        }
        error
    }

    /// Sends what `from` yields as stream `id`, and drops it when it ends or the sink refuses.
    pub(crate) fn add_source(
        self: &Arc<Self>,
        id: StreamId,
        from: impl AsFd + Send + 'static,
    ) -> io::Result<()> {
        self.start_source(id, from, None)
    }

    fn start_source(
        self: &Arc<Self>,
        id: StreamId,
        from: impl AsFd + Send + 'static,
        opening: Option<Message>,
    ) -> io::Result<()> {
        let changed = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let source = Arc::new(Source { in_flight: 0.into(), refused: false.into(), changed });
        lock(&self.sources).insert(id, source.clone());
        if let Some(message) = opening {
            self.send(message);
        }
        let link = self.clone();
        let pump = move || {
            // An error ends the stream too: that is how a PTY or a reset connection ends.
            let _ = link.pump(id, &source, from.as_fd());
            drop(from);
            lock(&link.sources).remove(&id);
            link.send_frame(&Frame::End(id), &[]);
        };
        thread::Builder::new().spawn(pump)?;
        Ok(())
    }

    fn pump(&self, id: StreamId, source: &Source, from: BorrowedFd) -> io::Result<()> {
        let mut buffer = vec![0; CHUNK_BYTES];
        while !source.refused.load(SeqCst) && !self.closed.load(SeqCst) {
            let mut fds = [PollFd::new(&source.changed, PollFlags::IN), PollFd::new(&from, PollFlags::IN)];
            // While the window is full, `from` is not polled.
            let watched = if source.in_flight.load(SeqCst) < WINDOW_BYTES { 2 } else { 1 };
            rustix::io::retry_on_intr(|| poll(&mut fds[..watched], None))?;
            if !fds[0].revents().is_empty() {
                rustix::io::read(&source.changed, &mut [0; 8])?;
            } else if terminal::would_stop_reader(from) {
                rustix::io::retry_on_intr(|| poll(&mut fds[..1], Some(&FOREGROUND_CHECK)))?;
            } else {
                match rustix::io::read(from, &mut buffer[..]) {
                    Ok(0) => break,
                    Ok(count) => {
                        source.in_flight.fetch_add(count, SeqCst);
                        self.send_frame(&Frame::Data(id), &buffer[..count]);
                    }
                    Err(Errno::INTR | Errno::AGAIN) => {}
                    Err(error) => return Err(error.into()),
                }
            }
        }
        Ok(())
    }

    /// Writes stream `id` to `to`, then calls `done`. It must be added before the stream's first frame.
    pub(crate) fn add_sink<T: AsFd + Send + 'static>(
        self: &Arc<Self>,
        id: StreamId,
        to: T,
        done: impl FnOnce(T, io::Result<()>) + Send + 'static,
    ) -> io::Result<()> {
        let (sender, chunks) = mpsc::channel::<Vec<u8>>();
        lock(&self.sinks).insert(id, sender);
        let link = self.clone();
        let drain = move || {
            let result = link.drain(id, chunks, to.as_fd());
            if result.is_err() {
                link.send_frame(&Frame::Refused(id), &[]);
            }
            done(to, result);
        };
        thread::Builder::new().spawn(drain)?;
        Ok(())
    }

    fn drain(&self, id: StreamId, chunks: mpsc::Receiver<Vec<u8>>, to: BorrowedFd) -> io::Result<()> {
        for chunk in chunks {
            terminal::write_all(to, &chunk)?;
            self.send_frame(&Frame::Taken(id, chunk.len()), &[]);
        }
        Ok(())
    }

    /// Relays both directions of `socket`, with half-close. An `opening` precedes its first frame.
    pub(crate) fn add_connection(
        self: &Arc<Self>,
        id: StreamId,
        socket: TcpStream,
        opening: Option<Message>,
    ) -> io::Result<()> {
        socket.set_nodelay(true)?;
        let socket = Arc::new(socket);
        self.add_sink(id, socket.clone(), |socket, _| {
            let _ = socket.shutdown(Shutdown::Write);
        })?;
        self.start_source(id, socket, opening)
    }

    /// Ends both directions of a connection that could not be made.
    pub(crate) fn reject_connection(&self, id: StreamId) {
        self.send_frame(&Frame::Refused(id), &[]);
        self.send_frame(&Frame::End(id), &[]);
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::{PipeReader, PipeWriter, Read};
    use std::os::unix::net::UnixStream;

    /// The two ends of a link.
    struct Pair {
        near: Arc<Link>,
        far: Arc<Link>,
        /// The messages that reach `far`.
        messages: mpsc::Receiver<Message>,
    }

    impl Pair {
        fn new() -> Self {
            let (near_port, far_port) = UnixStream::pair().unwrap();
            let near = Link::new(near_port);
            let far = Link::new(far_port);
            let (sender, messages) = mpsc::channel();
            let pair = Self { near: near.clone(), far: far.clone(), messages };
            thread::spawn(move || near.listen(|_| {}));
            thread::spawn(move || {
                far.listen(|message| {
                    let _ = sender.send(message);
                })
            });
            pair
        }

        /// What is written to the first pipe crosses the link, and comes out of the second.
        fn stream(&self, id: StreamId) -> (PipeWriter, PipeReader) {
            let (source, input) = io::pipe().unwrap();
            let (output, sink) = io::pipe().unwrap();
            self.far.add_sink(id, sink, |_, _| {}).unwrap();
            self.near.add_source(id, source).unwrap();
            (input, output)
        }
    }

    #[test]
    fn a_stalled_stream_holds_up_only_its_own_source() {
        let pair = Pair::new();
        let (mut stalled, mut stalled_output) = pair.stream(1);
        let writer = thread::spawn(move || stalled.write_all(&vec![7; 8 * WINDOW_BYTES]));

        let (mut input, mut output) = pair.stream(2);
        thread::spawn(move || input.write_all(&vec![1; 16 * WINDOW_BYTES]));
        assert_eq!(output.read_to_end(&mut Vec::new()).unwrap(), 16 * WINDOW_BYTES);
        pair.near.send(Message::Signal(2));
        assert_eq!(pair.messages.recv().unwrap(), Message::Signal(2));

        assert!(!writer.is_finished());
        assert_eq!(stalled_output.read_to_end(&mut Vec::new()).unwrap(), 8 * WINDOW_BYTES);
    }

    #[test]
    fn a_closed_sink_breaks_the_sources_pipe() {
        let pair = Pair::new();
        let (mut input, output) = pair.stream(1);
        drop(output);
        let error = io::copy(&mut io::repeat(0), &mut input).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::BrokenPipe);
    }
}
