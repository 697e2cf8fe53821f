//! The JSON of a terminal's WebSocket. docs/console.md describes it.

use std::ops::Not;

use serde::{Deserialize, Serialize};

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub(super) enum FromClient {
    Key(KeyPress),
    Text {
        text: String,
    },
    Paste {
        text: String,
    },
    Resize {
        cols: u32,
        rows: u32,
    },
    /// Shows the screen this many lines further back.
    Scroll {
        lines: isize,
    },
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct KeyPress {
    /// As in a browser's `KeyboardEvent`: a character, or a name such as `ArrowUp`.
    pub key: String,
    pub ctrl: bool,
    pub alt: bool,
    pub shift: bool,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub(super) enum ToClient {
    Screen(Update),
    /// The shell has ended. Nothing follows.
    Exit {
        message: String,
    },
    /// Nothing follows.
    Error {
        message: String,
    },
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Update {
    pub cols: u16,
    pub rows: u16,
    /// `None` while the cursor is hidden.
    pub cursor: Option<Position>,
    pub scrolled_back: usize,
    /// Only the rows that have changed.
    pub lines: Vec<Line>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub(super) struct Position {
    pub row: u16,
    pub col: u16,
}

#[derive(Debug, Serialize)]
pub(super) struct Line {
    pub row: u16,
    pub spans: Vec<Span>,
}

#[derive(Debug, Hash, Serialize)]
pub(super) struct Span {
    pub text: String,
    #[serde(flatten)]
    pub style: Style,
}

#[derive(Debug, Default, Hash, PartialEq, Serialize)]
pub(super) struct Style {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fg: Option<Color>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bg: Option<Color>,
    #[serde(skip_serializing_if = "Not::not")]
    pub bold: bool,
    #[serde(skip_serializing_if = "Not::not")]
    pub dim: bool,
    #[serde(skip_serializing_if = "Not::not")]
    pub italic: bool,
    #[serde(skip_serializing_if = "Not::not")]
    pub underline: bool,
    #[serde(skip_serializing_if = "Not::not")]
    pub inverse: bool,
    /// The span is one character that takes two columns.
    #[serde(skip_serializing_if = "Not::not")]
    pub wide: bool,
    /// The span is the cell under the cursor.
    #[serde(skip_serializing_if = "Not::not")]
    pub cursor: bool,
}

#[derive(Debug, Hash, PartialEq)]
pub(super) enum Color {
    /// One of the 16 colours that the client's theme chooses.
    Palette(u8),
    Rgb {
        red: u8,
        green: u8,
        blue: u8,
    },
}

impl Serialize for Color {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Palette(index) => serializer.serialize_u8(*index),
            Self::Rgb { red, green, blue } => {
                serializer.collect_str(&format_args!("#{red:02x}{green:02x}{blue:02x}"))
            }
        }
    }
}
