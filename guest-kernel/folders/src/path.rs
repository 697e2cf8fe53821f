//! Paths within a folder: names joined by `/`, as bytes. The folder itself has the empty path.

/// The longest path, as in Linux.
pub const MAX_LENGTH: usize = 4095;

pub fn join(dir: &[u8], path: &[u8]) -> Vec<u8> {
    if dir.is_empty() || path.is_empty() { [dir, path].concat() } else { [dir, b"/", path].concat() }
}

/// The directory and the name. The folder itself has neither.
pub fn split(path: &[u8]) -> Option<(&[u8], &[u8])> {
    match path.iter().rposition(|&byte| byte == b'/') {
        Some(slash) => Some((&path[..slash], &path[slash + 1..])),
        None if path.is_empty() => None,
        None => Some((b"", path)),
    }
}

/// The path itself, and then each directory above it, up to the folder.
pub fn ancestors(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::successors(Some(path), |path| split(path).map(|(dir, _)| dir))
}

pub fn names(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/').filter(|_| !path.is_empty())
}

/// Whether `name` can name an entry of a directory.
pub fn is_name(name: &[u8]) -> bool {
    !matches!(name, b"" | b"." | b"..") && !name.contains(&b'/') && !name.contains(&0)
}
