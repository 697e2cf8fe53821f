//! What the tests share: the template, a guest on the bare `vmm` API, and ways to run programs.

use std::ffi::CString;
use std::fs::File;
use std::io::{BufRead, Write};
use std::path::{Path, PathBuf};
use std::process::{self, Stdio};
use std::sync::LazyLock;
use std::time::Duration;

use guest_kernel::{AGENT_PORT, Command, Output, READY_PORT};
use sandboxd::{Cache, Isolation, Options, Sandbox, Template};
use vmm::{Config, Disk, Vm};

/// Only ever reached by a test that fails.
pub const PATIENCE: Duration = Duration::from_secs(600);

pub static BASE: LazyLock<Template> = LazyLock::new(|| {
    assert_eq!(emulator::probe_kvm(), emulator::Kvm::Usable, "run these tests with ./dev test");
    Cache::default().template("base").unwrap()
});

pub static PROCESSES: LazyLock<Isolation> =
    LazyLock::new(|| Isolation::process(program("sandboxd").get_program()).unwrap());

/// One small size for most tests, so that they share the template's snapshot.
pub fn small() -> Options {
    Options::new().memory_mib(128)
}

pub fn sandbox(options: &Options) -> Sandbox {
    Sandbox::create(&BASE, options).unwrap()
}

#[track_caller]
pub fn sh(sandbox: &Sandbox, script: &str) -> String {
    said(sandbox.output(shell(script)).unwrap())
}

/// Waits for what has no event of its own.
#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let start = std::time::Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE / 4, "it never came true");
        std::thread::sleep(Duration::from_millis(50));
    }
}

/// `long` under `./dev test --full`, and `short` otherwise.
pub fn scaled<T>(short: T, long: T) -> T {
    if std::env::var_os("SANDBOXD_TEST_FULL").is_some() { long } else { short }
}

pub fn diskless() -> Config {
    Config::new(BASE.kernel()).initrd(guest_kernel::INITRD).cmdline(guest_kernel::CMDLINE).listen(READY_PORT)
}

pub fn config() -> Config {
    diskless().disk(Disk::copy_on_write(BASE.disk().unwrap(), std::env::temp_dir()))
}

pub fn boot(config: Config) -> Vm {
    let vm = Vm::boot(config).unwrap();
    vm.accept(READY_PORT, PATIENCE).unwrap_or_else(|error| panic!("{error}\n{}", vm.console_tail()));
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
pub fn said(output: Output) -> String {
    assert!(output.status.success(), "{:?}: {}", output.status, text(&output.stderr));
    text(&output.stdout).trim().to_owned()
}

#[track_caller]
pub fn run(vm: &Vm, command: Command) -> String {
    said(command.output(vm.connect(AGENT_PORT).unwrap()).unwrap())
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// Bytes that no buffer's size can hide a mistake in.
pub fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    blake3::Hasher::new().finalize_xof().fill(&mut bytes);
    bytes
}

/// Seeded choices.
pub struct Dice(blake3::OutputReader);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof())
    }

    pub fn any(&mut self) -> u32 {
        let mut bytes = [0; 4];
        self.0.fill(&mut bytes);
        u32::from_le_bytes(bytes)
    }

    pub fn pick<T: Clone>(&mut self, among: &[T]) -> T {
        among[self.any() as usize % among.len()].clone()
    }
}

/// What `cksum` prints for these bytes, in any guest.
pub fn cksum(bytes: &[u8]) -> String {
    text(&feed(&mut process::Command::new("cksum"), bytes).stdout).trim().to_owned()
}

/// A program that `./dev test` has built.
pub fn program(name: &str) -> process::Command {
    let tests: PathBuf = std::env::current_exe().unwrap();
    let mut command = process::Command::new(tests.ancestors().nth(2).unwrap().join(name));
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub fn feed(command: &mut process::Command, input: &[u8]) -> process::Output {
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(input));
        child.wait_with_output().unwrap()
    })
}

pub fn next_line(reader: &mut impl BufRead) -> String {
    let mut line = String::new();
    reader.read_line(&mut line).unwrap();
    line.trim_end().to_owned()
}

/// The calling test, to be run again in a process that `wrapper` starts. There, `handed_over` gives `value`.
pub fn again(wrapper: &[&str], value: &str) -> process::Command {
    let mut command = process::Command::new("env");
    command.env("SANDBOXD_TEST_AGAIN", value).args(wrapper).arg(std::env::current_exe().unwrap());
    command.args(["--nocapture", "--exact", std::thread::current().name().unwrap()]);
    command
}

pub fn handed_over() -> Option<String> {
    std::env::var("SANDBOXD_TEST_AGAIN").ok()
}

#[track_caller]
pub fn passes(mut test: process::Command) {
    let output = test.output().unwrap();
    assert!(text(&output.stdout).contains("1 passed"), "{}{}", text(&output.stdout), text(&output.stderr));
}

/// Runs `body` in a process of its own, which `wrapper` starts.
pub fn alone(wrapper: &[&str], body: impl FnOnce()) {
    if handed_over().is_some() { body() } else { passes(again(wrapper, "")) }
}

/// Runs `body` alone, with a folder that is a file system of this size.
pub fn on_small_disk(mib: u32, body: impl FnOnce(&Path)) {
    alone(&["unshare", "--map-root-user", "--mount"], || {
        let (dir, size) = (tempfile::tempdir().unwrap(), CString::new(format!("size={mib}m")).unwrap());
        rustix::mount::mount("small", dir.path(), "tmpfs", rustix::mount::MountFlags::empty(), &*size)
            .unwrap();
        body(dir.path());
    });
}

/// Makes `path` a file that leaves this many bytes of its file system free.
pub fn fill_disk(path: &Path, spare: u64) {
    let file = File::create(path).unwrap();
    let disk = rustix::fs::fstatvfs(&file).unwrap();
    let size = disk.f_bavail * disk.f_frsize - spare;
    rustix::fs::fallocate(&file, rustix::fs::FallocateFlags::empty(), 0, size).unwrap();
}
