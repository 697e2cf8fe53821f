//! Prints answers for people, or as JSON.

use std::fmt::Display;
use std::io::{self, Write};

use serde::Serialize;

use crate::text;

/// Unlike `println!`, this does not panic if stdout is closed.
pub(super) fn line(text: impl Display) -> io::Result<()> {
    writeln!(io::stdout(), "{text}")
}

/// Prints one line of JSON, with each object's keys in sorted order.
pub(super) fn json_line(answer: &impl Serialize) -> io::Result<()> {
    line(serde_json::to_value(answer)?)
}

/// Text from the daemon as one line, with control characters escaped.
pub(super) fn printable(text: &str) -> String {
    text::last_lines(text, 1)
}

pub(super) struct Printer {
    /// Whether `--json` was given.
    pub json: bool,
}

impl Printer {
    /// Prints `answer` with `--json`, and `for_people` without.
    pub(super) fn either(&self, answer: &impl Serialize, for_people: impl Display) -> io::Result<()> {
        if self.json { json_line(answer) } else { line(for_people) }
    }

    /// Prints `items` as a JSON array with `--json`, and as a table without. `row` gives an item's cells.
    pub(super) fn table<T: Serialize, const COLUMNS: usize>(
        &self,
        items: &[T],
        headings: [&str; COLUMNS],
        row: impl Fn(&T) -> [String; COLUMNS],
    ) -> io::Result<()> {
        let mut rows = vec![headings.map(String::from)];
        for item in items {
            rows.push(row(item).map(|cell| printable(&cell)));
        }
        self.either(&items, align(&rows))
    }
}

/// Pads each column to its widest cell.
fn align<const COLUMNS: usize>(rows: &[[String; COLUMNS]]) -> String {
    let mut widths = [0; COLUMNS];
    for row in rows {
        for (width, cell) in widths.iter_mut().zip(row) {
            *width = cell.len().max(*width);
        }
    }
    let mut lines = Vec::new();
    for row in rows {
        let cells: Vec<_> = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        lines.push(cells.join("  ").trim_end().to_owned());
    }
    lines.join("\n")
}

#[cfg(test)]
mod tests {
    #[test]
    fn columns_line_up_and_no_line_ends_in_spaces() {
        let rows = [["ID", "NAME"], ["long-id", "a"], ["b", ""]].map(|row| row.map(String::from));
        assert_eq!(super::align(&rows), "ID       NAME\nlong-id  a\nb");
    }
}
