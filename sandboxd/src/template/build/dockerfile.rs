//! Reads a single-stage Dockerfile as a recipe's steps.

use std::collections::BTreeMap;
use std::path::Path;

use parse_dockerfile::{Command, Flag, Instruction, RunInstruction, Source, UnescapedString};

use super::words::{expand, split};
use super::{Files, Step};
use crate::Error;

const ARCHIVES: [&str; 6] = [".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".tar.zst"];

struct Reader<'a> {
    folder: &'a Path,
    /// The values that the caller gave for ARGs.
    given: &'a BTreeMap<String, String>,
    /// The values of the ARGs that come before FROM.
    global: BTreeMap<String, String>,
    escape: char,
    shell: Vec<String>,
    from: Option<String>,
    steps: Vec<Step>,
}

fn unsupported<T>(what: &str) -> Result<T, Error> {
    Err(Error::Invalid(format!(
        "{what} is not supported; build the image with Docker, and give it to --image"
    )))
}

fn texts(words: &[UnescapedString<'_>]) -> Vec<String> {
    words.iter().map(|word| word.value.to_string()).collect()
}

fn is_url_or_archive(source: &Source<'_>) -> bool {
    let Source::Path(path) = source else {
        return false;
    };
    path.value.contains("://") || ARCHIVES.iter().any(|extension| path.value.ends_with(extension))
}

/// Returns what FROM names, and the steps. COPY reads from `folder`, and `given` are the values of ARGs.
pub(crate) fn parse(
    text: &str,
    folder: &Path,
    given: &BTreeMap<String, String>,
) -> Result<(String, Vec<Step>), Error> {
    let text = text.replace("\r\n", "\n");
    let file = parse_dockerfile::parse(&text).map_err(|error| Error::Invalid(error.to_string()))?;
    let escape = file.parser_directives.escape.as_ref().map_or('\\', |escape| escape.value.value);
    let mut reader = Reader {
        folder,
        given,
        global: BTreeMap::from([("TARGETARCH".into(), "amd64".into()), ("TARGETOS".into(), "linux".into())]),
        escape,
        shell: vec!["/bin/sh".into(), "-c".into()],
        from: None,
        steps: Vec::new(),
    };
    for instruction in &file.instructions {
        reader.read(instruction)?;
    }
    Ok((reader.from.unwrap_or_default(), reader.steps))
}

impl Reader<'_> {
    fn read(&mut self, instruction: &Instruction<'_>) -> Result<(), Error> {
        match instruction {
            Instruction::From(_) if self.from.is_some() => return unsupported("a second FROM"),
            Instruction::From(from) => self.from = Some(self.expand_globals(&self.word(&from.image)?)?),
            Instruction::Arg(argument) => {
                for word in split(&argument.arguments.value, self.escape)? {
                    self.argument(&word)?;
                }
            }
            Instruction::Env(env) => self.steps.push(Step::Env(self.variables(&env.arguments.value)?)),
            Instruction::Run(run) => self.steps.push(self.run(run)?),
            Instruction::Copy(copy) => self.copy(&copy.options, &copy.src, &copy.dest)?,
            Instruction::Add(add) => {
                if add.src.iter().any(is_url_or_archive) {
                    return unsupported("ADD of a URL or an archive");
                }
                self.copy(&add.options, &add.src, &add.dest)?;
            }
            Instruction::Workdir(dir) => self.steps.push(Step::Workdir(self.word(&dir.arguments)?)),
            Instruction::User(user) => self.steps.push(Step::User(self.word(&user.arguments)?)),
            Instruction::Cmd(cmd) => self.steps.push(Step::Cmd(self.argv(&cmd.arguments))),
            Instruction::Entrypoint(entrypoint) => {
                // As in Docker, ENTRYPOINT clears a CMD that came with the image.
                if !self.steps.iter().any(|step| matches!(step, Step::Cmd(_))) {
                    self.steps.push(Step::Cmd(Vec::new()));
                }
                self.steps.push(Step::Entrypoint(self.argv(&entrypoint.arguments)));
            }
            Instruction::Shell(shell) => self.shell = texts(&shell.arguments),
            Instruction::Onbuild(_) => return unsupported("ONBUILD"),
            // The other instructions describe a container, and mean nothing to a sandbox.
            _ => {}
        }
        Ok(())
    }

    /// `text` without its quotes.
    fn word(&self, text: &UnescapedString<'_>) -> Result<String, Error> {
        Ok(split(&text.value, self.escape)?.join(" "))
    }

    fn expand_globals(&self, text: &str) -> Result<String, Error> {
        expand(text, &|name| self.global.get(name).cloned())
    }

    /// Reads one `NAME[=DEFAULT]` of an ARG.
    fn argument(&mut self, word: &str) -> Result<(), Error> {
        let mut parts = word.splitn(2, '=');
        let name = parts.next().unwrap_or_default();
        let default = parts.next().map(String::from);
        let escape_dollars = |value: &String| value.replace('$', "\\$");
        let given = self.given.get(name).map(escape_dollars);
        let global = self.global.get(name).map(escape_dollars);
        let Some(value) = given.or(default).or(global) else {
            return Ok(());
        };
        if self.from.is_some() {
            self.steps.push(Step::Argument { name: name.into(), value });
        } else {
            self.global.insert(name.into(), self.expand_globals(&value)?);
        }
        Ok(())
    }

    /// Reads an ENV's `NAME=VALUE...`, or its older form `NAME VALUE`.
    fn variables(&self, text: &str) -> Result<Vec<(String, String)>, Error> {
        let words = split(text, self.escape)?;
        if let [name, value @ ..] = &words[..]
            && !name.contains('=')
        {
            return Ok(vec![(name.clone(), value.join(" "))]);
        }
        let mut variables = Vec::new();
        for word in &words {
            let Some((name, value)) = word.split_once('=') else {
                return Err(Error::Invalid(format!("ENV {text:?} is not NAME=VALUE pairs")));
            };
            variables.push((name.into(), value.into()));
        }
        Ok(variables)
    }

    fn argv(&self, command: &Command<'_>) -> Vec<String> {
        match command {
            Command::Exec(argv) => texts(&argv.value),
            Command::Shell(script) => [&self.shell[..], &[self.join_lines(script.value)]].concat(),
            _ => Vec::new(),
        }
    }

    /// Joins continued lines. As in Docker, comments and empty lines between them are dropped.
    fn join_lines(&self, script: &str) -> String {
        let mut joined = String::new();
        for (index, line) in script.lines().enumerate() {
            let is_dropped = line.trim().is_empty() || line.trim_start().starts_with('#');
            if index == 0 || !is_dropped {
                joined.push_str(line.trim_end().strip_suffix(self.escape).unwrap_or(line));
            }
        }
        joined
    }

    fn run(&self, run: &RunInstruction<'_>) -> Result<Step, Error> {
        // A cache mount can be ignored, since a step only takes longer without it.
        let is_cache =
            |flag: &Flag<'_>| flag.value.as_ref().is_some_and(|text| text.value.contains("type=cache"));
        if let Some(flag) = run.options.iter().find(|flag| !is_cache(flag)) {
            return unsupported(&format!("RUN --{}", flag.name.value));
        }
        let mut argv = self.argv(&run.arguments);
        match (&run.here_docs[..], argv.last_mut()) {
            ([], _) => {}
            ([document], Some(script)) if script.trim().is_empty() && !document.value.starts_with("#!") => {
                *script = document.value.to_string();
            }
            _ => return unsupported("RUN with a here-document that is not simply its script"),
        }
        Ok(Step::Run { argv, user: None })
    }

    fn copy(
        &mut self,
        flags: &[Flag<'_>],
        sources: &[Source<'_>],
        to: &UnescapedString<'_>,
    ) -> Result<(), Error> {
        let mut owner = "0:0".to_owned();
        let mut mode = None;
        for flag in flags {
            let value = match &flag.value {
                Some(value) => self.word(value)?,
                None => String::new(),
            };
            let permissions = u32::from_str_radix(&value, 8).ok().filter(|&bits| bits <= 0o7777);
            match &*flag.name.value {
                // As in Docker, a lone number is the group too.
                "chown" if value.parse::<u32>().is_ok() => owner = format!("{value}:{value}"),
                "chown" => owner = value,
                "chmod" if permissions.is_some() => mode = permissions,
                "link" => {}
                name => return unsupported(&format!("COPY --{name}={value}")),
            }
        }
        let mut destination = self.word(to)?;
        if sources.len() > 1 {
            destination.push('/');
        }
        let step = |files, source| Step::Copy {
            files,
            source,
            destination: destination.clone(),
            owner: Some(owner.clone()),
            mode,
        };
        for source in sources {
            match source {
                Source::Path(path) => {
                    self.steps.push(step(Files::Folder(self.folder.into()), self.word(path)?))
                }
                Source::HereDoc(text)
                    if !(text.expand && text.value.contains('$') || destination.ends_with('/')) =>
                {
                    self.steps.push(step(Files::Text(text.value.to_string()), "text".into()));
                }
                _ => return unsupported("COPY of a here-document with variables or into a folder"),
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<(String, Vec<Step>), Error> {
        parse(text, ".".as_ref(), &BTreeMap::from([("GIVEN".into(), "$5".into())]))
    }

    fn shell(script: &str) -> Vec<String> {
        ["/bin/sh", "-c", script].map(String::from).into()
    }

    #[test]
    fn a_dockerfile_from_any_editor_gives_its_steps() {
        let text = "ARG V=3\r\nfrom app:${V} AS only\r\nARG V\r\nARG GIVEN=no\r\nLABEL a=b\r\nENV A=\"1 2\" \\\r\n B=$A\r\n\
                    ENV OLD two words\r\nRUN a && \\ \r\n  # why\r\n\r\n b\r\nRUN <<END\r\nc\r\nd\r\nEND\r\nENTRYPOINT [\"e\"]\r\n";
        let pairs = |pairs: &[(&str, &str)]| {
            Step::Env(pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect())
        };
        let expected = vec![
            Step::Argument { name: "V".into(), value: "3".into() },
            Step::Argument { name: "GIVEN".into(), value: "\\$5".into() },
            pairs(&[("A", "1 2"), ("B", "$A")]),
            pairs(&[("OLD", "two words")]),
            Step::Run { argv: shell("a &&  b"), user: None },
            Step::Run { argv: shell("c\nd\n"), user: None },
            Step::Cmd(Vec::new()),
            Step::Entrypoint(vec!["e".into()]),
        ];
        assert_eq!(read(text).unwrap(), ("app:3".into(), expected));
    }

    #[test]
    fn what_cannot_be_honoured_is_refused_by_name() {
        for (line, name) in [
            ("FROM b", "second FROM"),
            ("COPY --from=b x y", "--from=b"),
            ("ADD a.tar.gz /", "ADD"),
            ("RUN --mount=type=secret,id=a b", "--mount"),
            ("FRUM b", "line 2"),
        ] {
            let error = read(&format!("FROM a\n{line}\n")).unwrap_err().to_string();
            assert!(error.contains(name), "{error}");
        }
    }
}
