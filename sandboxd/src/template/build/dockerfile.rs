//! Reads a Dockerfile as a recipe's stages.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::Path;

use parse_dockerfile::{
    Command, Flag, FromInstruction, Instruction, RunInstruction, Source, UnescapedString,
};

use super::here_documents::{self, HereDocument, MARK};
use super::run_mounts::RunMount;
use super::words::{expand, split};
use super::{CommandLine, CopyStep, Files, Origin, Recipe, Remote, Stage, Step};
use crate::Error;

/// The ARGs that BuildKit sets, each with `TARGET` and with `BUILD` before its name.
const PLATFORM: [(&str, &str); 4] =
    [("PLATFORM", "linux/amd64"), ("OS", "linux"), ("ARCH", "amd64"), ("VARIANT", "")];
const MAX_STAGES: usize = 1000;
/// Runs its `$0` as a file, with the interpreter that its other arguments name.
const RUN_AS_FILE: &str = r#"printf %s "$0" >/dev/shm/script-$$ && exec "$@" /dev/shm/script-$$"#;

struct Reader<'a> {
    folder: &'a Path,
    /// The values that the caller gave for ARGs.
    given: &'a BTreeMap<String, String>,
    /// The values of the ARGs that come before FROM.
    global: BTreeMap<String, String>,
    escape: char,
    documents: VecDeque<HereDocument>,
    /// The stages that have ended, and one with no steps for each image that is copied from.
    stages: Vec<Draft>,
    /// Where each FROM's stage is in `stages`, once it has ended.
    declared: Vec<usize>,
    current: Option<Draft>,
}

struct Draft {
    stage: Stage,
    /// Why it cannot be built, which matters only if it is needed.
    failure: Option<Error>,
}

impl Draft {
    fn new(name: String, origin: Origin) -> Self {
        Self { stage: Stage { name, origin, steps: Vec::new() }, failure: None }
    }

    /// The stages that it starts or copies from.
    fn needs(&self) -> impl Iterator<Item = usize> {
        let copied = self.stage.steps.iter().flat_map(Step::files).filter_map(|files| match files {
            Files::Stage(number) => Some(*number),
            _ => None,
        });
        copied.chain(if let Origin::Stage(number) = self.stage.origin { Some(number) } else { None })
    }
}

fn unsupported<T>(what: &str) -> Result<T, Error> {
    Err(Error::Invalid(format!(
        "{what} is not supported; build the image with Docker, and give it to --image"
    )))
}

fn texts(words: &[UnescapedString<'_>]) -> Vec<String> {
    words.iter().map(|word| word.value.to_string()).collect()
}

/// Returns the recipe of the stage `target`, or else of the last, with only the stages that this needs. Whatever is not
/// a stage is named as an image. COPY reads from `folder`, and `given` are the values of ARGs.
pub(crate) fn parse(
    text: &str,
    folder: &Path,
    given: &BTreeMap<String, String>,
    target: Option<&str>,
) -> Result<Recipe, Error> {
    let escape = escape_of(text);
    let (text, documents) = here_documents::take_out(text, escape)?;
    let file = parse_dockerfile::parse(&text).map_err(|error| Error::Invalid(error.to_string()))?;
    let with_prefix = |prefix| PLATFORM.map(|(name, value)| (format!("{prefix}{name}"), value.to_owned()));
    let global = ["TARGET", "BUILD"].into_iter().flat_map(with_prefix).collect();
    let mut reader = Reader {
        folder,
        given,
        global,
        escape,
        documents,
        stages: Vec::new(),
        declared: Vec::new(),
        current: None,
    };
    for instruction in &file.instructions {
        match (reader.read(instruction), &mut reader.current) {
            (Err(error), Some(current)) => _ = current.failure.get_or_insert(error),
            (outcome, _) => outcome?,
        }
    }
    reader.end_stage();
    reader.into_recipe(target)
}

/// The character that continues a line, which a comment at the top may change.
fn escape_of(text: &str) -> char {
    let mut directives = text.lines().map_while(|line| line.trim().strip_prefix('#')?.split_once('='));
    let is_backtick =
        directives.any(|(name, value)| name.trim().eq_ignore_ascii_case("escape") && value.trim() == "`");
    if is_backtick { '`' } else { '\\' }
}

impl Reader<'_> {
    fn into_recipe(self, target: Option<&str>) -> Result<Recipe, Error> {
        if self.stages.len() > MAX_STAGES {
            return Err(Error::Invalid(format!("a Dockerfile has at most {MAX_STAGES} stages")));
        }
        let last = match target {
            Some(name) => self.stage_named(name.trim()),
            None => self.declared.last().copied(),
        };
        let unknown = || Error::Invalid(format!("there is no stage {:?}", target.unwrap_or_default()));
        let mut needed = BTreeSet::from([last.ok_or_else(unknown)?]);
        let mut stages = BTreeMap::new();
        for (number, draft) in self.stages.into_iter().enumerate().rev() {
            if needed.contains(&number) {
                needed.extend(draft.needs());
                stages.insert(number, draft.failure.map_or(Ok(draft.stage), Err)?);
            }
        }
        let (_, Stage { origin, steps, .. }) = stages.pop_last().ok_or_else(unknown)?;
        Ok(Recipe { stages, ..Recipe::new(origin, steps) })
    }

    fn stage_named(&self, name: &str) -> Option<usize> {
        self.declared
            .iter()
            .copied()
            .rfind(|&number| self.stages[number].stage.name.eq_ignore_ascii_case(name))
    }

    fn end_stage(&mut self) {
        if let Some(ended) = self.current.take() {
            self.declared.push(self.stages.len());
            self.stages.push(ended);
        }
    }

    fn start_stage(&mut self, from: &FromInstruction<'_>) -> Result<(), Error> {
        self.end_stage();
        let image = self.expand_globals(&self.word(&from.image)?)?;
        let name = from
            .as_
            .as_ref()
            .map_or(format!("stage-{}", self.declared.len()), |(_, name)| name.value.to_string());
        let origin = self.stage_named(&image).map_or(Origin::Image(image), Origin::Stage);
        self.current = Some(Draft::new(name, origin));
        Ok(())
    }

    /// The stage that `--from` means: one with that name or number, or else an image.
    fn copied_stage(&mut self, typed: &str) -> Result<usize, Error> {
        let name = self.expand_globals(typed)?;
        if let Ok(index) = name.parse::<usize>() {
            let unknown = || Error::Invalid(format!("--from={index} is not an earlier stage"));
            return self.declared.get(index).copied().ok_or_else(unknown);
        }
        Ok(self.stage_named(&name).unwrap_or_else(|| {
            self.stages.push(Draft::new(name.clone(), Origin::Image(name)));
            self.stages.len() - 1
        }))
    }

    fn draft(&mut self) -> Result<&mut Draft, Error> {
        self.current.as_mut().ok_or_else(|| Error::Invalid("only ARG may come before FROM".into()))
    }

    fn push(&mut self, step: Step) -> Result<(), Error> {
        self.draft()?.stage.steps.push(step);
        Ok(())
    }

    fn read(&mut self, instruction: &Instruction<'_>) -> Result<(), Error> {
        match instruction {
            Instruction::From(from) => self.start_stage(from),
            Instruction::Arg(argument) => {
                split(&argument.arguments.value, self.escape)?.iter().try_for_each(|word| self.argument(word))
            }
            Instruction::Env(env) => self.push(Step::Env(self.variables(&env.arguments.value)?)),
            Instruction::Run(run) => self.run(run),
            Instruction::Copy(copy) => self.copy(&copy.options, &copy.src, &copy.dest, false),
            Instruction::Add(add) => self.copy(&add.options, &add.src, &add.dest, true),
            Instruction::Workdir(dir) => self.push(Step::Workdir(self.word(&dir.arguments)?)),
            Instruction::User(user) => self.push(Step::User(self.word(&user.arguments)?)),
            Instruction::Cmd(cmd) => self.push(Step::Cmd(self.command_line(&cmd.arguments))),
            Instruction::Entrypoint(entrypoint) => {
                // As in Docker, ENTRYPOINT clears a CMD that came with the image.
                if !self.draft()?.stage.steps.iter().any(|step| matches!(step, Step::Cmd(_))) {
                    self.push(Step::Cmd(CommandLine::Argv(Vec::new())))?;
                }
                self.push(Step::Entrypoint(self.command_line(&entrypoint.arguments)))
            }
            Instruction::Shell(shell) => self.push(Step::Shell(texts(&shell.arguments))),
            Instruction::Onbuild(_) => unsupported("ONBUILD"),
            // The other instructions describe a container, and mean nothing to a sandbox.
            _ => Ok(()),
        }
    }

    /// The next `count` here-documents.
    fn take_documents(&mut self, count: usize) -> Vec<HereDocument> {
        self.documents.drain(..count.min(self.documents.len())).collect()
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
        if self.current.is_some() {
            return self.push(Step::Argument { name: name.into(), value });
        }
        self.global.insert(name.into(), self.expand_globals(&value)?);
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

    fn command_line(&self, command: &Command<'_>) -> CommandLine {
        match command {
            Command::Exec(argv) => CommandLine::Argv(texts(&argv.value)),
            Command::Shell(script) => CommandLine::Script(self.join_lines(script.value)),
            _ => CommandLine::Argv(Vec::new()),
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

    fn flag_value(&self, flag: &Flag<'_>) -> Result<String, Error> {
        flag.value.as_ref().map_or(Ok(String::new()), |value| self.word(value))
    }

    fn run(&mut self, run: &RunInstruction<'_>) -> Result<(), Error> {
        let command = match self.command_line(&run.arguments) {
            CommandLine::Script(script) => {
                let documents = self.take_documents(script.matches(MARK).count());
                with_documents(&script, &documents)
            }
            argv => argv,
        };
        let mut mounts = Vec::new();
        for flag in &run.options {
            let value = self.flag_value(flag)?;
            match (&*flag.name.value, value.as_str()) {
                ("mount", _) => mounts.push(RunMount::parse(&value, |from| match from {
                    Some(stage) => Ok(Files::Stage(self.copied_stage(stage)?)),
                    None => Ok(Files::Folder(self.folder.into())),
                })?),
                // A step has the whole sandbox, and its network.
                ("network", "default" | "host") | ("security", _) => {}
                (name, _) => return unsupported(&format!("RUN --{name}={value}")),
            }
        }
        self.push(Step::Run { command, user: None, mounts })
    }

    fn copy(
        &mut self,
        flags: &[Flag<'_>],
        sources: &[Source<'_>],
        to: &UnescapedString<'_>,
        is_add: bool,
    ) -> Result<(), Error> {
        let keyword = if is_add { "ADD" } else { "COPY" };
        let sources: Vec<_> = sources
            .iter()
            .filter_map(|source| if let Source::Path(path) = source { Some(path) } else { None })
            .collect();
        let marks = sources.iter().chain([&to]).map(|word| word.value.matches(MARK).count()).sum();
        let mut documents = self.take_documents(marks).into_iter();
        let mut stage = None;
        let mut remote = Remote::default();
        let mut owner = None;
        let mut mode = None;
        for flag in flags {
            let value = self.flag_value(flag)?;
            match &*flag.name.value {
                // As in Docker, a lone number is the group too.
                "chown" if value.parse::<u32>().is_ok() => owner = Some(format!("{value}:{value}")),
                "chown" => owner = Some(value),
                "chmod" => mode = Some(value),
                "from" if !is_add => stage = Some(self.copied_stage(&value)?),
                "checksum" if is_add => remote.checksum = Some(value),
                "keep-git-dir" if is_add => remote.keeps_git_dir = !value.eq_ignore_ascii_case("false"),
                "link" => {}
                name => return unsupported(&format!("{keyword} --{name}={value}")),
            }
        }
        let files = match stage {
            Some(number) => Files::Stage(number),
            None if is_add => Files::Added(self.folder.into(), remote),
            None => Files::Folder(self.folder.into()),
        };
        let mut destination = self.word(to)?;
        if sources.len() > 1 {
            destination.push('/');
        }
        for source in sources {
            let (files, source) = match source.value.starts_with(MARK).then(|| documents.next()).flatten() {
                Some(document) => {
                    (Files::Text { text: document.text(), expands: document.expands }, document.name)
                }
                None => (files.clone(), self.word(source)?),
            };
            let keeps_owners = matches!(files, Files::Stage(_) | Files::Added(..));
            let owner = owner.clone().or((!keeps_owners).then(|| "0:0".into()));
            self.push(Step::Copy(CopyStep {
                files,
                source,
                destination: destination.clone(),
                owner,
                mode: mode.clone(),
            }))?;
        }
        Ok(())
    }
}

/// Puts the here-documents back in a RUN's script.
fn with_documents(script: &str, documents: &[HereDocument]) -> CommandLine {
    match documents {
        [] => CommandLine::Script(script.into()),
        [document] if is_only_a_document(script) => {
            let text = document.text();
            let Some(interpreter) = text.lines().next().and_then(|line| line.strip_prefix("#!")) else {
                return CommandLine::Script(text);
            };
            // As for Linux, all that follows the program is one argument.
            let interpreter = interpreter.trim().splitn(2, char::is_whitespace).map(str::trim);
            let argv = ["/bin/sh", "-c", RUN_AS_FILE, &text].into_iter().chain(interpreter);
            CommandLine::Argv(argv.map(String::from).collect())
        }
        _ => {
            let mut script = script.replace(MARK, "<<") + "\n";
            for document in documents {
                script += &format!("{}{}\n", document.text(), document.name);
            }
            CommandLine::Script(script)
        }
    }
}

/// Whether a RUN has no command, so that its here-document is its script.
fn is_only_a_document(script: &str) -> bool {
    script
        .trim()
        .strip_prefix(MARK)
        .is_some_and(|rest| rest.trim_start_matches('-').split_whitespace().count() == 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_for(text: &str, target: Option<&str>) -> Result<Recipe, Error> {
        parse(text, ".".as_ref(), &BTreeMap::from([("GIVEN".into(), "$5".into())]), target)
    }

    fn steps(text: &str) -> Vec<Step> {
        read_for(text, None).unwrap().steps
    }

    fn run(script: &str) -> Step {
        Step::Run { command: CommandLine::Script(script.into()), user: None, mounts: Vec::new() }
    }

    #[test]
    fn a_dockerfile_from_any_editor_gives_its_steps() {
        let text = "ARG V=3\r\nfrom app:${V} AS only\r\nARG V\r\nARG GIVEN=no\r\nLABEL a=b\r\nENV A=\"1 2\" \\\r\n B=$A\r\n\
                    ENV OLD two words\r\nRUN a && \\ \r\n  # why\r\n\r\n b\r\nRUN <<END\r\nc\r\nd\r\nEND \r\nENTRYPOINT [\"e\"]\r\n";
        let pairs = |pairs: &[(&str, &str)]| {
            Step::Env(pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect())
        };
        let expected = vec![
            Step::Argument { name: "V".into(), value: "3".into() },
            Step::Argument { name: "GIVEN".into(), value: "\\$5".into() },
            pairs(&[("A", "1 2"), ("B", "$A")]),
            pairs(&[("OLD", "two words")]),
            run("a &&  b"),
            run("c\nd\n"),
            Step::Cmd(CommandLine::Argv(Vec::new())),
            Step::Entrypoint(CommandLine::Argv(vec!["e".into()])),
        ];
        let recipe = read_for(text, None).unwrap();
        assert_eq!(recipe.steps, expected);
        assert!(matches!(recipe.origin, Origin::Image(name) if name == "app:3"));
    }

    #[test]
    fn a_here_document_may_stand_anywhere_but_in_quotes_or_a_sum() {
        let text = "FROM a\nRUN cat <<A >a && \\\n cat <<-'B'\na=1\n# kept\nA\n\tFROM b\n\tB\n\
                    RUN echo '<<C' \"<<D\" $((1 << 2)) <<<e # it's\nCOPY <<\"F\" <<G /dir/\n$f\nF\nG\n";
        let copy = |name: &str, text: &str, expands| {
            Step::Copy(CopyStep {
                files: Files::Text { text: text.into(), expands },
                source: name.into(),
                destination: "/dir//".into(),
                owner: Some("0:0".into()),
                mode: None,
            })
        };
        let expected = [
            run("cat <<A >a &&  cat <<-'B'\na=1\n# kept\nA\nFROM b\nB\n"),
            run("echo '<<C' \"<<D\" $((1 << 2)) <<<e # it's"),
            copy("F", "$f\n", false),
            copy("G", "", true),
        ];
        assert_eq!(steps(text), expected);
    }

    #[test]
    fn only_the_stages_that_the_target_needs_are_kept() {
        let text = "FROM a AS Base\nSHELL [\"bash\"]\nFROM b AS unused\nRUN --network=none <<E\nE\nFROM base AS build\nRUN <<E\nx\nE\n\
                    FROM scratch\nRUN --mount=from=2,dst=a b\nCOPY --from=tools:$TARGETARCH a b\n";
        let names = |recipe: Recipe| recipe.stages.into_values().map(|stage| stage.name).collect::<Vec<_>>();
        assert_eq!(names(read_for(text, None).unwrap()), ["Base", "build", "tools:amd64"]);
        let build = read_for(text, Some(" BUILD")).unwrap();
        assert_eq!(build.steps, [run("x\n")]);
        assert_eq!(names(build), ["Base"]);
        for (target, why) in [("unused", "--network"), ("absent", "no stage")] {
            assert!(read_for(text, Some(target)).is_err_and(|error| error.to_string().contains(why)));
        }
    }

    #[test]
    fn what_cannot_be_honoured_is_refused_by_name() {
        for (line, name) in [
            ("COPY --from=0 x y", "--from=0"),
            ("RUN --mount=type=ssh b", "--mount=type=ssh"),
            ("RUN --mount=type=tmpfs,dst=/a,uid=1 b", "with uid"),
            ("RUN --mount=type=cache b", "needs a target"),
            ("RUN cat <<END", "line 2: no line ends"),
            ("RUN <<END\nEND\nFRUM b", "line 4"),
        ] {
            let error = read_for(&format!("FROM a\n{line}\n"), None).err().unwrap().to_string();
            assert!(error.contains(name), "{error}");
        }
    }
}
