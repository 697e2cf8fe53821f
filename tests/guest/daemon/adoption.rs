//! VMs outlive their daemon, and the next daemon adopts them.

use std::fs;
use std::io::{self, BufReader, Read, Write};
use std::net::TcpListener;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Instant;

use rustix::process::Signal;

use super::faults::PendingChange;
use super::server::{Server, string};
use crate::egress::sandboxes::api;
use crate::fixtures::*;
use crate::workers::{children, kill};

/// Whether a process has ended. Nobody need reap it.
fn has_ended(process: &Path) -> bool {
    fs::read_to_string(process.join("stat")).map_or(true, |stat| stat.contains(") Z "))
}

fn left_in(dir: &Path, name: &str) -> Vec<PathBuf> {
    paths_in(dir.join("data").join(name))
}

#[test]
fn sandboxes_run_on_through_kills_of_the_daemon_with_their_memory_names_and_secrets() {
    let dir = tempfile::tempdir().unwrap();
    let api = api();
    let mut rng = Rng::new(15);
    let mut server = Server::start_with_mock(dir.path());
    server.expect(201, "POST /secrets", r#"{"name": "STORED", "value": "stored-value-61"}"#);
    let host = format!("api.test:{}", api.port);
    let online =
        server.create_counting(&["--allow", "other.test", "--allow", &host, "--secret", "STORED@api.test"]);
    let address = server.sh(&online, "getent ahostsv4 other.test >/dev/null; getent ahostsv4 api.test");
    let address = address.split(' ').next().unwrap().to_owned();
    let parent = server.create_counting(&[]);
    server.sh(&parent, "echo before the fork >/file; sync");
    let fork = server.cli(&["fork", &parent]);
    server.sh(&fork, "echo after the fork >>/file; sync; echo 3 >/proc/sys/vm/drop_caches");
    let mut ids = vec![online.clone(), parent.clone(), fork.clone()];
    ids.resize_with(scaled(3, 20), || server.create_counting(&[]));

    // How long each change takes on this host, so that the kills fall within it.
    let changes = ["create", "fork", "snapshots", "checkpoint"];
    let durations = changes.map(|change| {
        let pending = PendingChange::new(&server, change, &parent, "base");
        let start = Instant::now();
        pending.send(|| ()).unwrap();
        start.elapsed()
    });
    let mut zygotes = Vec::new();
    let mut interrupted = 0;
    let rounds = scaled(3, 10);
    for round in 0..rounds {
        let change = round as usize % changes.len();
        zygotes.extend(children(&server.proc()));
        let answer = PendingChange::new(&server, changes[change], &parent, "base").send(|| {
            std::thread::sleep(durations[change] * (rng.any() % 100) / 100);
            kill(&server.proc());
        });
        interrupted += u32::from(answer.is_err());
        assert!(!server.stop(Signal::KILL));
        server = Server::start_with_mock(dir.path());
        for id in &ids {
            assert_eq!(server.count(id), round + 2, "{}: {answer:?}", changes[change]);
        }
        // What the interrupted call made runs too, or else is gone.
        let statuses = server.statuses();
        assert!(statuses.values().all(|status| status == "running"), "{statuses:?}");
        assert_eq!(server.workers().len(), statuses.len());
    }
    assert!(interrupted > 0, "no kill fell within a change");

    for id in [&fork, &parent] {
        server.cli(&["suspend", id]);
        server.cli(&["resume", id]);
        assert_eq!(server.count(id), rounds + 2);
    }
    assert_eq!(server.sh(&fork, "cat /file"), "before the fork\nafter the fork");
    // The guest makes no new lookup.
    server
        .sh(&online, &format!(r#"curl -fsS --resolve {host}:{address} -H "X-Key: $STORED" https://{host}/"#));
    assert!(matches!(&api.heads()[..], [only] if only.contains("stored-value-61")), "{:?}", api.heads());

    for id in server.statuses().keys() {
        server.expect(204, &format!("DELETE /sandboxes/{id}"), "");
    }
    for listed in server.expect(200, "GET /snapshots", "").as_array().unwrap() {
        server.cli(&["rm", &string(&listed["snapshotID"])]);
    }
    zygotes.extend(children(&server.proc()));
    assert!(server.stop(Signal::TERM));
    // A zygote ends after its last worker.
    eventually(|| zygotes.iter().all(|zygote| has_ended(zygote)));
    for name in ["workers", "sandboxes", "snapshots", "scratch"] {
        assert_eq!(left_in(dir.path(), name), [] as [PathBuf; 0]);
    }
}

#[test]
fn after_a_detach_a_guest_has_no_network_until_the_next_daemon_gives_it_its_state_and_deadline_back() {
    let dir = tempfile::tempdir().unwrap();
    let peer = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = peer.local_addr().unwrap().port();
    let mut server = Server::start_with_mock(dir.path());
    let running =
        server.create_counting(&["--timeout", "9000", "--allow", &format!("tcp://api.test:{port}")]);
    let paused = server.create_counting(&[]);
    server.cli(&["pause", &paused]);
    // Waits on one connection until it is reset, and then makes another.
    let script = format!(
        "exec 3<>/dev/tcp/api.test/{port}; echo first >&3; cat <&3; \
         until echo second >/dev/tcp/api.test/{port}; do sleep 1; done"
    );
    server.sh(&running, &format!("bash -c '{script}' >/dev/null 2>&1 &"));
    let mut first = BufReader::new(peer.accept().unwrap().0);
    assert_eq!(next_line(&mut first), "first");
    let deadline =
        |server: &Server| server.expect(200, &format!("GET /sandboxes/{running}"), "")["endAt"].clone();
    let deadline_before = deadline(&server);
    let workers = server.workers();
    let mut exec = server
        .command(&["exec", &running, "--", "sh", "-c", "echo $$; read line; echo $line"])
        .spawn()
        .unwrap();
    let pid = next_line(&mut BufReader::new(exec.stdout.take().unwrap()));
    let _stdin = exec.stdin.take();

    server.cli(&["detach"]);
    let cut_off = text(&exec.wait_with_output().unwrap().stderr);
    assert!(cut_off.contains(&format!("sandboxd attach {running} {pid}")), "{cut_off}");
    assert!(server.process.wait().unwrap().success());
    assert!(server.refusal(&["detach"]).contains("no daemon"));
    assert!(server.cli(&["fsck"]).contains("found 0 faults"));
    assert!(!matches!(first.read(&mut [0]), Ok(1)));
    peer.set_nonblocking(true).unwrap();
    assert_eq!(peer.accept().unwrap_err().kind(), io::ErrorKind::WouldBlock);
    drop(server);

    let server = Server::start_with_mock(dir.path());
    assert_eq!([&running, &paused].map(|id| server.status(id)), ["running", "paused"]);
    assert_eq!(deadline(&server), deadline_before);
    assert!(workers.iter().all(|worker| server.workers().contains(worker)));
    let mut second = None;
    eventually(|| {
        second = peer.accept().ok();
        second.is_some()
    });
    assert_eq!(next_line(&mut BufReader::new(second.unwrap().0)), "second");
    let attached = run_with_input(&mut server.command(&["attach", &running, &pid]), b"still here\n");
    assert_eq!(text(&attached.stdout), "still here\n");
    server.cli(&["resume", &paused]);
    assert_eq!([&running, &paused].map(|id| server.count(id)), [2, 2]);

    // The end of an adopted VM is noticed too.
    for worker in server.workers() {
        kill(&worker);
    }
    eventually(|| server.statuses().values().all(|status| status == "lost"));
}

#[test]
fn a_worker_takes_no_other_daemon_and_ends_when_its_own_does_not_come() {
    let dir = tempfile::tempdir().unwrap();
    let server = Server::start(dir.path(), &[]);
    let id = server.create_counting(&[]);
    let workers = server.workers();
    assert!(!server.stop(Signal::KILL));

    let copy = tempfile::tempdir().unwrap();
    sh_on_host(&format!("cp -a {}/data {}", dir.path().display(), copy.path().display()));
    assert_eq!(Server::start(copy.path(), &[]).status(&id), "lost");
    let socket =
        left_in(dir.path(), "workers").into_iter().find(|path| path.extension() == Some("socket".as_ref()));
    let mut stranger = UnixStream::connect(socket.unwrap()).unwrap();
    // The length, the request to adopt, a key, and a timeout.
    stranger.write_all(&[&[35, 0, 0, 0, 10][..], &[7; 32], &[1, 0]].concat()).unwrap();
    assert_eq!(stranger.read(&mut [0]).unwrap(), 0);

    let server = Server::start(dir.path(), &["--orphan-timeout", "1"]);
    assert_eq!(server.count(&id), 2);
    assert!(!server.stop(Signal::KILL));
    eventually(|| workers.iter().all(|worker| has_ended(worker)));
    let server = Server::start(dir.path(), &[]);
    assert_eq!(server.status(&id), "lost");
    assert_eq!(left_in(dir.path(), "workers"), [dir.path().join("data/workers/detach")]);
}

#[test]
fn a_daemon_that_ends_with_its_parent_leaves_no_worker_and_does_not_detach() {
    let dir = tempfile::tempdir().unwrap();
    // As `sandboxd mcp` starts its own daemon.
    let server = Server::start(dir.path(), &["--end-with-parent"]);
    server.cli(&["create"]);
    let [worker] = &server.workers()[..] else { panic!("{:?}", server.workers()) };
    assert!(server.refusal(&["detach"]).contains("SIGTERM"));
    assert!(!server.stop(Signal::KILL));
    eventually(|| has_ended(worker));
}
