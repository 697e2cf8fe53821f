//! Paths. Servers disagree on what a path means, so a rule that grants takes the narrowest reading of
//! it, and a rule that denies the widest.

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Path {
    /// Without dot segments, and with only the escapes that change its meaning.
    normal: String,
    had_dots: bool,
    /// The segments as the most lenient server sees them. `None` if it might climb out of a directory.
    lenient: Option<Vec<Vec<u8>>>,
}

impl Path {
    pub fn new(raw: &str) -> Self {
        let decoded =
            unescape(raw.as_bytes(), |byte| byte.is_ascii_alphanumeric() || b"-._~".contains(&byte));
        let decoded = String::from_utf8_lossy(&decoded);
        let mut kept = Vec::new();
        let mut had_dots = false;
        let mut ends_in_dots = false;
        for segment in decoded.strip_prefix('/').unwrap_or(&decoded).split('/') {
            ends_in_dots = matches!(segment, "." | "..");
            had_dots |= ends_in_dots;
            match segment {
                "." => {}
                ".." => {
                    kept.pop();
                }
                _ => kept.push(segment),
            }
        }
        if ends_in_dots {
            kept.push("");
        }
        let normal = format!("/{}", kept.join("/"));
        Self { lenient: lenient(&normal), normal, had_dots }
    }

    pub fn as_str(&self) -> &str {
        &self.normal
    }

    /// What to send in place of the guest's path, so that the server resolves no dots itself.
    pub fn rewritten(&self) -> Option<&str> {
        self.had_dots.then_some(&self.normal)
    }

    pub fn is_ambiguous(&self) -> bool {
        self.lenient.is_none()
    }

    pub fn is_surely_under(&self, prefix: &Self) -> bool {
        let rest = self.normal.strip_prefix(&prefix.normal);
        !self.is_ambiguous() && rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }

    pub fn may_be_under(&self, prefix: &Self) -> bool {
        match (&self.lenient, &prefix.lenient) {
            (Some(path), Some(prefix)) => path.starts_with(prefix),
            _ => true,
        }
    }
}

fn lenient(path: &str) -> Option<Vec<Vec<u8>>> {
    let decode = |bytes: &[u8]| unescape(bytes, |_| true);
    // A chain of servers may decode a path several times. More than three layers count as ambiguous.
    let decoded = decode(&decode(&decode(path.as_bytes())));
    // 0xc0 and 0xc1 start overlong spellings of ASCII.
    if decode(&decoded) != decoded || decoded.iter().any(|byte| matches!(byte, 0 | 0xc0 | 0xc1)) {
        return None;
    }
    let mut segments = Vec::new();
    for segment in decoded.split(|byte| b"/\\".contains(byte)) {
        match segment.split(|byte| b";?#".contains(byte)).next()?.trim_ascii() {
            b".." => return None,
            b"" | b"." => {}
            segment => segments.push(segment.to_ascii_lowercase()),
        }
    }
    Some(segments)
}

fn hex_byte(high: u8, low: u8) -> Option<u8> {
    let high = char::from(high).to_digit(16)?;
    let low = char::from(low).to_digit(16)?;
    u8::try_from(high * 16 + low).ok()
}

/// Decodes the escapes of `wanted` bytes, and puts the others in upper case.
fn unescape(mut rest: &[u8], wanted: impl Fn(u8) -> bool) -> Vec<u8> {
    let mut out = Vec::with_capacity(rest.len());
    while let [first, tail @ ..] = rest {
        rest = tail;
        if let (b'%', [high, low, tail @ ..]) = (first, tail)
            && let Some(byte) = hex_byte(*high, *low)
        {
            rest = tail;
            if wanted(byte) {
                out.push(byte);
            } else {
                out.extend([b'%', high.to_ascii_uppercase(), low.to_ascii_uppercase()]);
            }
        } else {
            out.push(*first);
        }
    }
    out
}
