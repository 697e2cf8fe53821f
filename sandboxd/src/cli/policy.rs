//! `sandboxd policy`: explains a policy's decisions, and suggests a policy.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use egressd::suggest::Suggestion;

use super::{Failure, output, remote, say};
use crate::daemon::MAX_AUDIT_RECORDS;
use crate::error::Doing;
use crate::text::check_name;

/// Far above the longest record.
const MAX_LINE_BYTES: u64 = 1 << 20;

#[derive(clap::Subcommand)]
pub(super) enum Action {
    /// Say whether a policy allows a URL, and why; exit with 1 for a denial
    Check {
        /// The policy's TOML file
        file: PathBuf,
        /// The URL to check, such as https://example.com/path or tcp://example.com:22
        url: String,
        /// The HTTP method to check
        #[arg(long, short = 'X', default_value = "GET")]
        method: String,
    },
    /// Print the narrowest policy that allows what sandboxes did
    Suggest {
        /// A file of --audit-log's, - for stdin, or a sandbox of the daemon's
        #[arg(required = true, value_name = "LOG|ID")]
        sources: Vec<PathBuf>,
    },
}

pub(super) fn perform(action: Action) -> Result<u8, Failure> {
    match action {
        Action::Check { file, url, method } => {
            let decision = egressd::flags::read_policy(&file)?.explain(&url, &method)?;
            output::line(&decision)?;
            Ok(if decision.is_allowed() { 0 } else { 1 })
        }
        Action::Suggest { sources } => suggest(&sources).map(|()| 0),
    }
}

fn suggest(sources: &[PathBuf]) -> Result<(), Failure> {
    let mut suggestion = Suggestion::default();
    for source in sources {
        let sandbox =
            source.to_str().filter(|typed| !source.exists() && check_name("a sandbox", typed).is_ok());
        match sandbox {
            _ if source == Path::new("-") => add_log(&mut suggestion, io::stdin().lock(), "stdin".as_ref())?,
            Some(typed) => add_sandbox(&mut suggestion, typed)?,
            None => add_log(&mut suggestion, BufReader::new(File::open(source).on("read", source)?), source)?,
        }
    }
    if suggestion.omitted > 0 {
        say(&format!(
            "{} decisions came too fast to be logged, so a rule may be missing",
            suggestion.omitted
        ));
    }
    if suggestion.refused > 0 {
        say(&format!("{} attempts were denied or failed, and add no rule", suggestion.refused));
    }
    Ok(output::line(suggestion.to_toml())?)
}

fn add_sandbox(suggestion: &mut Suggestion, typed: &str) -> Result<(), Failure> {
    let records = remote::audit_records(typed).map_err(|error| {
        format!("{typed} is no file, and as a sandbox: {}", crate::text::explain(&*error))
    })?;
    if records.len() >= MAX_AUDIT_RECORDS {
        say(&format!(
            "the daemon has kept only the last {MAX_AUDIT_RECORDS} decisions of {typed}; its --audit-log has all"
        ));
    }
    records.iter().for_each(|record| suggestion.add(record));
    Ok(())
}

fn add_log(suggestion: &mut Suggestion, mut log: impl BufRead, name: &Path) -> Result<(), Failure> {
    for number in 1.. {
        let mut line = Vec::new();
        if log.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line).on("read", name)? == 0 {
            break;
        }
        let line = String::from_utf8_lossy(&line);
        let line = line.trim_start_matches('\u{feff}').trim();
        if line.is_empty() {
            continue;
        }
        let record = serde_json::from_str(line).map_err(|_| {
            format!("{}: line {number} is not a record of an audit log, in UTF-8", name.display())
        })?;
        suggestion.add(&record);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_may_have_been_saved_on_windows_and_a_bad_line_is_named() {
        let record = r#"{"kind":"connection","allowed":true,"host":"a.test","port":443,"reason":""}"#;
        let mut suggestion = Suggestion::default();
        let log = format!("\u{feff}{record}\r\n\r\n{{\"kind");
        let error = add_log(&mut suggestion, log.as_bytes(), "log".as_ref()).unwrap_err();
        assert!(error.to_string().starts_with("log: line 3 is not"));
        assert_eq!(suggestion.to_toml(), "version = 1\nallow = [\n    \"https://a.test\",\n]");
    }
}
