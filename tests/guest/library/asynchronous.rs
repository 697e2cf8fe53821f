//! `AsyncSandbox`, on a runtime that has one thread: a call that blocked it would hang these tests.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use sandboxd::{
    AgentError, AsyncProcess, AsyncSandbox, Cache, ChangeOptions, Command, CopyOptions, Error, Event, Exit,
    Mount, MountMode, Status, WindowSize,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::SHOUTING_SERVER;
use crate::fixtures::*;

/// For a call that cannot end, and is cancelled. Any time would do.
const MOMENT: Duration = Duration::from_millis(200);

async fn create() -> AsyncSandbox {
    AsyncSandbox::create(&BASE, &small()).await.unwrap()
}

async fn run_script(sandbox: &AsyncSandbox, script: &str) -> String {
    stdout_of(sandbox.output(shell(script)).await.unwrap())
}

/// The rest of a command's standard output, and how the command ended.
async fn finish(process: &mut AsyncProcess) -> (Vec<u8>, Status) {
    let mut stdout = Vec::new();
    loop {
        match process.next_event().await.unwrap() {
            Event::Stdout(bytes) => stdout.extend(bytes),
            Event::Exit(status) => return (stdout, status),
            _ => {}
        }
    }
}

/// Polls `call` once, and cancels it.
async fn start_and_cancel(call: impl Future) {
    tokio::select! {
        biased;
        _ = call => {}
        () = std::future::ready(()) => {}
    }
}

#[tokio::test]
async fn commands_stream_both_ways_and_take_signals_and_a_port_is_reached() {
    let sandbox = create().await;
    let bytes = random_bytes(2 << 20);
    let mut cat = sandbox.spawn(Command::new("cat")).await.unwrap();
    let mut input = cat.take_input().unwrap();
    assert!(cat.take_input().is_none());
    let write = async {
        input.write_all(&bytes).await.unwrap();
        drop(input);
    };
    let ((), (echoed, status)) = tokio::join!(write, finish(&mut cat));
    assert!(status.success() && echoed == bytes, "{status:?} after {} bytes", echoed.len());

    let output = sandbox.output(shell("cat; echo out; echo err >&2; exit 3")).await.unwrap();
    assert_eq!((output.status.code(), &*output.stdout, &*output.stderr), (3, &b"out\n"[..], &b"err\n"[..]));
    let missing = sandbox.output(Command::new("no-such-program")).await;
    assert!(matches!(missing, Err(Error::Agent(AgentError::NotFound(_)))), "{missing:?}");

    let size = |rows| WindowSize { rows, columns: 80 };
    let mut sleeper = sandbox.spawn(Command::new("sleep").arg("9999").terminal(size(24))).await.unwrap();
    assert!(timeout(MOMENT, sleeper.next_event()).await.is_err());
    sandbox.resize(sleeper.pid(), size(51)).await.unwrap();
    assert_eq!(run_script(&sandbox, &format!("stty size </proc/{}/fd/0", sleeper.pid())).await, "51 80");
    sandbox.signal(sleeper.pid(), 15).await.unwrap();
    assert_eq!(finish(&mut sleeper).await.1, Status::Signalled(15));

    let mut server = sandbox.spawn(python(SHOUTING_SERVER)).await.unwrap();
    assert_eq!(server.next_event().await.unwrap(), Event::Stdout(b"listening".into()));
    let mut stream = sandbox.connect(7000).await.unwrap();
    stream.write_all(b"hello").await.unwrap();
    stream.shutdown().await.unwrap();
    let mut answer = String::new();
    stream.read_to_string(&mut answer).await.unwrap();
    assert_eq!(answer, "HELLO");

    let crashed = sandbox.output(shell("echo c >/proc/sysrq-trigger; sleep 9999")).await;
    assert!(matches!(crashed, Err(Error::Stopped { exit: Exit::GuestPanic, .. })), "{crashed:?}");
}

#[tokio::test]
async fn files_mounts_and_jobs_last_through_a_snapshot_and_a_fork() {
    let dir = tempfile::tempdir().unwrap();
    let host = |name: &str| dir.path().join(name);
    fs::create_dir(host("folder")).unwrap();
    fs::write(host("in"), "copied\n").unwrap();
    let options = small().mount(Mount::new(host("folder"), "/work").unwrap().mode(MountMode::CopyOnWrite));
    let sandbox = AsyncSandbox::create(&BASE, &options).await.unwrap();
    sandbox.copy_in(host("in"), "in", &CopyOptions::new()).await.unwrap();
    let pid = sandbox.spawn_job(Command::new("wc").arg("-c")).await.unwrap().pid();
    let snapshot = sandbox.snapshot(host("snapshot")).await.unwrap();
    sandbox.close().await;

    let restored = AsyncSandbox::restore(&snapshot, &options).await.unwrap();
    let copy = restored.fork(1).await.unwrap().remove(0);
    assert_ne!(copy.hostname(), restored.hostname());
    assert_eq!(copy.jobs().await.unwrap()[0].pid, pid);
    let mut job = copy.attach(pid).await.unwrap();
    assert!(job.take_input().is_none());
    copy.write_input(pid, "123").await.unwrap();
    copy.close_input(pid).await.unwrap();
    assert_eq!(finish(&mut job).await, (b"3\n".into(), Status::Exited(0)));

    copy.copy_out("in", host("out"), &CopyOptions::new()).await.unwrap();
    assert_eq!(fs::read_to_string(host("out")).unwrap(), "copied\n");
    copy.write_file("/work/note", "new\n").await.unwrap();
    assert_eq!(restored.diff("/work", &ChangeOptions::new()).await.unwrap(), []);
    assert_eq!(copy.diff("/work", &ChangeOptions::new()).await.unwrap().len(), 1);
    copy.apply("/work", &ChangeOptions::new()).await.unwrap();
    assert_eq!(fs::read_to_string(host("folder/note")).unwrap(), "new\n");
}

#[tokio::test]
#[ignore = "for --full: the blocking calls have the short form"]
async fn a_disk_alone_boots_with_more_memory() {
    let dir = tempfile::tempdir().unwrap();
    let sandbox = create().await;
    sandbox.write_file("note", "kept").await.unwrap();
    let disk = sandbox.snapshot_disk(dir.path().join("disk")).await.unwrap();
    let rebooted = AsyncSandbox::reboot(&disk, &Cache::default(), &small().memory_mib(256)).await.unwrap();
    assert_eq!(rebooted.read_file("note").await.unwrap(), b"kept");
    let kib: u32 =
        run_script(&rebooted, "read name kib unit </proc/meminfo; echo $kib").await.parse().unwrap();
    assert!(kib > 128 << 10, "{kib}");
}

#[tokio::test]
async fn a_cancelled_command_is_killed_and_a_cancelled_change_is_not_overtaken() {
    let sandbox = Arc::new(create().await);
    let shared = Arc::clone(&sandbox);
    let task = tokio::spawn(async move { shared.output(shell("sleep 9998 & echo $! >/pid; wait")).await });
    run_script(&sandbox, "until test -s /pid; do sleep 0.1; done").await;
    task.abort();
    let until_gone = "while kill -0 $(cat /pid); do sleep 0.1; done";
    timeout(TIMEOUT, run_script(&sandbox, until_gone)).await.unwrap();

    for _ in 0..5 {
        start_and_cancel(sandbox.pause()).await;
        sandbox.resume().await.unwrap();
        assert_eq!(timeout(TIMEOUT, run_script(&sandbox, "echo awake")).await.unwrap(), "awake");
    }
}

/// With one blocking thread, a cancelled call that kept its thread would hold up every later call.
#[test]
fn calls_that_wait_for_a_paused_guest_are_cancelled_and_leave_no_thread_or_command() {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_all().max_blocking_threads(1).build().unwrap();
    runtime.block_on(async {
        let sandbox = create().await;
        let dir = tempfile::tempdir().unwrap();
        let fifo = dir.path().join("fifo");
        sh_on_host(&format!("mkfifo {fifo:?}"));
        let archive = CopyOptions::new().tar(true);
        for refusal in
            [sandbox.copy_in(&fifo, "/tmp", &archive).await, sandbox.copy_out("/tmp", &fifo, &archive).await]
        {
            assert!(refusal.unwrap_err().to_string().contains("neither a file nor a directory"));
        }

        sandbox.write_file("note", "old").await.unwrap();
        sandbox.pause().await.unwrap();
        assert!(timeout(MOMENT, sandbox.write_file("note", random_bytes(1 << 20))).await.is_err());
        assert!(timeout(MOMENT, sandbox.read_file("note")).await.is_err());
        assert!(timeout(MOMENT, sandbox.connect(7000)).await.is_err());
        assert!(timeout(MOMENT, sandbox.spawn_job(Command::new("sleep").arg("9999"))).await.is_err());
        timeout(TIMEOUT / 4, sandbox.resume()).await.unwrap().unwrap();

        assert_eq!(sandbox.read_file("note").await.unwrap(), b"old");
        let until_none = async {
            while !sandbox.jobs().await.unwrap().is_empty() {
                tokio::time::sleep(MOMENT).await;
            }
        };
        timeout(TIMEOUT / 4, until_none).await.unwrap();
    });
}

#[tokio::test]
async fn input_that_was_shut_down_arrives_though_its_process_is_dropped() {
    let sandbox = create().await;
    let command = sandbox.spawn(shell("cat >/tmp/part1; mv /tmp/part1 /tmp/command")).await.unwrap();
    let job = sandbox.spawn_job(shell("cat >/tmp/part2; mv /tmp/part2 /tmp/job")).await.unwrap();
    for mut process in [command, job] {
        let mut input = process.take_input().unwrap();
        input.write_all(b"x").await.unwrap();
        input.shutdown().await.unwrap();
    }
    let script = "cd /tmp; until [ -e command ] && [ -e job ]; do sleep 0.1; done; cat command job";
    assert_eq!(timeout(TIMEOUT / 4, run_script(&sandbox, script)).await.unwrap(), "xx");
}

fn has_vm_threads() -> bool {
    let is_vms = |thread: &std::path::PathBuf| {
        fs::read_to_string(thread.join("comm")).is_ok_and(|name| name.starts_with("vmm-"))
    };
    paths_in("/proc/self/task").iter().any(is_vms)
}

/// How often the calling thread has given up its CPU to wait.
fn waits() -> u64 {
    process_status("/proc/thread-self".as_ref(), "voluntary_ctxt_switches")
}

#[test]
fn a_drop_waits_for_nothing_and_ends_the_vm_as_does_a_cancelled_create_or_fork() {
    const ROUNDS: usize = 5;
    in_own_process(&[], || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let mut waits_in_drops = Vec::new();
        let mut last_process = None;
        for sandbox in runtime.block_on(async { create().await.fork(ROUNDS).await.unwrap() }) {
            last_process = Some(runtime.block_on(sandbox.spawn(Command::new("sleep").arg("9999"))).unwrap());
            let before = waits();
            drop(sandbox);
            waits_in_drops.push(waits() - before);
        }
        // Starting a thread may now and then wait for a lock. A drop that joined the VM's threads would always wait.
        assert!(waits_in_drops.contains(&0), "{waits_in_drops:?}");
        assert!(runtime.block_on(last_process.unwrap().next_event()).is_err());

        runtime.block_on(async {
            start_and_cancel(AsyncSandbox::create(&BASE, &small())).await;
            let parent = create().await;
            start_and_cancel(parent.fork(2)).await;
            // This has its turn once the fork has ended.
            parent.resume().await.unwrap();
        });
        // This waits for the cancelled calls.
        drop(runtime);
        eventually(|| !has_vm_threads());
    });
}
