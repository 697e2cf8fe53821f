//! A Dockerfile's quotes and variables. No shell reads either.

use crate::Error;

pub(super) const MAX_EXPANDED: usize = 1 << 20;
const MAX_NESTING: usize = 16;

fn invalid<T>(text: &str, why: &str) -> Result<T, Error> {
    Err(Error::Invalid(format!("{:?} {why}", format!("{text:.100}"))))
}

/// Splits at spaces and takes the quotes off. A `$` that is to stay itself comes back as `\$`.
pub(super) fn split(text: &str, escape: char) -> Result<Vec<String>, Error> {
    let (mut words, mut word, mut quote, mut braces) = (Vec::new(), None::<String>, None, 0_u32);
    let mut characters = text.chars().peekable();
    while let Some(c) = characters.next() {
        if c.is_whitespace() && quote.is_none() && braces == 0 {
            words.extend(word.take());
            continue;
        }
        let word = word.get_or_insert_default();
        let escapable =
            |next: &char| quote.is_none() || quote == Some('"') && ['"', '$', escape].contains(next);
        match (c, quote, if c == escape { characters.next_if(escapable) } else { None }) {
            (_, _, Some('$')) | ('$', Some('\''), _) => word.push_str("\\$"),
            (_, _, Some(escaped)) => word.push(escaped),
            ('"' | '\'', None, _) => quote = Some(c),
            _ if quote == Some(c) => quote = None,
            _ => {
                braces += u32::from(c == '{' && word.ends_with('$') && !word.ends_with("\\$"));
                braces = braces.saturating_sub(u32::from(c == '}'));
                word.push(c);
            }
        }
    }
    words.extend(word);
    if quote.is_some() { invalid(text, "lacks a closing quote") } else { Ok(words) }
}

/// Replaces `$NAME`, `${NAME}`, `${NAME:-default}` and `${NAME:+instead}`. `\$` is a dollar sign.
pub(super) fn expand(text: &str, known: &dyn Fn(&str) -> Option<String>) -> Result<String, Error> {
    let (mut done, mut rest) = (String::new(), text);
    let name_length =
        |text: &str| text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(text.len());
    while let Some((before, after)) = rest.split_once('$') {
        done += before.strip_suffix('\\').unwrap_or(before);
        rest = after;
        if before.ends_with('\\') || !after.starts_with('{') && name_length(after) == 0 {
            done.push('$');
        } else if let Some(inside) = after.strip_prefix('{') {
            let mut depth = 1;
            let end = inside.find(|c| {
                depth = depth + usize::from(c == '{') - usize::from(c == '}');
                depth == 0 || depth > MAX_NESTING
            });
            let Some(end) = end.filter(|_| depth == 0) else { return invalid(text, "lacks a closing brace") };
            let (name, modifier) = inside[..end].split_at(name_length(inside));
            let value = known(name).filter(|value| !(value.is_empty() && modifier.starts_with(':')));
            done += &match (modifier.strip_prefix(':').unwrap_or(modifier).split_at_checked(1), value) {
                (Some(("-", other)), None) | (Some(("+", other)), Some(_)) => expand(other, known)?,
                (Some(("-" | "+", _)), value) => value.unwrap_or_default(),
                (_, value) if modifier.is_empty() => value.unwrap_or_default(),
                _ => return invalid(text, "has a form of ${...} other than :- and :+"),
            };
            rest = &inside[end + 1..];
        } else {
            let name;
            (name, rest) = after.split_at(name_length(after));
            done += &known(name).unwrap_or_default();
        }
        if done.len() > MAX_EXPANDED {
            return invalid(text, "grows past the limit of 1 MiB");
        }
    }
    Ok(done + rest)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(text: &str) -> Result<Vec<String>, Error> {
        let known =
            |name: &str| [("A", "a $A"), ("E", "")].iter().find(|it| it.0 == name).map(|it| it.1.into());
        split(text, '\\')?.iter().map(|word| expand(word, &known)).collect()
    }

    #[test]
    fn quotes_and_variables_mean_what_they_do_to_docker() {
        let found =
            words(r#"x="1 $A" '$A' \$A a\ b "" ${E:-${B-c d}}é ${A:+y}${E:+n}${E+z} 5$ "\d\"""#).unwrap();
        assert_eq!(found, ["x=1 a $A", "$A", "$A", "a b", "", "c dé", "yz", "5$", "\\d\""]);
    }

    #[test]
    fn what_is_unfinished_or_unknown_is_named() {
        for (text, why) in
            [("'a", "quote"), ("${A", "brace"), ("${A%b}", "form"), (&"${A-".repeat(99), "brace")]
        {
            assert!(words(text).unwrap_err().to_string().contains(why), "{text}");
        }
    }
}
