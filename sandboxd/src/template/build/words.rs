//! The quotes and variables of a Dockerfile's instructions, in the places where no shell reads them.

use crate::Error;

/// The most bytes that a text may expand to.
pub(super) const MAX_EXPANDED: usize = 1 << 20;
const MAX_NESTING: usize = 16;

/// Looks up a variable's value by its name.
type Lookup<'a> = &'a dyn Fn(&str) -> Option<String>;

fn invalid(text: &str, why: &str) -> Error {
    let start = format!("{text:.100}");
    Error::Invalid(format!("{start:?} {why}"))
}

/// Splits at spaces and takes the quotes off. A `$` that is quoted or escaped comes back as `\$`.
#[cfg(feature = "cli")]
pub(super) fn split(text: &str, escape: char) -> Result<Vec<String>, Error> {
    let mut words = Vec::new();
    let mut current_word: Option<String> = None;
    let mut open_quote = None;
    // Spaces inside `${...}` do not end a word.
    let mut open_braces = 0_u32;
    let mut characters = text.chars().peekable();
    while let Some(character) = characters.next() {
        if character.is_whitespace() && open_quote.is_none() && open_braces == 0 {
            words.extend(current_word.take());
            continue;
        }
        let word = current_word.get_or_insert_default();
        let is_escapable = |next: &char| match open_quote {
            None => true,
            Some('"') => ['"', '$', escape].contains(next),
            Some(_) => false,
        };
        if character == escape
            && let Some(escaped) = characters.next_if(is_escapable)
        {
            push_literal(word, escaped);
        } else if open_quote == Some(character) {
            open_quote = None;
        } else if open_quote.is_none() && matches!(character, '"' | '\'') {
            open_quote = Some(character);
        } else if open_quote == Some('\'') && character == '$' {
            push_literal(word, character);
        } else {
            if character == '{' && word.ends_with('$') && !word.ends_with("\\$") {
                open_braces += 1;
            } else if character == '}' {
                open_braces = open_braces.saturating_sub(1);
            }
            word.push(character);
        }
    }
    if open_quote.is_some() {
        return Err(invalid(text, "lacks a closing quote"));
    }
    words.extend(current_word);
    Ok(words)
}

/// Adds `character` in a form that [`expand`] leaves alone.
#[cfg(feature = "cli")]
fn push_literal(word: &mut String, character: char) {
    if character == '$' {
        word.push('\\');
    }
    word.push(character);
}

/// Replaces `$NAME`, and `${NAME}` with any of `:-`, `:+`, `:?`, `#`, `%` and `/`. `\$` is a dollar sign.
pub(super) fn expand(text: &str, lookup: Lookup<'_>) -> Result<String, Error> {
    let mut expanded = String::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once('$') {
        expanded.push_str(before.strip_suffix('\\').unwrap_or(before));
        let name = leading_name(after);
        let is_literal = before.ends_with('\\') || (name.is_empty() && !after.starts_with('{'));
        if is_literal {
            expanded.push('$');
            rest = after;
        } else if let Some(inside) = after.strip_prefix('{') {
            let end = closing_brace(inside).ok_or_else(|| invalid(text, "lacks a closing brace"))?;
            expanded.push_str(&expand_braces(&inside[..end], text, lookup)?);
            rest = &inside[end + 1..];
        } else {
            expanded.push_str(&lookup(name).unwrap_or_default());
            rest = &after[name.len()..];
        }
        if expanded.len() > MAX_EXPANDED {
            return Err(invalid(text, "grows past the limit of 1 MiB"));
        }
    }
    Ok(expanded + rest)
}

/// Expands what stands between `${` and `}`. An error quotes `whole_text`.
fn expand_braces(inside: &str, whole_text: &str, lookup: Lookup<'_>) -> Result<String, Error> {
    let name = leading_name(inside);
    let mut modifier = &inside[name.len()..];
    let mut value = lookup(name);
    if modifier.is_empty() {
        return Ok(value.unwrap_or_default());
    }
    if modifier.starts_with(['#', '%', '/']) {
        return edit(&value.unwrap_or_default(), modifier, whole_text, lookup);
    }
    // With a colon, an empty value counts as unset.
    if let Some(after_colon) = modifier.strip_prefix(':') {
        modifier = after_colon;
        value = value.filter(|value| !value.is_empty());
    }
    if let Some(default) = modifier.strip_prefix('-') {
        return match value {
            Some(value) => Ok(value),
            None => expand(default, lookup),
        };
    }
    if let Some(instead) = modifier.strip_prefix('+') {
        return match value {
            Some(_) => expand(instead, lookup),
            None => Ok(String::new()),
        };
    }
    if modifier.starts_with('?') {
        return value.ok_or_else(|| invalid(whole_text, "needs a variable that is not set"));
    }
    Err(invalid(whole_text, "has a form of ${...} other than :-, :+, :?, #, % and /"))
}

/// Takes a pattern off the value's start or end, or replaces text in it. A doubled operator takes as much as it can.
fn edit(value: &str, modifier: &str, whole_text: &str, lookup: Lookup<'_>) -> Result<String, Error> {
    /// Each place in the value is tried in turn.
    const MAX_BYTES: usize = 1024;
    let (operator, rest) = modifier.split_at(1);
    let is_greedy = rest.starts_with(operator);
    let operand = rest.strip_prefix(operator).unwrap_or(rest);
    let (pattern, new) = operand.split_once('/').filter(|_| operator == "/").unwrap_or((operand, ""));
    let pattern = expand(pattern, lookup)?;
    let new = expand(new, lookup)?;
    if value.len().max(pattern.len()).max(new.len()) > MAX_BYTES {
        return Err(invalid(whole_text, "edits text that is over the limit of 1 KiB"));
    }
    if operator == "/" {
        if pattern.is_empty() || pattern.contains(['*', '?']) {
            return Err(invalid(whole_text, "has a form of ${A/b/c} whose b is not plain text"));
        }
        return Ok(value.replacen(&pattern, &new, if is_greedy { usize::MAX } else { 1 }));
    }
    let glob = globset::Glob::new(&pattern)
        .map_err(|_| invalid(whole_text, "has a malformed pattern"))?
        .compile_matcher();
    let splits = (0..=value.len()).filter_map(|place| value.split_at_checked(place));
    let kept = splits.filter_map(|(start, end)| match operator {
        "#" => glob.is_match(start).then_some(end),
        _ => glob.is_match(end).then_some(start),
    });
    let chosen =
        if is_greedy { kept.min_by_key(|kept| kept.len()) } else { kept.max_by_key(|kept| kept.len()) };
    Ok(chosen.unwrap_or(value).into())
}

/// The variable's name that `text` starts with, which may be empty.
fn leading_name(text: &str) -> &str {
    let end = text.find(|character: char| !character.is_ascii_alphanumeric() && character != '_');
    &text[..end.unwrap_or(text.len())]
}

/// The offset of the `}` that matches a `{` just before `text`. `None` if there is none, or if braces nest too deep.
fn closing_brace(text: &str) -> Option<usize> {
    let mut depth = 1;
    for (offset, character) in text.char_indices() {
        match character {
            '{' if depth == MAX_NESTING => return None,
            '{' => depth += 1,
            '}' if depth == 1 => return Some(offset),
            '}' => depth -= 1,
            _ => {}
        }
    }
    None
}

#[cfg(all(test, feature = "cli"))]
mod tests {
    use super::*;

    fn words(text: &str) -> Result<Vec<String>, Error> {
        let lookup = |name: &str| match name {
            "A" => Some("a $A".to_owned()),
            "E" => Some(String::new()),
            "V" => Some("v1.2.3".to_owned()),
            _ => None,
        };
        split(text, '\\')?.iter().map(|word| expand(word, &lookup)).collect()
    }

    #[test]
    fn quotes_and_variables_mean_what_they_do_to_docker() {
        let found =
            words(r#"x="1 $A" '$A' \$A a\ b "" ${E:-${B-c d}}é ${A:+y}${E:+n}${E+z} 5$ "\d\"""#).unwrap();
        assert_eq!(found, ["x=1 a $A", "$A", "$A", "a b", "", "c dé", "yz", "5$", "\\d\""]);
    }

    #[test]
    fn a_value_can_be_cut_and_edited_as_in_a_shell() {
        let found = words("${V#v} ${V##*.} ${V%.*} ${V%%.*} ${V#x} ${V/./_} ${V//.} ${V:?}").unwrap();
        assert_eq!(found, ["1.2.3", "3", "v1.2", "v1", "v1.2.3", "v1_2.3", "v123", "v1.2.3"]);
    }

    #[test]
    fn what_is_unfinished_or_unknown_is_named() {
        for (text, why) in [
            ("'a", "quote"),
            ("${A", "brace"),
            ("${A^b}", "form"),
            ("${E:?no}", "not set"),
            (&"${A-".repeat(99), "brace"),
        ] {
            assert!(words(text).unwrap_err().to_string().contains(why), "{text}");
        }
    }
}
