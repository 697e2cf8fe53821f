//! The command line. It belongs to the `sandboxd` program, and is no part of the library's API.

mod accel;
mod build_secrets;
mod config;
mod detach;
mod disk_reserve;
mod docker_flags;
mod doctor;
mod flags;
mod fsck;
mod history_flags;
mod output;
mod policy;
mod ports;
mod progress;
mod provision;
mod readiness;
mod remote;
mod run;
mod serve;
mod session;
mod sharing;
mod template;

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use self::output::Printer;
use self::progress::Progress;
use crate::template::builtin::image;
use crate::text;
use crate::worker::zygote;

/// The exit code when sandboxd fails, and not the guest's command. `env`, `timeout` and `docker` use it too.
const OWN_FAILURE: u8 = 125;

type Failure = Box<dyn std::error::Error + Send + Sync>;

/// Runs untrusted code in KVM microVMs.
#[derive(Parser)]
#[command(name = "sandboxd", version)]
struct Cli {
    #[command(subcommand)]
    action: Action,
    /// Print the daemon's answers, or the doctor's report, as JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    scope: remote::Scope,
}

#[derive(Subcommand)]
enum Action {
    /// Run a command in a new sandbox, as if it were local
    Run(Box<run::Arguments>),
    /// Run the daemon, which keeps sandboxes for this CLI and for E2B's SDKs
    Serve(Box<serve::Arguments>),
    /// Stop the daemon alone; its sandboxes run on, and the next daemon adopts them
    Detach(serve::DataDirFlag),
    /// Check the data directory of a daemon that is not running: its database, its files and their checksums
    Fsck(fsck::Arguments),
    #[command(flatten)]
    Remote(remote::Action),
    /// Build, list, export and remove this machine's templates
    #[command(subcommand)]
    Template(template::Action),
    /// Give an agent sandboxes, as an MCP server on stdio; the options describe the agent's main sandbox
    Mcp(Box<remote::mcp::Arguments>),
    /// Print a shell's completions
    Completions {
        /// The shell to print completions for
        shell: clap_complete::Shell,
    },
    /// Write the manual pages to a directory
    #[command(hide = true)]
    ManualPages { dir: PathBuf },
    /// Work with egress policies
    #[command(subcommand)]
    Policy(policy::Action),
    /// Say what this host can do, and how to fix what it cannot
    Doctor(doctor::Arguments),
    /// Build the kernel and a template now, and print their paths
    Prepare {
        /// The template's name
        #[arg(default_value = "base")]
        template: String,
    },
    /// Run the sandbox that makes a built-in template of an image
    #[command(hide = true)]
    Provision(Box<provision::Arguments>),
}

/// The whole program.
pub fn main() -> ExitCode {
    if let Some(code) = emulator::serve_if_inside() {
        return code;
    }
    if std::env::args_os().nth(1).is_some_and(|first| first == zygote::ARGUMENT) {
        return if zygote::main().is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    }
    image::DELEGATE.get_or_init(|| provision::DELEGATE);
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(usage) => {
            let _ = usage.print();
            // clap also reports --help and --version as errors, and prints those on stdout.
            return if usage.use_stderr() { ExitCode::from(OWN_FAILURE) } else { ExitCode::SUCCESS };
        }
    };
    match with_config(cli).and_then(perform) {
        Ok(code) => ExitCode::from(code),
        Err(error) => {
            say(&text::explain(&*error));
            ExitCode::from(OWN_FAILURE)
        }
    }
}

/// Parses the command line again with a config file's options in front, so that the command line wins.
fn with_config(cli: Cli) -> Result<Cli, Failure> {
    let Action::Serve(serve) = &cli.action else { return Ok(cli) };
    let Some(path) = serve.config() else { return Ok(cli) };
    let in_file = |why: &str| {
        // clap's usage text, after the first paragraph, is not about the file.
        let first_paragraph = why.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
        format!("{}: {first_paragraph}", path.display())
    };
    let text = egressd::flags::read_text(path)?;
    let options = config::as_options(&text).map_err(|why| in_file(&why))?;

    let mut words: Vec<OsString> = std::env::args_os().collect();
    let serve_index = (1..words.len()).find(|&index| words[index] == "serve");
    let typed_options = words.split_off(serve_index.map_or(words.len(), |index| index + 1));
    words.extend(options.into_iter().map(OsString::from));
    words.extend(typed_options);
    Ok(Cli::try_parse_from(words).map_err(|error| in_file(&error.to_string()))?)
}

/// Returns the exit code.
fn perform(Cli { action, json, scope }: Cli) -> Result<u8, Failure> {
    if scope.header().is_some() && !matches!(&action, Action::Remote(action) if action.takes_scope()) {
        return Err("this command cannot act for other tenants; leave out --tenant and --all-tenants".into());
    }
    if json && !matches!(action, Action::Remote(_) | Action::Template(_) | Action::Doctor(_)) {
        return Err("this command has no JSON output; leave out --json".into());
    }
    let out = Printer { json };
    match action {
        Action::Run(arguments) => run::run(&arguments),
        Action::Serve(arguments) => serve::serve(*arguments),
        Action::Detach(data_dir) => detach::detach(&data_dir),
        Action::Fsck(arguments) => fsck::check(&arguments),
        Action::Remote(action) => remote::perform(action, scope, &out),
        Action::Template(action) => template::perform(action, &out),
        Action::Mcp(arguments) => remote::mcp::serve(&arguments),
        Action::Completions { shell } => print_completions(shell),
        Action::ManualPages { dir } => {
            clap_mangen::generate_to(Cli::command(), dir)?;
            Ok(0)
        }
        Action::Policy(action) => policy::perform(action),
        Action::Doctor(arguments) => doctor::examine(&arguments, &out),
        Action::Prepare { template } => prepare(&template),
        Action::Provision(arguments) => provision::perform(&arguments),
    }
}

fn print_completions(shell: clap_complete::Shell) -> Result<u8, Failure> {
    // `generate` panics if a write fails, so it writes to memory.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "sandboxd", &mut script);
    std::io::stdout().write_all(&script)?;
    Ok(0)
}

fn prepare(name: &str) -> Result<u8, Failure> {
    let template = Progress::new().cache().template(name)?;
    output::line(template.kernel().display())?;
    if let Some(disk) = template.disk() {
        output::line(disk.display())?;
    }
    Ok(0)
}

/// Prints a message of sandboxd's own on stderr, which may be closed.
fn say(message: &str) {
    let _ = writeln!(std::io::stderr(), "sandboxd: {message}");
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_described(command: &clap::Command) {
        for argument in command.get_arguments() {
            assert!(argument.get_help().is_some(), "{command} {}", argument.get_id());
        }
        for subcommand in command.get_subcommands().filter(|subcommand| !subcommand.is_hide_set()) {
            assert!(subcommand.get_about().is_some(), "{subcommand}");
            assert_described(subcommand);
        }
    }

    #[test]
    fn every_command_and_argument_has_a_help_line() {
        Cli::command().debug_assert();
        assert_described(&Cli::command());
    }
}
