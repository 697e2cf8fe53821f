//! The daemon as a service or a pod: its readiness, its certificate, and the limits that it is given.

use std::fs;
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::process::Command;

use rustix::process::Signal;

use super::server::Server;
use crate::fixtures::*;

/// Replaces the daemon's certificate, and has the CLI trust only the new one. Returns the new key.
fn renew_certificate(dir: &Path) -> String {
    let new = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    for name in ["tls.pem", "ca.pem"] {
        fs::write(dir.join(name), new.cert.pem()).unwrap();
    }
    new.signing_key.serialize_pem()
}

#[test]
fn a_service_says_when_it_is_ready_and_takes_a_renewed_certificate_once_its_key_has_come_too() {
    let dir = tempfile::tempdir().unwrap();
    let dir = dir.path();
    // The next daemon finds its template's snapshot there.
    assert!(Server::start(dir, &[]).stop(Signal::TERM));
    fs::write(dir.join("tls.key"), renew_certificate(dir)).unwrap();
    let manager = UnixDatagram::bind(dir.join("notify")).unwrap();
    manager.set_read_timeout(Some(TIMEOUT)).unwrap();
    let mut serve = program("sandboxd");
    serve.env("NOTIFY_SOCKET", dir.join("notify"));
    let server = Server::start_as(serve, dir, &["--tls-cert", "tls.pem", "--tls-key", "tls.key"]);

    let mut message = [0; 64];
    let length = manager.recv(&mut message).unwrap();
    assert_eq!(text(&message[..length]), "READY=1\n");
    let is_trusted = || server.command(&["ls"]).output().unwrap().status.success();
    assert!(is_trusted());

    let old_authority = fs::read(dir.join("ca.pem")).unwrap();
    let new_key = renew_certificate(dir);
    let new_authority = fs::read(dir.join("ca.pem")).unwrap();
    fs::write(dir.join("ca.pem"), old_authority).unwrap();
    eventually(|| {
        assert!(is_trusted());
        server.log().contains("the last TLS certificate stays in use")
    });
    fs::write(dir.join("tls.key"), new_key).unwrap();
    fs::write(dir.join("ca.pem"), new_authority).unwrap();
    eventually(is_trusted);
}

#[test]
#[ignore = "for --full: the unit test of the option is its short form"]
fn a_reserve_can_be_a_share_of_the_disk() {
    on_small_disk(300, |dir| {
        let server = Server::start_unprepared(dir, &["--reserve-disk", "20%"]);
        let filler = dir.join("filler");
        fill_disk(&filler, 55 << 20);
        assert!(server.refusal(&["create"]).contains("short of disk"));
        fs::remove_file(&filler).unwrap();
        fill_disk(&filler, 65 << 20);
        server.cli(&["create"]);
    });
}

#[test]
#[ignore = "for --full: it needs root; the unit test of a cgroup's files is its short form"]
fn in_a_pod_with_a_memory_limit_the_daemon_refuses_and_suspends_before_the_kernel_kills() {
    assert!(rustix::process::geteuid().is_root(), "only root can make a cgroup");
    let dir = tempfile::tempdir().unwrap();
    assert!(Server::start(dir.path(), &[]).stop(Signal::TERM));
    let pod = format!("/sys/fs/cgroup/pod-{}", std::process::id());
    sh_on_host(&format!(
        "mkdir -p {pod}/container; cd {pod}; echo 2G >memory.max; echo +memory >cgroup.subtree_control"
    ));
    let mut serve = Command::new("sh");
    serve.args(["-ec", &format!(r#"echo $$ >{pod}/container/cgroup.procs; exec "$@""#), "sh"]);
    serve.arg(program("sandboxd").get_program());
    let server = Server::start_as(serve, dir.path(), &["--reserve-memory", "1024"]);
    let id = server.create_counting(&[]);
    let set_limit = |limit: &str| fs::write(format!("{pod}/memory.max"), limit).unwrap();

    set_limit("1G");
    assert!(server.refusal(&["create"]).contains("short of memory"));
    assert_eq!(server.status(&id), "running");
    set_limit("512M");
    eventually(|| server.status(&id) == "suspended");
    set_limit("max");
    server.cli(&["resume", &id]);
    assert_eq!(server.count(&id), 2);
    assert!(fs::read_to_string(format!("{pod}/memory.events")).unwrap().contains("oom_kill 0"));

    assert!(server.stop(Signal::TERM));
    eventually(|| fs::read_to_string(format!("{pod}/cgroup.events")).unwrap().contains("populated 0"));
    sh_on_host(&format!("find {pod} -depth -type d -exec rmdir {{}} +"));
}
