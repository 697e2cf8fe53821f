//! Stored files that are damaged or gone, and `sandboxd fsck`.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use rustix::process::Signal;

use super::server::Server;
use crate::fixtures::*;

/// The exit code and the stdout of `sandboxd fsck`.
fn fsck(dir: &Path, flags: &[&str]) -> (i32, String) {
    let output = program("sandboxd")
        .args(["fsck", "--data-dir", "data"])
        .args(flags)
        .current_dir(dir)
        .output()
        .unwrap();
    (output.status.code().unwrap(), text(&output.stdout) + &text(&output.stderr))
}

/// Doing it twice restores the file.
fn flip_a_bit(path: &Path) {
    fs::set_permissions(path, Permissions::from_mode(0o600)).unwrap();
    let file = File::options().read(true).write(true).open(path).unwrap();
    let mut byte = [0];
    file.read_exact_at(&mut byte, 100).unwrap();
    file.write_all_at(&[byte[0] ^ 1], 100).unwrap();
}

fn snapshot_dir(dir: &Path, id: &str) -> PathBuf {
    dir.join("data/sandboxes").join(id).join("0")
}

#[test]
fn a_changed_layer_is_refused_by_name_at_a_resume() {
    let dir = tempfile::tempdir().unwrap();
    let server = Server::start(dir.path(), &[]);
    let id = server.create_counting(&[]);
    server.cli(&["suspend", &id]);
    let layer = snapshot_dir(dir.path(), &id).join("memory-1");
    flip_a_bit(&layer);
    let refusal = server.refusal(&["resume", &id]);
    assert!(refusal.contains(&format!("{} is corrupt", layer.display())), "{refusal}");
    flip_a_bit(&layer);
    server.cli(&["resume", &id]);
    assert_eq!(server.count(&id), 2);
}

#[test]
fn fsck_says_what_each_fault_affects_and_deletes_nothing_that_a_record_needs() {
    let dir = tempfile::tempdir().unwrap();
    let data = dir.path().join("data");
    let server = Server::start(dir.path(), &[]);
    let [damaged, misplaced] = [(); 2].map(|()| server.create_counting(&[]));
    server.cli(&["suspend", &damaged]);
    server.cli(&["suspend", &misplaced]);
    let snapshot = server.cli(&["snapshot", &damaged]);
    let (code, output) = fsck(dir.path(), &[]);
    assert!(code == 125 && output.contains("sandboxd detach"), "{output}");
    assert!(server.stop(Signal::TERM));
    assert_eq!(fsck(dir.path(), &[]), (0, "read 4 snapshots, found 0 faults, and mended 0\n".into()));

    // The sandbox and its snapshot share this layer.
    let layer = snapshot_dir(dir.path(), &damaged).join("memory-1");
    flip_a_bit(&layer);
    // As when the database is restored from an older backup than the files. The daemon leaves the newer snapshot.
    let misplaced_dir = snapshot_dir(dir.path(), &misplaced);
    fs::rename(&misplaced_dir, misplaced_dir.with_file_name("7")).unwrap();
    assert!(Server::start(dir.path(), &[]).stop(Signal::TERM));
    let stray = data.join("snapshots/stray");
    fs::create_dir(&stray).unwrap();
    let (code, output) = fsck(dir.path(), &[]);
    for part in [
        &format!("{} is corrupt", layer.display()),
        &format!("the sandbox {damaged} of the tenant default cannot resume"),
        &format!("the sandbox {misplaced} of the tenant default cannot resume"),
        &format!("the snapshot {} of the tenant default cannot be used", snapshot.split(':').next().unwrap()),
        "found 4 faults, and mended 0",
    ] {
        assert!(code == 1 && output.contains(part), "no {part:?} in {output}");
    }

    // With the wrong key no sandbox's record can be read, and so no file is a stray.
    let key = fs::read(data.join("master.key")).unwrap();
    fs::write(data.join("master.key"), [0; 32]).unwrap();
    let (code, output) = fsck(dir.path(), &["--repair"]);
    assert!(
        code == 1 && output.contains("master.key") && output.contains("mended 0") && stray.exists(),
        "{output}"
    );
    fs::write(data.join("master.key"), key).unwrap();

    let (code, output) = fsck(dir.path(), &["--repair"]);
    assert!(code == 1 && output.contains("found 4 faults, and mended 2") && !stray.exists(), "{output}");
    flip_a_bit(&layer);
    assert_eq!(fsck(dir.path(), &[]).0, 0);
    let server = Server::start(dir.path(), &[]);
    for id in [&damaged, &misplaced] {
        server.cli(&["resume", id]);
        assert_eq!(server.count(id), 2);
    }
}

/// Makes a cache with the usual kernel, and a `base` of busybox alone. Returns that template's image.
fn make_small_cache(cache: &Path) -> PathBuf {
    fs::create_dir_all(cache.join("templates")).unwrap();
    symlink(BASE.kernel().ancestors().nth(2).unwrap(), cache.join("kernel")).unwrap();
    sh_on_host(&format!(
        "cd {}; mkdir -p root/bin root/etc; cp /bin/busybox root/bin
         for name in sh cat mkfifo true; do ln -s busybox root/bin/$name; done
         echo root:x:0:0::/:/bin/sh >root/etc/passwd
         /sbin/mke2fs -q -t ext4 -b 4096 -d root templates/base-imported.ext4 32M",
        cache.display()
    ));
    cache.join("templates/base-imported.ext4")
}

#[test]
fn a_suspended_sandbox_needs_nothing_of_a_cache_on_another_file_system() {
    on_small_disk(64, |cache| {
        let dir = tempfile::tempdir().unwrap();
        let image = make_small_cache(cache);
        let mut serve = program("sandboxd");
        serve.env("SANDBOXD_CACHE_DIR", cache);
        let server = Server::start_as(serve, dir.path(), &[]);
        let ids = [(); 2].map(|()| server.create_counting(&[]));
        for id in &ids {
            server.cli(&["suspend", id]);
        }
        fs::remove_file(image).unwrap();
        for id in &ids {
            server.cli(&["resume", id]);
            assert_eq!(server.count(id), 2);
        }
        let copies = || paths_in(dir.path().join("data/images")).len();
        assert_eq!(copies(), 1);
        server.cli(&["rm", &ids[0], &ids[1]]);
        server.cli(&["gc"]);
        assert_eq!(copies(), 0);
    });
}
