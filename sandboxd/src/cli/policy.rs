//! `sandboxd policy`: explains a policy's decisions.

use std::io::Write;
use std::path::PathBuf;

use super::Failure;

#[derive(clap::Subcommand)]
pub(super) enum Action {
    /// Say whether a policy allows a URL, and why; exits with 1 if it does not
    Check {
        /// The policy, in TOML
        file: PathBuf,
        /// Such as https://example.com/path or tcp://example.com:22
        url: String,
        /// The request's method
        #[arg(long, short = 'X', default_value = "GET")]
        method: String,
    },
}

pub(super) fn perform(Action::Check { file, url, method }: Action) -> Result<u8, Failure> {
    let decision = egressd::flags::read_policy(&file)?.explain(&url, &method)?;
    writeln!(std::io::stdout(), "{decision}")?;
    Ok((!decision.is_allowed()).into())
}
