//! Runs the process that builds a built-in template.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader};
use std::process::{Command, Stdio};

use super::Builtin;
use crate::Error;
use crate::error::Doing;

const QUOTED_LINES: usize = 20;

/// `on_line` gets each line of stdout and stderr. A failure quotes the last lines.
pub(crate) fn run(builtin: &Builtin, mut command: Command, on_line: impl Fn(&str)) -> Result<(), Error> {
    let (output, writer) = io::pipe().doing("make a pipe")?;
    command.stdin(Stdio::null()).stdout(writer.try_clone().doing("make a pipe")?).stderr(writer);
    let mut child = command.spawn().on("run", command.get_program().as_ref())?;
    // The output ends only once the command's copies of the pipe are closed too.
    drop(command);

    let mut last_lines = VecDeque::new();
    for line in BufReader::new(output).split(b'\n').map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line).into_owned();
        on_line(&line);
        if last_lines.len() == QUOTED_LINES {
            last_lines.pop_front();
        }
        last_lines.push_back(line);
    }
    if !child.wait().doing("wait for the build")?.success() {
        let quoted = Vec::from(last_lines).join("\n");
        return Err(Error::Build(format!("{}'s script ended with:\n{quoted}", builtin.name)));
    }
    Ok(())
}
