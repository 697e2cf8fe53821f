//! Translates E2B's description of a build into the template builder's [`Recipe`].

use crate::daemon::{Daemon, Kind, Result, unsupported};
use crate::schema::builds::{BuildStart, Instruction};
use crate::template::build::{CopyStep, Files, Origin, Recipe, Step};

/// The images that E2B's SDKs start from by default. Our `base` template takes their place.
const E2B_BASE_IMAGES: [&str; 2] = ["e2bdev/base", "e2bdev/base:latest"];
/// The first step of every build: it adds what E2B's SDKs expect an image to have.
const E2B_ACCOUNT_SCRIPT: &str = include_str!("e2b-account.sh");

pub(super) fn from_request(daemon: &Daemon, tenant: &str, request: &BuildStart) -> Result<Recipe> {
    let origin = origin(daemon, tenant, request)?;
    let add_account = vec!["/bin/sh".into(), "-ec".into(), E2B_ACCOUNT_SCRIPT.into()];
    let mut steps = vec![Step::run(add_account, Some("0".into()))];
    if matches!(origin, Origin::Image(_)) {
        steps.push(Step::AsUserAtHome);
    }

    let mut first_uncached_step = if request.force == Some(true) { Some(0) } else { None };
    for instruction in request.steps.iter().flatten() {
        if instruction.force == Some(true) && first_uncached_step.is_none() {
            first_uncached_step = Some(steps.len());
        }
        steps.push(step(daemon, tenant, instruction)?);
    }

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
