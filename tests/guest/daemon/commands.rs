//! The CLI of a daemon, and the commands that it runs.

use std::ffi::OsStr;
use std::fs;
use std::io::{self, BufReader, Write};
use std::net::TcpStream;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, ChildStdout};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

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
    assert_eq!(back.join("link").read_link().unwrap().to_str(), Some("/etc"));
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

/// A CLI process that follows a command.
struct Client {
    process: Child,
    stdout: BufReader<ChildStdout>,
}

impl Client {
    fn start(server: &Server, arguments: &[&str]) -> Self {
        let mut process = server.command(arguments).spawn().unwrap();
        let stdout = BufReader::new(process.stdout.take().unwrap());
        Self { process, stdout }
    }

    fn line(&mut self) -> String {
        next_line(&mut self.stdout)
    }

    /// Sends a line, and returns the next line of output.
    fn ask(&mut self, line: &str) -> String {
        writeln!(self.process.stdin.as_ref().unwrap(), "{line}").unwrap();
        self.line()
    }

    /// Waits with stdin still open, and returns the exit code.
    fn wait(&mut self) -> i32 {
        let _stdin = self.process.stdin.take();
        self.process.wait().unwrap().code().unwrap()
    }

    fn kill(mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }
}

fn processes(server: &Server, id: &str) -> Vec<Value> {
    serde_json::from_str(&server.cli(&["ps", id, "--json"])).unwrap()
}

#[test]
fn exec_passes_any_bytes_and_ends_with_the_command_itself() {
    let dir = tempfile::tempdir().unwrap();
    let server = Server::start(dir.path(), &[]);
    let id = &server.cli(&["create"]);

    let data = random_bytes(scaled(1_000_000, 20_000_000));
    let mut cat =
        server.command(&["exec", id, "--", "sh", "-c", r#"printf %s "$0"; cat; sleep 999 & exit 3"#]);
    let output = run_with_input(cat.arg(OsStr::from_bytes(b"\xe9")), &data);
    assert_eq!(output.status.code(), Some(3), "{}", text(&output.stderr));
    assert!(output.stdout == [b"\xe9", &data[..]].concat());

    let mut on_terminal = server.command(&["exec", id, "-t", "--", "sh", "-c", "exit $(wc -c)"]);
    assert_eq!(run_with_input(&mut on_terminal, b"no newline").status.code(), Some(10));
    let mut slow = server.command(&["exec", id, "--timeout", "0.5", "--", "sleep", "998"]);
    expect(slow.output().unwrap(), 124, "", "timed out");
    eventually(|| processes(&server, id).is_empty());
    assert_eq!(server.sh(id, "ps -o args= -C sleep"), "sleep 999");
}

#[test]
fn a_command_of_the_cli_is_listed_and_attach_goes_on_with_it_after_a_cut() {
    let dir = tempfile::tempdir().unwrap();
    let server = Server::start(dir.path(), &[]);
    let id = &server.cli(&["create"]);
    let script = "trap 'echo caught' USR1; echo $$\nwhile [ \"$word\" != end ]; do read word && echo got $word; done; cat; exit 5";
    let mut exec = Client::start(&server, &["exec", id, "-e", "A=b", "-w", "/tmp", "--", "sh", "-c", script]);
    let pid = &exec.line();
    let config = json!({"cmd": "sh", "args": ["-c", script], "envs": {"A": "b"}, "cwd": "/tmp"});
    let listed =
        json!({"pid": pid.parse::<u32>().unwrap(), "config": config, "tag": null, "terminal": false});
    assert_eq!(processes(&server, id), [listed]);
    assert!(server.cli(&["ps", id]).contains("sh -c trap 'echo caught' USR1; echo $$ while"));

    assert_eq!(exec.ask("one"), "got one");
    server.cli(&["suspend", id]);
    assert_eq!(exec.wait(), 125);
    let message = io::read_to_string(exec.process.stderr.take().unwrap()).unwrap();
    assert!(message.contains(&format!("`sandboxd attach {id} {pid}`")), "{message}");
    server.cli(&["resume", id]);

    let mut first = Client::start(&server, &["attach", id, pid]);
    assert_eq!(first.ask("two"), "got two");
    first.kill();
    let mut second = Client::start(&server, &["attach", id, pid]);
    assert_eq!(second.ask("three"), "got three");
    kill_process(Pid::from_child(&second.process), Signal::USR1).unwrap();
    assert_eq!(second.line(), "caught");
    assert_eq!(second.ask("end"), "got end");
    drop(second.process.stdin.take());
    assert_eq!(second.wait(), 5);
    expect(server.command(&["attach", id, pid]).output().unwrap(), 125, "", "no command with process ID");
}

#[test]
fn killing_the_cli_ends_a_pipes_input_but_leaves_a_terminal_and_a_timeout() {
    let dir = tempfile::tempdir().unwrap();
    let server = Server::start(dir.path(), &[]);
    let id = &server.cli(&["create"]);

    let mut on_pipes = Client::start(&server, &["exec", id, "--", "cat"]);
    assert_eq!(on_pipes.ask("echo"), "echo");
    on_pipes.kill();
    let mut timed =
        Client::start(&server, &["exec", id, "--timeout", "3", "--", "sh", "-c", "echo; sleep 999"]);
    timed.line();
    timed.kill();
    let script = "stty -echo; echo $$; cat; exit 6";
    let mut on_terminal = Client::start(&server, &["exec", id, "-t", "--", "sh", "-c", script]);
    let pid = &on_terminal.line();
    on_terminal.kill();
    eventually(|| processes(&server, id).len() == 1);

    let mut attach = server.command(&["attach", id, pid]);
    expect(run_with_input(&mut attach, b"no newline"), 6, "no newline", "");
}

/// A server that is larger than any of `SMALL_PROCESSES`, and writes a line to each reader of its FIFO.
const SERVER: &str = r#"exec perl -MPOSIX -e '$ballast = "x"; $ballast x= 8 << 20; mkfifo "/tmp/alive", 0666;
    while (open my $out, ">", "/tmp/alive") { print $out "alive\n"; close $out; sleep 1 }'"#;
/// Starts processes of half a MiB until the kernel kills one, and leaves the others running.
const SMALL_PROCESSES: &str = r#"$SIG{CHLD} = sub { exit };
    while (pipe my $ready, my $done) {
        if (!fork) { $ballast = "x"; $ballast x= 1 << 19; close $done; sleep }
        close $done; <$ready>;
    }"#;

#[test]
fn a_templates_server_and_new_commands_outlive_a_guests_lack_of_memory() {
    let dir = tempfile::tempdir().unwrap();
    let server = Server::start(dir.path(), &[]);
    let context = dir.path().join("context");
    fs::create_dir(&context).unwrap();
    fs::write(context.join("Dockerfile"), "FROM base").unwrap();
    let flags = ["--memory", "64", "--start", SERVER, "--ready", "test -p /tmp/alive"];
    server.cli(&[&["template", "build", "served", context.to_str().unwrap()], &flags[..]].concat());
    let id = &server.cli(&["create", "--template", "served"]);
    let bystander = server.sh(id, "sleep 9999 >/dev/null 2>&1 & echo $!");
    let check =
        format!("python3 -IS -c 'print(6 * 7)'; kill -0 {bystander}; timeout 60 head -n 1 /tmp/alive");

    expect(
        server.command(&["exec", id, "tail", "/dev/zero"]).output().unwrap(),
        137,
        "",
        "ran out of memory",
    );
    assert_eq!(server.sh(id, &check), "42\nalive");
    // The kernel may pick the first process too, so any exit code will do.
    server.command(&["exec", id, "--", "perl", "-e", SMALL_PROCESSES]).output().unwrap();
    assert_eq!(server.sh(id, &check), "42\nalive");
}
