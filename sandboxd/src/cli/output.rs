//! Prints answers for people, or as JSON.

use std::fmt::Display;
use std::io::{self, Write};

use serde_json::{Value, json};

use crate::text;

pub(super) fn line(text: impl Display) -> io::Result<()> {
    writeln!(io::stdout(), "{text}")
}

fn plain(value: &Value) -> String {
    match value {
        Value::String(text) => text::last_lines(text, 1),
        Value::Array(items) => items.iter().map(plain).collect::<Vec<_>>().join(","),
        other => other.to_string(),
    }
}

pub(super) struct Printer {
    pub json: bool,
}

impl Printer {
    pub(super) fn either(&self, answer: &Value, for_people: impl Display) -> io::Result<()> {
        if self.json { line(answer) } else { line(for_people) }
    }

    pub(super) fn field(&self, answer: &Value, name: &str) -> io::Result<()> {
        self.either(answer, plain(&answer[name]))
    }

    /// Each column is a heading and a field.
    pub(super) fn table(&self, items: &[Value], columns: &[(&str, &str)]) -> io::Result<()> {
        let mut rows = vec![Vec::from_iter(columns.iter().map(|(heading, _)| (*heading).to_owned()))];
        rows.extend(items.iter().map(|item| columns.iter().map(|(_, field)| plain(&item[field])).collect()));
        let widths = Vec::from_iter(
            (0..columns.len()).map(|index| rows.iter().map(|row| row[index].len()).max().unwrap_or(0)),
        );
        let pad = |row: &Vec<String>| {
            let cells: Vec<_> =
                row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}")).collect();
            cells.join("  ").trim_end().to_owned()
        };
        self.either(&json!(items), rows.iter().map(pad).collect::<Vec<_>>().join("\n"))
    }
}
