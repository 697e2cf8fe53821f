//! The CLI of a daemon, over TLS.

use std::fs;
use std::io::{self, BufReader};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;

use serde_json::Value;

use super::server::Server;
use crate::cli::expect;
use crate::egress::mock::AUTHORITY;
use crate::fixtures::*;

#[test]
fn the_cli_takes_a_sandbox_through_its_whole_life() {
    let dir = tempfile::tempdir().unwrap();
    let key = rcgen::KeyPair::generate().unwrap();
    let certificate =
        rcgen::CertificateParams::new(["127.0.0.1".into()]).unwrap().signed_by(&key, &AUTHORITY).unwrap();
    let config = "\u{feff}version = 1\r\nTLS_CERT = 'cert.pem'\r\ntls-key = 'key.pem'\r\ndefault-memory = 99\r\ndefault_disk = 100\r\n";
    for (name, text) in [
        ("ca.pem", AUTHORITY.pem()),
        ("cert.pem", certificate.pem()),
        ("key.pem", key.serialize_pem()),
        ("config", config.into()),
    ] {
        fs::write(dir.path().join(name), text).unwrap();
    }
    let server = Server::start(dir.path(), &["--config", "config"]);
    let expect_failure = |arguments: &[&str], code, message| {
        expect(server.command(arguments).output().unwrap(), code, "", message)
    };
    expect_failure(&["serve", "--listen", "127.0.0.1:0"], 125, "another sandboxd is serving");
    assert!(server.cli(&["env"]).contains(&format!("export E2B_API_URL='https://{}'", server.address)));
    assert!(server.cli(&["completions", "bash"]).contains("port-forward"));

    assert!(
        run_with_input(&mut server.command(&["secret", "set", "KEPT"]), b"kept-value-71\r\n")
            .status
            .success()
    );
    assert!(server.cli(&["secret", "ls"]).contains("kept  1"));
    let id = &server.cli(&["create", "-e", "A=b c", "-w", "/tmp", "--secret", "KEPT@example.com"]);
    let info: Value = serde_json::from_str(&server.cli(&["inspect", id])).unwrap();
    assert_eq!([&info["memoryMB"], &info["diskSizeMB"]], [128, 100]);
    let script =
        r#"cat; echo "$A" $(pwd) $(hostname); test -n "$KEPT" -a "$KEPT" != kept-value-71 && exit 7"#;
    expect(
        run_with_input(&mut server.command(&["exec", id, "--", "sh", "-c", script]), b"in "),
        7,
        &format!("in b c /tmp {id}\n"),
        "",
    );
    expect(run_with_input(&mut server.command(&["shell", id]), b"echo $SHELL"), 0, "/bin/bash\n", "");
    expect_failure(&["exec", id, "absent"], 127, "not found");
    expect_failure(&["exec", "nosuch", "true"], 125, "was not found");

    let tree = dir.path().join("a tree");
    let back = dir.path().join("back");
    fs::create_dir_all(tree.join("sub")).unwrap();
    fs::write(tree.join("sub/é"), random_bytes(200_000)).unwrap();
    fs::set_permissions(tree.join("sub/é"), fs::Permissions::from_mode(0o700)).unwrap();
    server.cli(&["cp", tree.to_str().unwrap(), &format!("{id}:/tmp")]);
    server.sh(id, "ln -s /etc 'a tree/link'");
    server.cli(&["cp", &format!("{id}:/tmp/a tree"), back.to_str().unwrap()]);
    assert!(fs::read(back.join("sub/é")).unwrap() == random_bytes(200_000));
    assert!(!back.join("link").exists());
    assert_eq!(fs::metadata(back.join("sub/é")).unwrap().permissions().mode() & 0o777, 0o700);

    server.sh(id, r#"perl -MIO::Socket::INET -e '$s = IO::Socket::INET->new(LocalAddr => "127.0.0.1:80", Listen => 1); exit if fork; print {$s->accept} "hello"'"#);
    let mut forward = server.command(&["port-forward", id, "0:80"]).spawn().unwrap();
    let local = next_line(&mut BufReader::new(forward.stdout.take().unwrap()));
    let greeting = io::read_to_string(TcpStream::connect(local).unwrap()).unwrap();
    forward.kill().unwrap();
    forward.wait().unwrap();
    assert_eq!(greeting, "hello");

    server.sh(id, "echo before >state; ! getent hosts example.com");
    assert!(server.cli(&["audit", id]).contains(r#""host":"example.com""#));
    let snapshot = &server.cli(&["snapshot", id]);
    server.sh(id, "echo after >state");
    for (action, state) in [("pause", "paused"), ("suspend", "suspended")] {
        server.cli(&[action, id]);
        assert!(server.cli(&["ls"]).contains(&format!("{id}  {state}")));
        expect_failure(&["exec", id, "true"], 125, "sandboxd resume");
        server.cli(&["resume", id]);
    }
    let children = server.cli(&["fork", id, "--count", "2"]);
    server.cli(&["rollback", id, snapshot]);
    assert_eq!(server.sh(id, "cat state; hostname"), format!("before\n{id}"));
    assert!(server.cli(&["ls", "--snapshots"]).contains(snapshot));
    server.cli(&["rm", id, snapshot]);
    assert_eq!(
        children.lines().map(|child| server.sh(child, "cat state")).collect::<Vec<_>>(),
        ["after", "after"]
    );
    assert_eq!(serde_json::from_str::<Vec<Value>>(&server.cli(&["ls", "--json"])).unwrap().len(), 2);
    fs::create_dir(dir.path().join("data/snapshots/stray")).unwrap();
    assert!(server.cli(&["gc"]).contains("removed 1 folders"));
}
