//! A kill or a full disk at each system call of a snapshot, injected by strace.

use std::process::Command;
use std::{env, fs};

use snapshot::{Contents, Draft, Sink, Snapshot, Space};

fn seal(dir: &std::path::Path, parent: Contents, byte: u8) -> Result<Snapshot, Box<dyn std::error::Error>> {
    let mut draft = Draft::new(dir, parent)?;
    draft.data(Space::Memory, u64::from(byte) << 12, &vec![byte; 600 << 10])?;
    Ok(draft.publish(vec![byte], Vec::new())?)
}

#[test]
fn the_earlier_snapshot_stays_whole_and_the_later_is_whole_or_absent() {
    // The test runs itself under strace with this variable set, and that child only writes the snapshot.
    if let Some(dir) = env::var_os("SNAPSHOTS").map(std::path::PathBuf::from) {
        let earlier = Snapshot::open(dir.join("earlier")).unwrap();
        seal(&dir.join("later"), earlier.contents().clone(), 2).unwrap();
        return;
    }
    // In memory, as the thousands of syncs would otherwise wait for the disk.
    let dir = tempfile::tempdir_in("/dev/shm").unwrap();
    let earlier = dir.path().join("earlier");
    let later = dir.path().join("later");
    let parent = seal(&earlier, Contents::blank(1 << 20, Vec::new()), 1).unwrap().contents().clone();
    let mut interruptions = 0;
    for fault in ["signal=KILL", "error=ENOSPC"] {
        for call in ["mkdir", "flock", "openat", "write", "linkat", "fsync", "rename"] {
            for nth in 1.. {
                let mut strace = Command::new("strace");
                strace.args(["-f", "-e", call, "-e", &format!("inject={call}:{fault}:when={nth}")]);
                strace.arg(env::current_exe().unwrap()).env("SNAPSHOTS", dir.path());
                let trace = String::from_utf8_lossy(&strace.output().unwrap().stderr).into_owned();
                Snapshot::open(&earlier).unwrap().verify().unwrap();
                if !later.exists() {
                    seal(&later, parent.clone(), 2).expect("what was left over is no obstacle");
                }
                Snapshot::open(&later).unwrap().verify().unwrap();
                fs::remove_dir_all(&later).unwrap();
                assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
                if !trace.contains("(INJECTED)") && !trace.contains("killed by SIGKILL") {
                    break;
                }
                interruptions += 1;
            }
        }
    }
    assert!(interruptions > 40, "{interruptions}");
}
