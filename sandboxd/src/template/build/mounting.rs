//! Gives one RUN its mounts, and takes them away again before its layer is stored.
//!
//! Each mount's files are put in a directory of ours, and bound to the target from there. A cache is kept between steps
//! as `steps/cache-HASH`, which holds the agent's answer to a `Pack`, in the agent's protocol.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use guest_kernel::files::{Body, Item, Packed};
use guest_kernel::wire::{self, Reply, Request, Setting};
use shared_folders::path;

use super::copy::{Job, Owner};
use super::run_mounts::{Kind, RunMount};
use super::source::Source;
use super::unpacker::{Unpacker, ask, patient_agent, remove};
use super::{BuildSecrets, Files};
use crate::error::Doing;
use crate::{Command, Error, Sandbox, packed, text};

/// Holds the files of bind and cache mounts. It is removed before the disk is stored.
const FILES_DIR: &str = "/.build-mounts";
/// A tmpfs, so that no secret is ever on the disk.
const SECRETS_DIR: &str = "/dev/.build-secrets";
/// A larger cache is not kept.
const MAX_CACHE_BYTES: u64 = 16 << 30;

/// The mounts of one step, with their variables expanded.
#[derive(Default)]
pub(super) struct Mounts<'a> {
    mounts: Vec<Mount<'a>>,
    /// The secrets that the command gets as variables.
    variables: Vec<(String, &'a [u8])>,
    /// Holds no secret's value, and nothing of a cache's contents.
    pub cache_key: String,
}

struct Mount<'a> {
    target: String,
    /// Where its files are put.
    staged: String,
    is_read_only: bool,
    contents: Contents<'a>,
}

enum Contents<'a> {
    Copied(Copied),
    /// The seed is what the cache holds at first.
    Cache {
        stored: PathBuf,
        ownership: Ownership,
        seed: Option<Copied>,
    },
    Secret(&'a [u8], Ownership),
    /// The options of the mount.
    Tmpfs(String),
}

struct Copied {
    source: Source,
    job: Box<Job>,
}

struct Ownership {
    owner: String,
    mode: u32,
}

impl Ownership {
    fn of(mount: &RunMount, default_mode: u32) -> Result<Self, Error> {
        let uid = mount.number("uid", 10)?.unwrap_or(0);
        let gid = mount.number("gid", 10)?.unwrap_or(0);
        Ok(Self { owner: format!("{uid}:{gid}"), mode: mount.number("mode", 8)?.unwrap_or(default_mode) })
    }

    fn make(self, sandbox: &Sandbox, path: &str, body: Body, mut bytes: &[u8]) -> Result<(), Error> {
        let item = Item { path: path.into(), mode: self.mode, modified: Duration::ZERO, body };
        Unpacker::run(sandbox, |unpacker| unpacker.add(Some(self.owner), &item, &mut bytes))
    }
}

/// What the mounts need of the build.
pub(super) struct Surroundings<'a, 'b> {
    pub secrets: &'a BuildSecrets,
    pub steps_dir: PathBuf,
    pub find_source: &'b dyn Fn(&Files, &Job) -> Result<Source, Error>,
}

impl<'a> Mounts<'a> {
    pub(super) fn add(&mut self, mount: &RunMount, build: &Surroundings<'a, '_>) -> Result<(), Error> {
        self.cache_key += &mount.cache_key();
        let target = mount.text("target").unwrap_or_default().to_owned();
        let staged = format!("{FILES_DIR}/{}", self.mounts.len());
        let is_read_only = mount.flag("ro").or(mount.flag("rw").map(|is_writable| !is_writable));
        let is_read_only = is_read_only.unwrap_or(matches!(mount.kind, Kind::Bind(_)));
        let mut find = |files| {
            let owner = if matches!(files, &Files::Stage(_)) {
                Owner::Kept
            } else {
                Owner::Named(Some("0:0".into()))
            };
            let job = Job::new(mount.text("source").unwrap_or(".").into(), staged.clone(), owner, None)?;
            let source = (build.find_source)(files, &job)?;
            self.cache_key += &source.cache_key()?;
            Ok::<_, Error>(Copied { source, job: job.into() })
        };
        let contents = match &mount.kind {
            Kind::Bind(files) => Contents::Copied(find(files)?),
            Kind::Cache(seed) => {
                let ownership = Ownership::of(mount, 0o755)?;
                let id = mount.text("id").unwrap_or(&target);
                let name = text::hash(format!("{id:?} {} {}", ownership.owner, ownership.mode));
                let stored = build.steps_dir.join(format!("cache-{name}"));
                Contents::Cache { stored, ownership, seed: seed.as_ref().map(find).transpose()? }
            }
            Kind::Secret => return self.add_secret(mount, build.secrets),
            Kind::Tmpfs => {
                let size =
                    mount.text("size").map(|size| format!("size={}", size.trim_end_matches(['b', 'B', 'i'])));
                Contents::Tmpfs(size.unwrap_or_default())
            }
        };
        self.mounts.push(Mount { target, staged, is_read_only, contents });
        Ok(())
    }

    fn add_secret(&mut self, mount: &RunMount, secrets: &'a BuildSecrets) -> Result<(), Error> {
        let target = mount.text("target");
        let Some(id) =
            mount.text("id").or(mount.text("source")).or(target.and_then(|path| path.rsplit('/').next()))
        else {
            return Err(Error::Invalid("a secret's mount needs an id or a target".into()));
        };
        let Some(value) = secrets.get(id) else {
            if mount.flag("required") == Some(true) {
                return Err(Error::Invalid(format!("it needs a secret; add --secret id={id:.100},src=FILE")));
            }
            return Ok(());
        };
        if let Some(name) = mount.text("env") {
            self.variables.push((name.into(), value));
            if target.is_none() {
                return Ok(());
            }
        }
        self.mounts.push(Mount {
            target: target.map_or_else(|| format!("/run/secrets/{id}"), String::from),
            staged: format!("{SECRETS_DIR}/{}", self.mounts.len()),
            is_read_only: true,
            contents: Contents::Secret(value, Ownership::of(mount, 0o400)?),
        });
        Ok(())
    }

    /// Calls `run` with `command`, while the mounts are there. After a failure, the sandbox must not be used again.
    pub(super) fn around(
        mut self,
        sandbox: &Sandbox,
        user: Option<&String>,
        mut command: Command,
        run: impl FnOnce(Command) -> Result<(), Error>,
    ) -> Result<(), Error> {
        for (name, value) in &self.variables {
            command = command.env(name, OsStr::from_bytes(value));
        }
        if self.mounts.is_empty() {
            return run(command);
        }
        apply(sandbox, vec![Setting::Tmpfs { target: SECRETS_DIR.into(), options: "mode=700".into() }])?;
        for mount in &mut self.mounts {
            mount.target = absolute_target(sandbox, user, std::mem::take(&mut mount.target))?;
        }
        // A mount within another comes after it.
        self.mounts.sort_by(|a, b| Path::new(&a.target).cmp(b.target.as_ref()));
        let mut settings = Vec::new();
        let mut read_only = Vec::new();
        let mut caches = Vec::new();
        for Mount { target, staged, is_read_only, contents } in self.mounts {
            match contents {
                Contents::Tmpfs(options) => {
                    settings.push(Setting::Tmpfs { target, options });
                    continue;
                }
                Contents::Copied(Copied { source, job }) => source.copy_to(sandbox, &job)?,
                Contents::Secret(value, ownership) => ownership.make(sandbox, &staged, Body::File, value)?,
                Contents::Cache { stored, ownership, seed } => {
                    ownership.make(sandbox, &staged, Body::Dir { is_kept: false }, &[])?;
                    match seed.filter(|_| !stored.exists()) {
                        Some(Copied { source, job }) => source.copy_to(sandbox, &job)?,
                        None => load_cache(sandbox, &stored, &staged)?,
                    }
                    if !is_read_only {
                        caches.push((stored, staged.clone()));
                    }
                }
            }
            if is_read_only {
                read_only.push(Setting::ReadOnly(target.clone()));
            }
            settings.push(Setting::Bind { source: staged, target });
        }
        // Last, as a mount point may have to be made within another mount.
        settings.extend(read_only);
        apply(sandbox, settings)?;
        let outcome = run(command);
        let stopped = apply(sandbox, vec![Setting::Settle, Setting::Unmount]);
        // What a step has fetched is of use even if the step then fails.
        let saved = stopped.and_then(|()| {
            caches.iter().try_for_each(|(stored, staged)| save_cache(sandbox, staged, stored))
        });
        outcome.and(saved)?;
        remove(sandbox, FILES_DIR)
    }
}

/// Resolves a leading `~`. Refuses the root, as Docker does.
fn absolute_target(sandbox: &Sandbox, user: Option<&String>, target: String) -> Result<String, Error> {
    let target = match target.strip_prefix('~') {
        Some(rest) => home_of(sandbox, user)? + rest,
        None => target,
    };
    if oci_disk::entry_path(target.as_bytes()).is_ok_and(|names| !names.is_empty()) {
        return Ok(target);
    }
    Err(Error::Invalid(format!("nothing can be mounted at {target:.200}; set a WORKDIR, or another target")))
}

/// A command starts in the root if its user has no home.
fn home_of(sandbox: &Sandbox, user: Option<&String>) -> Result<String, Error> {
    Ok(sandbox.stat(user.cloned(), "~")?.map(|home| home.path).unwrap_or_default())
}

fn apply(sandbox: &Sandbox, settings: Vec<Setting>) -> Result<(), Error> {
    ask(sandbox, &Request::Setup(settings))
}

/// Whether `file` holds a whole answer to a `Pack`. Leaves it at its start.
fn is_whole(mut file: &File) -> io::Result<bool> {
    file.rewind()?;
    let last_reply = packed::read(file, &mut |_, _| Ok(()));
    file.rewind()?;
    Ok(matches!(last_reply, Ok(Reply::Done)))
}

/// A cache that is missing or damaged starts empty.
fn load_cache(sandbox: &Sandbox, stored: &Path, staged: &str) -> Result<(), Error> {
    let Ok(file) = File::open(stored) else { return Ok(()) };
    if !is_whole(&file).on("read", stored)? {
        return Ok(());
    }
    Unpacker::run(sandbox, |unpacker| {
        packed::read(file, &mut |packed, contents| {
            let Packed::Item { mut item, uid, gid, .. } = packed else { return Ok(()) };
            item.path = path::join(staged.as_bytes(), &item.path);
            if let Body::HardLink(other) = &mut item.body {
                *other = path::join(staged.as_bytes(), other);
            }
            unpacker.add(Some(format!("{uid}:{gid}")), &item, contents)
        })?;
        Ok(())
    })
}

/// Of builds that use one cache at once, the last to end has its way.
fn save_cache(sandbox: &Sandbox, staged: &str, stored: &Path) -> Result<(), Error> {
    let agent = patient_agent(sandbox)?;
    let save = || {
        wire::send(
            &agent,
            &Request::Pack { user: Some("0".into()), path: staged.into(), follows_top: false },
        )?;
        let Reply::Done = wire::receive(&agent)? else { return Ok(()) };
        let dir = stored.with_file_name("");
        fs::create_dir_all(&dir)?;
        let mut draft = tempfile::NamedTempFile::new_in(dir)?;
        // The agent hangs up after its last reply.
        io::copy(&mut (&agent).take(MAX_CACHE_BYTES), &mut draft)?;
        if is_whole(draft.as_file())? {
            draft.persist(stored)?;
        }
        io::Result::Ok(())
    };
    save().on("store", stored)
}
