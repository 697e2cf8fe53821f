//! The kernel, disk and agent that every contender gets.

use std::os::unix::net::{UnixDatagram, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;
use std::{env, fs};

use guest_kernel::{CMDLINE, Command, INITRD, READY_PORT};
use sandboxd::{Cache, Options, Sandbox, Template};
use tempfile::TempDir;
use vmm::{Config, Disk, Net};

/// The counted clock leaps ahead while the host waits for a file, so any real limit could be hit.
pub const FOREVER: Duration = Duration::MAX;

pub struct Inputs {
    pub dir: TempDir,
    pub template: Template,
    /// The words that start it.
    pub firecracker: Option<Vec<PathBuf>>,
}

impl Inputs {
    /// Copies programs and the kernel to local storage. Each warm-up run brings what it needs of the disk
    /// into the page cache.
    pub fn load() -> Self {
        let (dir, built) = (tempfile::tempdir().unwrap(), Cache::default().template("base").unwrap());
        // A cache of its own keeps the template's snapshots local too.
        std::os::unix::fs::symlink(built.kernel().ancestors().nth(2).unwrap(), dir.path().join("kernel"))
            .unwrap();
        let template = Cache::new(dir.path()).template(built.disk().unwrap().to_str().unwrap()).unwrap();
        let copy = |from: &Path, name: &str| {
            fs::copy(from, dir.path().join(name)).map(|_| dir.path().join(name)).unwrap()
        };
        copy(template.kernel(), "vmlinux");
        fs::write(dir.path().join("initrd"), INITRD).unwrap();
        let firecracker = env::var_os("FIRECRACKER").filter(|path| !path.is_empty()).map(|path| {
            // Its libraries too: each shared file that it opened would make the counted clock leap.
            let listed = std::process::Command::new("ldd").arg(&path).output().unwrap().stdout;
            let listed = String::from_utf8_lossy(&listed);
            let libraries = listed.split_whitespace().filter(|word| word.starts_with('/')).map(Path::new);
            let copies =
                libraries.map(|library| copy(library, library.file_name().unwrap().to_str().unwrap()));
            let loader =
                Vec::from_iter(copies).into_iter().find(|copy| copy.to_string_lossy().contains("/ld-"));
            let options = ["--inhibit-cache".into(), "--library-path".into(), dir.path().to_owned()];
            let start = loader.into_iter().flat_map(|loader| [loader].into_iter().chain(options.clone()));
            start.chain([copy(path.as_ref(), "firecracker")]).collect()
        });
        Self { dir, template, firecracker }
    }

    /// Opening a shared file can make the counted clock leap, so there root boots from a loop device on it.
    pub fn disk(&self) -> &Path {
        static LOOP: OnceLock<(String, fs::File)> = OnceLock::new();
        if std::env::var_os("SANDBOXD_CLOCK").is_none() || !rustix::process::geteuid().is_root() {
            return self.template.disk().unwrap();
        }
        let (device, _keeps_the_page_cache) = LOOP.get_or_init(|| {
            let made = std::process::Command::new("/sbin/losetup")
                .args(["-rf", "--show"])
                .arg(self.template.disk().unwrap())
                .output()
                .unwrap();
            let device = String::from_utf8_lossy(&made.stdout).trim().to_owned();
            (device.clone(), fs::File::open(device).unwrap())
        });
        device.as_ref()
    }

    pub fn sandbox(&self, memory_mib: u32) -> Sandbox {
        Sandbox::create(&self.template, &Options::new().memory_mib(memory_mib).scratch_dir(self.dir.path()))
            .unwrap()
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

pub fn run_true(agent: UnixStream) {
    assert!(Command::new("/bin/true").output(agent).unwrap().status.success());
}
