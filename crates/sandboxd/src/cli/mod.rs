//! The command line. It is the program's own, and no part of the library's API.

mod accel;
mod doctor;
mod policy;
mod progress;
mod run;
mod session;

use std::io::Write;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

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
}

#[derive(Subcommand)]
enum Action {
    /// Run a command in a new sandbox, as if it were local
    Run(Box<run::Arguments>),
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
        Ok(cli) => perform(cli.action),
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

fn perform(action: Action) -> Result<u8, Failure> {
    match action {
        Action::Run(arguments) => run::run(&arguments),
        Action::Policy(action) => policy::perform(action),
        Action::Doctor => doctor::examine(),
        Action::Prepare { template } => {
            let template = Progress::new().cache().template(&template)?;
            writeln!(std::io::stdout(), "{}\n{}", template.kernel().display(), template.disk().display())?;
            Ok(0)
        }
    }
}

/// Our own messages go to stderr, which may be closed.
fn say(message: &str) {
    let _ = writeln!(std::io::stderr(), "sandboxd: {message}");
}
