//! The host's client facing an agent that sends any bytes, and the decoders of requests and replies.

use std::error::Error;
use std::io::Write;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use arbitrary::Arbitrary;
use guest_protocol::wire::{self, Kind, Reply, Request};
use guest_protocol::{Command, Setup};

const MAX_ERROR_LENGTH: usize = 12_000;

/// A frame with any payload, or bytes with no framing.
#[derive(Arbitrary)]
enum Part<'a> {
    Message(&'a [u8]),
    Stdout(&'a [u8]),
    Stderr(&'a [u8]),
    Raw(&'a [u8]),
}

pub fn run(bytes: &[u8]) {
    let _ = wire::decode::<Request>(bytes);
    let _ = wire::decode::<Reply>(bytes);

    let mut answer = Vec::new();
    for part in crate::steps(bytes, 16) {
        let written = match part {
            Part::Message(bytes) => wire::write_frame(&mut answer, Kind::Message, bytes),
            Part::Stdout(bytes) => wire::write_frame(&mut answer, Kind::Stdout, bytes),
            Part::Stderr(bytes) => wire::write_frame(&mut answer, Kind::Stderr, bytes),
            Part::Raw(bytes) => answer.write_all(bytes),
        };
        written.unwrap();
    }
    with_agent(&answer, |host| Command::new("true").output(host));
    with_agent(&answer, |host| Setup::new().thaw().apply(&host));
}

/// Makes a call to an agent that has sent `answer`, and then closed its sending half.
fn with_agent<T, E: Error>(answer: &[u8], call: impl FnOnce(UnixStream) -> Result<T, E>) {
    let (host, mut agent) = UnixStream::pair().unwrap();
    agent.write_all(answer).unwrap();
    agent.shutdown(Shutdown::Write).unwrap();
    if let Err(error) = call(host) {
        assert_safe_to_print(&error);
    }
}

/// Neither an error nor its sources can drive a terminal or fill a log.
fn assert_safe_to_print(error: &dyn Error) {
    let text = error.to_string();
    assert!(!text.contains(char::is_control), "{text:?}");
    assert!(text.len() < MAX_ERROR_LENGTH, "{text:?}");
    if let Some(source) = error.source() {
        assert_safe_to_print(source);
    }
}
