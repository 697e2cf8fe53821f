//! `sandboxd doctor`: what this host can do, and how to fix what it cannot.

mod checks;
mod deep;
mod host;
mod jail;
mod report;
mod workers;

use self::report::{Finding, Reporter, Verdict};
use super::accel::{self, Accel};
use super::output::Printer;
use super::{Failure, Progress};
use crate::template::builtin::BASE;
use crate::{Cache, Template, text};

/// Holds the report so far, for the `doctor` that completes the report on the emulated host.
const REPORT_VARIABLE: &str = "SANDBOXD_DOCTOR_REPORT";
const EXPECTED_DESCRIPTORS: u32 = 1024;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Also boot, restore, fork, suspend and resume a sandbox, try its network and its jail, and time each step
    #[arg(long)]
    deep: bool,
    /// What runs the sandbox of --deep [default: SANDBOXD_ACCEL, or else auto]
    #[arg(long, ignore_case = true)]
    accel: Option<Accel>,
}

/// What `--deep` needs before its first step.
struct Prepared {
    template: Template,
    emulated_host: Option<emulator::Host>,
}

/// Prints the report. The exit code is 1 if the report has a problem.
pub(super) fn examine(arguments: &Arguments, out: &Printer) -> Result<u8, Failure> {
    if !arguments.deep {
        let mut reporter = Reporter::new(out);
        reporter.add_findings(checks::all());
        return reporter.finish();
    }
    jailer::size_descriptor_table(EXPECTED_DESCRIPTORS);
    if let Ok(report) = std::env::var(REPORT_VARIABLE) {
        let mut reporter = Reporter::on_emulated_host(out, &report)?;
        deep::try_sandbox(&mut reporter, &BASE.template(&Cache::default())?);
        return reporter.finish();
    }

    // First, so that no line of a build's progress lands inside the report.
    let prepared = prepare(arguments.accel);
    let mut reporter = Reporter::new(out);
    reporter.print_host();
    reporter.add_findings(checks::all());
    let error = match prepared {
        Ok(Prepared { template, emulated_host: None }) => {
            deep::try_sandbox(&mut reporter, &template);
            return reporter.finish();
        }
        Ok(Prepared { emulated_host: Some(host), .. }) => {
            match accel::run_again(&host.env(REPORT_VARIABLE, reporter.encode()?)) {
                Ok(code) => return Ok(code),
                Err(error) => error,
            }
        }
        Err(error) => error,
    };
    reporter.add_findings([Finding::problem("Sandbox", text::explain(&*error))]);
    reporter.finish()
}

fn prepare(accel: Option<Accel>) -> Result<Prepared, Failure> {
    let accel = accel.map_or_else(accel::requested, Ok)?;
    let has_to_build = !BASE.path(&Cache::default()).exists();
    if has_to_build && checks::all().iter().any(|finding| finding.verdict == Verdict::Problem) {
        return Err("was not tried, as its build takes minutes; mend the problems above first".into());
    }
    let emulated_host = accel::emulated_host(accel, &[BASE.name])?;
    let progress = Progress::new();
    let template = BASE.template(&progress.cache())?;
    Ok(Prepared { template, emulated_host })
}
