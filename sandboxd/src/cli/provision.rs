//! The hidden `sandboxd provision`: runs the sandbox that makes a built-in template of an image.
//!
//! It is a process of its own since it may start the emulated host, which takes over a process's input and signals.

use std::path::PathBuf;
use std::process::Command;

use clap::ValueEnum;
use egressd::flags::OperatorFlags;
use rustix::process::Signal;

use super::accel::{self, Accel};
use super::flags::denial_reporter;
use super::{Failure, say};
use crate::template::builtin::image::{Delegate, Provision};
use crate::template::builtin::{Builtin, script};
use crate::{Cache, Error};

/// Holds options of the gateway, with spaces between their words.
const NETWORK_VARIABLE: &str = "SANDBOXD_BASE_NETWORK";

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// The built-in template
    template: String,
    /// The image, which has been pulled
    image: String,
    /// The directory that has the image, and gets the new layer
    catalog_dir: PathBuf,
    /// What runs the sandbox
    #[arg(long)]
    accel: Accel,
    #[command(flatten)]
    operator: OperatorFlags,
}

pub(super) const DELEGATE: Delegate = Delegate { check, run: delegate };

fn check() -> Result<(), Error> {
    accel::requested().and_then(accel::check).map_err(Error::Build)
}

/// Has a child process [`perform`] the work, and reports the child's progress.
fn delegate(provision: &Provision<'_>) -> Result<(), Error> {
    let Provision { builtin, image, cache } = provision;
    // This path still works after an upgrade has replaced the program's file.
    let mut command = Command::new("/proc/self/exe");
    command.arg("provision").args(std::env::var(NETWORK_VARIABLE).unwrap_or_default().split_whitespace());
    let accel = accel::requested().map_err(Error::Build)?;
    command.arg("--accel").arg(accel.to_possible_value().expect("no choice is hidden").get_name());
    command.args(["--", builtin.name, *image]).arg(&cache.catalog_dir).env("SANDBOXD_CACHE_DIR", cache.dir());
    script::run(builtin, command, |line| cache.report(line.trim_start_matches("sandboxd: ")))
}

pub(super) fn perform(arguments: &Arguments) -> Result<u8, Failure> {
    // The parent holds the lock of the build's directory.
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    let builtin = Builtin::called(&arguments.template).ok_or("that is no built-in template")?;
    if let Some(host) = accel::emulated_host(arguments.accel, &[])? {
        return accel::run_again(&host);
    }
    let mut cache = Cache::default().on_progress(say);
    cache.catalog_dir = arguments.catalog_dir.clone();
    let settings = arguments.operator.settings(denial_reporter(), say)?;
    Provision { builtin: &builtin, image: &arguments.image, cache: &cache }.run(settings)?;
    Ok(0)
}
