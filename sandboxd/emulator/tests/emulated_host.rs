//! The emulated host as its users meet it. A boot takes seconds, so each test checks several things.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::process::{Child, Command, Output, Stdio};
use std::thread;
use std::time::{Duration, SystemTime};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{LocalModes, Winsize, tcgetattr, tcsetwinsize};

fn host(options: &[&str]) -> Command {
    // So that no first-use message lands in a test's stderr.
    emulator::Host::new(emulator::default_cache_dir()).prepare().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_emulated-host"));
    command.arg("--emulated").args(options).arg("--");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn shell(options: &[&str], script: &str) -> Command {
    let mut command = host(options);
    command.args(["sh", "-ec", script, "sh"]);
    command
}

fn stderr(output: &Output) -> String {
    String::from_utf8_lossy(&output.stderr).into_owned()
}

fn stdout_of(command: &mut Command) -> Vec<u8> {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}: {}", output.status, stderr(&output));
    output.stdout
}

fn expect_line(reader: &mut impl BufRead, expected: &str) {
    let mut line = String::new();
    reader.read_line(&mut line).unwrap();
    assert_eq!(line.trim_end(), expected);
}

fn signal(child: &Child, signal: Signal) {
    kill_process(Pid::from_child(child), signal).unwrap();
}

/// Every byte value, in an order that does not repeat with any buffer's size.
fn noise(length: u32) -> Vec<u8> {
    (0..length).map(|index| index.wrapping_mul(2_654_435_761).to_be_bytes()[0]).collect()
}

fn seconds_since_epoch() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs()
}

#[test]
fn twenty_megabytes_cross_all_three_streams_and_the_exit_code_follows() {
    let mut child = shell(&[], "sleep 9999 & tee /dev/stderr; exit 42").spawn().unwrap();
    let input = noise(20_000_000);
    let mut stdin = child.stdin.take().unwrap();
    let copy = input.clone();
    thread::spawn(move || stdin.write_all(&copy));
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(42));
    assert!(output.stdout == input);
    assert!(output.stderr == input);
}

#[test]
fn arguments_environment_identity_and_files_are_the_callers() {
    let dir = tempfile::Builder::new().prefix("odd, name ").tempdir().unwrap();
    fs::write(dir.path().join("in"), noise(3_000_000)).unwrap();
    let odd = OsStr::from_bytes(b"$(x) '\"\n\xff,");
    let script = r#"flock lock cp in out; printf '[%s]' "$@" "$ODD" "$SANDBOXD_EMULATED" "$(id -u)""#;
    let stdout = stdout_of(shell(&[], script).arg(odd).arg("").env("ODD", odd).current_dir(&dir));

    let uid = rustix::process::geteuid().as_raw();
    let tail = format!("][1][{uid}]");
    assert_eq!(stdout, [b"[", odd.as_bytes(), b"][][", odd.as_bytes(), tail.as_bytes()].concat());
    assert!(fs::read(dir.path().join("out")).unwrap() == noise(3_000_000));
    assert_eq!(fs::metadata(dir.path().join("out")).unwrap().uid(), uid);
}

#[test]
fn the_host_has_kvm_cgroups_namespaces_scratch_and_no_network() {
    let script = r#"
        exec 3<>/dev/kvm 4<>/dev/net/tun
        cat /sys/module/kvm_amd/parameters/npt
        ls /sys/class/net
        cat /sys/class/net/lo/flags
        grep -ow memory /sys/fs/cgroup/cgroup.subtree_control
        grep " $TMPDIR " /proc/mounts | cut -d' ' -f3
        touch "$TMPDIR/file" /dev/shm/file
        unshare --user --map-root-user --mount --net id -u
        date +%s"#;
    let before = seconds_since_epoch();
    let stdout = String::from_utf8(stdout_of(&mut shell(&["--memory", "6000"], script))).unwrap();
    let (facts, date) = stdout.trim_end().rsplit_once('\n').unwrap();
    assert_eq!(facts, "Y\nlo\n0x9\nmemory\next4\n0");
    assert!((before..=seconds_since_epoch()).contains(&date.parse().unwrap()));
}

#[test]
#[ignore = "for --full: the terminal's test has a Ctrl-C"]
fn ctrl_c_reaches_a_command_that_reads_nothing_and_whose_output_is_stalled() {
    let mut child = shell(&[], "head -c 300000 /dev/zero; echo ready >&2; yes").spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    thread::spawn(move || std::io::copy(&mut std::io::repeat(0), &mut stdin));
    expect_line(&mut BufReader::new(child.stderr.as_mut().unwrap()), "ready");
    signal(&child, Signal::INT);
    assert_eq!(child.wait().unwrap().code(), Some(130));
}

#[test]
#[ignore = "for --full: the streams' test is its short form"]
fn a_closed_stdout_ends_the_command_as_sigpipe_does() {
    let mut child = host(&[]).arg("yes").spawn().unwrap();
    expect_line(&mut BufReader::new(child.stdout.take().unwrap()), "y");
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(141));
    assert_eq!(stderr(&output), "");
}

#[test]
fn a_missing_program_exits_with_127() {
    let output = host(&[]).arg("no-such-program").output().unwrap();
    assert_eq!(output.status.code(), Some(127));
    assert!(stderr(&output).starts_with("cannot run no-such-program"), "{}", stderr(&output));
}

#[test]
fn a_terminal_follows_the_window_passes_keys_and_is_restored() {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = File::from(pty::openpt(flags).unwrap());
    pty::unlockpt(&master).unwrap();
    let slave = pty::ioctl_tiocgptpeer(&master, flags).unwrap();
    let resize =
        |ws_row, ws_col| tcsetwinsize(&master, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 });
    let cooked = || tcgetattr(&slave).unwrap().local_modes.contains(LocalModes::ICANON);
    let end = || slave.try_clone().unwrap();

    resize(31, 97).unwrap();
    let script = "test -t 2; trap 'stty size' WINCH; stty size </dev/tty; while :; do sleep 0.1; done";
    let mut child = shell(&[], script).stdin(end()).stdout(end()).stderr(end()).spawn().unwrap();
    let mut screen = BufReader::new(&master);
    expect_line(&mut screen, "31 97");
    assert!(!cooked());

    resize(40, 120).unwrap();
    signal(&child, Signal::WINCH);
    expect_line(&mut screen, "40 120");
    (&master).write_all(b"\x03").unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(130));
    assert!(cooked());
}

#[test]
fn a_forwarded_port_reaches_an_inner_server_and_qemu_dies_with_us() {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let script =
        "busybox nc -ll -p 8080 -e cat & until grep -q ':1F90 ' /proc/net/tcp*; do :; done; echo up; wait";
    let mut child = shell(&["--forward", &format!("{port}:8080")], script).spawn().unwrap();
    expect_line(&mut BufReader::new(child.stdout.as_mut().unwrap()), "up");
    for _ in 0..2 {
        let mut socket = TcpStream::connect(("127.0.0.1", port)).unwrap();
        let mut writer = socket.try_clone().unwrap();
        thread::spawn(move || {
            writer.write_all(&noise(2_000_000))?;
            writer.shutdown(Shutdown::Write)
        });
        let mut echo = Vec::new();
        socket.read_to_end(&mut echo).unwrap();
        assert!(echo == noise(2_000_000));
    }

    let qemu = pidfd_open(qemu_of(&child).unwrap(), PidfdFlags::empty()).unwrap();
    child.kill().unwrap();
    child.wait().unwrap();
    let limit = Timespec { tv_sec: 60, tv_nsec: 0 };
    assert_eq!(poll(&mut [PollFd::new(&qemu, PollFlags::IN)], Some(&limit)), Ok(1));
}

#[test]
fn a_boot_that_dies_is_repeated_and_only_named_ports_lead_out() {
    let open_listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let closed_listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let open = open_listener.local_addr().unwrap().port();
    let closed = closed_listener.local_addr().unwrap().port();
    let script = format!("busybox nc 127.0.0.1 {open}; ! busybox nc 127.0.0.1 {closed}");
    let mut child = shell(&["--reach", &open.to_string()], &script).spawn().unwrap();
    let _stdin = child.stdin.take();
    let children = format!("/proc/{0}/task/{0}/children", child.id());
    let is_booting = |pid: &&str| {
        fs::read_to_string(format!("/proc/{pid}/cmdline")).is_ok_and(|cmdline| cmdline.contains("-kernel"))
    };
    let first = std::iter::repeat_with(|| fs::read_to_string(&children).unwrap())
        .find_map(|pids| Pid::from_raw(pids.split_whitespace().find(is_booting)?.parse().ok()?));
    kill_process(first.unwrap(), Signal::KILL).unwrap();
    thread::spawn(move || {
        let (mut socket, _) = open_listener.accept().unwrap();
        socket.write_all(b"from outside")
    });
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(0), "{}", stderr(&output));
    assert_eq!(output.stdout, b"from outside", "{}", stderr(&output));
}

#[test]
fn the_counted_host_has_one_cpu_and_its_death_is_our_failure() {
    let script = r#"echo "$SANDBOXD_CLOCK $(nproc)"; read -r never"#;
    let mut child = shell(&["--counted"], script).spawn().unwrap();
    let _stdin = child.stdin.take();
    expect_line(&mut BufReader::new(child.stdout.as_mut().unwrap()), "counted 1");
    kill_process(qemu_of(&child).unwrap(), Signal::TERM).unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(125));
    assert!(stderr(&output).contains("terminating on signal 15"), "{}", stderr(&output));
}

#[test]
fn bad_options_are_our_own_failure() {
    for options in [
        &["--memory", "lots"][..],
        &["--memory", "1"],
        &["--forward", "80"],
        &["--swap", "-1"],
        &["--kernel", "../x"],
        &["--what"],
    ] {
        let output = host(options).arg("true").output().unwrap();
        assert_eq!(output.status.code(), Some(125), "{options:?}");
        assert!(stderr(&output).starts_with("emulated-host: "));
    }
}

#[test]
#[ignore = "for --full: it waits out a boot's deadline; a boot that dies is its short form"]
fn a_boot_that_stalls_or_dies_is_tried_again() {
    let mut child = shell(&[], "echo up").spawn().unwrap();
    let mut last = None;
    for signal in [Signal::STOP, Signal::KILL] {
        let qemu = loop {
            thread::sleep(Duration::from_millis(50));
            match qemu_of(&child) {
                Some(qemu) if Some(qemu) != last => break qemu,
                _ => assert!(child.try_wait().unwrap().is_none(), "it gave up"),
            }
        };
        kill_process(qemu, signal).unwrap();
        last = Some(qemu);
    }
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.stdout, b"up\n", "{}", stderr(&output));
}

/// The QEMU that runs the host of this `emulated-host`, once there is one.
fn qemu_of(parent: &Child) -> Option<Pid> {
    let parentage = format!("\nPPid:\t{}\n", parent.id());
    let child = fs::read_dir("/proc").unwrap().flatten().find(|process| {
        let has =
            |file, part| fs::read_to_string(process.path().join(file)).is_ok_and(|text| text.contains(part));
        has("status", parentage.as_str()) && has("cmdline", "-initrd")
    });
    Pid::from_raw(child?.file_name().to_str().unwrap().parse().unwrap())
}
