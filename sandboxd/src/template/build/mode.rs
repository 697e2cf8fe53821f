//! The modes that `--chmod` takes: octal, or symbolic as in `u=rwX,go=rX`.

use std::str::FromStr;

use crate::Error;

const ALL_BITS: u32 = 0o7777;
const EXECUTE_BITS: u32 = 0o111;

/// Changes, which are made in order.
#[derive(Debug)]
pub(super) struct Mode(Vec<Change>);

#[derive(Debug)]
struct Change {
    /// The bits of the classes that it is for.
    classes: u32,
    operator: char,
    bits: u32,
    /// `X`: execution too, for a directory or a file that anyone may execute already.
    is_searchable: bool,
}

impl Mode {
    pub(super) fn apply(&self, mut mode: u32, is_dir: bool) -> u32 {
        for change in &self.0 {
            let executes = change.is_searchable && (is_dir || mode & EXECUTE_BITS != 0);
            let bits = change.classes & if executes { change.bits | EXECUTE_BITS } else { change.bits };
            mode = match change.operator {
                '+' => mode | bits,
                '-' => mode & !bits,
                _ => mode & !change.classes | bits,
            };
        }
        mode
    }
}

impl FromStr for Mode {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        if let Ok(bits @ ..=ALL_BITS) = u32::from_str_radix(text, 8) {
            return Ok(Self(vec![Change { classes: ALL_BITS, operator: '=', bits, is_searchable: false }]));
        }
        let mut changes = Vec::new();
        for clause in text.split(',') {
            let invalid =
                || Error::Invalid(format!("the mode {text:.100} is neither octal nor like u=rwX,go=rX"));
            read_clause(clause, &mut changes).ok_or_else(invalid)?;
        }
        Ok(Self(changes))
    }
}

fn read_clause(clause: &str, changes: &mut Vec<Change>) -> Option<()> {
    let (who, actions) = clause.split_at(clause.find(['+', '-', '='])?);
    let mut classes = if who.is_empty() { ALL_BITS } else { 0 };
    for letter in who.chars() {
        classes |= match letter {
            'u' => 0o4700,
            'g' => 0o2070,
            'o' => 0o1007,
            'a' => ALL_BITS,
            _ => return None,
        };
    }
    for letter in actions.chars() {
        match letter {
            '+' | '-' | '=' => {
                changes.push(Change { classes, operator: letter, bits: 0, is_searchable: false })
            }
            'r' => changes.last_mut()?.bits |= 0o444,
            'w' => changes.last_mut()?.bits |= 0o222,
            'x' => changes.last_mut()?.bits |= EXECUTE_BITS,
            's' => changes.last_mut()?.bits |= 0o6000,
            't' => changes.last_mut()?.bits |= 0o1000,
            'X' => changes.last_mut()?.is_searchable = true,
            _ => return None,
        }
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn modes_mean_what_they_do_to_chmod() {
        for (text, before, is_dir, after) in [
            ("0755", 0o4600, false, 0o755),
            ("+x", 0o644, false, 0o755),
            ("u=rwX,go=rX", 0o600, true, 0o755),
            ("u=rwX,go=rX", 0o666, false, 0o644),
            ("a+rX", 0o700, false, 0o755),
            ("g+s-w,o=", 0o777, true, 0o2750),
        ] {
            assert_eq!(text.parse::<Mode>().unwrap().apply(before, is_dir), after, "{text}");
        }
        for text in ["", "10000", "u", "u+z", "x+r", "u+r,"] {
            assert!(text.parse::<Mode>().is_err(), "{text}");
        }
    }
}
