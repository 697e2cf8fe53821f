//! `sandboxd policy`: explains a policy's decisions.

use std::path::PathBuf;

use super::{Failure, output};

#[derive(clap::Subcommand)]
pub(super) enum Action {
    /// Say whether a policy allows a URL, and why; exit with 1 for a denial
    Check {
        /// The policy's TOML file
        file: PathBuf,
        /// The URL to check, such as https://example.com/path or tcp://example.com:22
        url: String,
        /// The HTTP method to check
        #[arg(long, short = 'X', default_value = "GET")]
        method: String,
    },
}

pub(super) fn perform(Action::Check { file, url, method }: Action) -> Result<u8, Failure> {
    let decision = egressd::flags::read_policy(&file)?.explain(&url, &method)?;
    output::line(&decision)?;
    Ok(if decision.is_allowed() { 0 } else { 1 })
}
