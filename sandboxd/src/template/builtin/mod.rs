//! The built-in templates, which are built on first use: `base`, a small Debian, and `code-interpreter-v1`.

mod debian;

use std::path::{Path, PathBuf};
use std::{panic, thread};

use egressd::{Access, Policy};

use super::build::{Origin, Recipe, Step};
use super::{Root, Spec, Template};
use crate::error::Doing;
use crate::{Cache, Error, Options, text};

const PACKAGES: &str = "bash ca-certificates curl git iproute2 less libnss-myhostname netbase procps sudo \
    python3 python3-pip python3-venv python-is-python3 nodejs";
const FINISH: &str = include_str!("finish.sh");
const PROVISION: &str = include_str!("provision.sh");
/// The file that a build leaves in its working directory.
const DISK: &str = "disk.ext4";
const DEFAULT_IMAGE: &str = "debian:stable-slim";

pub(crate) struct Builtin {
    pub name: &'static str,
    /// The Python packages to install with pip.
    wheels: &'static str,
    spec: fn() -> Spec,
}

pub(crate) const BASE: Builtin = Builtin { name: "base", wheels: "", spec: Spec::default };
pub(crate) const INTERPRETER: Builtin = Builtin {
    name: "code-interpreter-v1",
    wheels: "ipykernel==7.4.0 ipython==9.19.1 matplotlib==3.11.2 numpy==2.4.6 pandas==3.1.2",
    spec: interpreter_spec,
};
pub(crate) const ALL: [Builtin; 2] = [BASE, INTERPRETER];

fn interpreter_spec() -> Spec {
    let files = [
        ("server.py", include_str!("interpreter/server.py")),
        ("kernels.py", include_str!("interpreter/kernels.py")),
        ("extension.py", include_str!("interpreter/extension.py")),
        ("kernel.js", include_str!("interpreter/kernel.js")),
        ("kernel.sh", include_str!("interpreter/kernel.sh")),
    ];
    let words = |line: &str| line.split(' ').map(String::from).collect();
    Spec {
        files: files.map(|(name, text)| (format!("/opt/interpreter/{name}"), text.into())).into(),
        start: words("/usr/bin/python3 /opt/interpreter/server.py"),
        ready: words("/usr/bin/test -e /dev/shm/interpreter/ready"),
        memory_mib: Some(1024),
        ..Spec::default()
    }
}

/// The container image to build from; `None` to build from the host's own package sources.
fn base_image() -> Option<String> {
    if let Ok(image) = std::env::var("SANDBOXD_BASE_IMAGE")
        && !image.trim().is_empty()
    {
        return Some(image);
    }
    let release = std::fs::read_to_string("/etc/os-release").unwrap_or_default();
    let is_debian = release.lines().any(|line| line == "ID=debian");
    // Building from an image runs a sandbox, and templates are built before the emulated host starts.
    if is_debian || crate::is_emulated() || emulator::probe_kvm() != emulator::Kvm::Usable {
        return None;
    }
    Some(DEFAULT_IMAGE.into())
}

impl Builtin {
    pub(crate) fn called(name: &str) -> Option<Self> {
        let name = name.trim().to_ascii_lowercase();
        ALL.into_iter().find(|builtin| name.trim_end_matches(":default") == builtin.name)
    }

    /// The Debian packages that this host lacks to build the template.
    pub(crate) fn missing_packages(&self) -> Vec<&'static str> {
        match base_image() {
            Some(_) => Vec::new(),
            None => debian::missing_packages(self),
        }
    }

    /// Where an imported disk is. An imported disk is preferred to a built one, even after the recipe changes.
    pub(super) fn imported_path(&self, cache: &Cache) -> PathBuf {
        cache.dir().join("templates").join(format!("{}-imported.ext4", self.name))
    }

    /// Where the disk is, once built.
    pub(crate) fn path(&self, cache: &Cache) -> PathBuf {
        let imported = self.imported_path(cache);
        if imported.exists() {
            return imported;
        }
        let recipe = match base_image() {
            Some(image) => image + PROVISION,
            None => debian::SCRIPT.to_owned(),
        };
        let key = text::hash(format!("{recipe}{:?}", self.variables()));
        cache.dir().join("templates").join(format!("{}-{}.ext4", self.name, &key[..16]))
    }

    pub(super) fn template(&self, cache: &Cache) -> Result<Template, Error> {
        let path = self.path(cache);
        let disk = if path.exists() { path } else { self.build_disk_and_kernel(path, cache)? };
        Template::new(cache, self.name.into(), Root::Image(disk), (self.spec)())
    }

    /// mmdebstrap keeps only one core busy, so the kernel is built beside it.
    fn build_disk_and_kernel(&self, path: PathBuf, cache: &Cache) -> Result<PathBuf, Error> {
        let can_run_mmdebstrap = base_image().is_none() && debian::missing_packages(self).is_empty();
        if !can_run_mmdebstrap {
            return self.build_disk(path, cache);
        }
        thread::scope(|scope| {
            let kernel = scope.spawn(|| cache.kernel());
            let disk = self.build_disk(path, cache)?;
            kernel.join().unwrap_or_else(|payload| panic::resume_unwind(payload))?;
            Ok(disk)
        })
    }

    fn build_disk(&self, path: PathBuf, cache: &Cache) -> Result<PathBuf, Error> {
        cache.once(path, |work| {
            match base_image() {
                Some(image) => self.build_from_image(image, cache, work)?,
                None => debian::build(self, cache, work)?,
            }
            Ok(work.join(DISK))
        })
    }

    /// The build script's environment.
    fn variables(&self) -> [(&'static str, &'static str); 3] {
        [("PACKAGES", PACKAGES), ("WHEELS", self.wheels), ("FINISH", FINISH)]
    }

    /// Runs the provisioning script in a sandbox of `image`, and writes the resulting disk to `work`.
    fn build_from_image(&self, image: String, cache: &Cache, work: &Path) -> Result<(), Error> {
        if emulator::probe_kvm() != emulator::Kvm::Usable {
            return Err(Error::Build(format!("making {} from an image needs a working KVM", self.name)));
        }
        let mut argv = vec!["env".to_owned()];
        argv.extend(self.variables().map(|(name, value)| format!("{name}={value}")));
        argv.extend(["sh", "-c", PROVISION].map(String::from));
        let recipe = Recipe::new(Origin::Image(image), vec![Step::Run { argv, user: Some("0".into()) }]);

        let name = self.name;
        let outer_cache = cache.clone();
        let progress = move |line: &str| outer_cache.report(&format!("building the template {name}: {line}"));
        let mut build_cache = Cache::new(cache.dir()).on_progress(progress);
        // The pulled image and the step's layer are then removed with `work`.
        build_cache.catalog_dir = work.to_owned();

        let options = Options::new()
            .memory_mib(1024)
            .gateway(cache.gateway(egressd::Settings::new())?)
            .access(Access::new(Policy::default().allow("public".parse()?)));
        let built = build_cache.run_steps(&recipe, &options)?;
        let path = work.join(DISK);
        for disk in &built.contents()?.disks {
            disk.export(&path).on("write", &path)?;
        }
        Ok(())
    }
}
