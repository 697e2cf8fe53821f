//! `sandboxd fsck`: checks the daemon's data directory, and mends what can be mended.

use super::Failure;
use super::output::{self, printable};
use super::serve::{DataDirFlag, lock_data_dir};
use crate::daemon::fsck::{self, Fault};
use crate::text;

#[derive(clap::Args)]
pub(super) struct Arguments {
    #[command(flatten)]
    data_dir: DataDirFlag,
    /// Mend what can be mended; nothing that a record needs is deleted
    #[arg(long)]
    repair: bool,
}

/// Exits with 1 if a fault remains.
pub(super) fn check(arguments: &Arguments) -> Result<u8, Failure> {
    let dir = arguments.data_dir.path()?;
    if !dir.is_dir() {
        return Err(format!("there is no data directory {}", dir.display()).into());
    }
    let advice = "`sandboxd detach` stops a daemon, and leaves its sandboxes running";
    let _lock = lock_data_dir(&dir).map_err(|error| format!("{}; {advice}", text::explain(&*error)))?;
    let report = fsck::check(&dir)?;
    let mut mended = 0;
    for Fault { what, effect, repair } in &report.faults {
        output::line(printable(&format!("fault: {what}")))?;
        output::line(printable(&format!("  effect: {effect}")))?;
        let Some(repair) = repair else { continue };
        let outcome = if !arguments.repair {
            "--repair would".to_owned()
        } else if let Err(error) = repair.apply(&dir) {
            format!("failed ({}):", text::explain(&error))
        } else {
            mended += 1;
            "mended:".to_owned()
        };
        output::line(printable(&format!("  {outcome} {}", repair.describe())))?;
    }
    let faults = report.faults.len();
    output::line(format!(
        "read {} snapshots, found {faults} faults, and mended {mended}",
        report.snapshots_checked
    ))?;
    Ok(u8::from(faults > mended))
}
