//! A real copy-on-write view over a real folder, with no guest between them.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use shared_folders::cow::{Cow, MAX_ORIGINAL_BYTES};
use shared_folders::protocol::{self, Access, IfExists, Request, Target};
use shared_folders::{Files, Folder, Rules};
use tempfile::TempDir;

use super::collect::Store;
use super::plan::{HostFolder, in_order_of_writing, plan};
use super::{patch, write};
use crate::Mount;

const NAMES: [&[u8]; 4] = [b"a", b"b c", b"caf\xe9", b"\"d\n"];
const CONTENTS: [&[u8]; 6] =
    [b"", b"one\ntwo\n", b"one\n2\nthree", b"a\rb\r\n", b"\0\x01binary", b"-- \n\\ x\n"];

struct Scene {
    dir: TempDir,
    view: Cow,
}

fn writable(dir: &Path) -> Folder {
    fs::create_dir_all(dir).unwrap();
    Folder::open(dir, Rules { is_writable: true, ..Rules::default() }).unwrap()
}

impl Scene {
    fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let view =
            Cow::new(Box::new(writable(&dir.path().join("host"))), writable(&dir.path().join("store")));
        Self { dir, view }
    }

    fn host(&self, path: &str) -> PathBuf {
        self.dir.path().join("host").join(path)
    }

    fn open(&self) -> (Store, HostFolder) {
        let host = HostFolder::open(&Mount::new(self.host(""), "/work").unwrap()).unwrap();
        (Store::new(writable(&self.dir.path().join("store")), |_| {}), host)
    }

    fn diff(&self) -> Vec<u8> {
        let (mut store, mut host) = self.open();
        let changes = store.collect(false).unwrap();
        let patches = changes.iter().flat_map(|change| {
            patch::of_change(&mut store, Some(&mut host), change, &change.path, false).unwrap()
        });
        patches.flat_map(|file| file.text).collect()
    }

    fn apply(&mut self) -> Result<(), String> {
        let (mut store, mut host) = self.open();
        let changes = store.collect(false).unwrap();
        let steps = plan(&mut store, &mut host, &changes).map_err(|error| error.to_string())?;
        write::carry_out(&mut store, &mut host, &steps).unwrap();
        for change in in_order_of_writing(&changes) {
            self.view.rebase(&change.path).unwrap();
        }
        Ok(())
    }
}

fn put(files: &mut dyn Files, path: &[u8], bytes: &[u8]) -> shared_folders::Result<()> {
    let opened = files.call(Request::Open { path, handle: 1, access: Access::Truncate });
    opened.or_else(|_| files.call(Request::Create { path, handle: 1, mode: 0o644 }))?;
    files.call(Request::Write { handle: 1, offset: Some(0), bytes })?;
    files.call(Request::Close(1)).map(|_| ())
}

fn make_dir(files: &mut dyn Files, path: &[u8]) {
    files.call(Request::Make { path, mode: 0o040_755 }).unwrap();
}

/// Returns which steps succeeded.
fn change_at_random(files: &mut dyn Files, seed: u64) -> Vec<bool> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut successes = Vec::new();
    for _ in 0..60 {
        let mut any_path =
            || (0..rng.usize(1..4)).map(|_| NAMES[rng.usize(..NAMES.len())]).collect::<Vec<_>>().join(&b'/');
        let path = &any_path();
        let other = &any_path();
        let request = match rng.u8(..10) {
            0..3 => {
                successes.push(put(files, path, CONTENTS[rng.usize(..CONTENTS.len())]).is_ok());
                continue;
            }
            3..5 => Request::Make { path, mode: 0o040_755 },
            // Git cannot replace a symlink that leads to itself with a directory.
            5 => Request::Symlink { path, target: &[b"absent/", &other[..]].concat() },
            6 => Request::Remove { path, is_dir: rng.bool() },
            7 => Request::Change(
                Target::Path(path),
                protocol::Change { mode: Some(0o755), ..Default::default() },
            ),
            8 => Request::Rename { from: path, to: other, if_exists: IfExists::Exchange },
            _ => Request::Rename { from: path, to: other, if_exists: IfExists::Replace },
        };
        successes.push(files.call(request).is_ok());
    }
    successes
}

/// Each file's path, mode and hash. Git knows no directories.
fn tree(files: &mut dyn Files, dir: &[u8], with_dirs: bool) -> Vec<String> {
    let mut lines = Vec::new();
    for entry in files.list(dir).unwrap() {
        let path = shared_folders::path::join(dir, &entry.name);
        let mut line = format!("{} {:o}", path.escape_ascii(), entry.attributes.mode & 0o170_100);
        if entry.attributes.is_dir() {
            lines.extend(tree(files, &path, with_dirs));
        } else {
            line += &super::collect::digest(files, &path, entry.attributes.file_type()).unwrap().to_hex();
        }
        lines.extend((with_dirs || !entry.attributes.is_dir()).then_some(line));
    }
    lines.sort();
    lines
}

#[test]
fn random_changes_show_in_the_view_and_reach_the_host_by_a_patch_and_by_apply() {
    for seed in 0..40 {
        let mut scene = Scene::new();
        let mut host = writable(&scene.host(""));
        let mut model = writable(&scene.dir.path().join("model"));
        let patched = scene.dir.path().join("patched");
        for folder in [&mut host, &mut model, &mut writable(&patched)] {
            change_at_random(folder, seed);
        }
        for round in 1..3 {
            let before = tree(&mut host, b"", true);
            let seed = seed + 1000 * round;
            assert_eq!(change_at_random(&mut scene.view, seed), change_at_random(&mut model, seed), "{seed}");
            assert_eq!(tree(&mut scene.view, b"", true), tree(&mut model, b"", true), "{seed}");
            assert_eq!(tree(&mut host, b"", true), before, "{seed}");

            if round == 1 {
                fs::write(scene.dir.path().join("patch"), scene.diff()).unwrap();
                // Git does not replace a directory that has an empty one in it, and knows nothing of those.
                Command::new("find")
                    .args([".", "-mindepth", "1", "-type", "d", "-empty", "-delete"])
                    .current_dir(&patched)
                    .status()
                    .unwrap();
                let git = Command::new("git")
                    .args(["apply", "--allow-empty", "../patch"])
                    .current_dir(&patched)
                    .output()
                    .unwrap();
                assert!(git.status.success(), "{seed}: {}", String::from_utf8_lossy(&git.stderr));
                assert_eq!(tree(&mut writable(&patched), b"", false), tree(&mut model, b"", false), "{seed}");
            }
            scene.apply().unwrap();
            assert_eq!(tree(&mut host, b"", true), tree(&mut model, b"", true), "{seed}");
            assert_eq!(tree(&mut scene.view, b"", true), tree(&mut model, b"", true), "{seed}");
            assert_eq!(scene.diff(), b"", "{seed}");
        }
    }
}

#[test]
fn a_file_that_both_sides_changed_is_named_and_nothing_is_written() {
    let mut scene = Scene::new();
    for name in ["edited", "removed", "other"] {
        fs::write(scene.host(name), "old\n").unwrap();
    }
    for name in ["edited", "removed", "other", "new"] {
        put(&mut scene.view, name.as_bytes(), b"guest\n").unwrap();
    }
    fs::write(scene.host("edited"), "ODD\n").unwrap();
    fs::remove_file(scene.host("removed")).unwrap();
    fs::write(scene.host("new"), "host\n").unwrap();
    let before = tree(&mut writable(&scene.host("")), b"", true);

    assert!(scene.apply().unwrap_err().ends_with("on the host too: edited, new, removed"));
    assert_eq!(tree(&mut writable(&scene.host("")), b"", true), before);
    assert!(!String::from_utf8(scene.diff()).unwrap().contains("ODD"));
}

#[test]
fn apply_follows_no_symlink_and_leaves_out_git_in_any_spelling() {
    let mut scene = Scene::new();
    let outside = scene.dir.path().join("outside");
    fs::create_dir(&outside).unwrap();
    symlink(&outside, scene.host("link")).unwrap();
    fs::create_dir(scene.host("swapped")).unwrap();
    scene.view.call(Request::Remove { path: b"link", is_dir: false }).unwrap();
    for dir in ["link", ".GIT", "link/.git", "link/.Git. "] {
        make_dir(&mut scene.view, dir.as_bytes());
        put(&mut scene.view, format!("{dir}/config").as_bytes(), b"x").unwrap();
    }
    scene.apply().unwrap();
    assert_eq!(tree(&mut writable(&scene.host("")), b"", false).len(), 1);
    assert!(!scene.host("link").is_symlink() && scene.host("link/config").exists());

    put(&mut scene.view, b"swapped/file", b"x").unwrap();
    fs::remove_dir(scene.host("swapped")).unwrap();
    symlink(&outside, scene.host("swapped")).unwrap();
    assert!(scene.apply().unwrap_err().ends_with("swapped/file"));
    assert_eq!(fs::read_dir(outside).unwrap().count(), 0);
}

#[test]
fn a_large_original_is_not_copied_and_still_tells_of_a_conflict() {
    let mut scene = Scene::new();
    let large = fs::File::create(scene.host("large")).unwrap();
    large.set_len(MAX_ORIGINAL_BYTES + 1).unwrap();
    let modified = large.metadata().unwrap().modified().unwrap();
    scene.view.call(Request::Remove { path: b"large", is_dir: false }).unwrap();
    assert!(scene.diff().starts_with(b"diff --git a/large b/large\ndeleted file"));

    large.set_modified(std::time::UNIX_EPOCH).unwrap();
    assert!(scene.apply().unwrap_err().ends_with("large"));
    large.set_modified(modified).unwrap();
    scene.apply().unwrap();
    assert!(!scene.host("large").exists());
}

#[test]
fn a_large_file_is_no_change_once_applied_and_one_of_countless_lines_is_binary() {
    let mut scene = Scene::new();
    put(&mut scene.view, b"large", b"x").unwrap();
    let grow = protocol::Change {
        size: Some(MAX_ORIGINAL_BYTES + 1),
        modified: Some(protocol::NewTime::At(protocol::Time::default())),
        ..Default::default()
    };
    scene.view.call(Request::Change(Target::Path(b"large"), grow)).unwrap();
    scene.apply().unwrap();
    assert_eq!(scene.diff(), b"");

    scene.view.write_new(b"lines", 0o644, &mut &vec![b'\n'; 4_000_001][..]).unwrap();
    assert!(String::from_utf8(scene.diff()).unwrap().contains("GIT binary patch"));
}

#[test]
fn the_hosts_edits_show_again_in_a_file_that_has_been_applied() {
    let mut scene = Scene::new();
    put(&mut scene.view, b"file", b"guest").unwrap();
    scene.apply().unwrap();
    fs::write(scene.host("file"), "formatted").unwrap();
    assert_eq!(scene.view.stat(b"file").unwrap().size, 9);
    put(&mut scene.view, b"file", b"again").unwrap();
    scene.apply().unwrap();
    assert_eq!(fs::read(scene.host("file")).unwrap(), b"again");
}
