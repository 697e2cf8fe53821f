//! What a guest's root tries, against a file beside the folder.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::fs::{CWD, RenameFlags, renameat_with};
use sandboxd::{MountMode, Sandbox};
use shared_folders::protocol::{self, Access, Change, IfExists, NewTime, Request, Target};

use super::{Host, jailed, listing};
use crate::fixtures::*;

/// Sends requests on the connection of the mount with this index. Returns whether each one succeeded.
fn forge(sandbox: &Sandbox, mount: usize, requests: &[Request<'_>]) -> Vec<bool> {
    let mut command = python(include_str!("forge.py")).arg(mount.to_string());
    for request in requests {
        let mut frame = Vec::new();
        protocol::encode(request, &mut frame).unwrap();
        command = command.arg(frame.iter().map(|byte| format!("{byte:02x}")).collect::<String>());
    }
    stdout_of(sandbox.output(command).unwrap()).lines().map(|answer| answer.starts_with("00")).collect()
}

/// Every request that would read or change the file at `path`, or make one there.
fn attacks_on(path: &[u8]) -> Vec<Request<'_>> {
    let change = |change| Request::Change(Target::Path(path), change);
    vec![
        Request::Open { path, handle: 900, access: Access::Truncate },
        Request::Create { path, handle: 901, mode: 0o644 },
        Request::Make { path, mode: 0o040_755 },
        Request::Symlink { path, target: b"x" },
        Request::Link { from: path, path: b"linked" },
        Request::Link { from: b"file", path },
        Request::Rename { from: path, to: b"moved", if_exists: IfExists::Replace },
        Request::Rename { from: b"file", to: path, if_exists: IfExists::Exchange },
        change(Change { mode: Some(0o777), ..Change::default() }),
        change(Change { size: Some(0), ..Change::default() }),
        change(Change { modified: Some(NewTime::Now), ..Change::default() }),
        Request::Remove { path, is_dir: false },
    ]
}

#[test]
fn no_symlink_no_dot_dot_and_no_forged_request_leaves_the_folder_or_writes_through_ro() {
    let host = Host::new();
    fs::write(host.path("file"), "inside").unwrap();
    fs::create_dir_all(host.path("home/data")).unwrap();
    fs::write(host.path("home/data/key"), "private").unwrap();
    let mount =
        |path, mode| host.mount(path, mode).hide(host.path("home/data")).hide(host.path("home/later"));
    let options =
        jailed().mount(mount("/a-rw", MountMode::ReadWrite)).mount(mount("/b-ro", MountMode::ReadOnly));
    let sandbox = sandbox(&options.mount(mount("/c-cow", MountMode::CopyOnWrite)));
    fs::write(host.path("home/later/key"), "private").unwrap();
    let beside = host.beside();
    let private = || [listing(&beside), listing(&host.path("home")), fs::read_to_string(&beside).unwrap()];
    let before = private();

    // The guest's own kernel resolves symlinks and `..`, within the guest.
    let script = format!(
        "cd /a-rw; ln -s {beside:?} absolute; ln -s ../beside relative; ln -s .. up; ls -A home
        for path in absolute relative up/beside ../beside home/data/key; do cat $path 2>/dev/null || echo no; done
        mv home elsewhere 2>/dev/null || echo no; mknod device c 1 3 2>/dev/null || echo no
        cp /bin/true program; chmod 6755 program; install -m 4755 /bin/true installed
        mount -o remount,rw /b-ro; touch /b-ro/new /b-ro/file 2>&1 | grep -c Read-only"
    );
    assert_eq!(sh(&sandbox, &script), "no\n".repeat(7) + "2");

    let outside: [&[u8]; 6] = [
        b"../beside",
        beside.as_os_str().as_encoded_bytes(),
        b"up/beside",
        b"home/../../beside",
        b"..",
        b"home/data/key",
    ];
    let mut requests = vec![Request::Stat(Target::Path(b"file"))];
    for path in outside {
        requests.extend(attacks_on(path));
        requests.extend([
            Request::Stat(Target::Path(path)),
            Request::Open { path, handle: 902, access: Access::Read },
        ]);
    }
    for path in [&b"absolute"[..], b"relative", b"up", b"home/data"] {
        requests.extend([
            Request::Open { path, handle: 903, access: Access::Read },
            Request::List { path, cookie: 0 },
        ]);
        requests.push(Request::Change(Target::Path(path), Change { mode: Some(0o777), ..Change::default() }));
    }
    requests.extend([0o020_666, 0o060_666].map(|mode| Request::Make { path: b"device", mode }));
    let mut expected = vec![false; requests.len()];
    expected[0] = true;
    assert_eq!(forge(&sandbox, 0, &requests), expected);
    assert_eq!(forge(&sandbox, 0, &[Request::Create { path: b"forged", handle: 904, mode: 0o6755 }]), [true]);

    let written = listing(&host.path(""));
    let mut requests = vec![Request::Open { path: b"file", handle: 905, access: Access::Read }];
    requests.extend([attacks_on(b"file"), attacks_on(b"new")].concat());
    requests.push(Request::Write { handle: 905, offset: None, bytes: b"x" });
    requests.push(Request::Change(Target::Handle(905), Change { mode: Some(0o777), ..Change::default() }));
    for read_only in [1, 2] {
        assert_eq!(forge(&sandbox, read_only, &requests), expected[..requests.len()]);
    }
    assert_eq!(listing(&host.path("")), written);
    assert_eq!(private(), before);
    for name in ["program", "installed", "forged"] {
        assert_eq!(host.path(name).metadata().unwrap().mode(), 0o100_755, "{name}");
    }
}

#[test]
fn no_race_with_renames_leads_outside() {
    let host = Host::new();
    fs::create_dir(host.path("dir")).unwrap();
    fs::write(host.path("dir/beside"), "inside").unwrap();
    std::os::unix::fs::symlink("..", host.path("link")).unwrap();
    let sandbox = sandbox(&jailed().mount(host.mount("/work", MountMode::ReadWrite)));
    let before = listing(&host.beside());
    let path = b"dir/beside";
    let change = Change { mode: Some(0o700), size: Some(0), modified: Some(NewTime::Now), accessed: None };
    let requests = [
        Request::Change(Target::Path(path), change),
        Request::Open { path, handle: 900, access: Access::Truncate },
    ];

    let is_done = AtomicBool::new(false);
    let outcomes = std::thread::scope(|scope| {
        // As another sandbox with the same folder could.
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                renameat_with(CWD, host.path("dir"), CWD, host.path("link"), RenameFlags::EXCHANGE).unwrap();
                std::thread::sleep(std::time::Duration::from_micros(300));
            }
        });
        let outcomes = scope.spawn(|| forge(&sandbox, 0, &requests.repeat(scaled(150, 1500)))).join();
        is_done.store(true, Ordering::Relaxed);
        outcomes.unwrap()
    });
    assert!(outcomes.contains(&true) && outcomes.contains(&false));
    assert_eq!(listing(&host.beside()), before);
}
