//! Builds a built-in template's disk from a Debian image, in a sandbox. That needs none of Debian's tools on the host.

use std::path::Path;
use std::sync::OnceLock;

use egressd::{Access, Policy, Settings};
use emulator::Kvm;

use super::{Builtin, DISK, packages};
use crate::error::Doing;
use crate::template::build::{Origin, Recipe, Step};
use crate::template::names::names_in;
use crate::{Cache, Error, Options, Snapshot};

pub(super) const SCRIPT: &str = include_str!("provision.sh");
pub(super) const DEFAULT_IMAGE: &str = "debian:stable-slim";
const MEMORY_MIB: u32 = 1024;

pub(crate) struct Delegate {
    /// Fails if the other process could run no sandbox.
    pub check: fn() -> Result<(), Error>,
    pub run: fn(&Provision<'_>) -> Result<(), Error>,
}

/// Has another process call [`Provision::run`]. Only the `sandboxd` program sets this, as only it can start itself
/// again on the emulated host.
pub(crate) static DELEGATE: OnceLock<Delegate> = OnceLock::new();

/// The image that the user has named.
pub(super) fn named() -> Option<String> {
    std::env::var("SANDBOXD_BASE_IMAGE").ok().filter(|image| !image.trim().is_empty())
}

/// The image to build from; `None` to build from the host's own package sources.
pub(super) fn chosen() -> Option<String> {
    named().or_else(|| {
        let release = std::fs::read_to_string("/etc/os-release").unwrap_or_default();
        // What starts the emulated host has built its templates, without KVM.
        let has_kvm = || !crate::is_emulated() && emulator::probe_kvm() == Kvm::Usable;
        prefers_image(&release, emulator::has_apt(), has_kvm).then(|| DEFAULT_IMAGE.into())
    })
}

/// Without KVM, mmdebstrap is much quicker than a sandbox is.
fn prefers_image(os_release: &str, has_apt: bool, has_kvm: impl FnOnce() -> bool) -> bool {
    let is_debian = os_release.lines().any(|line| line == "ID=debian");
    !has_apt || (!is_debian && has_kvm())
}

pub(super) fn missing_packages() -> Vec<&'static str> {
    match emulator::probe_kvm() {
        Kvm::Usable | Kvm::NoPermission => Vec::new(),
        Kvm::Missing | Kvm::Unusable(_) => packages::for_emulated_host(),
    }
}

/// Writes the disk to `work`.
pub(super) fn build(builtin: &Builtin, image: &str, cache: &Cache, work: &Path) -> Result<(), Error> {
    let name = builtin.name;
    let delegate = DELEGATE.get();
    if let Some(delegate) = delegate {
        (delegate.check)()?;
    } else if emulator::probe_kvm() != Kvm::Usable {
        let advice = format!("`sandboxd prepare {name}` can do without");
        return Err(Error::Build(format!("making {name} from an image needs a working KVM; {advice}")));
    }
    let outer_cache = cache.clone();
    let progress = move |line: &str| outer_cache.report(&format!("building the template {name}: {line}"));
    let mut cache = Cache::new(cache.dir()).on_progress(progress);
    // The pulled image and the script's layer are then removed with `work`.
    cache.catalog_dir = work.to_owned();

    // The pull and the export stay in this process. The emulated host has no network of its own, and sees no holes in files.
    cache.image(image)?;
    let provision = Provision { builtin, image, cache: &cache };
    match delegate {
        Some(delegate) => (delegate.run)(&provision)?,
        None => provision.run(Settings::new())?,
    }
    let Some(step) = names_in(&cache.steps_dir()).pop() else {
        return Err(Error::Build(format!("{name}'s script has left no layer")));
    };
    let path = work.join(DISK);
    for disk in &Snapshot::open(cache.steps_dir().join(step))?.contents().disks {
        disk.export(&path).on("write", &path)?;
    }
    Ok(())
}

/// The part of a build that runs a sandbox.
pub(crate) struct Provision<'a> {
    pub builtin: &'a Builtin,
    pub image: &'a str,
    /// Its catalog has the image, and nothing else.
    pub cache: &'a Cache,
}

impl Provision<'_> {
    /// Runs the script in a sandbox of the image. That leaves one cached step in the catalog.
    pub(crate) fn run(&self, settings: Settings) -> Result<(), Error> {
        let mut argv = vec!["env".to_owned()];
        argv.extend(self.builtin.variables().map(|(name, value)| format!("{name}={value}")));
        argv.extend(["sh", "-c", SCRIPT].map(String::from));
        let recipe = Recipe::new(Origin::Image(self.image.into()), vec![Step::run(argv, Some("0".into()))]);
        let options = Options::new()
            .memory_mib(MEMORY_MIB)
            .gateway(self.cache.gateway(settings)?)
            .access(Access::new(Policy::default().allow("public".parse()?)));
        self.cache.run_steps(&recipe, &options)?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::prefers_image;

    #[test]
    fn an_image_is_used_without_apt_and_with_kvm_on_any_host_but_debian() {
        for has_kvm in [false, true] {
            assert!(!prefers_image("ID=debian\n", true, || has_kvm));
            assert!(prefers_image("ID=debian\n", false, || has_kvm));
            assert!(prefers_image("ID=fedora\n", false, || has_kvm));
            assert_eq!(prefers_image("ID=ubuntu\nID_LIKE=debian\n", true, || has_kvm), has_kvm);
        }
    }
}
