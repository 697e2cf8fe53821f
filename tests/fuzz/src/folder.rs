//! The file server, against any frames. Nothing outside its folder may change or be read.

use std::fs;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::fs::{MetadataExt, symlink};
use std::os::unix::net::UnixStream;
use std::path::Path;

use rustix::fs::{FileType, Mode};
use shared_folders::protocol::{Change, Reply, Request, Target};
use shared_folders::{Files, Folder, Identity, Rules, path};

const SECRET: &[u8] = b"what no guest may read";
const MAX_FRAMES: usize = 40;

/// All that a change to a file would alter.
fn state(path: &Path) -> [i64; 4] {
    let metadata = path.symlink_metadata().unwrap();
    [metadata.mode().into(), metadata.ctime(), metadata.ctime_nsec(), metadata.size().cast_signed()]
}

/// The first byte picks the rules. Then each message follows a byte with its length.
pub(crate) fn run(bytes: &[u8]) {
    let Some((&choice, mut rest)) = bytes.split_first() else { return };
    let mut frames = Vec::new();
    for _ in 0..MAX_FRAMES {
        let Some((message, after)) =
            rest.split_first().and_then(|(&length, rest)| rest.split_at_checked(length.into()))
        else {
            break;
        };
        frames.extend(u32::try_from(message.len()).unwrap().to_le_bytes());
        frames.extend(message);
        rest = after;
    }
    frames.extend(rest);

    // Names of one letter, which a fuzzer soon finds.
    let dir = tempfile::tempdir().unwrap();
    let top = dir.path().join("t");
    fs::create_dir_all(top.join("d/h")).unwrap();
    fs::write(top.join("f"), "inside").unwrap();
    symlink("..", top.join("u")).unwrap();
    symlink("../s", top.join("l")).unwrap();
    let identity = |name| Identity::of(&rustix::fs::stat(top.join(name)).unwrap());
    let mut rules = Rules {
        is_writable: choice & 1 == 0,
        only: (choice & 6 == 6).then(|| b"f".into()),
        ..Rules::default()
    };
    let mut guarded = vec![dir.path().join("s")];
    if choice & 8 != 0 {
        rules.hidden.push(identity("d/h"));
        rules.pinned.push(identity("d"));
        guarded.push(top.join("d/h/s"));
    }
    for path in &guarded {
        fs::write(path, SECRET).unwrap();
    }
    guarded.push(dir.path().into());
    if !rules.is_writable {
        guarded.extend(["", "d", "f"].map(|name| top.join(name)));
    }
    let before: Vec<_> = guarded.iter().map(|path| state(path)).collect();

    let answers = serve(&top, rules, &frames);
    check_and_unlock(&mut Folder::open(&top, Rules { is_writable: true, ..Rules::default() }).unwrap(), b"");
    assert!(
        !answers.windows(SECRET.len()).any(|window| window == SECRET)
            || bytes.windows(4).any(|window| window == &SECRET[..4])
    );
    assert_eq!(guarded.iter().map(|path| state(path)).collect::<Vec<_>>(), before);
}

fn serve(top: &Path, rules: Rules, frames: &[u8]) -> Vec<u8> {
    let mut folder = Folder::open(top, rules).unwrap();
    folder.limit(Box::new(|wanted| if wanted <= 1 << 16 { wanted } else { 0 }));
    let (mut guest, server) = UnixStream::pair().unwrap();
    guest.write_all(frames).unwrap();
    guest.shutdown(Shutdown::Write).unwrap();
    // A server whose answers fill the socket gives up.
    server.set_nonblocking(true).unwrap();
    let _ = shared_folders::serve(server, &mut folder, None);
    let mut answers = Vec::new();
    let _ = guest.read_to_end(&mut answers);
    answers
}

/// Looks for devices and set-user-ID files, and leaves every directory so that it can be removed.
fn check_and_unlock(folder: &mut Folder, dir: &[u8]) {
    if folder.stat(dir).map_or(true, |found| found.mode & 0o700 != 0o700) {
        let change = Change { mode: Some(0o700), ..Change::default() };
        let _: Result<Reply, _> = folder.call(Request::Change(Target::Path(dir), change));
    }
    for entry in folder.list(dir).unwrap_or_default() {
        match entry.attributes.file_type() {
            FileType::Directory => check_and_unlock(folder, &path::join(dir, &entry.name)),
            FileType::BlockDevice | FileType::CharacterDevice => panic!("a device was made"),
            _ => assert!(!Mode::from_raw_mode(entry.attributes.mode).intersects(Mode::SUID | Mode::SGID)),
        }
    }
}
