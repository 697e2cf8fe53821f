//! The `egressd` program.

use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Command, Stdio};

use rustix::net::{AddressFamily, SocketAddrUnix, SocketType, connect, socket};

use crate::client::{Guest, tls};
use crate::mock::AUTHORITY;
use crate::rig::{Rig, assert_contains, get};

struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[test]
fn the_program_serves_a_guest_and_takes_over_its_old_socket() {
    let dir = tempfile::tempdir().unwrap();
    let mock = Rig::new(&[]).mock;
    std::fs::write(dir.path().join("ca.pem"), AUTHORITY.pem()).unwrap();
    let arguments = format!(
        "--listen net --state state --allow a.test:{} --secret TOKEN@a.test --audit-log audit \
         --allow-private 127.0.0.1 --resolve a.test=127.0.0.1 --upstream-ca ca.pem",
        mock.port
    );
    for round in 0..2 {
        let mut command = Command::new(env!("CARGO_BIN_EXE_egressd"));
        command.args(arguments.split_whitespace()).current_dir(&dir).env("TOKEN", "the-real-value");
        let mut running = Running(command.stdout(Stdio::piped()).spawn().unwrap());
        let line = BufReader::new(running.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let setup: serde_json::Value = serde_json::from_str(&line).unwrap();
        let path = dir.path().join("net");
        let link = socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        connect(&link, &SocketAddrUnix::new(path).unwrap()).unwrap();
        let stream = Guest::new(link).connect("a.test", mock.port).unwrap();
        let header = format!("X-Key: {}\r\n", setup["placeholders"]["TOKEN"].as_str().unwrap());
        get(&mut tls(stream, "a.test", setup["certificate"].as_str().unwrap()), "a.test", "/", &header)
            .unwrap();
        assert_contains(&mock.heads()[round], "x-key: the-real-value");
    }
    let audit_log = std::fs::read_to_string(dir.path().join("audit")).unwrap();
    assert_eq!(audit_log.matches(r#""kind":"request""#).count(), 2);
}
