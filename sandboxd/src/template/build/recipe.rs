//! What a template is built from, whether that came as a Dockerfile or through E2B's API.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use super::download::is_url;
use super::run_mounts::RunMount;
use crate::Template;
use crate::template::Limits;

#[cfg_attr(not(feature = "cli"), expect(dead_code, reason = "the library builds only built-in templates"))]
pub(crate) struct Recipe {
    pub origin: Origin,
    /// Ask the registry, even for a name that has been pulled before.
    pub pull: bool,
    pub steps: Vec<Step>,
    /// What is built first, by its number. Each stage uses only those before it.
    pub stages: BTreeMap<usize, Stage>,
    /// What `RUN --mount=type=secret` may name.
    pub secrets: BuildSecrets,
    /// The index of the first step that must run even if it is cached.
    pub fresh_from: Option<usize>,
    /// The start command. If both this and `ready` are empty, the origin's commands stay.
    pub start: Vec<String>,
    /// The ready command.
    pub ready: Vec<String>,
    pub cpus: Option<u32>,
    pub memory_mib: Option<u32>,
    pub limits: Limits,
    /// Take the snapshot now, and not at the first use.
    pub with_snapshot: bool,
}

/// Each secret's value, by its id.
pub(crate) type BuildSecrets = BTreeMap<String, Vec<u8>>;

#[cfg_attr(not(feature = "cli"), expect(dead_code, reason = "the library builds only built-in templates"))]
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
#[cfg_attr(not(feature = "cli"), expect(dead_code, reason = "the library builds only built-in templates"))]
#[derive(Debug, PartialEq)]
pub(crate) enum Step {
    Run {
        command: CommandLine,
        user: Option<String>,
        mounts: Vec<RunMount>,
    },
    Copy(CopyStep),
    /// The names and values of variables.
    Env(Vec<(String, String)>),
    /// A variable that only later steps see.
    Argument {
        name: String,
        value: String,
    },
    Workdir(String),
    User(String),
    Entrypoint(CommandLine),
    Cmd(CommandLine),
    Shell(Vec<String>),
    /// Puts E2B's defaults in place of Docker's, which are root and `/`.
    AsUserAtHome,
}

#[derive(Debug, PartialEq)]
pub(crate) struct CopyStep {
    pub files: Files,
    pub source: String,
    pub destination: String,
    /// Without one, the files of a stage or of an added archive keep theirs, and others belong to the current user.
    pub owner: Option<String>,
    /// As chmod takes it.
    pub mode: Option<String>,
}

#[cfg_attr(not(feature = "cli"), expect(dead_code, reason = "the library builds only built-in templates"))]
#[derive(Debug, PartialEq)]
pub(crate) enum CommandLine {
    Argv(Vec<String>),
    /// For the shell that the image or a SHELL has named.
    Script(String),
}

impl Step {
    pub(crate) fn run(argv: Vec<String>, user: Option<String>) -> Self {
        Self::Run { command: CommandLine::Argv(argv), user, mounts: Vec::new() }
    }

    /// Where the step's files come from.
    #[cfg(feature = "cli")]
    pub(crate) fn files(&self) -> Vec<&Files> {
        match self {
            Self::Copy(copy) => vec![&copy.files],
            Self::Run { mounts, .. } => mounts.iter().filter_map(RunMount::files).collect(),
            _ => Vec::new(),
        }
    }
}

/// Where a copy's source is looked for.
#[cfg_attr(not(feature = "cli"), expect(dead_code, reason = "the library builds only built-in templates"))]
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Files {
    Folder(PathBuf),
    /// A tar archive, whose name changes with its contents.
    Upload(PathBuf),
    /// Like `Folder`, and a source that is a tar archive is unpacked. A source may also be a URL.
    Added(PathBuf, Remote),
    /// A here-document, and whether its variables are to be expanded.
    Text {
        text: String,
        expands: bool,
    },
    /// The disk of the stage with this number.
    Stage(usize),
}

/// The options of an ADD of a URL.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Remote {
    pub checksum: Option<String>,
    pub keeps_git_dir: bool,
}

impl Recipe {
    /// Whether a step may download, for which the template `base` is needed. A variable may hold a URL.
    #[cfg(feature = "cli")]
    pub(crate) fn may_download(&self) -> bool {
        let mut steps = self.stages.values().flat_map(|stage| &stage.steps).chain(&self.steps);
        steps.any(|step| {
            matches!(step, Step::Copy(CopyStep { files: Files::Added(..), source, .. }) if is_url(source) || source.starts_with('$'))
        })
    }

    pub(crate) fn new(origin: Origin, steps: Vec<Step>) -> Self {
        Self {
            origin,
            pull: false,
            steps,
            stages: BTreeMap::new(),
            secrets: BuildSecrets::new(),
            fresh_from: None,
            start: Vec::new(),
            ready: Vec::new(),
            cpus: None,
            memory_mib: None,
            limits: Limits::default(),
            with_snapshot: true,
        }
    }
}

/// One short line, without variables' values.
impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Run { command, .. } => write!(f, "RUN {:.200}", summarize_command(command)),
            Self::Copy(CopyStep { source, destination, .. }) if is_url(source) => {
                // The rest of a URL may hold a login or a token.
                let name = source.split(['?', '#']).next().and_then(|url| url.rsplit(['/', '@']).next());
                write!(f, "ADD .../{:.200} {destination:.200}", name.unwrap_or_default())
            }
            Self::Copy(CopyStep { files: Files::Added(..), source, destination, .. }) => {
                write!(f, "ADD {source:.200} {destination:.200}")
            }
            Self::Copy(CopyStep { source, destination, .. }) => {
                write!(f, "COPY {source:.200} {destination:.200}")
            }
            Self::Env(variables) => {
                let names: Vec<_> = variables.iter().map(|(name, _)| name.as_str()).collect();
                write!(f, "ENV {:.200}", names.join(" "))
            }
            Self::Argument { name, .. } => write!(f, "ARG {name:.200}"),
            Self::Workdir(dir) => write!(f, "WORKDIR {dir:.200}"),
            Self::User(user) => write!(f, "USER {user:.200}"),
            Self::Entrypoint(command) => write!(f, "ENTRYPOINT {:.200}", summarize_command(command)),
            Self::Cmd(command) => write!(f, "CMD {:.200}", summarize_command(command)),
            Self::Shell(argv) => write!(f, "SHELL {:.200}", argv.join(" ")),
            Self::AsUserAtHome => f.write_str("USER user, unless the image names another"),
        }
    }
}

/// The first line of a command. For a shell with `-c`, that is the first line of the script.
fn summarize_command(command: &CommandLine) -> String {
    let words = match command {
        CommandLine::Script(script) => std::slice::from_ref(script),
        CommandLine::Argv(argv) => {
            match argv.iter().position(|word| word.starts_with('-') && word.ends_with('c')) {
                Some(flag) => &argv[flag + 1..],
                None => argv,
            }
        }
    };
    let script = words.join(" ").replace("\\\n", " ");
    let first_line = script.lines().find(|line| !line.starts_with("#!") && !line.trim().is_empty());
    first_line.unwrap_or_default().split_whitespace().collect::<Vec<_>>().join(" ")
}
