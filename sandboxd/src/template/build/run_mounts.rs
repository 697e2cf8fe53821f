//! The option `--mount` of a Dockerfile's RUN, as it is written.

use std::collections::BTreeMap;

use super::Files;
use crate::Error;

#[derive(Debug, PartialEq)]
pub(crate) struct RunMount {
    pub(super) kind: Kind,
    /// The values by the options' first names. A flag's value is `true` or `false`.
    options: BTreeMap<&'static str, String>,
}

#[cfg_attr(not(feature = "cli"), expect(dead_code, reason = "the library builds only built-in templates"))]
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Kind {
    Bind(Files),
    /// With the files that it starts from.
    Cache(Option<Files>),
    Secret,
    Tmpfs,
}

/// Each option's names, and the types of mount that take it.
#[cfg(feature = "cli")]
const OPTIONS: [(&[&str], &[&str]); 13] = [
    (&["target", "dst", "destination"], &["bind", "cache", "secret", "tmpfs"]),
    (&["source", "src"], &["bind", "cache", "secret"]),
    (&["from"], &["bind", "cache"]),
    (&["ro", "readonly"], &["bind", "cache"]),
    (&["rw", "readwrite"], &["bind", "cache"]),
    (&["id"], &["cache", "secret"]),
    (&["mode"], &["cache", "secret"]),
    (&["uid"], &["cache", "secret"]),
    (&["gid"], &["cache", "secret"]),
    // Each step has its own copy of a cache, which is safe for any kind of sharing.
    (&["sharing"], &["cache"]),
    (&["env"], &["secret"]),
    (&["required"], &["secret"]),
    (&["size"], &["tmpfs"]),
];

impl RunMount {
    /// `find_files` gives the files that the option `from`, or its absence, means.
    #[cfg(feature = "cli")]
    pub(super) fn parse(
        text: &str,
        find_files: impl FnOnce(Option<&str>) -> Result<Files, Error>,
    ) -> Result<Self, Error> {
        let mut type_name = "bind".to_owned();
        let mut given = Vec::new();
        for field in text.split(',').filter(|field| !field.is_empty()) {
            let (name, value) = field.split_once('=').unwrap_or((field, "true"));
            match name.to_ascii_lowercase() {
                name if name == "type" => type_name = value.to_ascii_lowercase(),
                name => given.push((name, value)),
            }
        }
        let refuse = |what: &str| {
            Error::Invalid(format!("RUN --mount=type={type_name:.100}{what:.100} is not supported"))
        };
        let mut options = BTreeMap::new();
        for (name, value) in given {
            let known =
                OPTIONS.iter().find(|(names, types)| names.contains(&&*name) && types.contains(&&*type_name));
            let (names, _) = known.ok_or_else(|| refuse(&format!(" with {name}")))?;
            options.insert(names[0], value.to_owned());
        }
        let kind = match type_name.as_str() {
            "bind" => Kind::Bind(find_files(options.get("from").map(String::as_str))?),
            "cache" => Kind::Cache(options.get("from").map(|from| find_files(Some(from))).transpose()?),
            "secret" => Kind::Secret,
            "tmpfs" => Kind::Tmpfs,
            _ => return Err(refuse("")),
        };
        if kind != Kind::Secret && !options.contains_key("target") {
            return Err(Error::Invalid(format!("RUN --mount=type={type_name} needs a target")));
        }
        Ok(Self { kind, options })
    }

    #[cfg(feature = "cli")]
    pub(super) fn files(&self) -> Option<&Files> {
        if let Kind::Bind(files) | Kind::Cache(Some(files)) = &self.kind { Some(files) } else { None }
    }

    /// The mount with the variables in its values expanded.
    pub(super) fn expanded(
        &self,
        expand: impl Fn(&str, &str) -> Result<String, Error>,
    ) -> Result<Self, Error> {
        let mut options = BTreeMap::new();
        for (&name, value) in &self.options {
            options.insert(name, expand(name, value)?);
        }
        Ok(Self { kind: self.kind.clone(), options })
    }

    pub(super) fn text(&self, name: &str) -> Option<&str> {
        self.options.get(name).map(String::as_str)
    }

    pub(super) fn flag(&self, name: &str) -> Option<bool> {
        self.text(name).map(|value| value == "1" || value.eq_ignore_ascii_case("true"))
    }

    pub(super) fn number(&self, name: &str, radix: u32) -> Result<Option<u32>, Error> {
        let invalid =
            |value: &str| Error::Invalid(format!("the mount's {name}={value:.100} is not a number"));
        self.text(name).map(|value| u32::from_str_radix(value, radix).map_err(|_| invalid(value))).transpose()
    }

    /// Text that changes with any of the options.
    pub(super) fn cache_key(&self) -> String {
        let type_name = match self.kind {
            Kind::Bind(_) => "bind",
            Kind::Cache(_) => "cache",
            Kind::Secret => "secret",
            Kind::Tmpfs => "tmpfs",
        };
        format!(" {type_name} {:?}", self.options)
    }
}
