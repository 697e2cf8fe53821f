//! `logs` and `events`.

use serde::Deserialize;

use super::client::{Client, WithJson, escape, sandbox_path};
use super::names;
use crate::cli::Failure;
use crate::cli::output::{self, Printer, printable};
use crate::schema::history::{KINDS, MAX_ENTRIES, MAX_WAIT_SECONDS, Page, START};
use crate::schema::sandboxes::State;
use crate::text;

/// How many events are printed without `--tail`.
const DEFAULT_EVENTS: u16 = 100;

#[derive(clap::Args)]
pub(in crate::cli) struct HistoryFlags {
    /// Go on printing entries as they come
    #[arg(short, long)]
    follow: bool,
    /// Start with the last N entries, up to 1000 [default: all for logs, 100 for events]
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u16).range(..=1000))]
    tail: Option<u16>,
    /// Print only entries of this kind
    #[arg(long, value_name = "KIND", value_delimiter = ',', ignore_case = true, value_parser = KINDS)]
    kind: Vec<String>,
}

/// The fields of an entry that are printed for people.
#[derive(Deserialize)]
struct Entry {
    time: String,
    #[serde(rename = "sandboxID")]
    sandbox: String,
    tenant: String,
    message: String,
}

/// Reads one route of the history, page after page.
struct Reader<'a> {
    client: &'a Client,
    /// Has a query already.
    path: String,
    /// `None` before the first page of a tail.
    cursor: Option<String>,
    tail: u16,
}

impl<'a> Reader<'a> {
    /// Without a `tail`, it starts at the oldest entry.
    fn new(client: &'a Client, path: &str, flags: &HistoryFlags, tail: Option<u16>) -> Self {
        let path = format!("{path}?kinds={}", flags.kind.join(","));
        let cursor = tail.is_none().then(|| START.into());
        Self { client, path, cursor, tail: tail.unwrap_or_default() }
    }

    /// The entries that have not been read yet. If there are none, waits up to `wait_seconds` for some.
    fn read(&mut self, wait_seconds: u32) -> Result<Vec<WithJson<Entry>>, Failure> {
        let mut entries = Vec::new();
        loop {
            let path = &self.path;
            let mut page: Page<WithJson<Entry>> = self.client.get(&match &self.cursor {
                Some(cursor) => {
                    format!("{path}&limit={MAX_ENTRIES}&wait={wait_seconds}&after={}", escape(cursor))
                }
                None => format!("{path}&limit={}", self.tail),
            })?;
            if self.cursor.replace(page.cursor).is_none() {
                // Each node of a cluster gives its own tail.
                page.entries.drain(..page.entries.len().saturating_sub(self.tail.into()));
            }
            entries.extend(page.entries);
            // A follower prints each page as it comes, as a busy daemon may always have more.
            if !page.more || wait_seconds > 0 {
                // A page of one node may reach further in time than the next page of another.
                entries.sort_by(|one, other| one.time.cmp(&other.time));
                return Ok(entries);
            }
        }
    }
}

/// With `--follow`, returns when the sandbox has ended or is lost.
pub(super) fn logs(client: &Client, out: &Printer, id: &str, flags: &HistoryFlags) -> Result<(), Failure> {
    /// How long it may take to notice the sandbox's end, if `--kind` hides the entry of that end.
    const WAIT_SECONDS: u32 = 5;

    let mut reader = Reader::new(client, &format!("{}/history", sandbox_path(id)), flags, flags.tail);
    let mut print_next = |wait_seconds| {
        let entries = reader.read(wait_seconds)?;
        entries.iter().try_for_each(|entry| print(out, entry, &[&entry.time]))
    };
    print_next(0)?;
    if !flags.follow {
        return Ok(());
    }
    let is_over = |state: &State| matches!(state, State::Ended | State::Lost);
    while names::describe_any(client, id)?.is_some_and(|sandbox| !is_over(&sandbox.status)) {
        print_next(WAIT_SECONDS)?;
    }
    print_next(0)
}

pub(super) fn events(client: &Client, out: &Printer, flags: &HistoryFlags) -> Result<(), Failure> {
    let mut reader = Reader::new(client, "/events", flags, flags.tail.or(Some(DEFAULT_EVENTS)));
    loop {
        for entry in reader.read(MAX_WAIT_SECONDS)? {
            if client.scope.all_tenants {
                print(out, &entry, &[&entry.time, &entry.tenant, &entry.sandbox])?;
            } else {
                print(out, &entry, &[&entry.time, &entry.sandbox])?;
            }
        }
        if !flags.follow {
            return Ok(());
        }
    }
}

fn print(out: &Printer, entry: &WithJson<Entry>, columns: &[&str]) -> Result<(), Failure> {
    if out.json {
        return Ok(output::json_line(entry)?);
    }
    Ok(output::line(for_people(columns, &entry.message))?)
}

/// A message's later lines are indented, so that a guest cannot make one look like an entry.
fn for_people(columns: &[&str], message: &str) -> String {
    let message = text::last_lines(message, usize::MAX).replace('\n', "\n    ");
    format!("{}  {message}", printable(&columns.join("  ")))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_message_can_neither_drive_the_terminal_nor_start_a_line() {
        let printed = super::for_people(&["noon", "id"], "a\x1b[2J\u{9b}\rb\nnoon  id  forged");
        assert_eq!(printed, "noon  id  a\\u{1b}[2J\\u{9b}\\rb\n    noon  id  forged");
    }
}
