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
    given: &'a BTreeMap<String, String>,
    /// The arguments that come before FROM.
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

/// Returns what FROM names, and the steps. COPY reads from `folder`, and `given` are the values of ARGs.
pub(crate) fn parse(
    text: &str,
    folder: &Path,
    given: &BTreeMap<String, String>,
) -> Result<(String, Vec<Step>), Error> {
    let text = text.replace("\r\n", "\n");
    let file = parse_dockerfile::parse(&text).map_err(|error| Error::Invalid(error.to_string()))?;
    let escape = file.parser_directives.escape.as_ref().map_or('\\', |escape| escape.value.value);
    let (global, shell) = (
        BTreeMap::from([("TARGETARCH".into(), "amd64".into()), ("TARGETOS".into(), "linux".into())]),
        vec!["/bin/sh".into(), "-c".into()],
    );
    let mut reader = Reader { folder, given, global, escape, shell, from: None, steps: Vec::new() };
    file.instructions.iter().try_for_each(|instruction| reader.read(instruction))?;
    Ok((reader.from.unwrap_or_default(), reader.steps))
}

impl Reader<'_> {
    fn read(&mut self, instruction: &Instruction<'_>) -> Result<(), Error> {
        let step = match instruction {
            Instruction::From(_) if self.from.is_some() => return unsupported("a second FROM"),
            Instruction::From(from) => {
                self.from = Some(expand(&self.word(&from.image)?, &|name| self.global.get(name).cloned())?);
                return Ok(());
            }
            Instruction::Arg(argument) => {
                return split(&argument.arguments.value, self.escape)?
                    .iter()
                    .try_for_each(|word| self.argument(word));
            }
            Instruction::Env(env) => Step::Env(self.pairs(&env.arguments.value)?),
            Instruction::Run(run) => self.run(run)?,
            Instruction::Copy(copy) => return self.copy(&copy.options, &copy.src, &copy.dest),
            Instruction::Add(add) => {
                let is_special =
                    |name: &str| name.contains("://") || ARCHIVES.iter().any(|end| name.ends_with(end));
                if add
                    .src
                    .iter()
                    .any(|source| matches!(source, Source::Path(path) if is_special(&path.value)))
                {
                    return unsupported("ADD of a URL or an archive");
                }
                return self.copy(&add.options, &add.src, &add.dest);
            }
            Instruction::Workdir(dir) => Step::Workdir(self.word(&dir.arguments)?),
            Instruction::User(user) => Step::User(self.word(&user.arguments)?),
            Instruction::Cmd(cmd) => Step::Cmd(self.argv(&cmd.arguments)),
            Instruction::Entrypoint(entrypoint) => {
                // It drops a CMD that came with the image.
                if !self.steps.iter().any(|step| matches!(step, Step::Cmd(_))) {
                    self.steps.push(Step::Cmd(Vec::new()));
                }
                Step::Entrypoint(self.argv(&entrypoint.arguments))
            }
            Instruction::Shell(shell) => {
                self.shell = texts(&shell.arguments);
                return Ok(());
            }
            Instruction::Onbuild(_) => return unsupported("ONBUILD"),
            // The rest describe a container, and mean nothing to a sandbox.
            _ => return Ok(()),
        };
        self.steps.push(step);
        Ok(())
    }

    fn word(&self, text: &UnescapedString<'_>) -> Result<String, Error> {
        Ok(split(&text.value, self.escape)?.join(" "))
    }

    fn argument(&mut self, word: &str) -> Result<(), Error> {
        let (name, default) = word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value)));
        let literal = |value: &String| value.replace('$', "\\$");
        let value = self.given.get(name).map(literal).or(default.map(String::from));
        match (value.or_else(|| self.global.get(name).map(literal)), &self.from) {
            (Some(value), Some(_)) => self.steps.push(Step::Argument(name.into(), value)),
            (Some(value), None) => {
                self.global.insert(name.into(), expand(&value, &|name| self.global.get(name).cloned())?);
            }
            (None, _) => {}
        }
        Ok(())
    }

    fn pairs(&self, text: &str) -> Result<Vec<(String, String)>, Error> {
        let words = split(text, self.escape)?;
        match &words[..] {
            [name, value @ ..] if !name.contains('=') => Ok(vec![(name.clone(), value.join(" "))]),
            _ => (words
                .iter()
                .map(|word| word.split_once('=').map(|(name, value)| (name.into(), value.into()))))
            .collect::<Option<_>>()
            .ok_or_else(|| Error::Invalid(format!("ENV {text:?} is not NAME=VALUE pairs"))),
        }
    }

    fn argv(&self, command: &Command<'_>) -> Vec<String> {
        match command {
            Command::Exec(argv) => texts(&argv.value),
            Command::Shell(script) => [&self.shell[..], &[self.join_lines(script.value)]].concat(),
            _ => Vec::new(),
        }
    }

    /// Docker drops comments and empty lines between continued ones.
    fn join_lines(&self, script: &str) -> String {
        let kept = script.lines().enumerate().filter(|(number, line)| {
            *number == 0 || !(line.trim().is_empty() || line.trim_start().starts_with('#'))
        });
        kept.map(|(_, line)| line.trim_end().strip_suffix(self.escape).unwrap_or(line)).collect()
    }

    fn run(&self, run: &RunInstruction<'_>) -> Result<Step, Error> {
        // Without its cache, a step only takes longer.
        let is_cache =
            |flag: &Flag<'_>| flag.value.as_ref().is_some_and(|it| it.value.contains("type=cache"));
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
        let (mut owner, mut mode) = ("0:0".to_owned(), None);
        for flag in flags {
            let value = flag.value.as_ref().map(|value| self.word(value)).transpose()?.unwrap_or_default();
            match (&*flag.name.value, u32::from_str_radix(&value, 8)) {
                ("chown", _) if value.parse::<u32>().is_ok() => owner = format!("{value}:{value}"),
                ("chown", _) => owner = value,
                ("chmod", Ok(bits @ ..=0o7777)) => mode = Some(bits),
                ("link", _) => {}
                (name, _) => return unsupported(&format!("COPY --{name}={value}")),
            }
        }
        let destination = self.word(to)? + if sources.len() > 1 { "/" } else { "" };
        for source in sources {
            let (files, source) = match source {
                Source::Path(path) => (Files::Folder(self.folder.into()), self.word(path)?),
                Source::HereDoc(text)
                    if !(text.expand && text.value.contains('$') || destination.ends_with('/')) =>
                {
                    (Files::Text(text.value.to_string()), "text".into())
                }
                _ => return unsupported("COPY of a here-document with variables or into a folder"),
            };
            self.steps.push(Step::Copy {
                files,
                source,
                destination: destination.clone(),
                owner: Some(owner.clone()),
                mode,
            });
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
        let pairs =
            |pairs: &[(&str, &str)]| Step::Env(pairs.iter().map(|&(a, b)| (a.into(), b.into())).collect());
        let expected = vec![
            Step::Argument("V".into(), "3".into()),
            Step::Argument("GIVEN".into(), "\\$5".into()),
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
