//! `stats`.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use indicatif::HumanBytes;

use super::client::{Client, WithJson, sandbox_path};
use super::names;
use crate::cli::Failure;
use crate::cli::output::Printer;
use crate::schema::stats::Stats;

const REFRESH: Duration = Duration::from_secs(2);
/// Moves the cursor to the top left, and clears the screen.
const CLEAR: &str = "\x1b[H\x1b[J";
const HEADINGS: [&str; 9] = ["ID", "STATE", "CPU", "MEMORY", "DISK", "NET IN", "NET OUT", "TENANT", "NAME"];

#[derive(clap::Args)]
#[group(id = "stats")]
pub(in crate::cli) struct Arguments {
    /// The sandboxes, by name, or by id or the start of that [default: all that are running or paused]
    ids: Vec<String>,
    /// Print once, even on a terminal
    #[arg(long)]
    no_stream: bool,
}

pub(super) fn show(client: &Client, out: &Printer, arguments: &Arguments) -> Result<(), Failure> {
    let mut ids = Vec::new();
    for typed in &arguments.ids {
        ids.push(names::sandbox_id(client, typed)?);
    }
    if arguments.no_stream || out.json || !io::stdout().is_terminal() {
        return Ok(out.table(&fetch(client, &ids)?, HEADINGS, |stats| row(stats))?);
    }
    loop {
        let mut all = fetch(client, &ids)?;
        // The screen may not hold them all, so the busiest come first.
        all.sort_by(|one, other| cpu_percent(other).total_cmp(&cpu_percent(one)));
        all.truncate(rows_on_screen());
        io::stdout().write_all(CLEAR.as_bytes())?;
        out.table(&all, HEADINGS, |stats| row(stats))?;
        std::thread::sleep(REFRESH);
    }
}

fn fetch(client: &Client, ids: &[String]) -> Result<Vec<WithJson<Stats>>, Failure> {
    if ids.is_empty() {
        return client.list("/stats");
    }
    ids.iter().map(|id| client.get(&format!("{}/stats", sandbox_path(id)))).collect()
}

/// The headings and the cursor each take a line.
fn rows_on_screen() -> usize {
    match rustix::termios::tcgetwinsize(io::stdout()) {
        Ok(size) if size.ws_row > 2 => usize::from(size.ws_row) - 2,
        _ => usize::MAX,
    }
}

fn cpu_percent(stats: &Stats) -> f64 {
    stats.usage.as_ref().and_then(|usage| usage.cpu_percent).unwrap_or(0.0)
}

fn row(stats: &Stats) -> [String; 9] {
    let usage = stats.usage.as_ref();
    let size = |bytes: Option<u64>| bytes.map_or("-".into(), |bytes| HumanBytes(bytes).to_string());
    let share = |bytes, mib: u32| format!("{} / {}", size(bytes), HumanBytes(u64::from(mib) << 20));
    [
        stats.id.clone(),
        stats.status.to_string(),
        usage.and_then(|usage| usage.cpu_percent).map_or("-".into(), |percent| format!("{percent:.1}%")),
        share(usage.and_then(|usage| usage.memory_bytes), stats.memory_mib),
        share(usage.and_then(|usage| usage.disk_bytes), stats.disk_mib),
        size(usage.map(|usage| usage.received_bytes)),
        size(usage.map(|usage| usage.sent_bytes)),
        stats.tenant.clone(),
        stats.name.clone().unwrap_or_default(),
    ]
}
