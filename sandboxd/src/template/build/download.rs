//! Fetches what an ADD names by URL. A sandbox of `base` does it, so the build's network rules hold.

use percent_encoding::percent_decode_str;

use super::Remote;
use super::source::Source;
use super::unpacker::TIMEOUT;
use crate::template::builtin::BASE;
use crate::{Cache, Command, Error, Options, Sandbox, text};

/// What the sandbox has afterwards: the file, or the repository's directory.
pub(super) const DOWNLOADED: &str = "/download/*";
const SCRIPT: &str = include_str!("download.sh");
/// BuildKit's name for a file whose URL has none.
const UNNAMED: &str = "__unnamed__";
const QUOTED_LINES: usize = 5;

pub(super) fn is_url(source: &str) -> bool {
    ["http://", "https://", "git://", "git@", "ssh://"].iter().any(|start| source.starts_with(start))
}

/// The arguments of download.sh.
fn arguments(url: &str, remote: &Remote) -> Vec<String> {
    let (url, fragment) = url.split_once('#').unwrap_or((url, ""));
    if url.starts_with("http") && !url.ends_with(".git") {
        let path = url.split('?').next().and_then(|url| url.splitn(4, '/').nth(3)).unwrap_or_default();
        let path = percent_decode_str(path).decode_utf8_lossy();
        let name = path.rsplit('/').next().filter(|name| !matches!(*name, "" | "." | ".."));
        return ["file", url, name.unwrap_or(UNNAMED)].map(String::from).into();
    }
    let (reference, subdirectory) = fragment.split_once(':').unwrap_or((fragment, ""));
    let reference = if reference.is_empty() { "HEAD" } else { reference };
    ["git", url, reference, subdirectory, &remote.keeps_git_dir.to_string()].map(String::from).into()
}

/// A checksum is `sha256:HEX` for a file, and the start of a commit's id for a repository.
pub(super) fn fetch(cache: &Cache, options: &Options, url: &str, remote: &Remote) -> Result<Source, Error> {
    let arguments = arguments(url, remote);
    let sandbox = Sandbox::create(&BASE.template(cache)?, &options.clone().cold(true).hostname("build"))?;
    let command = Command::new("sh").args(["-c", SCRIPT, "sh"]).args(&arguments).user("0");
    let output = sandbox.call(Some(TIMEOUT), |agent| command.output(agent))?;
    if !output.status.success() {
        let why = text::last_lines(&String::from_utf8_lossy(&output.stderr), QUOTED_LINES);
        return Err(Error::Build(format!("cannot download: {why}")));
    }
    let checksum = text::last_lines(&String::from_utf8_lossy(&output.stdout), 1);
    if let Some(expected) = remote.checksum.as_deref().map(str::to_ascii_lowercase) {
        let is_abbreviated =
            !checksum.contains(':') && !expected.is_empty() && checksum.starts_with(&expected);
        if checksum != expected && !is_abbreviated {
            return Err(Error::Build(format!("has the checksum {checksum}, and not {expected:.100}")));
        }
    }
    Ok(Source::Downloaded { sandbox: sandbox.into(), checksum: format!("{checksum} {:?}", &arguments[2..]) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_names_a_file_or_a_part_of_a_repository() {
        let split = |url| arguments(url, &Remote::default()).join(" ");
        assert_eq!(
            split("https://a.test/x/b%20c.tgz?d=/e#f"),
            "file https://a.test/x/b%20c.tgz?d=/e b c.tgz"
        );
        assert_eq!(split("https://a.test"), "file https://a.test __unnamed__");
        assert_eq!(split("https://a.test/x%2f.."), "file https://a.test/x%2f.. __unnamed__");
        assert_eq!(split("https://a.test/r.git#v1:docs"), "git https://a.test/r.git v1 docs false");
        assert_eq!(split("git@a.test:r.git"), "git git@a.test:r.git HEAD  false");
    }
}
