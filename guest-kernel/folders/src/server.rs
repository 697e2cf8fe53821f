//! Answers a client's requests, one at a time. The client is hostile.

use std::io::{self, BufReader, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};

use rustix::event::{PollFd, PollFlags};

use crate::Files;
use crate::protocol::{self, Answer, Request};

/// Serves until the client hangs up or breaks the protocol, or until `lifeline` becomes readable.
///
/// A request that has begun is answered first. So a client that loses its server may repeat its last request.
pub fn serve(
    stream: impl Read + Write + AsFd,
    files: &mut dyn Files,
    lifeline: Option<BorrowedFd<'_>>,
) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    let mut received = Vec::new();
    let mut frame = Vec::new();
    loop {
        if let Some(lifeline) = lifeline
            && stream.buffer().is_empty()
        {
            wait_for_request(stream.get_ref().as_fd(), lifeline)?;
        }
        let request = protocol::receive(&mut stream, &mut received)?;
        // The client may have taken any time to finish its request.
        if let Some(lifeline) = lifeline {
            check(lifeline)?;
        }
        let answer: Answer = files.call(request).map_err(|error| error.raw_os_error());
        if !matches!(request, Request::Close(_)) {
            frame.clear();
            protocol::encode(&answer, &mut frame)?;
            stream.get_mut().write_all(&frame)?;
        }
    }
}

fn wait_for_request(stream: BorrowedFd<'_>, lifeline: BorrowedFd<'_>) -> io::Result<()> {
    let mut watched = [lifeline, stream].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, None))?;
    if watched[0].revents().is_empty() { Ok(()) } else { Err(io::ErrorKind::ConnectionAborted.into()) }
}

fn check(lifeline: BorrowedFd<'_>) -> io::Result<()> {
    let mut watched = [PollFd::from_borrowed_fd(lifeline, PollFlags::IN)];
    let ready = rustix::io::retry_on_intr(|| rustix::event::poll(&mut watched, Some(&Default::default())))?;
    if ready == 0 { Ok(()) } else { Err(io::ErrorKind::ConnectionAborted.into()) }
}
