//! Makes a guest's output safe to show, and names safe to store.

use crate::Error;
pub(crate) use crate::error::explain;

const MAX_NAME: usize = 128;

/// The last `count` lines that are not blank, with control characters escaped so that none can drive a terminal.
pub(crate) fn last_lines(text: &str, count: usize) -> String {
    let lines: Vec<_> = text.lines().filter(|line| !line.trim().is_empty()).collect();
    let last = &lines[lines.len().saturating_sub(count)..];
    let escaped: Vec<_> = last.iter().map(|line| escape_controls(line.trim_end())).collect();
    escaped.join("\n")
}

fn escape_controls(line: &str) -> String {
    let mut escaped = String::new();
    for character in line.chars() {
        if character.is_control() {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// Returns `name` without surrounding spaces. `of` says what is named, such as "a tag", for the error.
pub(crate) fn check_name<'a>(of: &str, name: &'a str) -> Result<&'a str, Error> {
    let name = name.trim();
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    let is_valid =
        (1..=MAX_NAME).contains(&name.len()) && name.bytes().all(is_allowed) && !name.starts_with('.');
    if !is_valid {
        let rule = format!("1 to {MAX_NAME} letters, digits, '-', '_' or '.', and starts with no '.'");
        return Err(Error::Invalid(format!("the name of {of} is {rule}")));
    }
    Ok(name)
}

/// The number after `field` in a file of /proc such as `meminfo`, where sizes are in KiB.
#[cfg(feature = "cli")]
pub(crate) fn kib_field(text: &str, field: &str) -> Option<u64> {
    let (_, after_field) = text.split_once(field)?;
    after_field.split_whitespace().next()?.parse().ok()
}

/// 32 hex digits of the BLAKE3 hash, for use in file names.
pub(crate) fn hash(bytes: impl AsRef<[u8]>) -> String {
    blake3::hash(bytes.as_ref()).to_hex()[..32].to_owned()
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_last_lines_are_kept_and_control_characters_are_escaped() {
        assert_eq!(super::last_lines("a\r\n\r\nb\x1b[2J\r\nc\r\n", 2), "b\\u{1b}[2J\nc");
    }
}
