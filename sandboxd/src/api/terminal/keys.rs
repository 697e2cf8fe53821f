//! Turns a browser's keys into the bytes that xterm would send.

use super::messages::KeyPress;

const ESCAPE: char = '\x1b';

/// Empty for a key that sends nothing. `application_cursor` is the mode in which full-screen programs want the arrows.
pub(super) fn encode(press: &KeyPress, application_cursor: bool) -> String {
    let modifiers = 1 + u8::from(press.shift) + 2 * u8::from(press.alt) + 4 * u8::from(press.ctrl);
    let lettered = |letter: char, has_ss3_form: bool| match modifiers {
        1 if has_ss3_form => format!("{ESCAPE}O{letter}"),
        1 => format!("{ESCAPE}[{letter}"),
        _ => format!("{ESCAPE}[1;{modifiers}{letter}"),
    };
    let numbered = |number: u8| match modifiers {
        1 => format!("{ESCAPE}[{number}~"),
        _ => format!("{ESCAPE}[{number};{modifiers}~"),
    };
    match press.key.as_str() {
        "ArrowUp" => lettered('A', application_cursor),
        "ArrowDown" => lettered('B', application_cursor),
        "ArrowRight" => lettered('C', application_cursor),
        "ArrowLeft" => lettered('D', application_cursor),
        "Home" => lettered('H', application_cursor),
        "End" => lettered('F', application_cursor),
        "F1" => lettered('P', true),
        "F2" => lettered('Q', true),
        "F3" => lettered('R', true),
        "F4" => lettered('S', true),
        "Insert" => numbered(2),
        "Delete" => numbered(3),
        "PageUp" => numbered(5),
        "PageDown" => numbered(6),
        "F5" => numbered(15),
        "F6" => numbered(17),
        "F7" => numbered(18),
        "F8" => numbered(19),
        "F9" => numbered(20),
        "F10" => numbered(21),
        "F11" => numbered(23),
        "F12" => numbered(24),
        "Tab" if press.shift => format!("{ESCAPE}[Z"),
        _ => match character(press) {
            Some(character) if press.alt => format!("{ESCAPE}{character}"),
            Some(character) => character.into(),
            None => String::new(),
        },
    }
}

fn character(press: &KeyPress) -> Option<char> {
    let typed = match press.key.as_str() {
        "Enter" => return Some('\r'),
        "Tab" => return Some('\t'),
        "Escape" => return Some(ESCAPE),
        "Backspace" => return Some(if press.ctrl { '\x08' } else { '\x7f' }),
        // Any other name is more than one character.
        key => key.parse().ok()?,
    };
    if !press.ctrl {
        return Some(typed);
    }
    Some(match typed {
        ' ' | '@'..='_' | 'a'..='z' => char::from(u8::try_from(typed).ok()? & 0x1f),
        '/' => '\x1f',
        '?' => '\x7f',
        other => other,
    })
}

/// Control characters are dropped, as they could end the paste early and have its rest run as commands.
pub(super) fn encode_paste(text: &str, is_bracketed: bool) -> String {
    let mut text = text.replace("\r\n", "\r").replace('\n', "\r");
    text.retain(|character| !character.is_control() || matches!(character, '\r' | '\t'));
    if is_bracketed { format!("{ESCAPE}[200~{text}{ESCAPE}[201~") } else { text }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(name: &str) -> KeyPress {
        KeyPress { key: name.into(), ..KeyPress::default() }
    }

    #[test]
    fn keys_send_what_xterm_sends() {
        let cases = [
            (key("é"), "é"),
            (key("Enter"), "\r"),
            (key("ArrowUp"), "\x1b[A"),
            (key("F1"), "\x1bOP"),
            (key("Delete"), "\x1b[3~"),
            (key("CapsLock"), ""),
            (KeyPress { ctrl: true, ..key("c") }, "\x03"),
            (KeyPress { ctrl: true, ..key(" ") }, "\0"),
            (KeyPress { ctrl: true, ..key("ArrowLeft") }, "\x1b[1;5D"),
            (KeyPress { alt: true, ..key("b") }, "\x1bb"),
            (KeyPress { shift: true, ..key("Tab") }, "\x1b[Z"),
        ];
        for (press, bytes) in cases {
            assert_eq!(encode(&press, false), bytes, "{}", press.key);
        }
        assert_eq!(encode(&key("ArrowUp"), true), "\x1bOA");
    }

    #[test]
    fn pasted_text_cannot_end_its_own_paste() {
        assert_eq!(encode_paste("a\x1b[201~\r\nb\n", true), "\x1b[200~a[201~\rb\r\x1b[201~");
    }
}
