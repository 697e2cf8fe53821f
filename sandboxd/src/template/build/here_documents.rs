//! Takes the here-documents out of a Dockerfile, as its parser knows them only at the start of a RUN.

use std::collections::VecDeque;

use crate::Error;

/// Stands in an instruction for the `<<` of each document that was taken out.
pub(super) const MARK: char = '\u{e000}';

#[derive(Debug, PartialEq)]
pub(super) struct HereDocument {
    /// The word that ends it.
    pub name: String,
    /// Whether the name has no quotes, which lets variables be expanded.
    pub expands: bool,
    strips_tabs: bool,
    lines: Vec<String>,
}

impl HereDocument {
    /// `word` is what follows `<<`.
    fn starting_with(word: &str) -> Option<Self> {
        let quoted = word.strip_prefix('-').unwrap_or(word).trim_start();
        let quoted = &quoted
            [..quoted.find(|c: char| c.is_whitespace() || ";&|<>()".contains(c)).unwrap_or(quoted.len())];
        let name = quoted.replace(['"', '\'', '\\'], "");
        let document =
            Self { expands: name == quoted, name, strips_tabs: word.starts_with('-'), lines: Vec::new() };
        (!document.name.is_empty()).then_some(document)
    }

    fn stripped<'a>(&self, line: &'a str) -> &'a str {
        if self.strips_tabs { line.trim_start_matches('\t') } else { line }
    }

    pub(super) fn text(&self) -> String {
        self.lines.iter().flat_map(|line| [self.stripped(line), "\n"]).collect()
    }
}

/// Returns the Dockerfile with a blank line for each that was taken, and the documents in their order.
pub(super) fn take_out(text: &str, escape: char) -> Result<(String, VecDeque<HereDocument>), Error> {
    if text.contains(MARK) {
        return Err(Error::Invalid(format!("the character {} is not allowed", MARK.escape_unicode())));
    }
    let mut rest = String::new();
    let mut documents = VecDeque::new();
    let is_blank = |line: &str| line.trim().is_empty() || line.trim_start().starts_with('#');
    let mut lines = (1..).zip(text.lines());
    while let Some((number, mut line)) = lines.next() {
        let keyword = line.split_whitespace().next().unwrap_or_default().to_ascii_uppercase();
        let mut scanner = matches!(keyword.as_str(), "RUN" | "COPY" | "ADD").then(Scanner::default);
        let mut is_first = true;
        loop {
            match scanner.as_mut().filter(|_| !is_blank(line)) {
                Some(scanner) => rest += &scanner.mark(line),
                None => rest += line,
            }
            rest.push('\n');
            let goes_on = if is_blank(line) { !is_first } else { line.trim_end().ends_with(escape) };
            let Some((_, next)) = goes_on.then(|| lines.next()).flatten() else { break };
            line = next;
            is_first = false;
        }
        for mut document in scanner.into_iter().flat_map(|scanner| scanner.found) {
            loop {
                let unended = || {
                    Error::Invalid(format!(
                        "line {number}: no line ends the here-document {:.100}",
                        document.name
                    ))
                };
                let (_, line) = lines.next().ok_or_else(unended)?;
                rest.push('\n');
                if document.stripped(line).trim_end() == document.name {
                    break;
                }
                document.lines.push(line.into());
            }
            documents.push_back(document);
        }
    }
    Ok((rest, documents))
}

/// Reads the lines of one instruction.
#[derive(Default)]
struct Scanner {
    open_quote: Option<char>,
    /// Within `$((...))`, `<<` is a shift.
    is_arithmetic: bool,
    found: Vec<HereDocument>,
}

impl Scanner {
    fn mark(&mut self, line: &str) -> String {
        let mut marked = String::new();
        let mut rest = line;
        while let Some(character) = rest.chars().next() {
            let is_plain = self.open_quote.is_none();
            if is_plain
                && !self.is_arithmetic
                && !marked.ends_with('<')
                && let Some(word) = rest.strip_prefix("<<")
                && let Some(document) = HereDocument::starting_with(word)
            {
                self.found.push(document);
                marked.push(MARK);
                rest = word;
                continue;
            }
            let mut length = character.len_utf8();
            match character {
                '\\' if self.open_quote != Some('\'') => {
                    length += rest[1..].chars().next().map_or(0, char::len_utf8)
                }
                '"' | '\'' if is_plain => self.open_quote = Some(character),
                _ if self.open_quote == Some(character) => self.open_quote = None,
                '(' | ')' if is_plain && rest[1..].starts_with(character) => {
                    self.is_arithmetic = character == '('
                }
                _ => {}
            }
            marked += &rest[..length];
            rest = &rest[length..];
        }
        marked
    }
}
