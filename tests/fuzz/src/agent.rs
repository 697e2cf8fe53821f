//! An agent that answers anything, and requests that hold anything.

use std::io::Write;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use arbitrary::Arbitrary;
use guest_protocol::wire::{self, Kind, Reply, Request};
use guest_protocol::{Command, Setup};

#[derive(Arbitrary)]
enum Part<'a> {
    Message(&'a [u8]),
    Stdout(&'a [u8]),
    Stderr(&'a [u8]),
    Raw(&'a [u8]),
}

/// No error can drive a terminal or fill a log.
pub fn run(bytes: &[u8]) {
    let _ = (wire::decode::<Request>(bytes), wire::decode::<Reply>(bytes));
    let mut said = Vec::new();
    for part in crate::steps(bytes, 16) {
        match part {
            Part::Message(bytes) => wire::write_frame(&mut said, Kind::Message, bytes),
            Part::Stdout(bytes) => wire::write_frame(&mut said, Kind::Stdout, bytes),
            Part::Stderr(bytes) => wire::write_frame(&mut said, Kind::Stderr, bytes),
            Part::Raw(bytes) => said.write_all(bytes),
        }
        .unwrap();
    }
    let calls: [fn(UnixStream) -> _; 2] =
        [|agent| Command::new("true").output(agent).map(drop), |agent| Setup::new().thaw().apply(&agent)];
    for call in calls {
        let (ours, mut agent) = UnixStream::pair().unwrap();
        agent.write_all(&said).and_then(|()| agent.shutdown(Shutdown::Write)).unwrap();
        let error = call(ours).err();
        let causes =
            std::iter::successors(error.as_ref().map(|it| it as &dyn std::error::Error), |it| it.source());
        for text in causes.map(ToString::to_string) {
            assert!(!text.contains(char::is_control) && text.len() < 12_000, "{text:?}");
        }
    }
}
