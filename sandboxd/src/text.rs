//! Makes errors and a guest's words fit to be shown, and names fit to be stored.

const MAX_NAME: usize = 128;

/// An error and all of its causes.
pub(crate) fn explain(error: &dyn std::error::Error) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

/// The last `count` lines, unable to drive a terminal.
pub(crate) fn last_lines(text: &str, count: usize) -> String {
    let lines: Vec<_> = text.lines().filter(|line| !line.trim().is_empty()).collect();
    let escape = |c: char| if c.is_control() { c.escape_default().collect() } else { String::from(c) };
    let kept = lines[lines.len().saturating_sub(count)..].iter();
    kept.map(|line| line.trim_end().chars().map(escape).collect::<String>()).collect::<Vec<_>>().join("\n")
}

/// Returns it without stray spaces.
pub(crate) fn check_name<'a>(of: &str, name: &'a str) -> Result<&'a str, crate::Error> {
    let name = name.trim();
    let fit = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    if (1..=MAX_NAME).contains(&name.len()) && name.bytes().all(fit) && !name.starts_with('.') {
        return Ok(name);
    }
    let rule = format!("1 to {MAX_NAME} letters, digits, '-', '_' or '.', and starts with no '.'");
    Err(crate::Error::Invalid(format!("the name of {of} is {rule}")))
}

/// Short, and fit for a file's name.
pub(crate) fn hash(bytes: impl AsRef<[u8]>) -> String {
    blake3::hash(bytes.as_ref()).to_hex()[..32].to_owned()
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_end_is_kept_and_escapes_are_disarmed() {
        assert_eq!(super::last_lines("a\r\n\r\nb\x1b[2J\r\nc\r\n", 2), "b\\u{1b}[2J\nc");
    }
}
