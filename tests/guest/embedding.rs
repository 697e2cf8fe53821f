//! The VMM as a guest in someone else's process.

use std::fs;
use std::io::{BufReader, Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixDatagram;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use sandboxd::{Event, Sandbox, WindowSize};
use vmm::{Net, Vm};

use crate::fixtures::*;

const SIGUSR1: i32 = 10;

#[test]
fn the_example_service_runs_a_command_with_no_exec_and_no_fork() {
    assert!(include_str!("../../examples/embed/src/main.rs").lines().count() < 60);
    let trace = tempfile::NamedTempFile::new().unwrap();
    let mut strace = Command::new("strace");
    strace.args(["-f", "--seccomp-bpf", "-e", "trace=%process", "-o"]).arg(trace.path());
    strace.arg(program("embed").get_program()).args([BASE.kernel(), BASE.disk().unwrap()]).arg("127.0.0.1:0");
    let mut service = strace.stdout(Stdio::piped()).spawn().unwrap();
    let mut client =
        TcpStream::connect(next_line(&mut BufReader::new(service.stdout.take().unwrap()))).unwrap();
    client.write_all(b"echo $((6 * 7)) $(uname -s)\n").unwrap();
    let mut answer = String::new();
    client.read_to_string(&mut answer).unwrap();
    let traced = fs::read_to_string(format!("/proc/{0}/task/{0}/children", service.id())).unwrap();
    kill_process(Pid::from_raw(traced.trim().parse().unwrap()).unwrap(), Signal::TERM).unwrap();
    service.wait().unwrap();
    assert_eq!(answer, "42 Linux\n");

    let trace = fs::read_to_string(trace.path()).unwrap();
    let calls = |name: &'static str| {
        trace.lines().filter(move |line| line.contains(name) && !line.contains("resumed>"))
    };
    assert_eq!(calls(" execve").count(), 1, "{trace}");
    assert_eq!(calls("fork(").count(), 0, "{trace}");
    assert!(calls(" clone").count() >= 2, "{trace}");
    assert!(calls(" clone").all(|line| line.contains("CLONE_THREAD")), "{trace}");
}

/// What this process holds, and a VM could leak.
#[derive(Debug)]
struct Resources {
    threads: usize,
    descriptors: usize,
    mappings: usize,
}

impl Resources {
    fn now() -> Self {
        Self {
            mappings: fs::read_to_string("/proc/self/maps").unwrap().lines().count(),
            threads: fs::read_dir("/proc/self/task").unwrap().count(),
            descriptors: fs::read_dir("/proc/self/fd").unwrap().count(),
        }
    }
}

#[test]
fn many_vms_leave_no_thread_descriptor_or_mapping() {
    // glibc would keep the stacks and heaps of ended threads for reuse, and blur the count.
    in_own_process(&["GLIBC_TUNABLES=glibc.pthread.stack_cache_size=0:glibc.malloc.arena_max=1"], || {
        let config = || config().vcpus(2).net(Net::frames(UnixDatagram::pair().unwrap().0));
        drop(boot(config()));
        let before = Resources::now();
        for round in 0..scaled(20, 200) {
            if round % scaled(20, 10) == 0 {
                assert_eq!(run(&boot(config()), shell("echo up")), "up");
            } else {
                drop(Vm::boot(config()).unwrap());
            }
        }
        // A joined thread is listed until the kernel has finished with it.
        eventually(|| Resources::now().threads <= before.threads);
        let after = Resources::now();
        assert!(after.threads <= before.threads, "{before:?} became {after:?}");
        assert_eq!(after.descriptors, before.descriptors);
        assert_eq!(after.mappings, before.mappings);
    });
}

#[test]
fn every_thread_of_a_vm_is_jailed_and_its_memory_is_kept_from_forks() {
    in_own_process(&[], || {
        let _vm = Vm::boot(config().vcpus(2)).unwrap();
        let threads = paths_in("/proc/self/task");
        let statuses = threads.iter().map(|thread| fs::read_to_string(thread.join("status")).unwrap());
        let ours: Vec<_> = statuses.filter(|status| status.starts_with("Name:\tvmm-")).collect();
        assert_eq!(ours.len(), 3);
        for line in ["Seccomp:\t2", "NoNewPrivs:\t1", "CapPrm:\t0000000000000000"] {
            assert!(ours.iter().all(|status| status.contains(line)), "{line} in {ours:?}");
        }
        let smaps = fs::read_to_string("/proc/self/smaps").unwrap();
        let (_, guest_ram) = smaps.split_once("Size:             131072 kB").unwrap();
        let flags = guest_ram.lines().find(|line| line.starts_with("VmFlags")).unwrap();
        // Do not copy on fork, and do not dump.
        assert!(flags.contains(" dc") && flags.contains(" dd"), "{flags}");
    });
}

#[test]
fn a_command_takes_a_new_size_and_a_signal_and_a_vm_can_go_unjailed() {
    let sandbox = sandbox(&small());
    let size = |rows| WindowSize { rows, columns: 80 };
    let script = "trap 'stty size; exit 7' USR1; echo ready; while :; do sleep 1 || :; done";
    let mut process = sandbox.spawn(shell(script).terminal(size(24))).unwrap();
    let pid = process.pid();
    let mut screen = String::new();
    let status = loop {
        match process.next_event().unwrap() {
            Event::Exit(status) => break status,
            Event::Stdout(bytes) if screen.is_empty() => {
                screen = text(&bytes);
                sandbox.resize(pid, size(51)).unwrap();
                sandbox.signal(pid, SIGUSR1).unwrap();
            }
            Event::Stdout(bytes) => screen += &text(&bytes),
            _ => {}
        }
    };
    assert!(status.code() == 7 && screen.contains("51 80"), "{status:?} {screen}");
    assert_eq!(run(&boot(config().jail(false)), shell("echo free")), "free");
}

#[test]
fn the_manuals_snapshot_example_runs() {
    let example = || {
        let dir = tempfile::tempdir().unwrap();
        let options = small();
        std::env::set_current_dir(&dir).unwrap();
        let sandbox = sandbox(&options);
        sh(&sandbox, "echo kept >/dev/shm/note");
        let snapshot = sandbox.snapshot("before-upgrade")?;
        let children = sandbox.fork(10)?;
        let rolled_back = Sandbox::restore(&snapshot, &options)?;
        assert_eq!([&children[9], &rolled_back].map(|it| sh(it, "cat /dev/shm/note")), ["kept"; 2]);
        Ok::<_, sandboxd::Error>(())
    };
    in_own_process(&[], || example().unwrap());
}
