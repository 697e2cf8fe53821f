//! The command line. It is the program's own, and no part of the library's API.

mod accel;
mod config;
mod doctor;
mod flags;
mod output;
mod policy;
mod progress;
mod remote;
mod run;
mod serve;
mod session;
mod sharing;
mod template;

use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use self::progress::Progress;
use crate::text;
use crate::worker::zygote;

/// Tells our own failure from the command's, as `env`, `timeout` and `docker` do.
const OWN_FAILURE: u8 = 125;

type Failure = Box<dyn std::error::Error + Send + Sync>;

/// Runs untrusted code in KVM microVMs.
#[derive(Parser)]
#[command(name = "sandboxd", version)]
struct Cli {
    #[command(subcommand)]
    action: Action,
    /// Print the daemon's answers as JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Action {
    /// Run a command in a new sandbox, as if it were local
    Run(Box<run::Arguments>),
    /// Keep sandboxes for the commands below, and for E2B's SDKs
    Serve(Box<serve::Arguments>),
    #[command(flatten)]
    Remote(remote::Action),
    /// Build, list, export and remove this machine's templates
    #[command(subcommand)]
    Template(template::Action),
    /// Give an agent sandboxes, as an MCP server on stdio; the options are for its main sandbox
    Mcp(Box<remote::mcp::Arguments>),
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages to a folder
    #[command(hide = true)]
    ManualPages { dir: std::path::PathBuf },
    /// Work with egress policies
    #[command(subcommand)]
    Policy(policy::Action),
    /// Say what this host can do, and how to mend what it cannot
    Doctor,
    /// Build the kernel and a template now, and print their paths
    Prepare {
        /// The template's name
        #[arg(default_value = "base")]
        template: String,
    },
}

/// The whole program.
pub fn main() -> ExitCode {
    if let Some(code) = emulator::serve_if_inside() {
        return code;
    }
    if std::env::args_os().nth(1).is_some_and(|first| first == zygote::ARGUMENT) {
        return ExitCode::from(u8::from(zygote::main().is_err()));
    }
    let outcome = match Cli::try_parse() {
        Ok(cli) => with_config(cli).and_then(perform),
        Err(usage) => {
            let _ = usage.print();
            Ok(if usage.use_stderr() { OWN_FAILURE } else { 0 })
        }
    };
    ExitCode::from(outcome.unwrap_or_else(|error| {
        say(&text::explain(&*error));
        OWN_FAILURE
    }))
}

/// Parses the command line again, with a config file's options ahead of its own.
fn with_config(cli: Cli) -> Result<Cli, Failure> {
    let Action::Serve(serve) = &cli.action else { return Ok(cli) };
    let Some(path) = serve.config() else { return Ok(cli) };
    let blame = |why: &str| {
        format!(
            "{}: {}",
            path.display(),
            why.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default()
        )
    };
    let options = config::as_options(&egressd::flags::read_text(path)?).map_err(|why| blame(&why))?;
    let mut words: Vec<_> = std::env::args_os().collect();
    let at = words.iter().skip(1).position(|word| word == "serve").map_or(words.len(), |index| index + 2);
    words.splice(at..at, options.into_iter().map(Into::into));
    Ok(Cli::try_parse_from(words).map_err(|error| blame(&error.to_string()))?)
}

fn perform(Cli { action, json }: Cli) -> Result<u8, Failure> {
    if json && !matches!(action, Action::Remote(_) | Action::Template(_)) {
        return Err("this command has no JSON output; leave out --json".into());
    }
    match action {
        Action::Serve(arguments) => serve::serve(*arguments),
        Action::Remote(action) => remote::perform(action, json),
        Action::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "sandboxd", &mut script);
            Ok(std::io::stdout().write_all(&script).map(|()| 0)?)
        }
        Action::ManualPages { dir } => Ok(clap_mangen::generate_to(Cli::command(), dir).map(|()| 0)?),
        Action::Run(arguments) => run::run(&arguments),
        Action::Template(action) => template::perform(action, &output::Printer { json }),
        Action::Mcp(arguments) => remote::mcp::serve(&arguments),
        Action::Policy(action) => policy::perform(action),
        Action::Doctor => doctor::examine(),
        Action::Prepare { template } => {
            let template = Progress::new().cache().template(&template)?;
            [template.kernel()]
                .into_iter()
                .chain(template.disk())
                .try_for_each(|path| output::line(path.display()))?;
            Ok(0)
        }
    }
}

/// Our own messages go to stderr, which may be closed.
fn say(message: &str) {
    let _ = writeln!(std::io::stderr(), "sandboxd: {message}");
}
