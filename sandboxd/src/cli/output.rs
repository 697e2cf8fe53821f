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
    line(escape_for_terminal(&serde_json::to_value(answer)?.to_string()))
}

/// JSON allows DEL and the C1 controls in a string, but a terminal may obey them.
pub(super) fn escape_for_terminal(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for character in json.chars() {
        match character {
            '\u{7f}'..='\u{9f}' => escaped += &format!("\\u{:04x}", u32::from(character)),
            other => escaped.push(other),
        }
    }
    escaped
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
pub(super) fn align(rows: &[impl AsRef<[String]>]) -> String {
    let mut widths = vec![0; rows.first().map_or(0, |row| row.as_ref().len())];
    for row in rows {
        for (width, cell) in widths.iter_mut().zip(row.as_ref()) {
            *width = cell.len().max(*width);
        }
    }
    let mut lines = Vec::new();
    for row in rows {
        let cells = row.as_ref().iter().zip(&widths);
        let cells: Vec<_> = cells.map(|(cell, &width)| format!("{cell:width$}")).collect();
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
