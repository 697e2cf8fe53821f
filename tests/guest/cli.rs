//! `sandboxd run` and `sandboxd doctor`, as a shell meets them.

use std::fs::File;
use std::io::{BufReader, Read, Write};
use std::process::{Command, Output};

use rustix::process::{Pid, Signal, kill_process};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};

use crate::fixtures::*;

pub fn sandboxd_run(arguments: &[&str]) -> Command {
    let mut command = program("sandboxd");
    command.arg("run").args(arguments);
    command
}

/// Checks the exit code, all of stdout, and a part of stderr.
#[track_caller]
pub fn expect(output: Output, code: i32, stdout: &str, in_stderr: &str) {
    let stderr = text(&output.stderr);
    assert_eq!(output.status.code(), Some(code), "{stderr}");
    assert_eq!(text(&output.stdout), stdout, "{stderr}");
    assert!(stderr.contains(in_stderr), "{stderr}");
}

#[test]
fn python_prints_42_and_nothing_else_is_said() {
    for flags in [&["--cold"][..], &[], &["--isolation", "thread"]] {
        let output = sandboxd_run(flags).args(["--", "python3", "-c", "print(6*7)"]).output().unwrap();
        // The first restore may have to make the snapshot, and say so.
        assert!(flags.is_empty() || output.stderr.is_empty(), "{output:?}");
        expect(output, 0, "42\n", "");
    }
}

#[test]
fn base_has_its_tools_and_an_account_with_sudo() {
    let script =
        "id -un; pwd; sudo id -un; which pip curl git | wc -l; test -s /etc/ssl/certs/ca-certificates.crt";
    let output = sandboxd_run(&["bash", "-ec", script]).output().unwrap();
    assert!(!text(&output.stderr).contains("sudo"), "{output:?}");
    expect(output, 0, "user\n/home/user\nroot\n3\n", "");
}

#[test]
fn flags_streams_and_the_exit_code_pass_through() {
    let flags =
        ["-e", "A=$(x) 'b'=é", "-e", "OURS", "-u", "root", "-w", "/etc", "--cpus", "2", "--memory", "128"];
    let script = r#"cat; echo "$A" "$OURS" "$1" $(id -u) $(pwd) $(nproc); echo oops >&2; exit 7"#;
    let mut command = sandboxd_run(&flags);
    command.args(["--", "sh", "-c", script, "sh", "* --help"]).env("OURS", "passed");
    expect(
        run_with_input(&mut command, b"input\n"),
        7,
        "input\n$(x) 'b'=é passed * --help 0 /etc 2\n",
        "oops\n",
    );
}

#[test]
fn megabytes_arrive_on_both_streams_byte_for_byte() {
    let data = random_bytes(scaled(3_000_000, 20_000_000));
    let output = run_with_input(&mut sandboxd_run(&["tee", "/dev/stderr"]), &data);
    assert!(output.status.success(), "{}", output.status);
    assert!(output.stdout == data);
    assert!(output.stderr == data);
}

#[test]
fn each_kind_of_failure_has_its_exit_code() {
    for (arguments, code, message) in [
        (&["no-such-program"][..], 127, "no-such-program: command not found"),
        (&["/etc/passwd"], 126, "Permission denied"),
        (&["sh", "-c", "kill -TERM $$"], 143, ""),
        (&["--timeout", "0.5", "sleep", "1000"], 124, "timed out"),
        (&["--memory", "64", "tail", "/dev/zero"], 137, "ran out of memory"),
        (&["-u", "root", "sh", "-c", "echo c >/proc/sysrq-trigger"], 125, "kernel panicked"),
        (&["-u", "root", "sh", "-c", "echo b >/proc/sysrq-trigger"], 125, "asked for a reboot"),
        (&["-u", "ghost", "true"], 125, "no user \"ghost\""),
        (&["-w", "/nowhere", "true"], 125, "/nowhere"),
        (&["--template", "nope", "true"], 125, "no template \"nope\""),
        (
            &["--isolation", "process", "-u", "root", "sh", "-c", "echo c >/proc/sysrq-trigger"],
            125,
            "panicked",
        ),
        (&["--disk", "20", "sh", "-c", "head -c 30M /dev/zero >big"], 1, "No space left"),
        (&["--json", "true"], 125, "has no JSON output"),
        (&["--disk", "1", "true"], 125, "from 16 to"),
        (&["--cpus", "33", "true"], 125, "from 1 to 32"),
    ] {
        expect(sandboxd_run(arguments).output().unwrap(), code, "", message);
    }
}

#[test]
fn ctrl_c_reaches_the_command() {
    let script = "trap 'echo caught; exit 3' INT; echo ready; while :; do sleep 1; done";
    let mut child = sandboxd_run(&["sh", "-c", script]).spawn().unwrap();
    let mut stdout = BufReader::new(child.stdout.take().unwrap());
    assert_eq!(next_line(&mut stdout), "ready");
    kill_process(Pid::from_child(&child), Signal::INT).unwrap();
    assert_eq!(next_line(&mut stdout), "caught");
    assert_eq!(child.wait().unwrap().code(), Some(3));
}

#[test]
fn a_reader_that_leaves_ends_the_command() {
    let mut child = sandboxd_run(&["yes"]).spawn().unwrap();
    child.stdout.take().unwrap().read_exact(&mut [0; 2]).unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(141));
}

#[test]
fn a_terminal_has_our_size_and_keys_and_is_put_back() {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = pty::openpt(flags).unwrap();
    pty::unlockpt(&master).unwrap();
    let slave = pty::ioctl_tiocgptpeer(&master, flags).unwrap();
    let resize =
        |ws_row| tcsetwinsize(&master, Winsize { ws_row, ws_col: 99, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
    resize(11);
    let mut command =
        sandboxd_run(&["-t", "sh", "-c", "trap 'stty size' WINCH; stty size; while :; do sleep 1; done"]);
    let mut child =
        command.stdin(slave.try_clone().unwrap()).stdout(slave.try_clone().unwrap()).spawn().unwrap();
    let mut screen = BufReader::new(File::from(master.try_clone().unwrap()));
    assert_eq!(next_line(&mut screen), "11 99");
    resize(22);
    kill_process(Pid::from_child(&child), Signal::WINCH).unwrap();
    assert_eq!(next_line(&mut screen), "22 99");
    screen.get_mut().write_all(b"\x03").unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(130));
    assert!(tcgetattr(&slave).unwrap().local_modes.contains(LocalModes::ICANON));
}

#[test]
fn doctor_finds_a_working_host_sound_and_names_a_bad_cache() {
    let sound = program("sandboxd").arg("doctor").output().unwrap();
    assert!(sound.status.success() && text(&sound.stdout).starts_with("ok       KVM"), "{sound:?}");
    let broken =
        program("sandboxd").arg("doctor").env("SANDBOXD_CACHE_DIR", "/dev/null/cache").output().unwrap();
    assert!(
        broken.status.code() == Some(1) && text(&broken.stdout).contains("set SANDBOXD_CACHE_DIR"),
        "{broken:?}"
    );
}
