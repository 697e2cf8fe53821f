//! Reads the files that an agent sends.

use std::io::{self, BufReader, Read};

use guest_kernel::files::{Body, Item, Packed};
use guest_kernel::tree::Visit;
use guest_kernel::wire::{self, Kind, Reply};

/// The frames of one file, up to the empty one that ends them.
pub(crate) struct Frames<R> {
    agent: R,
    frame: io::Cursor<Vec<u8>>,
    has_ended: bool,
}

impl<R: Read> Frames<R> {
    pub(crate) fn new(agent: R) -> Self {
        Self { agent, frame: io::Cursor::default(), has_ended: false }
    }
}

impl<R: Read> Read for Frames<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if !self.has_ended && self.frame.position() == self.frame.get_ref().len() as u64 {
            let (kind, bytes) = wire::read_frame(&mut self.agent)?;
            if kind == Kind::Message {
                return Err(io::Error::other(guest_kernel::Error::from(wire::decode::<Reply>(&bytes)?)));
            }
            self.has_ended = bytes.is_empty();
            self.frame = io::Cursor::new(bytes);
        }
        self.frame.read(buffer)
    }
}

/// Gives `visit` each file of a `Pack` that the agent has accepted. Returns the agent's last reply.
pub(crate) fn read(agent: impl Read, visit: &mut Visit<'_>) -> io::Result<Reply> {
    let mut agent = BufReader::new(agent);
    let unheard =
        |error: io::Error| io::Error::new(error.kind(), format!("cannot hear from the sandbox: {error}"));
    while let Some(packed) = wire::receive::<Option<Packed>>(&mut agent).map_err(unheard)? {
        if !matches!(packed, Packed::Item { item: Item { body: Body::File, .. }, .. }) {
            visit(packed, &mut io::empty())?;
            continue;
        }
        let mut frames = Frames::new(&mut agent);
        visit(packed, &mut frames)?;
        io::copy(&mut frames, &mut io::sink())?;
    }
    wire::receive(agent).map_err(unheard)
}
