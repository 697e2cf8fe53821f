//! What one sandbox may do, and the secrets that are added to its requests.

use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use hyper::header::{HeaderMap, HeaderName, HeaderValue};
use memchr::memmem;

use crate::{Error, HostPattern, Policy};

const MAX_VALUE: usize = 16 << 10;
/// Bounds what a request can grow to.
const MAX_REPLACEMENTS: usize = 64;

/// What one sandbox may do. The default is nothing.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Access {
    /// Where it may connect. Secrets and header rules grant nothing.
    pub policy: Policy,
    /// Values that replace placeholders.
    pub secrets: Vec<Secret>,
    /// Headers that are set whatever the guest sends.
    header_rules: Vec<HeaderRule>,
}

impl Access {
    /// A policy, with no secrets.
    pub fn new(policy: Policy) -> Self {
        Self { policy, ..Self::default() }
    }

    /// Adds a secret.
    #[must_use]
    pub fn secret(mut self, secret: Secret) -> Self {
        self.secrets.push(secret);
        self
    }

    /// Adds a header rule.
    #[must_use]
    pub fn header_rule(mut self, rule: HeaderRule) -> Self {
        self.header_rules.push(rule);
        self
    }

    fn secrets_for(&self, name: &str) -> impl Iterator<Item = &Secret> {
        self.secrets.iter().filter(move |secret| secret.hosts.iter().any(|host| host.matches(name)))
    }

    pub(crate) fn edits_requests_to(&self, name: &str) -> bool {
        self.secrets_for(name).next().is_some()
            || self.header_rules.iter().any(|rule| rule.host.matches(name))
    }

    /// Edits the headers of a request that will go to `name` over verified TLS.
    pub(crate) fn inject(&self, name: &str, headers: &mut HeaderMap) -> Result<Injected, &'static str> {
        let (mut injected, mut budget) = (Injected::default(), MAX_REPLACEMENTS);
        for secret in self.secrets_for(name) {
            // A server may give back later what it was sent earlier, so this does not wait for a use.
            injected.hidden.push(secret.value.clone());
            let before = budget;
            for (_, value) in headers.iter_mut().filter(|(header, _)| !is_structural(header)) {
                let mut edited = secret.replace(value.as_bytes(), &mut budget)?;
                if let Some(plain) = basic_credentials(value.as_bytes())
                    && let Some(plain) = secret.replace(&plain, &mut budget)?
                {
                    let encoded = STANDARD.encode(plain);
                    edited = Some(format!("Basic {encoded}").into());
                    injected.hidden.push(encoded.trim_end_matches('=').to_owned().into());
                }
                if let Some(edited) = edited {
                    *value = sensitive(&edited).ok_or("a header cannot hold its secret")?;
                }
            }
            if budget < before {
                injected.names.push(secret.name.clone());
            }
        }
        let rules = || self.header_rules.iter().filter(|rule| rule.host.matches(name));
        let best = rules().map(|rule| rule.host.rank()).max();
        for rule in rules().filter(|rule| Some(rule.host.rank()) == best) {
            headers.try_insert(&rule.header, rule.value.clone()).map_err(|_| "it has too many headers")?;
            injected.hidden.extend(rule.hidden.iter().cloned());
        }
        Ok(injected)
    }
}

#[derive(Default)]
pub struct Injected {
    /// The secrets whose placeholders were found.
    pub names: Vec<String>,
    /// What the response must not show.
    pub hidden: Vec<Bytes>,
}

fn basic_credentials(value: &[u8]) -> Option<Vec<u8>> {
    let (scheme, encoded) = value.split_at_checked(6)?;
    scheme.eq_ignore_ascii_case(b"basic ").then(|| STANDARD.decode(encoded.trim_ascii()).ok())?
}

fn sensitive(bytes: &[u8]) -> Option<HeaderValue> {
    let mut value = HeaderValue::from_bytes(bytes).ok().filter(|_| !bytes.is_empty())?;
    value.set_sensitive(true);
    Some(value)
}

/// Headers that say where a request goes or where it ends.
fn is_structural(header: &HeaderName) -> bool {
    matches!(
        header.as_str(),
        "host" | "content-length" | "transfer-encoding" | "connection" | "upgrade" | "te"
    )
}

/// A value that the guest uses without holding it: it sends a placeholder in any request header.
#[derive(Clone)]
pub struct Secret {
    name: String,
    value: Bytes,
    hosts: Vec<HostPattern>,
    placeholder: String,
}

impl Secret {
    /// A secret for `hosts` alone, with a new random placeholder. White space around `value` is dropped.
    pub fn new(
        name: impl Into<String>,
        value: impl AsRef<[u8]>,
        hosts: impl IntoIterator<Item = HostPattern>,
    ) -> Result<Self, Error> {
        let (name, value) = (name.into(), value.as_ref().trim_ascii());
        let hosts: Vec<_> = hosts.into_iter().collect();
        let advice = if !(1..=256).contains(&name.len()) {
            "give it a name of 1 to 256 bytes"
        } else if value.len() > MAX_VALUE || sensitive(value).is_none() {
            "its value goes in a header, so give it one line of 1 to 16384 bytes"
        } else if hosts.is_empty() || hosts.iter().any(HostPattern::is_everything) {
            "name the hosts that may receive it, such as api.example.com"
        } else {
            let placeholder = format!("placeholder_{}", crate::hex(&crate::random::<16>()?));
            return Ok(Self { name, value: Bytes::copy_from_slice(value), hosts, placeholder });
        };
        Err(Error::invalid("secret", &name, advice))
    }

    /// Uses the placeholder that a resumed or forked guest already holds.
    pub fn with_placeholder(self, placeholder: impl Into<String>) -> Result<Self, Error> {
        let placeholder = placeholder.into();
        if !(8..=512).contains(&placeholder.len()) || !placeholder.bytes().all(|byte| byte.is_ascii_graphic())
        {
            let advice = "give it a placeholder of 8 to 512 visible ASCII characters";
            return Err(Error::invalid("secret", &self.name, advice));
        }
        Ok(Self { placeholder, ..self })
    }

    /// The name that the audit log knows it by.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What the guest gets instead of the value.
    pub fn placeholder(&self) -> &str {
        &self.placeholder
    }

    fn replace(&self, text: &[u8], budget: &mut usize) -> Result<Option<Vec<u8>>, &'static str> {
        let (mut out, mut done) = (Vec::new(), 0);
        for at in memmem::find_iter(text, &self.placeholder) {
            *budget = budget.checked_sub(1).ok_or("it has more than 64 placeholders")?;
            out.extend(&text[done..at]);
            out.extend(&self.value);
            done = at + self.placeholder.len();
        }
        Ok((done > 0).then(|| [&out, &text[done..]].concat()))
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Secret").field("name", &self.name).field("hosts", &self.hosts).finish_non_exhaustive()
    }
}

/// A piece of a [`HeaderRule`]'s value.
#[derive(Clone)]
#[non_exhaustive]
pub enum ValuePart {
    /// Text that the guest may see.
    Text(String),
    /// Text that is masked in responses.
    Secret(String),
}

impl fmt::Debug for ValuePart {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(text) => f.debug_tuple("Text").field(text).finish(),
            Self::Secret(_) => f.debug_tuple("Secret").finish_non_exhaustive(),
        }
    }
}

/// Sets a header on every HTTPS request to a host. Only the rules with the narrowest matching pattern
/// apply: the exact name, or else the longest wildcard.
#[derive(Clone)]
pub struct HeaderRule {
    host: HostPattern,
    header: HeaderName,
    value: HeaderValue,
    hidden: Vec<Bytes>,
}

impl HeaderRule {
    /// The header's value is `parts`, joined.
    pub fn new(
        host: HostPattern,
        header: &str,
        parts: impl IntoIterator<Item = ValuePart>,
    ) -> Result<Self, Error> {
        let invalid = |advice| Error::invalid("header rule", header, advice);
        let (mut value, mut hidden) = (String::new(), Vec::new());
        for part in parts {
            let (ValuePart::Text(text) | ValuePart::Secret(text)) = &part;
            value.push_str(text);
            if matches!(part, ValuePart::Secret(_)) && !text.trim().is_empty() {
                hidden.push(Bytes::from(text.trim().to_owned()));
            }
        }
        if host.is_everything() && !hidden.is_empty() {
            return Err(invalid("name the hosts that may receive its secret, such as api.example.com"));
        }
        let header = (header.trim().parse().ok().filter(|header| !is_structural(header)))
            .ok_or_else(|| invalid("name a header that neither routes nor frames the request"))?;
        let value = (sensitive(value.trim().as_bytes()).filter(|value| value.len() <= MAX_VALUE))
            .ok_or_else(|| invalid("give it a value of one line, of 1 to 16384 bytes"))?;
        Ok(Self { host, header, value, hidden })
    }
}

impl fmt::Debug for HeaderRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HeaderRule")
            .field("host", &self.host)
            .field("header", &self.header)
            .finish_non_exhaustive()
    }
}
