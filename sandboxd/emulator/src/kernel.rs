//! The emulated host's kernel, cached: the distribution's with the few modules that we load, or else one that we build.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File, TryLockError};
use std::io::{self, Seek, Write};
use std::iter;
use std::path::{Path, PathBuf};

use crate::error::{During, Error, Result};
use crate::tools::{command, has_apt, output};

/// Changes whenever the cached files do, so that different versions can share a cache.
const CACHE_NAME: &str = "kernel-2";
const META_PACKAGES: [&str; 3] = ["linux-image-6.12-amd64", "linux-image-amd64", "linux-image-generic"];
/// For a system whose package sources have none of those.
const CONFIG: &str = include_str!("../linux.config");
/// ext4 asks for its checksum at run time, so `depends=` does not name it.
const MODULES: [&str; 10] = [
    "virtio_pci",
    "virtio_console",
    "virtio_blk",
    "9pnet_virtio",
    "9p",
    "crc32c_generic",
    "ext4",
    "kvm_amd",
    "tun",
    "loop",
];

/// Offsets in a bzImage, named as in the x86 boot protocol.
const SETUP_SECTS: usize = 0x1f1;
const PAYLOAD_OFFSET: usize = 0x248;
const PAYLOAD_LENGTH: usize = 0x24c;

/// A complete cache entry.
pub(crate) struct Kernel {
    dir: PathBuf,
}

impl Kernel {
    /// Returns the kernel cached in `cache`, fetching it first if need be. Without a `meta_package`, it is that of
    /// the first of [`META_PACKAGES`] that apt knows, or else one built from source.
    pub(crate) fn obtain(cache: &Path, meta_package: Option<&str>, progress: &dyn Fn(&str)) -> Result<Self> {
        let name = match meta_package {
            None => CACHE_NAME.to_owned(),
            Some(package) if is_kernel_package(package) => format!("{CACHE_NAME}-{package}"),
            Some(other) => {
                return Err(Error::Kernel(format!("{other:?} is not the name of a kernel's package")));
            }
        };
        let kernel = Self { dir: cache.join(name) };
        if kernel.image().exists() {
            return Ok(kernel);
        }
        let writing = format!("write to the cache in {}", cache.display());
        fs::create_dir_all(cache).during(&writing)?;
        let lock = File::create(cache.join("lock")).during(&writing)?;
        if let Err(error) = lock.try_lock() {
            if matches!(error, TryLockError::WouldBlock) {
                progress("waiting for another process to fetch the emulated host's kernel");
            }
            lock.lock().during(&writing)?;
        }
        if kernel.image().exists() {
            return Ok(kernel);
        }

        // One fixed name, so that whatever an interrupted run left is cleared by the next.
        let staging = cache.join("staging");
        remove_tree(&staging).during(&writing)?;
        let entry = staging.join("entry");
        fs::create_dir_all(entry.join("modules")).during(&writing)?;
        let install = || {
            fill(meta_package, &staging, &entry, progress)
                .map_err(|error| Error::Kernel(error.to_string()))?;
            remove_tree(&kernel.dir).during(&writing)?;
            fs::rename(&entry, &kernel.dir).during(&writing)
        };
        // A failure leaves `staging`, as its message may name a log in there.
        install()?;
        remove_tree(&staging).during(&writing)?;
        Ok(kernel)
    }

    /// Whether [`obtain`](Self::obtain), with no meta package, would compile a kernel.
    pub(crate) fn must_be_built(cache: &Path) -> bool {
        let is_cached = Self { dir: cache.join(CACHE_NAME) }.image().exists();
        !is_cached && matches!(resolve_packages(&META_PACKAGES), Ok(None))
    }

    pub(crate) fn image(&self) -> PathBuf {
        self.dir.join("image")
    }

    /// Holds the modules, named so that they sort in loading order.
    pub(crate) fn modules(&self) -> PathBuf {
        self.dir.join("modules")
    }
}

/// The name goes into a path and into apt's command line.
fn is_kernel_package(name: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "+-.".contains(c);
    name.starts_with("linux-") && name.chars().all(is_allowed)
}

fn remove_tree(dir: &Path) -> io::Result<()> {
    match fs::remove_dir_all(dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}

/// Fills the cache's `entry`.
fn fill(meta_package: Option<&str>, staging: &Path, entry: &Path, progress: &dyn Fn(&str)) -> io::Result<()> {
    let candidates = meta_package.map_or(META_PACKAGES.to_vec(), |name| vec![name]);
    match (resolve_packages(&candidates)?, meta_package) {
        (Some(packages), _) => fetch(&packages, staging, entry, progress),
        (None, None) => build(staging, entry, progress),
        (None, Some(name)) => {
            Err(io::Error::other(format!("this system has no apt, or its apt does not know {name}")))
        }
    }
}

fn build(staging: &Path, entry: &Path, progress: &dyn Fn(&str)) -> io::Result<()> {
    let report =
        |step: &str| progress(&format!("building the emulated host's kernel (first use only): {step}"));
    let vmlinux = guest_kernel::plain_kernel(CONFIG, staging, &report).map_err(|error| {
        let causes = iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
        io::Error::other(causes.map(ToString::to_string).collect::<Vec<_>>().join(": "))
    })?;
    fs::rename(vmlinux, entry.join("image"))
}

fn fetch(packages: &[String], staging: &Path, entry: &Path, progress: &dyn Fn(&str)) -> io::Result<()> {
    progress(&format!("fetching {} for the emulated host (first use only)", packages.join(", ")));
    output(command("apt-get").arg("download").args(packages).current_dir(staging))
        .map_err(|error| io::Error::other(format!("{error}\nRun `sudo apt-get update` and try again")))?;
    let tree = staging.join("tree");
    for file in files_under(staging)? {
        if file.extension().is_some_and(|extension| extension == "deb") {
            output(command("dpkg-deb").arg("-x").arg(file).arg(&tree))?;
        }
    }

    progress("unpacking the emulated host's kernel");
    let mut image = None;
    let mut modules = HashMap::new();
    let mut built_in = HashSet::new();
    for file in files_under(&tree)? {
        let name = file.file_name().unwrap_or_default().to_string_lossy().into_owned();
        if name.starts_with("vmlinuz") {
            image = Some(file);
        } else if name == "modules.builtin" {
            built_in.extend(fs::read_to_string(file)?.lines().filter_map(module_name));
        } else if let Some(module) = module_name(&name) {
            modules.insert(module, file);
        }
    }
    let lacks = |what: &str| io::Error::other(format!("{} has no {what}", packages[0]));
    let read = |name: &str| read_module(modules.get(name).ok_or_else(|| lacks(&format!("module {name}")))?);
    for (index, Module { name, bytes }) in loading_order(&MODULES, built_in, &read)?.into_iter().enumerate() {
        write_durably(&entry.join(format!("modules/{index:02}-{name}.ko")), &strip_slow_checks(bytes))?;
    }
    let image = fs::read(image.ok_or_else(|| lacks("kernel image"))?)?;
    write_durably(&entry.join("image"), &decompress_image(&image, staging).unwrap_or(image))
}

fn write_durably(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = File::create(path)?;
    file.write_all(bytes)?;
    file.sync_all()
}

/// The image package behind the first known meta package, then any that hold its other parts.
/// `None` if there is no apt on the `PATH`, or if it knows none of them.
fn resolve_packages(meta_packages: &[&str]) -> io::Result<Option<Vec<String>>> {
    let depends = |package: &str| {
        output(command("apt-cache").args(["depends", package]))
            .map(|listing| kernel_dependencies(&String::from_utf8_lossy(&listing)))
    };
    if !has_apt() {
        return Ok(None);
    }
    for meta in meta_packages {
        // apt-cache fails on a name that it does not know.
        let mut packages = depends(meta).unwrap_or_default();
        if let Some(image) = packages.iter().find(|name| name.starts_with("linux-image-")) {
            packages.extend(depends(image)?);
            packages.sort();
            packages.dedup();
            return Ok(Some(packages));
        }
    }
    Ok(None)
}

fn kernel_dependencies(listing: &str) -> Vec<String> {
    let parts = ["linux-image-", "linux-binary-", "linux-modules-"];
    listing
        .lines()
        .filter_map(|line| line.trim().strip_prefix("Depends: "))
        .filter(|name| parts.iter().any(|part| name.starts_with(part)))
        .map(String::from)
        .collect()
}

fn files_under(dir: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        let kind = entry.file_type()?;
        if kind.is_dir() {
            files.extend(files_under(&entry.path())?);
        } else if kind.is_file() {
            files.push(entry.path());
        }
    }
    Ok(files)
}

fn module_name(path: &str) -> Option<String> {
    let (name, _compression) = path.rsplit('/').next()?.split_once(".ko")?;
    Some(name.replace('-', "_"))
}

fn read_module(path: &PathBuf) -> io::Result<Vec<u8>> {
    match path.extension().and_then(|extension| extension.to_str()) {
        Some("xz") => output(command("xz").arg("-dc").arg(path)),
        Some("zst") => output(command("zstd").arg("-dc").arg(path)),
        _ => fs::read(path),
    }
}

/// Drops the signature and hides the BPF type information, which are slow to check on an emulated
/// CPU. apt has verified the package, and the kernel asks for neither.
fn strip_slow_checks(mut module: Vec<u8>) -> Vec<u8> {
    if let Some(unsigned) = module.strip_suffix(b"~Module signature appended~\n") {
        module.truncate(unsigned.len());
    }
    // The names of the sections come last.
    if let Some(at) = module.windows(6).rposition(|name| name == b"\0.BTF\0") {
        module[at + 1] = b'_';
    }
    module
}

struct Module {
    name: String,
    bytes: Vec<u8>,
}

/// The modules `wanted` and all that they depend on, except those `present`, each after its dependencies.
fn loading_order(
    wanted: &[&str],
    mut present: HashSet<String>,
    read: &dyn Fn(&str) -> io::Result<Vec<u8>>,
) -> io::Result<Vec<Module>> {
    enum Step {
        Read(String),
        /// This comes off the stack once the module's dependencies are placed.
        Place(Module),
    }
    let mut order = Vec::new();
    let mut stack: Vec<_> = wanted.iter().rev().map(|name| Step::Read(name.to_string())).collect();
    while let Some(step) = stack.pop() {
        match step {
            Step::Place(module) => order.push(module),
            Step::Read(name) if present.contains(&name) => {}
            Step::Read(name) => {
                present.insert(name.clone());
                let bytes = read(&name)?;
                let depends =
                    bytes.split(|&byte| byte == 0).find_map(|field| field.strip_prefix(b"depends="));
                let depends = String::from_utf8_lossy(depends.unwrap_or_default()).replace('-', "_");
                stack.push(Step::Place(Module { name, bytes }));
                stack.extend(depends.split_terminator(',').map(|name| Step::Read(name.to_string())));
            }
        }
    }
    Ok(order)
}

/// The ELF kernel inside a bzImage, which QEMU enters by PVH and so spares the emulated CPU the
/// decompression. Without the right tool or a PVH entry this is `None`, and the bzImage is booted.
fn decompress_image(image: &[u8], staging: &Path) -> Option<Vec<u8>> {
    let word = |at: usize| Some(u32::from_le_bytes(*image.get(at..)?.first_chunk()?) as usize);
    let start = (usize::from(*image.get(SETUP_SECTS)?) + 1) * 512 + word(PAYLOAD_OFFSET)?;
    // The payload's last four bytes are its size when decompressed.
    let length = word(PAYLOAD_LENGTH)?.checked_sub(4)?;
    let payload = image.get(start..start + length)?;
    let tool = match payload {
        [0x28, 0xb5, 0x2f, 0xfd, ..] => "zstd",
        [0xfd, b'7', b'z', b'X', ..] => "xz",
        _ => return None,
    };
    let mut file = tempfile::tempfile_in(staging).ok()?;
    file.write_all(payload).ok()?;
    file.rewind().ok()?;
    let elf = output(command(tool).arg("-dc").stdin(file)).ok()?;
    let pvh_note = b"\x12\0\0\0Xen\0";
    elf.windows(pvh_note.len()).any(|bytes| bytes == pvh_note).then_some(elf)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn modules_load_once_and_after_their_dependencies() {
        let read = |name: &str| {
            Ok(match name {
                "kvm_amd" => b"x\0depends=kvm,irq-bypass,ccp\0".to_vec(),
                "kvm" => b"x\0depends=irq-bypass\0".to_vec(),
                _ => b"x\0depends=\0".to_vec(),
            })
        };
        let order = loading_order(&["kvm_amd", "kvm", "tun"], HashSet::from(["ccp".into()]), &read).unwrap();
        let names: Vec<_> = order.iter().map(|module| &module.name).collect();
        assert_eq!(names, ["irq_bypass", "kvm", "kvm_amd", "tun"]);
    }

    #[test]
    fn only_the_kernels_own_parts_are_fetched() {
        let listing = "linux-image-generic\n  Depends: linux-image-6.8.0-1-generic\n  \
                       Depends: linux-modules-extra-6.8.0-1-generic\n  Depends: linux-firmware\n  \
                       Conflicts: linux-image-unsigned-6.8.0-1-generic\n";
        let expected = ["linux-image-6.8.0-1-generic", "linux-modules-extra-6.8.0-1-generic"];
        assert_eq!(kernel_dependencies(listing), expected);
    }

    #[test]
    fn module_names_ignore_directory_dashes_and_compression() {
        assert_eq!(module_name("kernel/arch/x86/kvm/kvm-amd.ko.xz").unwrap(), "kvm_amd");
        assert_eq!(module_name("modules.order"), None);
    }
}
