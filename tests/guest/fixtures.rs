//! What the tests share: the template, a guest on the bare `vmm` API, and ways to run programs.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{BufRead, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::{self, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use guest_kernel::{AGENT_PORT, Command, Output, READY_PORT};
use sandboxd::{Cache, Isolation, Options, Sandbox, Template};
use vmm::{Config, Disk, Vm};

/// Only a test that fails waits this long.
pub const TIMEOUT: Duration = Duration::from_secs(600);

pub static BASE: LazyLock<Template> = LazyLock::new(|| {
    assert_eq!(emulator::probe_kvm(), emulator::Kvm::Usable, "run these tests with ./dev test");
    Cache::default().template("base").unwrap()
});

pub static PROCESS_ISOLATION: LazyLock<Isolation> =
    LazyLock::new(|| Isolation::process(program("sandboxd").get_program()).unwrap());

/// One small size for most tests, so that they share the template's snapshot.
pub fn small() -> Options {
    Options::new().memory_mib(128)
}

pub fn sandbox(options: &Options) -> Sandbox {
    Sandbox::create(&BASE, options).unwrap()
}

/// The trimmed stdout of a script that must succeed.
#[track_caller]
pub fn sh(sandbox: &Sandbox, script: &str) -> String {
    stdout_of(sandbox.output(shell(script)).unwrap())
}

/// Polls for a condition that has no event to wait on.
#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < TIMEOUT / 4, "the condition never came true");
        std::thread::sleep(Duration::from_millis(50));
    }
}

/// Whether this is `./dev test --full`.
pub fn is_full_run() -> bool {
    std::env::var_os("SANDBOXD_TEST_FULL").is_some()
}

/// `long` in a full run, and `short` otherwise.
pub fn scaled<T>(short: T, long: T) -> T {
    if is_full_run() { long } else { short }
}

pub fn diskless() -> Config {
    Config::new(BASE.kernel()).initrd(guest_kernel::INITRD).cmdline(guest_kernel::CMDLINE).listen(READY_PORT)
}

pub fn config() -> Config {
    diskless().disk(Disk::copy_on_write(BASE.disk().unwrap(), std::env::temp_dir()))
}

/// Returns once the guest's agent is ready.
pub fn boot(config: Config) -> Vm {
    let vm = Vm::boot(config).unwrap();
    vm.accept(READY_PORT, TIMEOUT).unwrap_or_else(|error| panic!("{error}\n{}", vm.console_tail()));
    vm
}

pub fn shell(script: &str) -> Command {
    Command::new("sh").args(["-ec", script]).user("root")
}

pub fn python(program: &str) -> Command {
    Command::new("python3").args(["-IS", "-c", program]).user("root")
}

/// The trimmed stdout of a command that must have succeeded.
#[track_caller]
pub fn stdout_of(output: Output) -> String {
    assert!(output.status.success(), "{:?}: {}", output.status, text(&output.stderr));
    text(&output.stdout).trim().to_owned()
}

#[track_caller]
pub fn run(vm: &Vm, command: Command) -> String {
    stdout_of(command.output(vm.connect(AGENT_PORT).unwrap()).unwrap())
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// The same bytes on every call. They never repeat, so a buffer that is misplaced always shows.
pub fn random_bytes(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    blake3::Hasher::new().finalize_xof().fill(&mut bytes);
    bytes
}

/// Seeded random numbers.
pub struct Rng(blake3::OutputReader);

impl Rng {
    pub fn new(seed: u64) -> Self {
        Self(blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof())
    }

    pub fn any(&mut self) -> u32 {
        let mut bytes = [0; 4];
        self.0.fill(&mut bytes);
        u32::from_le_bytes(bytes)
    }

    /// An index into a list of this length, or `None` if the list is empty.
    pub fn index(&mut self, length: usize) -> Option<usize> {
        (self.any() as usize).checked_rem(length)
    }

    pub fn pick<T: Clone>(&mut self, among: &[T]) -> T {
        among[self.index(among.len()).unwrap()].clone()
    }
}

/// What `cksum` prints for these bytes, in any guest.
pub fn cksum(bytes: &[u8]) -> String {
    let output = run_with_input(&mut process::Command::new("cksum"), bytes);
    assert!(output.status.success(), "{output:?}");
    text(&output.stdout).trim().to_owned()
}

/// A program that `./dev test` has built.
pub fn program(name: &str) -> process::Command {
    let tests = std::env::current_exe().unwrap();
    let mut command = process::Command::new(tests.ancestors().nth(2).unwrap().join(name));
    // Cargo sets this, and the search through it slows every start on the emulated host's shared files.
    command.env_remove("LD_LIBRARY_PATH");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub fn run_with_input(command: &mut process::Command, input: &[u8]) -> process::Output {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(input));
        child.wait_with_output().unwrap()
    })
}

/// Runs a script that must succeed, outside any guest.
#[track_caller]
pub fn sh_on_host(script: &str) {
    let status = process::Command::new("sh").args(["-ec", script]).status().unwrap();
    assert!(status.success(), "{status}: {script}");
}

pub fn next_line(reader: &mut impl BufRead) -> String {
    let mut line = String::new();
    reader.read_line(&mut line).unwrap();
    line.trim_end().to_owned()
}

pub fn paths_in(dir: impl AsRef<Path>) -> Vec<PathBuf> {
    fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// A number from the `status` file of a process's directory in /proc. Sizes, such as `VmRSS`, are in KiB.
pub fn process_status(process: &Path, field: &str) -> u64 {
    let status = fs::read_to_string(process.join("status")).unwrap();
    let (_, rest) = status.split_once(&format!("\n{field}:")).unwrap();
    rest.split_whitespace().next().unwrap().parse().unwrap()
}

/// The addresses of a mapping, from its line in /proc/PID/maps or smaps; `None` for any other line.
pub fn mapped_range(line: &str) -> Option<Range<u64>> {
    let (addresses, _) = line.split_once(' ')?;
    let (start, end) = addresses.split_once('-')?;
    Some(u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?)
}

/// The calling test, to be run again in a process that `wrapper` starts. There, `rerun_argument` gives `argument`.
pub fn rerun(wrapper: &[&str], argument: &str) -> process::Command {
    let mut command = process::Command::new("env");
    command.env("SANDBOXD_TEST_RERUN", argument).args(wrapper).arg(std::env::current_exe().unwrap());
    command.args(["--nocapture", "--include-ignored", "--exact", std::thread::current().name().unwrap()]);
    command
}

/// `None` unless `rerun` started this process.
pub fn rerun_argument() -> Option<String> {
    std::env::var("SANDBOXD_TEST_RERUN").ok()
}

#[track_caller]
pub fn assert_passes(mut test: process::Command) {
    let output = test.output().unwrap();
    let stdout = text(&output.stdout);
    assert!(output.status.success() && stdout.contains(" 1 passed"), "{stdout}{}", text(&output.stderr));
}

/// Runs `body` in a process of its own, which `wrapper` starts.
pub fn in_own_process(wrapper: &[&str], body: impl FnOnce()) {
    if rerun_argument().is_some() { body() } else { assert_passes(rerun(wrapper, "")) }
}

/// Runs `body` in a process of its own, with a directory that is a file system of this size.
pub fn on_small_disk(mib: u32, body: impl FnOnce(&Path)) {
    in_own_process(&["unshare", "--map-root-user", "--mount"], || {
        let dir = tempfile::tempdir().unwrap();
        let size = CString::new(format!("size={mib}m")).unwrap();
        let flags = rustix::mount::MountFlags::empty();
        rustix::mount::mount("small", dir.path(), "tmpfs", flags, &*size).unwrap();
        body(dir.path());
    });
}

/// Makes `path` a file that leaves this many bytes of its file system free.
pub fn fill_disk(path: &Path, spare: u64) {
    let file = File::create(path).unwrap();
    // A guest may take some of the space meanwhile.
    eventually(|| {
        file.set_len(0).unwrap();
        let disk = rustix::fs::fstatvfs(&file).unwrap();
        let size = disk.f_bavail * disk.f_frsize - spare;
        rustix::fs::fallocate(&file, rustix::fs::FallocateFlags::empty(), 0, size).is_ok()
    });
}
