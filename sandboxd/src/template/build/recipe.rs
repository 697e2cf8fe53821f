//! What a template is built from, whether that came as a Dockerfile or through E2B's API.

use std::fmt;
use std::path::PathBuf;

use crate::Template;

pub(crate) struct Recipe {
    pub origin: Origin,
    /// Ask the registry, even for a name that has been pulled before.
    pub pull: bool,
    pub steps: Vec<Step>,
    /// The first step that may not come from the cache.
    pub fresh_from: Option<usize>,
    /// If both are empty, the origin's stay.
    pub start: Vec<String>,
    pub ready: Vec<String>,
    pub cpus: Option<u32>,
    pub memory_mib: Option<u32>,
    /// Take the snapshot now, and not at the first use.
    pub with_snapshot: bool,
}

pub(crate) enum Origin {
    Image(String),
    Template(Template),
}

/// Outside commands, text may name variables, as `$NAME` or `${NAME}`.
#[derive(Debug, PartialEq)]
pub(crate) enum Step {
    Run {
        argv: Vec<String>,
        user: Option<String>,
    },
    /// Without an owner, the files belong to the current user.
    Copy {
        files: Files,
        source: String,
        destination: String,
        owner: Option<String>,
        mode: Option<u32>,
    },
    Env(Vec<(String, String)>),
    Argument(String, String),
    Workdir(String),
    User(String),
    Entrypoint(Vec<String>),
    Cmd(Vec<String>),
    /// Puts E2B's defaults in place of Docker's, which are root and `/`.
    AsUserAtHome,
}

/// Where a copy's source is looked for.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Files {
    Folder(PathBuf),
    /// A tar archive, whose name changes with its contents.
    Upload(PathBuf),
    /// A here-document.
    Text(String),
}

impl Recipe {
    pub(crate) fn new(origin: Origin, steps: Vec<Step>) -> Self {
        let (pull, fresh_from, start, ready, cpus, memory_mib) = Default::default();
        Self { origin, pull, steps, fresh_from, start, ready, cpus, memory_mib, with_snapshot: true }
    }
}

/// One short line, without variables' values.
impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Run { argv, .. } => {
                let script = argv.iter().position(|word| word.starts_with('-') && word.ends_with('c'));
                let line = argv[script.map_or(0, |at| at + 1)..].join(" ").replace("\\\n", " ");
                let line = line.lines().find(|line| !line.starts_with("#!") && !line.trim().is_empty());
                write!(
                    f,
                    "RUN {:.200}",
                    line.unwrap_or_default().split_whitespace().collect::<Vec<_>>().join(" ")
                )
            }
            Self::Copy { source, destination, .. } => write!(f, "COPY {source:.200} {destination:.200}"),
            Self::Env(pairs) => {
                write!(f, "ENV {:.200}", Vec::from_iter(pairs.iter().map(|it| &*it.0)).join(" "))
            }
            Self::Argument(name, _) => write!(f, "ARG {name:.200}"),
            Self::Workdir(dir) => write!(f, "WORKDIR {dir:.200}"),
            Self::User(user) => write!(f, "USER {user:.200}"),
            Self::Entrypoint(argv) => write!(f, "ENTRYPOINT {:.200}", argv.join(" ")),
            Self::Cmd(argv) => write!(f, "CMD {:.200}", argv.join(" ")),
            Self::AsUserAtHome => f.write_str("USER user, unless the image names another"),
        }
    }
}
