//! The kernel, disk and agent that both VMMs get.

use std::os::unix::net::{UnixDatagram, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;
use std::{env, fs, process};

use guest_kernel::{CMDLINE, Command, INITRD, READY_PORT};
use sandboxd::{Cache, Options, Sandbox, Template};
use tempfile::TempDir;
use vmm::{Config, Disk, Net};

/// The counted clock leaps ahead while the host waits for a file, so any real limit could be hit.
pub const FOREVER: Duration = Duration::MAX;

pub struct Inputs {
    pub dir: TempDir,
    pub template: Template,
    /// The command line that starts Firecracker, if it is to be measured.
    pub firecracker: Option<Vec<PathBuf>>,
}

impl Inputs {
    /// Copies programs and the kernel to local storage. Each warm-up run brings what it needs of the disk
    /// into the page cache.
    pub fn load() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let built = Cache::default().template("base").unwrap();
        // A cache of its own keeps the template's snapshots local too. It borrows the real cache's kernels.
        let kernels = built.kernel().ancestors().nth(2).unwrap();
        std::os::unix::fs::symlink(kernels, dir.path().join("kernel")).unwrap();
        let template = Cache::new(dir.path()).template(built.disk().unwrap().to_str().unwrap()).unwrap();
        fs::copy(template.kernel(), dir.path().join("vmlinux")).unwrap();
        fs::write(dir.path().join("initrd"), INITRD).unwrap();
        let program = env::var_os("FIRECRACKER").filter(|path| !path.is_empty());
        let firecracker = program.map(|program| copy_firecracker(program.as_ref(), dir.path()));
        Self { dir, template, firecracker }
    }

    /// The disk to boot from. Opening a shared file can make the counted clock leap, so on that clock root gets
    /// a loop device on the file.
    pub fn disk(&self) -> &Path {
        static LOOP_DEVICE: OnceLock<LoopDevice> = OnceLock::new();
        let image = self.template.disk().unwrap();
        if env::var_os("SANDBOXD_CLOCK").is_none() || !rustix::process::geteuid().is_root() {
            return image;
        }
        &LOOP_DEVICE.get_or_init(|| LoopDevice::attach(image)).path
    }

    pub fn sandbox(&self, memory_mib: u32) -> Sandbox {
        let options = Options::new().memory_mib(memory_mib).scratch_dir(self.dir.path());
        Sandbox::create(&self.template, &options).unwrap()
    }

    /// A jailed VM with 1 vCPU, block, net and vsock, and the other end of its network.
    pub fn config(&self, memory_mib: u32) -> (Config, UnixDatagram) {
        let (ours, theirs) = UnixDatagram::pair().unwrap();
        let config = Config::new(self.dir.path().join("vmlinux"))
            .initrd(INITRD)
            .cmdline(CMDLINE)
            .memory_mib(memory_mib)
            .disk(Disk::copy_on_write(self.disk(), self.dir.path()))
            .net(Net::frames(theirs))
            .listen(READY_PORT);
        (config, ours)
    }
}

struct LoopDevice {
    path: PathBuf,
    /// A block device keeps its page cache only while it is open.
    _open: fs::File,
}

impl LoopDevice {
    fn attach(image: &Path) -> Self {
        let losetup =
            process::Command::new("/sbin/losetup").args(["-rf", "--show"]).arg(image).output().unwrap();
        let path = PathBuf::from(String::from_utf8_lossy(&losetup.stdout).trim());
        Self { _open: fs::File::open(&path).unwrap(), path }
    }
}

/// Copies the program and its libraries into `dir`, as each shared file that it opened would make the counted
/// clock leap. Returns the command line that starts the copy.
fn copy_firecracker(program: &Path, dir: &Path) -> Vec<PathBuf> {
    let ldd = process::Command::new("ldd").arg(program).output().unwrap();
    let listing = String::from_utf8_lossy(&ldd.stdout);
    let mut words = Vec::new();
    for library in listing.split_whitespace().filter(|word| word.starts_with('/')) {
        let copy = dir.join(Path::new(library).file_name().unwrap());
        fs::copy(library, &copy).unwrap();
        // The dynamic loader, which a static program lacks, starts the program with the copied libraries.
        if words.is_empty() && copy.to_string_lossy().contains("/ld-") {
            words = vec![copy, "--inhibit-cache".into(), "--library-path".into(), dir.to_owned()];
        }
    }
    let copy = dir.join("firecracker");
    fs::copy(program, &copy).unwrap();
    words.push(copy);
    words
}

pub fn run_true(agent: UnixStream) {
    assert!(Command::new("/bin/true").output(agent).unwrap().status.success());
}
