//! The built-in templates, which are built on first use: `base`, a Debian to work in, `code-interpreter-v1`,
//! `code-interpreter-full` and `docker`.

mod debian;
pub(crate) mod image;
pub(crate) mod packages;
pub(crate) mod script;

use std::path::PathBuf;
use std::{panic, thread};

use super::{Root, Spec, Template};
use crate::{Cache, Error, text};

const PACKAGES: &str = "bash ca-certificates curl git iproute2 iputils-ping jq less libnss-myhostname locales nano \
    netbase openssh-client p11-kit-modules procps ripgrep sudo unzip vim-tiny wget xz-utils \
    g++ gcc make pkg-config nodejs npm python3 python3-dev python3-pip python3-venv python-is-python3";
/// Debian 12 has the client in `docker.io`, and later releases have it and buildx in packages of their own.
const DOCKER_PACKAGES: &str = r#"?narrow(?name("^docker([.]io|-cli|-buildx|-compose)$"),?version(.))"#;
const CONFIGURE: &str = include_str!("configure.sh");
const FINISH: &str = include_str!("finish.sh");
/// The file that a build leaves in its working directory.
const DISK: &str = "disk.ext4";

pub(crate) struct Builtin {
    pub name: &'static str,
    /// The Python packages to install with pip.
    wheels: &'static str,
    /// An apt pattern of the packages that it has beyond `base`.
    pattern: &'static str,
    spec: fn() -> Spec,
    /// Whether no user's template or snapshot may have the name. If one may, that one wins.
    is_reserved: bool,
}

pub(crate) const BASE: Builtin =
    Builtin { name: "base", wheels: "", pattern: "", spec: Spec::default, is_reserved: true };
pub(crate) const INTERPRETER: Builtin = Builtin {
    name: "code-interpreter-v1",
    wheels: "beautifulsoup4==4.15.0 e2b-charts==1.1.0 ipykernel==7.4.0 ipython==9.19.1 matplotlib==3.11.2 \
        nbformat==5.11.1 numpy==2.4.6 openpyxl==3.1.5 pandas==3.1.2 pillow==13.0.0 plotly==7.3.0 requests==2.34.2 \
        scikit-learn==1.9.1 scipy==1.17.1 seaborn==0.13.2 sympy==1.14.0",
    pattern: "?or(?exact-name(esbuild),?exact-name(fonts-noto-cjk),?exact-name(node-acorn))",
    spec: interpreter_spec,
    ..BASE
};
/// The interpreter with R and Java. The first release let users take this name.
const FULL_INTERPRETER: Builtin = Builtin {
    name: "code-interpreter-full",
    pattern: "?or(?exact-name(default-jdk-headless),?exact-name(esbuild),?exact-name(fonts-noto-cjk),\
        ?exact-name(node-acorn),?exact-name(r-cran-dplyr),?exact-name(r-cran-ggplot2),\
        ?exact-name(r-cran-irdisplay),?exact-name(r-cran-jsonlite),?exact-name(r-recommended))",
    spec: || Spec { memory_mib: Some(2048), ..interpreter_spec() },
    is_reserved: false,
    ..INTERPRETER
};
/// The first release let users take this name, and in a Dockerfile it is a registry's image.
const DOCKER: Builtin =
    Builtin { name: "docker", wheels: "", pattern: DOCKER_PACKAGES, spec: docker_spec, is_reserved: false };
pub(crate) const ALL: [Builtin; 4] = [BASE, INTERPRETER, FULL_INTERPRETER, DOCKER];

fn words(line: &str) -> Vec<String> {
    line.split(' ').map(String::from).collect()
}

fn docker_spec() -> Spec {
    let files = [("start.sh", include_str!("docker/start.sh")), ("bin/runc", include_str!("docker/runc.sh"))];
    Spec {
        files: files.map(|(name, text)| (format!("/opt/docker/{name}"), text.into())).into(),
        start: words("/usr/bin/sudo --preserve-env /bin/sh /opt/docker/start.sh"),
        // The client takes far longer to start than curl does.
        ready: words("/usr/bin/curl --silent --fail --unix-socket /run/docker.sock http://localhost/info"),
        memory_mib: Some(2048),
        ..Spec::default()
    }
}

fn interpreter_spec() -> Spec {
    let files = [
        ("server.py", include_str!("interpreter/server.py")),
        ("listener.py", include_str!("interpreter/listener.py")),
        ("kernels.py", include_str!("interpreter/kernels.py")),
        ("extension.py", include_str!("interpreter/extension.py")),
        ("kernel.js", include_str!("interpreter/kernel.js")),
        ("charts.py", include_str!("interpreter/charts.py")),
        ("cells.js", include_str!("interpreter/cells.js")),
        ("matplotlibrc", include_str!("interpreter/matplotlibrc")),
        ("kernel.sh", include_str!("interpreter/kernel.sh")),
        ("kernel.R", include_str!("interpreter/kernel.R")),
        ("Kernel.java", include_str!("interpreter/Kernel.java")),
    ];
    Spec {
        files: files.map(|(name, text)| (format!("/opt/interpreter/{name}"), text.into())).into(),
        start: words("/usr/bin/python3 /opt/interpreter/server.py"),
        ready: words("/usr/bin/test -e /dev/shm/interpreter/ready"),
        memory_mib: Some(1024),
        ..Spec::default()
    }
}

impl Builtin {
    pub(crate) fn called(name: &str) -> Option<Self> {
        let name = name.trim().to_ascii_lowercase();
        ALL.into_iter().find(|builtin| name.trim_end_matches(":default") == builtin.name)
    }

    /// Like [`Self::called`], for a name that can mean nothing else.
    pub(crate) fn reserving(name: &str) -> Option<Self> {
        Self::called(name).filter(|builtin| builtin.is_reserved)
    }

    /// The memory of a sandbox that asks for none, unless the default will do.
    #[cfg(feature = "cli")]
    pub(crate) fn memory_mib(&self) -> Option<u32> {
        (self.spec)().memory_mib
    }

    /// The Debian packages that this host lacks to build the template.
    fn missing_packages(&self) -> Vec<&'static str> {
        match image::chosen() {
            Some(_) => image::missing_packages(),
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
        if let Some(image) = image::named() {
            return self.built_path(cache, Some(&image));
        }
        // The way to build depends on the PATH and on KVM, so a disk that was built the other way will do.
        let ways = [None, Some(image::DEFAULT_IMAGE)];
        let built = ways.into_iter().map(|image| self.built_path(cache, image)).find(|path| path.exists());
        built.unwrap_or_else(|| self.built_path(cache, image::chosen().as_deref()))
    }

    fn built_path(&self, cache: &Cache, image: Option<&str>) -> PathBuf {
        let recipe = match image {
            Some(name) => format!("{name}{}", image::SCRIPT),
            None => debian::SCRIPT.to_owned(),
        };
        let key = text::hash(format!("{recipe}{:?}", self.variables()));
        cache.dir().join("templates").join(format!("{}-{}.ext4", self.name, &key[..16]))
    }

    pub(crate) fn template(&self, cache: &Cache) -> Result<Template, Error> {
        let path = self.path(cache);
        let disk = if path.exists() { path } else { self.build_disk_and_kernel(path, cache)? };
        Template::new(cache, self.name.into(), Root::Image(disk), (self.spec)())
    }

    /// mmdebstrap keeps only one core busy, so the kernel is built beside it.
    fn build_disk_and_kernel(&self, path: PathBuf, cache: &Cache) -> Result<PathBuf, Error> {
        packages::check(cache, &[self], false)?;
        if let Some(warning) = packages::lack_of_room(cache.dir()) {
            cache.report(&warning);
        }
        if image::chosen().is_some() {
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
            match image::chosen() {
                Some(name) => image::build(self, &name, cache, work)?,
                None => debian::build(self, cache, work)?,
            }
            Ok(work.join(DISK))
        })
    }

    /// The build script's environment.
    fn variables(&self) -> [(&'static str, &'static str); 5] {
        [
            ("PACKAGES", PACKAGES),
            ("PATTERN", self.pattern),
            ("WHEELS", self.wheels),
            ("CONFIGURE", CONFIGURE),
            ("FINISH", FINISH),
        ]
    }
}
