//! What a template is built from, whether that came as a Dockerfile or through E2B's API.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use crate::Template;

pub(crate) struct Recipe {
    pub origin: Origin,
    /// Ask the registry, even for a name that has been pulled before.
    pub pull: bool,
    pub steps: Vec<Step>,
    /// What is built first, by its number. Each stage uses only those before it.
    pub stages: BTreeMap<usize, Stage>,
    /// The index of the first step that must run even if it is cached.
    pub fresh_from: Option<usize>,
    /// The start command. If both this and `ready` are empty, the origin's commands stay.
    pub start: Vec<String>,
    /// The ready command.
    pub ready: Vec<String>,
    pub cpus: Option<u32>,
    pub memory_mib: Option<u32>,
    /// Take the snapshot now, and not at the first use.
    pub with_snapshot: bool,
}

pub(crate) enum Origin {
    Image(String),
    Template(Template),
    /// What the stage with this number has left.
    Stage(usize),
}

pub(crate) struct Stage {
    /// For the build's log.
    pub name: String,
    pub origin: Origin,
    pub steps: Vec<Step>,
}

/// Text other than a command may name variables, as `$NAME` or `${NAME}`.
#[derive(Debug, PartialEq)]
pub(crate) enum Step {
    Run {
        argv: Vec<String>,
        user: Option<String>,
    },
    /// Without an owner, the files of a stage or of an added archive keep theirs, and others belong to the current user.
    Copy {
        files: Files,
        source: String,
        destination: String,
        owner: Option<String>,
        mode: Option<u32>,
    },
    /// The names and values of variables.
    Env(Vec<(String, String)>),
    /// A variable that only later steps see.
    Argument {
        name: String,
        value: String,
    },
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
    /// Like `Folder`, and a source that is a tar archive is unpacked.
    Added(PathBuf),
    /// A here-document, and whether its variables are to be expanded.
    Text {
        text: String,
        expands: bool,
    },
    /// The disk of the stage with this number.
    Stage(usize),
}

impl Recipe {
    pub(crate) fn new(origin: Origin, steps: Vec<Step>) -> Self {
        Self {
            origin,
            pull: false,
            steps,
            stages: BTreeMap::new(),
            fresh_from: None,
            start: Vec::new(),
            ready: Vec::new(),
            cpus: None,
            memory_mib: None,
            with_snapshot: true,
        }
    }
}

/// One short line, without variables' values.
impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Run { argv, .. } => write!(f, "RUN {:.200}", summarize_command(argv)),
            Self::Copy { files: Files::Added(_), source, destination, .. } => {
                write!(f, "ADD {source:.200} {destination:.200}")
            }
            Self::Copy { source, destination, .. } => write!(f, "COPY {source:.200} {destination:.200}"),
            Self::Env(variables) => {
                let names: Vec<_> = variables.iter().map(|(name, _)| name.as_str()).collect();
                write!(f, "ENV {:.200}", names.join(" "))
            }
            Self::Argument { name, .. } => write!(f, "ARG {name:.200}"),
            Self::Workdir(dir) => write!(f, "WORKDIR {dir:.200}"),
            Self::User(user) => write!(f, "USER {user:.200}"),
            Self::Entrypoint(argv) => write!(f, "ENTRYPOINT {:.200}", argv.join(" ")),
            Self::Cmd(argv) => write!(f, "CMD {:.200}", argv.join(" ")),
            Self::AsUserAtHome => f.write_str("USER user, unless the image names another"),
        }
    }
}

/// The first line of a command. For a shell with `-c`, that is the first line of the script.
fn summarize_command(argv: &[String]) -> String {
    let words = match argv.iter().position(|word| word.starts_with('-') && word.ends_with('c')) {
        Some(flag) => &argv[flag + 1..],
        None => argv,
    };
    let script = words.join(" ").replace("\\\n", " ");
    let first_line = script.lines().find(|line| !line.starts_with("#!") && !line.trim().is_empty());
    first_line.unwrap_or_default().split_whitespace().collect::<Vec<_>>().join(" ")
}
