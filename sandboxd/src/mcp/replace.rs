//! Replaces text in a file's contents. A model writes LF and no byte order mark, whatever the file has.

pub(super) const MAX_EDITED_BYTES: usize = 4 << 20;
const BYTE_ORDER_MARK: char = '\u{feff}';

pub(super) struct Replaced {
    pub text: String,
    pub count: usize,
}

/// LF and CRLF match each other. `new` gets CRLF if most of the file's lines have it, and no other byte changes.
pub(super) fn replace(file: &str, old: &str, new: &str, all: bool) -> Result<Replaced, String> {
    let body = without_mark(file);
    let searched = with_lf(body);
    let old = with_lf(without_mark(old));
    check_occurrences(&searched, &old, all)?;

    // Where `searched` has an LF that has lost its CR.
    let shortened: Vec<usize> = body.match_indices("\r\n").enumerate().map(|(n, (at, _))| at - n).collect();
    let in_body = |at: usize| at + shortened.partition_point(|&lf| lf < at);
    let uses_crlf = shortened.len() * 2 > searched.matches('\n').count();
    let new = without_mark(new);
    let new = if uses_crlf { with_lf(new).replace('\n', "\r\n") } else { new.to_owned() };

    let mut text = file[..file.len() - body.len()].to_owned();
    let mut count = 0;
    let mut copied = 0;
    for (at, _) in searched.match_indices(&old) {
        text += &body[copied..in_body(at)];
        text += &new;
        copied = in_body(at + old.len());
        count += 1;
        check_size(&text)?;
    }
    text += &body[copied..];
    check_size(&text)?;
    Ok(Replaced { text, count })
}

fn check_occurrences(text: &str, old: &str, all: bool) -> Result<(), String> {
    if old.is_empty() {
        return Err("old_text is empty; use write_file to write a whole file".into());
    }
    let (Some(first), Some(last)) = (text.find(old), text.rfind(old)) else {
        return Err(
            "old_text does not occur in the file; it must match exactly, with its spaces and tabs".into()
        );
    };
    if first == last || all {
        return Ok(());
    }
    let line = |at: usize| text[..at].matches('\n').count() + 1;
    Err(format!(
        "old_text occurs more than once, first on line {} and last on line {}; add the text around it, or set replace_all",
        line(first),
        line(last)
    ))
}

fn check_size(text: &str) -> Result<(), String> {
    if text.len() > MAX_EDITED_BYTES {
        return Err("the edited file would be over the limit of 4 MiB; use run_command".into());
    }
    Ok(())
}

fn without_mark(text: &str) -> &str {
    text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text)
}

fn with_lf(text: &str) -> String {
    text.replace("\r\n", "\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn line_ends_and_the_byte_order_mark_stay() {
        for (file, old, new, expected) in [
            ("a\r\nb\r\nc\r\n", "a\nb", "x\ny\r\nz", "x\r\ny\r\nz\r\nc\r\n"),
            ("a\r\nb\r\nc", "\nb\r\n", "", "ac"),
            ("é\r\nb\nc\nd\r\ne\n", "d", "x\ny", "é\r\nb\nc\nx\ny\r\ne\n"),
            ("\u{feff}a", "\u{feff}a", "b", "\u{feff}b"),
            ("\u{feff}a", "a", "\u{feff}b", "\u{feff}b"),
        ] {
            assert_eq!(replace(file, old, new, false).unwrap().text, expected);
        }
    }

    #[test]
    fn occurrences_that_overlap_are_ambiguous() {
        assert!(replace("aaa", "aa", "b", false).is_err_and(|why| why.contains("more than once")));
    }

    #[test]
    fn a_huge_result_is_refused_before_it_is_made() {
        let mebibyte = "a".repeat(1 << 20);
        assert!(replace(&mebibyte, "a", &mebibyte, true).is_err_and(|why| why.contains("over the limit")));
    }
}
