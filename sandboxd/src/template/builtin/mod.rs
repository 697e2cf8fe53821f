//! The templates that need no building by hand: `base`, a small Debian, and `code-interpreter-v1`.

mod debian;

use std::path::{Path, PathBuf};

use egressd::{Access, Policy};

use super::build::{Origin, Recipe, Step};
use super::{Root, Spec, Template};
use crate::error::Doing;
use crate::{Cache, Error, Options, text};

const PACKAGES: &str = "bash ca-certificates curl git iproute2 less libnss-myhostname netbase procps sudo \
    python3 python3-pip python3-venv python-is-python3 nodejs";
const FINISH: &str = include_str!("finish.sh");
const PROVISION: &str = include_str!("provision.sh");
const DEFAULT_IMAGE: &str = "debian:stable-slim";

pub(crate) struct Builtin {
    pub name: &'static str,
    /// For pip.
    wheels: &'static str,
    spec: fn() -> Spec,
}

pub(crate) const BASE: Builtin = Builtin { name: "base", wheels: "", spec: Spec::default };
pub(crate) const INTERPRETER: Builtin = Builtin {
    name: "code-interpreter-v1",
    wheels: "ipykernel==7.4.0 ipython==9.19.1 matplotlib==3.11.2 numpy==2.4.6 pandas==3.1.2",
    spec: interpreter,
};
pub(crate) const ALL: [Builtin; 2] = [BASE, INTERPRETER];

fn interpreter() -> Spec {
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

/// The image to start from, where the host's own packages cannot serve.
fn image() -> Option<String> {
    let chosen = std::env::var("SANDBOXD_BASE_IMAGE").ok().filter(|image| !image.trim().is_empty());
    let release = std::fs::read_to_string("/etc/os-release").unwrap_or_default();
    let is_debian = release.lines().any(|line| line == "ID=debian");
    // The emulated host has no network to install packages through.
    let can_run = || !crate::is_emulated() && emulator::probe_kvm() == emulator::Kvm::Usable;
    chosen.or_else(|| (!is_debian && can_run()).then(|| DEFAULT_IMAGE.into()))
}

impl Builtin {
    pub(crate) fn called(name: &str) -> Option<Self> {
        let name = name.trim().to_ascii_lowercase();
        ALL.into_iter().find(|builtin| name.trim_end_matches(":default") == builtin.name)
    }

    /// What building it on this host lacks.
    pub(crate) fn missing_packages(&self) -> Vec<&'static str> {
        image().map_or_else(|| debian::missing_packages(self), |_| Vec::new())
    }

    /// One that was imported comes first, and outlasts changes to the recipe.
    pub(super) fn imported_path(&self, cache: &Cache) -> PathBuf {
        cache.dir().join("templates").join(format!("{}-imported.ext4", self.name))
    }

    /// Where the disk is, once built.
    pub(crate) fn path(&self, cache: &Cache) -> PathBuf {
        if self.imported_path(cache).exists() {
            return self.imported_path(cache);
        }
        let recipe = image().map_or(debian::SCRIPT.into(), |image| image + PROVISION);
        let key = text::hash(format!("{recipe}{:?}", self.variables()));
        cache.dir().join("templates").join(format!("{}-{}.ext4", self.name, &key[..16]))
    }

    pub(super) fn template(&self, cache: &Cache) -> Result<Template, Error> {
        let disk = cache.once(self.path(cache), |work| {
            match image() {
                Some(image) => self.provision(image, cache, work)?,
                None => debian::build(self, cache, work)?,
            }
            Ok(work.join("disk.ext4"))
        })?;
        Template::new(cache, self.name.into(), Root::Image(disk), (self.spec)())
    }

    fn variables(&self) -> [(&'static str, &'static str); 3] {
        [("PACKAGES", PACKAGES), ("WHEELS", self.wheels), ("FINISH", FINISH)]
    }

    fn provision(&self, image: String, cache: &Cache, work: &Path) -> Result<(), Error> {
        if emulator::probe_kvm() != emulator::Kvm::Usable {
            return Err(Error::Build(format!("making {} from an image needs a working KVM", self.name)));
        }
        let variables = self.variables().map(|(name, value)| format!("{name}={value}"));
        let argv =
            ["env".into()].into_iter().chain(variables).chain(["sh", "-c", PROVISION].map(String::from));
        let recipe = Recipe::new(
            Origin::Image(image),
            vec![Step::Run { argv: argv.collect(), user: Some("0".into()) }],
        );
        let mut own = Cache::new(cache.dir());
        own.shelf = work.to_owned();
        let (outer, name) = (cache.clone(), self.name);
        let own = own.on_progress(move |line| outer.report(&format!("building the template {name}: {line}")));
        let options = Options::new().memory_mib(1024).gateway(cache.gateway(egressd::Settings::new())?);
        let options = options.access(Access::new(Policy::default().allow("public".parse()?)));
        let (built, path) = (own.run_steps(&recipe, &options)?, work.join("disk.ext4"));
        built.contents()?.disks.iter().try_for_each(|disk| disk.export(&path)).on("write", &path)
    }
}
