//! The options of `serve` that say what the stored history keeps.

use std::time::Duration;

use crate::daemon::JournalSettings;

const SECONDS_PER_DAY: u64 = 24 * 3600;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Detail {
    /// Changes of state, commands and cells with the start of their text, and the gateway's decisions
    Full,
    /// The same, without the text of commands and cells
    NoText,
    /// Nothing
    Off,
}

#[derive(clap::Args)]
pub(super) struct JournalFlags {
    /// What is stored of each sandbox's history
    #[arg(long, env = "SANDBOXD_HISTORY", default_value = "full", ignore_case = true, value_name = "WHAT")]
    history: Detail,
    /// How long the history keeps an entry, in days
    #[arg(long, default_value_t = 7, value_name = "DAYS", value_parser = clap::value_parser!(u16).range(1..))]
    history_days: u16,
    /// Limit on the history's size, in MiB; the tenant that has the most loses its oldest entries
    #[arg(long, default_value_t = 256, value_name = "MIB", value_parser = clap::value_parser!(u32).range(1..))]
    history_size: u32,
}

impl JournalFlags {
    /// `None` if the history is off.
    pub(super) fn settings(&self) -> Option<JournalSettings> {
        (self.history != Detail::Off).then(|| JournalSettings {
            keeps_text: self.history == Detail::Full,
            max_age: Duration::from_secs(u64::from(self.history_days) * SECONDS_PER_DAY),
            max_bytes: u64::from(self.history_size) << 20,
        })
    }
}
