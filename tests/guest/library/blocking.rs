//! What the CLI can do to one sandbox, through the blocking calls.

use std::fs;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use sandboxd::{Cache, ChangeOptions, Command, CopyOptions, Error, Event, Mount, MountMode, Sandbox, Status};

use super::SHOUTING_SERVER;
use crate::fixtures::*;

#[test]
fn files_trees_and_archives_go_in_and_come_back() {
    let dir = tempfile::tempdir().unwrap();
    let host = |name: &str| dir.path().join(name);
    let sandbox = sandbox(&small());
    let bytes = random_bytes(200_000);
    sandbox.write_file("new/file", &bytes).unwrap();
    assert_eq!(sh(&sandbox, "cksum </home/user/new/file"), cksum(&bytes));
    assert_eq!(sandbox.read_file("/home/user/new/file").unwrap(), bytes);
    assert!(matches!(sandbox.read_file("absent"), Err(Error::NotFound(why)) if why.contains("absent")));

    fs::create_dir(host("tree")).unwrap();
    fs::write(host("tree/program"), "one").unwrap();
    fs::set_permissions(host("tree/program"), fs::Permissions::from_mode(0o751)).unwrap();
    symlink("program", host("tree/link")).unwrap();
    let plain = CopyOptions::new();
    sandbox.copy_in(host("tree"), "/opt", &plain.clone().user("daemon")).unwrap();
    assert_eq!(sh(&sandbox, "stat -c '%U %a' /opt/tree/program"), "daemon 751");

    let archive = CopyOptions::new().tar(true);
    sandbox.copy_out("/opt/tree", host("tree.tar"), &archive).unwrap();
    sandbox.copy_in(host("tree.tar"), "new", &archive).unwrap();
    sandbox.copy_out("new/tree", host("back"), &plain).unwrap();
    assert_eq!(fs::read_to_string(host("back/program")).unwrap(), "one");
    assert_eq!(fs::read_link(host("back/link")).unwrap(), Path::new("program"));
    sandbox.copy_out("new/tree/link", host("link"), &plain.clone().follow_symlink(false)).unwrap();
    assert!(host("link").is_symlink());

    sh(&sandbox, "truncate -s 2M /large");
    let refusal = sandbox.copy_out("/large", host("large"), &plain.limit_mib(1)).unwrap_err();
    assert!(refusal.to_string().contains("limit of 1 MiB"), "{refusal}");
    assert!(!host("large").exists());

    let whole = fs::read(host("tree.tar")).unwrap();
    sandbox.copy_out("/absent", host("tree.tar"), &archive).unwrap_err();
    sandbox.copy_out("/large", host("tree.tar"), &archive.clone().limit_mib(1)).unwrap_err();
    assert_eq!(fs::read(host("tree.tar")).unwrap(), whole);

    sh(&sandbox, "chmod 6755 /opt/tree/program");
    sandbox.copy_out("/opt/tree/program", host("tree.tar"), &archive).unwrap();
    sh_on_host(&format!("tar -tvf {:?} | grep '^-rwxr-xr-x '", host("tree.tar")));
}

#[test]
fn a_port_is_reached_and_a_job_is_found_again_in_a_fork() {
    let sandbox = sandbox(&small());
    assert!(matches!(sandbox.connect(7000), Err(Error::NotFound(_))));
    let mut server = sandbox.spawn(python(SHOUTING_SERVER)).unwrap();
    assert_eq!(server.next_event().unwrap(), Event::Stdout(b"listening".into()));
    let mut stream = sandbox.connect(7000).unwrap();
    stream.write_all(b"hello").unwrap();
    stream.shutdown(Shutdown::Write).unwrap();
    let mut answer = String::new();
    stream.read_to_string(&mut answer).unwrap();
    assert_eq!(answer, "HELLO");

    let pid = sandbox.spawn_job(Command::new("wc").arg("-c")).unwrap().pid();
    sandbox.write_input(pid, "12").unwrap();
    let copy = sandbox.fork(1).unwrap().remove(0);
    let jobs = copy.jobs().unwrap();
    assert!(matches!(&jobs[..], [job] if job.pid == pid && job.argv == ["wc", "-c"]), "{jobs:?}");
    let mut job = copy.attach(pid).unwrap();
    copy.write_input(pid, vec![0; 100_000]).unwrap();
    copy.close_input(pid).unwrap();
    assert_eq!(job.next_event().unwrap(), Event::Stdout(b"100002\n".into()));
    assert_eq!(job.next_event().unwrap(), Event::Exit(Status::Exited(0)));
}

#[test]
fn a_mounts_changes_are_shown_refused_on_a_conflict_and_applied() {
    let folder = tempfile::tempdir().unwrap();
    let other = tempfile::tempdir().unwrap();
    let note = folder.path().join("note");
    fs::write(&note, "old\n").unwrap();
    fs::write(other.path().join("note"), "another\n").unwrap();
    let sandbox = sandbox(&small().mount(Mount::new(&folder, "/work").unwrap().mode(MountMode::CopyOnWrite)));
    sh(&sandbox, "echo new >>/work/note; mkdir /work/.git; echo x >/work/.git/config");
    let options = ChangeOptions::new();
    assert!(matches!(sandbox.diff("/elsewhere", &options), Err(Error::NotFound(_))));

    let patches = sandbox.diff("/work/", &options).unwrap();
    let [patch] = &patches[..] else { panic!("{patches:?}") };
    assert_eq!((patch.path.to_str(), patch.insertions, patch.deletions), (Some("note"), 1, 0));
    assert!(patch.text.ends_with(b" old\n+new\n"), "{}", text(&patch.text));
    assert_eq!(sandbox.diff("/work", &options.clone().include_git(true)).unwrap().len(), 2);

    let refusal = sandbox.apply("/work", &options.clone().folder(other.path()));
    assert!(matches!(&refusal, Err(Error::Conflict(why)) if why.ends_with("note")), "{refusal:?}");
    let applied = sandbox.apply("/work", &options).unwrap();
    assert_eq!(applied.paths, [Path::new("note")]);
    assert!(applied.has_left_out_git && !folder.path().join(".git").exists());
    assert_eq!(fs::read_to_string(&note).unwrap(), "old\nnew\n");
    assert_eq!(sandbox.diff("/work", &options).unwrap(), []);

    sh(&sandbox, "truncate -s 2M /work/sparse");
    let refusal = sandbox.apply("/work", &options.limit_mib(1)).unwrap_err();
    assert!(refusal.to_string().contains("limit of 1 MiB"), "{refusal}");
    assert!(!folder.path().join("sparse").exists());
}

#[test]
fn a_disk_alone_boots_with_its_files_and_its_size() {
    let dir = tempfile::tempdir().unwrap();
    let sandbox = sandbox(&small());
    sh(&sandbox, "echo kept >/on-disk; echo lost >/dev/shm/in-memory");
    let disk = sandbox.snapshot_disk(dir.path().join("disk")).unwrap();
    let options = sandboxd::Options::new();
    let refusal = Sandbox::restore(&disk, &options).unwrap_err();
    assert!(refusal.to_string().contains("reboot"), "{refusal}");

    let rebooted = Sandbox::reboot(&disk, &Cache::default(), &options).unwrap();
    assert_eq!(sh(&rebooted, "cat /on-disk; test ! -e /dev/shm/in-memory"), "kept");
    assert_eq!(rebooted.hostname(), sandbox.hostname());
    let memory_kib: u32 = sh(&rebooted, "read name kib unit </proc/meminfo; echo $kib").parse().unwrap();
    assert!(memory_kib <= 128 << 10, "{memory_kib}");
}
