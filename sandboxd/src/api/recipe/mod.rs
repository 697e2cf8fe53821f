//! Translates E2B's description of a build into the template builder's [`Recipe`].

use crate::daemon::{Daemon, Kind, Result, unsupported};
use crate::schema::builds::{BuildStart, Instruction};
use crate::template::build::{CopyStep, Files, Origin, Recipe, Step};
use crate::text;

/// The images that E2B's SDKs start from by default. Our `base` template takes their place.
const E2B_BASE_IMAGES: [&str; 2] = ["e2bdev/base", "e2bdev/base:latest"];
const TOOLS_SCRIPT: &str = include_str!("tools.sh");
const ACCOUNT_SCRIPT: &str = include_str!("account.sh");
const WRITABLE_SCRIPT: &str = include_str!("writable.sh");

fn as_root(script: &str, arguments: &[&str]) -> Step {
    let argv = ["/bin/sh", "-ec", script, "sh"].into_iter().chain(arguments.iter().copied());
    Step::run(argv.map(String::from).collect(), Some("0".into()))
}

/// The first step of every build: it adds what E2B's SDKs expect an image to have.
fn provision(daemon: &Daemon) -> Step {
    // Part of the step's key in the cache, so that an install that the rules denied is tried again under new rules.
    let rules = text::hash(format!("{:?}", daemon.catalog.builds.policy()));
    as_root(&[TOOLS_SCRIPT, ACCOUNT_SCRIPT, WRITABLE_SCRIPT].concat(), &["user", "sudo", &rules])
}

/// The step that makes the account which a USER names. Numbers, groups and variables are left to the image.
fn account_of(instruction: &Instruction) -> Option<Step> {
    let name = instruction.args.first().filter(|_| instruction.kind.trim().eq_ignore_ascii_case("USER"))?;
    let is_plain = name.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
        && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "_.-".contains(letter));
    if !is_plain || name == "root" || name == "user" {
        return None;
    }
    let rights = if instruction.args.get(1).is_some_and(|sudo| sudo == "true") { "sudo" } else { "" };
    Some(as_root(ACCOUNT_SCRIPT, &[name, rights]))
}

/// A step that fails at once if the ready command could never succeed.
fn check_ready_tool(ready_script: &str) -> Option<Step> {
    // These are the SDKs' `wait_for_url` and `wait_for_process`. Another script may have a fallback.
    let tool = match ready_script {
        script if script.contains("||") => return None,
        script if script.starts_with(r#"curl -s -o /dev/null -w "%{http_code}" "#) => "curl",
        script if script.starts_with("pgrep ") && script.ends_with(" > /dev/null") => "pgrep",
        _ => return None,
    };
    let script =
        format!("command -v {tool} || {{ echo 'the ready command needs {tool}; install it'; exit 1; }}");
    Some(Step::run(in_login_shell(&script), None))
}

pub(super) fn from_request(daemon: &Daemon, tenant: &str, request: &BuildStart) -> Result<Recipe> {
    let origin = origin(daemon, tenant, request)?;
    let mut steps = vec![provision(daemon)];
    if matches!(origin, Origin::Image(_)) {
        steps.push(Step::AsUserAtHome);
    }

    let mut first_uncached_step = if request.force == Some(true) { Some(0) } else { None };
    for instruction in request.steps.iter().flatten() {
        if instruction.force == Some(true) && first_uncached_step.is_none() {
            first_uncached_step = Some(steps.len());
        }
        steps.extend(account_of(instruction));
        steps.push(step(daemon, tenant, instruction)?);
    }
    // What a step has made there as root must be writable too.
    if steps[1..].iter().any(|step| matches!(step, Step::Run { .. } | Step::Copy(_))) {
        steps.push(as_root(WRITABLE_SCRIPT, &[]));
    }
    steps.extend(request.ready_cmd.as_deref().and_then(check_ready_tool));

    let ready_script = request.ready_cmd.as_deref().map(without_ss);
    Ok(Recipe {
        pull: true,
        fresh_from: first_uncached_step,
        start: request.start_cmd.as_deref().map(in_login_shell).unwrap_or_default(),
        ready: ready_script.as_deref().map(in_login_shell).unwrap_or_default(),
        ..Recipe::new(origin, steps)
    })
}

fn origin(daemon: &Daemon, tenant: &str, request: &BuildStart) -> Result<Origin> {
    if request.from_template.is_some() && request.from_image.is_some() {
        return Err(Kind::Invalid.because("give fromImage or fromTemplate, not both"));
    }
    if let Some(image) = request.from_image.as_deref().map(str::trim)
        && !E2B_BASE_IMAGES.contains(&image)
    {
        // An image's name can also be a path, and a tenant must not read the host's files.
        let is_remote = image.parse::<oci_disk::Source>().is_ok_and(|source| source.remote_name().is_some());
        if !is_remote {
            return Err(Kind::Invalid.because(format!("{image:?} is not the name of an image in a registry")));
        }
        return Ok(Origin::Image(image.into()));
    }
    let template = request.from_template.as_deref().unwrap_or("base");
    Ok(Origin::Template(daemon.catalog.templates.find(tenant, template)?))
}

fn step(daemon: &Daemon, tenant: &str, instruction: &Instruction) -> Result<Step> {
    let kind = instruction.kind.trim().to_ascii_uppercase();
    let optional_arg = |index: usize| instruction.args.get(index).filter(|arg| !arg.is_empty()).cloned();
    match (kind.as_str(), instruction.args.as_slice(), &instruction.files_hash) {
        ("RUN", [script, ..], _) => Ok(Step::run(in_login_shell(script), optional_arg(1))),
        ("COPY", [source, destination, ..], Some(hash)) => Ok(Step::Copy(CopyStep {
            files: Files::Upload(daemon.catalog.builds.upload_path(tenant, hash)),
            source: source.replace('$', "\\$"),
            destination: destination.clone(),
            owner: optional_arg(2),
            mode: optional_arg(3).as_deref().map(parse_mode).transpose()?,
        })),
        ("ENV", args, _) if args.len().is_multiple_of(2) => {
            let (pairs, _) = args.as_chunks();
            Ok(Step::Env(pairs.iter().map(|[name, value]| (name.clone(), value.clone())).collect()))
        }
        ("WORKDIR", [dir], _) => Ok(Step::Workdir(dir.clone())),
        ("USER", [user, ..], _) => Ok(Step::User(user.clone())),
        ("RUN" | "COPY" | "ENV" | "WORKDIR" | "USER", ..) => {
            Err(Kind::Invalid.because(format!("a {kind} step lacks an argument")))
        }
        _ => Err(unsupported(&format!("the step {kind:.40}"))),
    }
}

fn parse_mode(octal: &str) -> Result<String> {
    let bits =
        u32::from_str_radix(octal, 8).map_err(|_| Kind::Invalid.because("a COPY's mode must be octal"))?;
    // A client may send a file's type too.
    Ok(format!("{:o}", bits & 0o7777))
}

fn in_login_shell(script: &str) -> Vec<String> {
    vec!["/bin/bash".into(), "-l".into(), "-c".into(), script.into()]
}

/// The SDKs wait for a port with `ss`, which few images have. This makes that script read /proc instead.
fn without_ss(ready_script: &str) -> String {
    if let Some(rest) = ready_script.strip_prefix(r#"[ -n "$(ss -Htuln sport = :"#)
        && let Some(port) = rest.strip_suffix(r#")" ]"#)
        && let Ok(port) = port.parse::<u16>()
    {
        return format!("cd /proc/net && grep -qsE ':{port:04X} 0+:0000 0[A7]' tcp tcp6 udp udp6");
    }
    ready_script.into()
}
