//! Docker's form of `--secret`, whose values a build's steps may mount.

use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStringExt;

use super::Failure;
use crate::error::Doing;
use crate::template::build::BuildSecrets;

const MAX_BYTES: u64 = 1 << 20;
/// It quotes nothing, as someone may have put the value there.
const SYNTAX: &str = "write --secret id=ID,src=FILE or --secret id=ID,env=NAME";

/// The gateway's form, `NAME@HOST`, never has an equals sign.
pub(super) fn is_one(flag: &str) -> bool {
    flag.contains('=')
}

pub(super) fn read(flags: &[String]) -> Result<BuildSecrets, Failure> {
    flags.iter().map(|flag| read_one(flag)).collect()
}

fn read_one(flag: &str) -> Result<(String, Vec<u8>), Failure> {
    let mut id = None;
    let mut source = None;
    let mut is_variable = None;
    for field in flag.split(',') {
        let (name, value) = field.split_once('=').ok_or(SYNTAX)?;
        match (name.trim().to_ascii_lowercase().as_str(), value.trim()) {
            ("id", value) => id = Some(value),
            ("src" | "source", value) => source = Some(value),
            ("type", kind @ ("env" | "file")) => is_variable = Some(kind == "env"),
            ("env", value) => {
                source = Some(value);
                is_variable = Some(true);
            }
            _ => return Err(SYNTAX.into()),
        }
    }
    let id = id.ok_or(SYNTAX)?;
    // As in Docker, an id alone names a variable if that is set, and else a file.
    let is_variable = is_variable.unwrap_or_else(|| source.is_none() && std::env::var_os(id).is_some());
    let source = source.unwrap_or(id);
    if is_variable {
        let value =
            std::env::var_os(source).ok_or_else(|| format!("the variable {source} is not set; export it"))?;
        return Ok((id.into(), value.into_vec()));
    }
    let mut value = Vec::new();
    File::open(source)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut value))
        .on("read", source.as_ref())?;
    if value.len() as u64 > MAX_BYTES {
        return Err(format!("the secret {id} is over the limit of 1 MiB").into());
    }
    Ok((id.into(), value))
}
