//! What a user of Docker types: names, labels, ports, detached commands and `cp`.

use std::fs;
use std::io;
use std::net::TcpStream;
use std::path::Path;
use std::process::Command;

use rustix::process::Signal;

use super::server::Server;
use crate::fixtures::*;

const GREETER: &str =
    "import socket; server = socket.create_server(('', 80))\nwhile True: server.accept()[0].send(b'hello')";

fn is_greeted_at(address: &str) -> bool {
    TcpStream::connect(address).and_then(io::read_to_string).is_ok_and(|greeting| greeting == "hello")
}

#[test]
fn names_prefixes_labels_and_ports_work_and_a_fork_inherits_no_name_or_port() {
    let dir = tempfile::tempdir().unwrap();
    let server = Server::start(dir.path(), &[]);
    let variables = dir.path().join("env");
    fs::write(&variables, "\u{feff}A=from file\r\nB=1\r\n").unwrap();
    let flags = [
        "run",
        "-d",
        "--name",
        "Web",
        "--label",
        "team=a",
        "-p",
        "0:80",
        "-m",
        "0.125g",
        "-u",
        "root",
        "-e",
        "B=2",
        "--env-file",
    ];
    let id = server
        .cli(&[&flags[..], &[variables.to_str().unwrap(), "--", "python3", "-IS", "-c", GREETER]].concat());
    let port = &server.expect(200, &format!("GET /sandboxes/{id}"), "")["ports"][0]["hostPort"];
    let address = format!("127.0.0.1:{port}");
    eventually(|| is_greeted_at(&address));
    assert_eq!(server.cli(&["exec", "-i", "web", "sh", "-c", "echo $A $B"]), "from file 2");
    assert!(server.refusal(&["create", "--name", "web"]).contains("is taken"));
    assert!(server.refusal(&["create", "-p", &format!("{port}:80")]).contains("cannot listen"));

    let child = server.cli(&["fork", &id[..12]]);
    assert_eq!(server.cli(&["ps", "-q", "--filter", "label=team=a"]), format!("{id}\n{child}"));
    assert_eq!(server.cli(&["ls", "-q", "-f", "name=we", "-f", "status=running"]), id);
    assert_eq!(server.cli(&["ps"]).matches("->80").count(), 1);
    // An id is the credential for a sandbox's ports.
    for short in ["web", &id[..12]] {
        assert_eq!(
            server.send("GET /", &format!("E2b-Sandbox-Id: {short}\r\nE2b-Sandbox-Port: 80\r\n"), "").status,
            502
        );
        assert_eq!(server.call(&format!("GET /sandboxes/{short}"), "").status, 404);
    }
    let pid = server.cli(&["exec", "-d", &child[..12], "sleep", "999"]);
    assert!(server.cli(&["ps", &child]).contains(&format!("\n{pid} ")));

    let changed =
        server.cli(&["network", "web", "--allow", "a.test", "--allow", "b.test", "--deny", "c.test"]);
    assert_eq!(changed, "deny    c.test\nallow   a.test\nallow   b.test\ndeny    all else");
    server.cli(&["network", "web", "--remove", "A.test"]);
    server.sh(&id, "! getent hosts a.test");
    assert!(server.cli(&["audit", "web"]).contains(r#""allowed":false,"host":"a.test""#));

    server.cli(&["snapshot", "web", "--name", "web"]);
    let snapshot = server.cli(&["snapshot", &child]);
    let restored = server.cli(&["create", "--template", &snapshot[..12]]);
    server.cli(&["rm", &restored, &snapshot]);
    assert!(server.refusal(&["rm", "web"]).contains("could mean"));
    server.cli(&["rm", "-f", "web:default", "absent", &child[..12]]);
    server.stop(Signal::KILL);
    let server = Server::start(dir.path(), &[]);
    eventually(|| is_greeted_at(&address));
    server.cli(&["rm", "web"]);
    eventually(|| TcpStream::connect(&address).is_err());

    assert!(server.refusal(&["run", "--name", "idle"]).contains("CMD"));
    let body = r#"{"ports": [{"hostPort": 0, "port": 80}]}"#;
    let headers =
        format!("X-API-Key: {}\r\nIdempotency-Key: once\r\nContent-Type: application/json\r\n", server.key);
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| assert_eq!(server.send("POST /sandboxes", &headers, body).status, 201));
        }
    });
    let id = server.cli(&["ls", "-q"]);
    let port = &server.expect(200, &format!("GET /sandboxes/{id}"), "")["ports"][0]["hostPort"];
    TcpStream::connect(format!("127.0.0.1:{port}")).unwrap();
    server.cli(&["rm", &id]);

    let id = server.cli(&["run", "-d", "--rm", "sh", "-c", "until test -e /tmp/go; do sleep 1; done"]);
    server.cli(&["suspend", &id]);
    server.cli(&["resume", &id]);
    server.cli(&["exec", "-d", &id, "touch", "/tmp/go"]);
    eventually(|| server.statuses().is_empty());
    assert_eq!(server.cli(&["ls", "--snapshots", "-q"]), "");
}

/// Each file's name, type, mode, links, time and target.
fn describe(dir: &Path, time: &str) -> String {
    let script = format!("find . -printf '%p %y %m %n {time} %l\n' | sort | od -c; cat file large | cksum");
    text(&Command::new("sh").args(["-ec", &script]).current_dir(dir).output().unwrap().stdout)
}

#[test]
fn cp_keeps_links_modes_times_and_names_that_are_not_utf8_also_in_a_tar_stream() {
    let dir = tempfile::tempdir().unwrap();
    let server = Server::start(dir.path(), &[]);
    let local = |name: &str| dir.path().join(name).to_str().unwrap().to_owned();
    let tree = local("tree");
    sh_on_host(&format!(
        "mkdir -p {tree}/shut {tree}/empty; cd {tree}; echo 1 >file; ln file twin; ln -s ./shut/../file link; ln -s /etc out
        seq 99999 >large; echo 2 >\"$(printf 'caf\\351')\"; mkfifo fifo; touch shut/x; chmod 751 large; chmod 555 shut
        touch -h -d @1000000000.5 * ."
    ));
    let id = server.cli(&["create", "--name", "box"]);
    server.cli(&["cp", &tree, "box:"]);
    server.cli(&["cp", "box:tree", &local("back")]);
    assert_eq!(describe(local("back").as_ref(), "%T@"), describe(tree.as_ref(), "%T@"));
    assert_eq!(server.sh(&id, "find /home/user/tree ! -user user"), "");

    let archive = server.command(&["cp", "box:tree", "-"]).output().unwrap().stdout;
    assert!(run_with_input(&mut server.command(&["cp", "-", "box:/tmp"]), &archive).status.success());
    let again = server.command(&["cp", "box:/tmp/tree/.", "-"]).output().unwrap().stdout;
    fs::create_dir(local("untarred")).unwrap();
    assert!(
        run_with_input(Command::new("tar").args(["-xp", "-C", &local("untarred")]), &again).status.success()
    );
    assert_eq!(describe(local("untarred").as_ref(), "%Ts"), describe(tree.as_ref(), "%Ts"));

    server.cli(&["cp", &local("tree/link"), "box:tree/large"]);
    server.cli(&["cp", "-P", "box:tree/link", &local("link")]);
    assert_eq!(server.sh(&id, "stat -c '%s %Y' /home/user/tree/large"), "2 1000000000");
    assert!(Path::new(&local("link")).is_symlink());
    assert!(server.refusal(&["cp", &tree, "box:tree/file"]).contains("cannot copy a directory to a file"));

    assert!(
        run_with_input(&mut server.command(&["cp", "/dev/stdin", "box:tree/large"]), b"piped")
            .status
            .success()
    );
    let cut_short = &archive[..archive.len() / 2];
    assert!(!run_with_input(&mut server.command(&["cp", "-", "box:"]), cut_short).status.success());
    fs::create_dir_all(local("overlay/tmp")).unwrap();
    server.cli(&["cp", &local("overlay/."), "box:/"]);
    assert_eq!(server.sh(&id, "stat -c '%U %a' /tmp; cat /home/user/tree/large"), "root 1777\npiped");

    let headers = server.guest_headers(&id);
    let call = |method, path: &str| {
        let headers = format!("{headers}Content-Type: application/json\r\n");
        server.send(
            &format!("POST /filesystem.Filesystem/{method}"),
            &headers,
            &format!(r#"{{"path": "{path}"}}"#),
        )
    };
    for (method, path) in [("ListDir", "tree"), ("Remove", "tree/caf\u{fffd}")] {
        let answer = call(method, path);
        assert!(answer.status == 400 && answer.body.contains(r"caf\\xE9"), "{}", answer.body);
    }
    for name in ["a%E9", "a%E8"] {
        assert_eq!(server.send(&format!("POST /files?path={name}"), &headers, name).status, 200);
    }
    assert_eq!(server.send("GET /files?path=a%E9", &headers, "").body, "a%E9");
}
