//! Builds the kernel from our config, once.

use std::fs::{self, DirEntry, File};
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use crate::packages::{self, install_commands, missing_packages};
use crate::source::{self, CHECKSUM_VARIABLE, MIRROR_VARIABLE, Source, TARBALL_VARIABLE};

const CONFIG: &str = include_str!("../linux.config");

/// Our headers, which docs/guest.md describes. Each is compiled ahead of the kernel's source file of that name.
/// Unlike patches, they need no upkeep when a stable release moves the lines around them.
///
/// The `Debug` form of this table and the next is part of the cache key, so changing their types forces a rebuild.
const TUNING: [(&str, &str); 7] = [
    ("alternative", include_str!("../tuning/decode-once.h")),
    ("apic", include_str!("../tuning/pause-on-interrupt.h")),
    ("irq", include_str!("../tuning/pause-on-interrupt.h")),
    ("smp", include_str!("../tuning/pause-on-interrupt.h")),
    ("page_reporting", include_str!("../tuning/free-page-reports.h")),
    ("params", include_str!("../tuning/no-late-initcall.h")),
    ("slub", include_str!("../tuning/no-late-initcall.h")),
];

/// What makes `vmlinux` carry its own modules. The script packs them, and the loader takes modprobe's place.
const MODULE_LOADER: &str = include_str!("../modules/loader.h");
const PACK_MODULES: &str = include_str!("../modules/pack.sh");
/// What is added to the ends of the kernel's files, to call the loader.
const MODULE_LOADER_HOOKS: [(&str, &str); 3] = [
    ("kernel/module/main.c", "#include \"../../module-loader.h\""),
    ("kernel/module/Makefile", "CFLAGS_main.o += -Dstrndup_user=copy_module_parameters"),
    ("kernel/module/Makefile", "CFLAGS_kmod.o += -Dcall_usermodehelper_exec=answer_module_request"),
];

/// Everything that would otherwise differ between two builds of one source with one compiler.
const FIXED_ENVIRONMENT: [(&str, &str); 5] = [
    ("KBUILD_BUILD_TIMESTAMP", "Thu Jan  1 00:00:00 UTC 1970"),
    ("KBUILD_BUILD_USER", "sandboxd"),
    ("KBUILD_BUILD_HOST", "sandboxd"),
    ("KBUILD_BUILD_VERSION", "1"),
    ("LC_ALL", "C"),
];

/// Roughly how many files a build compiles, for the progress shown.
const OBJECTS: usize = 1500;

const REMOVAL_THREADS: usize = 8;

/// Why the kernel could not be built.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum BuildError {
    /// The host lacks these packages, by Debian's names.
    #[error("building the guest kernel needs more packages: {}", install_commands(.0))]
    MissingPackages(Vec<&'static str>),
    /// The source could not be fetched, for this reason.
    #[error(
        "cannot get the source of Linux 6.12; if apt failed, run `sudo apt-get update`; else set {MIRROR_VARIABLE} to \
         a mirror of Linux's releases, or {TARBALL_VARIABLE} to a tarball and {CHECKSUM_VARIABLE} to its checksum"
    )]
    NoSource(#[source] Box<BuildError>),
    /// The tarball does not have the checksum that was given for it.
    #[error("{} has the SHA-256 {actual}, but must have {expected:?}; {}", tarball.display(), source::checksum_advice())]
    #[non_exhaustive]
    Checksum {
        /// The file, or its URL.
        tarball: PathBuf,
        /// The SHA-256 that was given.
        expected: String,
        /// The file's SHA-256.
        actual: String,
    },
    /// The source lacks these options.
    #[error("this kernel source does not take {0}; use a recent release of Linux 6.12")]
    Config(String),
    /// A program of the build failed.
    #[error("{program} failed with {last_line:?}; all its output is in {}", log.display())]
    #[non_exhaustive]
    Step {
        /// The program's name.
        program: String,
        /// The last line of its output.
        last_line: String,
        /// The file that holds all its output.
        log: PathBuf,
    },
    /// The host refused a read or a write.
    #[error("cannot use {}", path.display())]
    #[non_exhaustive]
    File {
        /// The file or directory.
        path: PathBuf,
        /// The system's error.
        source: io::Error,
    },
}

pub(crate) fn file_error(path: &Path) -> impl FnOnce(io::Error) -> BuildError {
    move |source| BuildError::File { path: path.to_owned(), source }
}

/// Where [`kernel`] keeps our `vmlinux`, whether or not it is built yet.
pub fn kernel_path(cache_dir: &Path) -> PathBuf {
    Recipe::GUEST.path(cache_dir)
}

/// Returns the path of our `vmlinux` under `cache_dir`, and builds it first if it is not there.
///
/// A build runs other programs for some minutes, and tells `progress` how far it is. Finding a built
/// kernel runs none. Any number of processes may call this at once.
pub fn kernel(cache_dir: &Path, progress: &dyn Fn(&str)) -> Result<PathBuf, BuildError> {
    Recipe::GUEST.obtain(cache_dir, progress)
}

/// As [`kernel`], but with another `config`, and with nothing of ours added to the source.
pub fn plain_kernel(config: &str, cache_dir: &Path, progress: &dyn Fn(&str)) -> Result<PathBuf, BuildError> {
    Recipe { config, is_for_guest: false }.obtain(cache_dir, progress)
}

struct Recipe<'a> {
    config: &'a str,
    /// A guest's kernel gets our headers, and carries its modules.
    is_for_guest: bool,
}

impl Recipe<'_> {
    const GUEST: Self = Self { config: CONFIG, is_for_guest: true };

    fn settings(&self) -> impl Iterator<Item = &str> {
        self.config.lines().filter(|line| line.starts_with("CONFIG_"))
    }

    fn path(&self, cache_dir: &Path) -> PathBuf {
        let key = format!(
            "{:?}{TUNING:?}{MODULE_LOADER}{PACK_MODULES}{MODULE_LOADER_HOOKS:?}{FIXED_ENVIRONMENT:?}{:?}",
            self.settings().collect::<Vec<_>>(),
            source::pinned_checksum()
        );
        cache_dir.join("kernel").join(&blake3::hash(key.as_bytes()).to_hex()[..16]).join("vmlinux")
    }

    fn obtain(&self, cache_dir: &Path, progress: &dyn Fn(&str)) -> Result<PathBuf, BuildError> {
        let vmlinux = std::path::absolute(self.path(cache_dir)).map_err(file_error(cache_dir))?;
        let dir = vmlinux.with_file_name("");
        if vmlinux.exists() {
            return Ok(vmlinux);
        }
        let missing = missing_packages();
        if !missing.is_empty() {
            return Err(BuildError::MissingPackages(missing));
        }
        fs::create_dir_all(&dir).map_err(file_error(&dir))?;
        let lock = File::create(dir.join("lock")).map_err(file_error(&dir))?;
        if lock.try_lock().is_err() {
            progress("waiting for another process that builds it");
            lock.lock().map_err(file_error(&dir))?;
        }
        if !vmlinux.exists() {
            self.build(&dir, &vmlinux, progress)?;
        }
        Ok(vmlinux)
    }

    fn build(&self, dir: &Path, vmlinux: &Path, progress: &dyn Fn(&str)) -> Result<(), BuildError> {
        let log = Log::create(dir.join("build.log"))?;
        // Kbuild refuses a path with a space or a colon. Under `dir`, an interrupted build's files get cleared.
        let parent =
            if dir.to_string_lossy().contains([' ', ':']) { std::env::temp_dir() } else { dir.join("work") };
        let _ = fs::remove_dir_all(dir.join("work"));
        fs::create_dir_all(&parent).map_err(file_error(&parent))?;
        let work = tempfile::tempdir_in(&parent).map_err(file_error(&parent))?;
        let tree = work.path();
        let Source { tarball, sha256 } = source::obtain(tree, &log, progress)?;
        progress("unpacking the source");
        let mut tar = packages::command("tar");
        log.run(
            tar.args(["--strip-components=1", "--no-same-owner", "-xf"]).arg(tarball).arg("-C").arg(tree),
        )?;

        progress("configuring");
        fs::write(tree.join("wanted.config"), self.config).map_err(file_error(tree))?;
        log.run(in_tree("make", tree).args(["KCONFIG_ALLCONFIG=wanted.config", "allnoconfig"]))?;
        let full_config = fs::read_to_string(tree.join(".config")).map_err(file_error(tree))?;
        if let Some(refused) =
            self.settings().find(|&setting| !full_config.lines().any(|line| line == setting))
        {
            return Err(BuildError::Config(refused.to_owned()));
        }

        self.compile(tree, &log, progress)?;

        let partial = dir.join("vmlinux.partial");
        let publish = || {
            fs::write(dir.join("source.sha256"), sha256 + "\n")?;
            fs::write(dir.join("config"), full_config)?;
            fs::copy(tree.join("vmlinux"), &partial)?;
            File::open(&partial)?.sync_all()?;
            fs::rename(&partial, vmlinux)
        };
        publish().map_err(file_error(dir))?;
        remove_subdirectories(tree);
        Ok(())
    }

    fn compile(&self, tree: &Path, log: &Log, progress: &dyn Fn(&str)) -> Result<(), BuildError> {
        let mut compiled = 0;
        let mut count = |line: &str| {
            if line.starts_with("  CC ") {
                compiled += 1;
                let twentieths = (compiled * 20 / OBJECTS).min(19);
                progress(&format!("compiling, {}%", twentieths * 5));
            }
        };
        let jobs = thread::available_parallelism().map_or(1, usize::from);
        let mut make = in_tree("make", tree);
        make.arg(format!("-j{jobs}")).arg("vmlinux");
        if !self.is_for_guest {
            return log.run_watching(&mut make, &mut count);
        }

        add_our_files(tree).map_err(file_error(tree))?;
        make.arg("modules");
        for (file, _) in TUNING {
            // This replaces the kernel's own flags for the file. Only irq.o has any: this include path.
            make.arg(format!("CFLAGS_{file}.o=-include tuning-{file}.h -Iarch/x86/include/asm/trace"));
        }
        // The modules are linked against a vmlinux that carries none. The second pass links them into it.
        for _pass in 0..2 {
            log.run(in_tree("sh", tree).args(["-c", PACK_MODULES]))?;
            log.run_watching(&mut make, &mut count)?;
        }
        Ok(())
    }
}

fn in_tree(program: &str, tree: &Path) -> Command {
    let mut command = Command::new(program);
    command.current_dir(tree).env_clear().env("PATH", packages::search_path()).envs(FIXED_ENVIRONMENT);
    command
}

fn add_our_files(tree: &Path) -> io::Result<()> {
    for (file, header) in TUNING {
        fs::write(tree.join(format!("tuning-{file}.h")), header)?;
    }
    fs::write(tree.join("module-loader.h"), MODULE_LOADER)?;
    for (file, line) in MODULE_LOADER_HOOKS {
        writeln!(File::options().append(true).open(tree.join(file))?, "{line}")?;
    }
    Ok(())
}

/// Removes most of the source tree, on several threads. Where each removed file waits for the disk to discard its
/// blocks, one thread takes minutes. Dropping the temporary directory removes whatever is left.
fn remove_subdirectories(tree: &Path) {
    let entries = |dir: &Path| fs::read_dir(dir).into_iter().flatten().flatten();
    let is_directory = |entry: &DirEntry| entry.file_type().is_ok_and(|kind| kind.is_dir());
    let mut directories = Vec::new();
    for top in entries(tree).filter(is_directory) {
        directories.extend(entries(&top.path()).filter(is_directory).map(|entry| entry.path()));
    }
    let next = AtomicUsize::new(0);
    thread::scope(|scope| {
        for _ in 0..REMOVAL_THREADS {
            scope.spawn(|| {
                while let Some(directory) = directories.get(next.fetch_add(1, Ordering::Relaxed)) {
                    let _ = fs::remove_dir_all(directory);
                }
            });
        }
    });
}

/// Where the build's programs write.
pub(crate) struct Log {
    path: PathBuf,
    file: File,
}

impl Log {
    fn create(path: PathBuf) -> Result<Self, BuildError> {
        let file = File::create(&path).map_err(file_error(&path))?;
        Ok(Self { path, file })
    }

    pub(crate) fn run(&self, command: &mut Command) -> Result<(), BuildError> {
        self.run_watching(command, &mut |_| ())
    }

    /// `on_line` gets each line of the program's stdout.
    fn run_watching(&self, command: &mut Command, on_line: &mut dyn FnMut(&str)) -> Result<(), BuildError> {
        let program = command.get_program().to_string_lossy().into_owned();
        let status = self.record(command, on_line).map_err(file_error(program.as_ref()))?;
        if status.success() {
            return Ok(());
        }
        let output = fs::read_to_string(&self.path).unwrap_or_default();
        let last_line = output.lines().last().unwrap_or_default().to_owned();
        Err(BuildError::Step { program, last_line, log: self.path.clone() })
    }

    fn record(&self, command: &mut Command, on_line: &mut dyn FnMut(&str)) -> io::Result<ExitStatus> {
        let mut child =
            command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(self.file.try_clone()?).spawn()?;
        if let Some(stdout) = child.stdout.take() {
            for line in BufReader::new(stdout).lines() {
                let line = line?;
                writeln!(&self.file, "{line}")?;
                on_line(&line);
            }
        }
        child.wait()
    }
}
