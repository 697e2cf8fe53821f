//! A terminal's screen, and what has changed on it since the client was last told.

use std::hash::{BuildHasher, RandomState};
use std::num::NonZeroU16;

use super::messages::{Color, Line, Position, Span, Style, Update};
use crate::WindowSize;

const MAX_COLS: u16 = 500;
const MAX_ROWS: u16 = 200;
const SCROLLBACK_LINES: usize = 1000;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Size {
    cols: NonZeroU16,
    rows: NonZeroU16,
}

impl Size {
    /// At least 2 by 2, so that a wide character fits and a line can wrap.
    pub(super) fn clamped(cols: u32, rows: u32) -> Self {
        let clamp = |asked: u32, max: u16| {
            NonZeroU16::new(u16::try_from(asked).unwrap_or(max).clamp(2, max)).expect("it is at least 2")
        };
        Self { cols: clamp(cols, MAX_COLS), rows: clamp(rows, MAX_ROWS) }
    }
}

impl From<Size> for WindowSize {
    fn from(size: Size) -> Self {
        Self { rows: size.rows.get(), columns: size.cols.get() }
    }
}

/// The terminal's answers to a program's questions. Some programs wait for them.
#[derive(Default)]
struct Answers(String);

impl vt100::Callbacks for Answers {
    fn unhandled_csi(
        &mut self,
        screen: &mut vt100::Screen,
        marker: Option<u8>,
        _: Option<u8>,
        parameters: &[&[u16]],
        action: char,
    ) {
        match (marker, parameters, action) {
            (None, [[5]], 'n') => self.0 += "\x1b[0n",
            (None, [[6]], 'n') => {
                let Position { row, col } = cursor_position(screen);
                self.0 += &format!("\x1b[{};{}R", row + 1, col + 1);
            }
            // Asked what it is, it is a VT100 with advanced video.
            (None, [] | [[0]], 'c') => self.0 += "\x1b[?1;2c",
            _ => {}
        }
    }
}

/// What a client has besides its rows.
#[derive(PartialEq)]
struct View {
    cursor: Option<Position>,
    scrolled_back: usize,
}

pub(super) struct Screen {
    parser: vt100::Parser<Answers>,
    size: Size,
    hasher: RandomState,
    /// The hash of each row as the client has it. Empty until the client has any row of this size.
    sent_rows: Vec<u64>,
    sent_view: Option<View>,
}

impl Screen {
    pub(super) fn new(size: Size) -> Self {
        let parser =
            vt100::Parser::new_with_callbacks(size.rows, size.cols, SCROLLBACK_LINES, Answers::default());
        Self { parser, size, hasher: RandomState::new(), sent_rows: Vec::new(), sent_view: None }
    }

    /// Takes a program's output, and returns what the terminal answers to the program.
    pub(super) fn write(&mut self, output: &[u8]) -> String {
        self.parser.process(output);
        std::mem::take(&mut self.parser.callbacks_mut().0)
    }

    pub(super) fn resize(&mut self, size: Size) {
        self.parser.set_size(size.rows, size.cols);
        self.size = size;
        self.sent_rows.clear();
    }

    pub(super) fn scroll_back(&mut self, lines: isize) {
        let screen = self.parser.screen_mut();
        screen.set_scrollback(screen.scrollback().saturating_add_signed(lines));
    }

    pub(super) fn scroll_to_bottom(&mut self) {
        self.parser.screen_mut().set_scrollback(0);
    }

    pub(super) fn has_application_cursor(&self) -> bool {
        self.parser.screen().application_cursor()
    }

    pub(super) fn has_bracketed_paste(&self) -> bool {
        self.parser.screen().bracketed_paste()
    }

    /// What the client must be told, if anything.
    pub(super) fn update(&mut self) -> Option<Update> {
        let screen = self.parser.screen();
        let scrolled_back = screen.scrollback();
        let cursor = (!screen.hide_cursor() && scrolled_back == 0).then(|| cursor_position(screen));
        let mut lines = Vec::new();
        let mut hashes = Vec::new();
        for row in 0..self.size.rows.get() {
            let spans = self.spans(row, cursor);
            let hash = self.hasher.hash_one(&spans);
            if self.sent_rows.get(usize::from(row)) != Some(&hash) {
                lines.push(Line { row, spans });
            }
            hashes.push(hash);
        }
        let view = Some(View { cursor, scrolled_back });
        if lines.is_empty() && view == self.sent_view {
            return None;
        }
        self.sent_rows = hashes;
        self.sent_view = view;
        Some(Update { cols: self.size.cols.get(), rows: self.size.rows.get(), cursor, scrolled_back, lines })
    }

    fn spans(&self, row: u16, cursor: Option<Position>) -> Vec<Span> {
        let mut spans: Vec<Span> = Vec::new();
        for col in 0..self.size.cols.get() {
            let Some(cell) = self.parser.screen().cell(row, col) else { break };
            if cell.is_wide_continuation() {
                continue;
            }
            let columns = col..=col + u16::from(cell.is_wide());
            let has_cursor = cursor.is_some_and(|cursor| cursor.row == row && columns.contains(&cursor.col));
            let style = style_of(cell, has_cursor);
            let text = if cell.has_contents() { cell.contents() } else { " " };
            match spans.last_mut() {
                Some(last) if last.style == style && !style.wide => last.text += text,
                _ => spans.push(Span { text: text.into(), style }),
            }
        }
        if let Some(last) = spans.last_mut()
            && last.style == Style::default()
        {
            last.text.truncate(last.text.trim_end_matches(' ').len());
        }
        spans.pop_if(|last| last.text.is_empty());
        spans
    }
}

/// After a full line the parser's cursor is past the last column, where a terminal shows it on that column.
fn cursor_position(screen: &vt100::Screen) -> Position {
    let (row, col) = screen.cursor_position();
    let (_rows, cols) = screen.size();
    Position { row, col: col.min(cols.get() - 1) }
}

fn style_of(cell: &vt100::Cell, has_cursor: bool) -> Style {
    Style {
        fg: color_of(cell.fgcolor()),
        bg: color_of(cell.bgcolor()),
        bold: cell.bold(),
        dim: cell.dim(),
        italic: cell.italic(),
        underline: cell.underline(),
        inverse: cell.inverse(),
        wide: cell.is_wide(),
        cursor: has_cursor,
    }
}

/// After its first 16 colours, xterm has a cube of 6 by 6 by 6, and then 24 greys.
fn color_of(color: vt100::Color) -> Option<Color> {
    let level = |step: u8| if step == 0 { 0 } else { 55 + 40 * step };
    Some(match color {
        vt100::Color::Default => return None,
        vt100::Color::Idx(index @ 0..16) => Color::Palette(index),
        vt100::Color::Idx(index @ 16..232) => {
            let cube = index - 16;
            Color::Rgb { red: level(cube / 36), green: level(cube / 6 % 6), blue: level(cube % 6) }
        }
        vt100::Color::Idx(index) => {
            let grey = 8 + 10 * (index - 232);
            Color::Rgb { red: grey, green: grey, blue: grey }
        }
        vt100::Color::Rgb(red, green, blue) => Color::Rgb { red, green, blue },
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn lines(screen: &mut Screen) -> Value {
        serde_json::to_value(screen.update().unwrap().lines).unwrap()
    }

    #[test]
    fn a_client_gets_styled_text_and_then_only_the_rows_that_change() {
        let mut screen = Screen::new(Size::clamped(20, 2));
        screen.write("<b>\x1b[1;31mred\x1b[0;48;5;196m日\x1b[m\x1b]0;title\x07\r\n".as_bytes());
        let first = json!([
            {"text": "<b>"}, {"text": "red", "fg": 1, "bold": true}, {"text": "日", "bg": "#ff0000", "wide": true}
        ]);
        let cursor = json!({"text": " ", "cursor": true});
        assert_eq!(lines(&mut screen), json!([{"row": 0, "spans": first}, {"row": 1, "spans": [cursor]}]));
        assert!(screen.update().is_none());

        screen.write(b"a");
        assert_eq!(lines(&mut screen), json!([{"row": 1, "spans": [{"text": "a"}, cursor]}]));
        screen.resize(Size::clamped(0, u32::MAX));
        let update = screen.update().unwrap();
        assert_eq!((update.cols, update.lines.len()), (2, usize::from(MAX_ROWS)));
    }

    #[test]
    fn lines_that_have_left_the_screen_can_be_scrolled_back_to() {
        let mut screen = Screen::new(Size::clamped(10, 2));
        screen.write(b"1\r\n2\r\n3\r\n4");
        screen.scroll_back(isize::MAX);
        let update = screen.update().unwrap();
        assert_eq!((update.scrolled_back, update.cursor), (2, None));
        assert_eq!(update.lines[0].spans[0].text, "1");
    }

    #[test]
    fn a_program_that_asks_where_the_cursor_is_gets_an_answer() {
        assert_eq!(Screen::new(Size::clamped(10, 5)).write(b"\r\nab\x1b[6n\x1b[c"), "\x1b[2;3R\x1b[?1;2c");
    }

    #[test]
    fn no_output_panics_the_screen_or_puts_a_control_character_into_a_row() {
        let mut random = fastrand::Rng::with_seed(1);
        let pieces = [
            "a", "日", "\u{301}", "\r", "\n", "\t", "\x08", "\x7f", "\u{9b}", "\x1b7", "\x1b8", "\x1bM",
            "\x1bc",
        ];
        let modes = ["\x1b[?1049h", "\x1b[?1049l", "\x1b[?47h", "\x1b[?6h", "\x1b[?6l", "\x1b[41m"];
        let mut screen = Screen::new(Size::clamped(5, 4));
        for _ in 0..200_000 {
            let number = random.choice([0, 1, 2, 3, 5, 9, 300]).unwrap();
            let action = char::from(*random.choice(b"@ABCDEFGHJKLMPSTX`bdr").unwrap());
            match random.u8(..40) {
                0 => screen.resize(Size::clamped(random.u32(..8), random.u32(..8))),
                1 => screen.scroll_back(random.isize(-9..9)),
                2 => _ = screen.write(random.choice(modes).unwrap().as_bytes()),
                3..15 => _ = screen.write(format!("\x1b[{number};{}{action}", random.u8(..9)).as_bytes()),
                _ => _ = screen.write(random.choice(pieces).unwrap().as_bytes()),
            }
            for span in
                screen.update().into_iter().flat_map(|update| update.lines).flat_map(|line| line.spans)
            {
                assert!(!span.text.contains(char::is_control), "{:?}", span.text);
            }
        }
    }
}
