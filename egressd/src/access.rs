//! What one sandbox may do, and the secrets that are added to its requests.

use std::fmt;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use hyper::header::{HeaderName, HeaderValue};
use hyper::http::request::Parts;
use memchr::memmem;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};

use crate::{Error, HostPattern, Policy, Socks5};

const MAX_VALUE: usize = 16 << 10;
/// Bounds what a request can grow to.
const MAX_REPLACEMENTS: usize = 64;
const RESERVED_IN_URLS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// What one sandbox may do. The default is nothing.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Access {
    /// Where the sandbox may connect. Secrets and header rules grant nothing.
    pub policy: Policy,
    /// Values that replace placeholders.
    pub secrets: Vec<Secret>,
    /// Headers that are set whatever the guest sends.
    header_rules: Vec<HeaderRule>,
    pub(crate) socks: Option<Arc<Socks5>>,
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

    /// Sends the connections that the policy allows through this proxy, and never directly.
    #[doc(hidden)]
    #[must_use]
    pub fn through(self, proxy: Socks5) -> Self {
        Self { socks: Some(Arc::new(proxy)), ..self }
    }

    fn secrets_for(&self, name: &str) -> impl Iterator<Item = &Secret> {
        self.secrets.iter().filter(move |secret| secret.hosts.iter().any(|host| host.matches(name)))
    }

    pub(crate) fn edits_requests_to(&self, name: &str) -> bool {
        self.secrets_for(name).next().is_some()
            || self.header_rules.iter().any(|rule| rule.host.matches(name))
    }

    /// Edits the head of a request that will go to `name` over verified TLS.
    pub(crate) fn inject(&self, name: &str, head: &mut Parts) -> Result<Injected, &'static str> {
        let Parts { headers, uri, .. } = head;
        let mut injected = Injected::default();
        let mut replacements_left = MAX_REPLACEMENTS;
        for secret in self.secrets_for(name) {
            // A server may echo what an earlier request sent, so the value is masked even if it is unused now.
            injected.masked.push(secret.value.clone());
            let left_before = replacements_left;
            for (_, value) in headers.iter_mut().filter(|(header, _)| !is_structural(header)) {
                let mut edited = secret.replace(value.as_bytes(), &mut replacements_left)?;
                if let Some(credentials) = basic_credentials(value.as_bytes())
                    && let Some(credentials) = secret.replace(&credentials, &mut replacements_left)?
                {
                    let encoded = STANDARD.encode(credentials);
                    edited = Some(format!("Basic {encoded}").into());
                    injected.masked.push(encoded.trim_end_matches('=').to_owned().into());
                }
                if let Some(edited) = edited {
                    *value = sensitive_value(&edited).ok_or("a header cannot hold its secret")?;
                }
            }
            if secret.in_query {
                let encoded = percent_encode(&secret.value, RESERVED_IN_URLS).to_string();
                let query = uri.query().unwrap_or_default().as_bytes();
                if let Some(query) = secret.replace_with(query, encoded.as_bytes(), &mut replacements_left)? {
                    let target = [uri.path().as_bytes(), b"?", &query].concat();
                    *uri = target.try_into().map_err(|_| "its URL cannot hold its secret")?;
                }
                injected.masked.push(encoded.into());
            }
            if replacements_left < left_before {
                injected.names.push(secret.name.clone());
            }
        }
        let rules = || self.header_rules.iter().filter(|rule| rule.host.matches(name));
        let narrowest = rules().map(|rule| rule.host.specificity()).max();
        for rule in rules().filter(|rule| Some(rule.host.specificity()) == narrowest) {
            headers.try_insert(&rule.header, rule.value.clone()).map_err(|_| "it has too many headers")?;
            injected.masked.extend(rule.masked.iter().cloned());
        }
        Ok(injected)
    }
}

#[derive(Default)]
pub struct Injected {
    /// The secrets whose placeholders were found.
    pub names: Vec<String>,
    /// What the response must not show.
    pub masked: Vec<Bytes>,
}

fn basic_credentials(value: &[u8]) -> Option<Vec<u8>> {
    let (scheme, encoded) = value.split_at_checked(6)?;
    if !scheme.eq_ignore_ascii_case(b"basic ") {
        return None;
    }
    STANDARD.decode(encoded.trim_ascii()).ok()
}

/// `None` if `bytes` is empty, or not valid in a header.
fn sensitive_value(bytes: &[u8]) -> Option<HeaderValue> {
    if bytes.is_empty() {
        return None;
    }
    let mut value = HeaderValue::from_bytes(bytes).ok()?;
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
    in_query: bool,
}

impl Secret {
    /// A secret for `hosts` alone, with a new random placeholder. White space around `value` is dropped.
    pub fn new(
        name: impl Into<String>,
        value: impl AsRef<[u8]>,
        hosts: impl IntoIterator<Item = HostPattern>,
    ) -> Result<Self, Error> {
        let name = name.into();
        let value = value.as_ref().trim_ascii();
        let hosts: Vec<_> = hosts.into_iter().collect();
        let invalid = |advice| Error::invalid("secret", &name, advice);
        if !(1..=256).contains(&name.len()) {
            return Err(invalid("give it a name of 1 to 256 bytes"));
        }
        if value.len() > MAX_VALUE || sensitive_value(value).is_none() {
            return Err(invalid("its value goes in a header, so give it one line of 1 to 16384 bytes"));
        }
        if hosts.is_empty() || hosts.iter().any(HostPattern::is_everything) {
            return Err(invalid("name the hosts that may receive it, such as api.example.com"));
        }
        let placeholder = format!("placeholder_{}", crate::hex(&crate::random::<16>()?));
        Ok(Self { name, value: Bytes::copy_from_slice(value), hosts, placeholder, in_query: false })
    }

    /// Whether the placeholder is also replaced in a URL's query string, by the value percent-encoded. By default it
    /// is not, as servers often log or echo URLs.
    #[must_use]
    pub fn in_query(self, in_query: bool) -> Self {
        Self { in_query, ..self }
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

    /// The secret's name in the audit log.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What the guest gets instead of the value.
    pub fn placeholder(&self) -> &str {
        &self.placeholder
    }

    /// `text` with the value in place of each placeholder, or `None` if it holds no placeholder.
    fn replace(&self, text: &[u8], replacements_left: &mut usize) -> Result<Option<Vec<u8>>, &'static str> {
        self.replace_with(text, &self.value, replacements_left)
    }

    fn replace_with(
        &self,
        text: &[u8],
        value: &[u8],
        replacements_left: &mut usize,
    ) -> Result<Option<Vec<u8>>, &'static str> {
        let mut replaced = Vec::new();
        let mut consumed = 0;
        for start in memmem::find_iter(text, &self.placeholder) {
            *replacements_left =
                replacements_left.checked_sub(1).ok_or("it has more than 64 placeholders")?;
            replaced.extend(&text[consumed..start]);
            replaced.extend(value);
            consumed = start + self.placeholder.len();
        }
        if consumed == 0 {
            return Ok(None);
        }
        replaced.extend(&text[consumed..]);
        Ok(Some(replaced))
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
    masked: Vec<Bytes>,
}

impl HeaderRule {
    /// The header's value is `parts`, joined.
    pub fn new(
        host: HostPattern,
        header: &str,
        parts: impl IntoIterator<Item = ValuePart>,
    ) -> Result<Self, Error> {
        let invalid = |advice| Error::invalid("header rule", header, advice);
        let mut value = String::new();
        let mut masked = Vec::new();
        for part in parts {
            let (ValuePart::Text(text) | ValuePart::Secret(text)) = &part;
            value.push_str(text);
            if matches!(part, ValuePart::Secret(_)) && !text.trim().is_empty() {
                masked.push(Bytes::from(text.trim().to_owned()));
            }
        }
        if host.is_everything() && !masked.is_empty() {
            return Err(invalid("name the hosts that may receive its secret, such as api.example.com"));
        }
        let header = match header.trim().parse() {
            Ok(header) if !is_structural(&header) => header,
            _ => return Err(invalid("name a header that neither routes nor frames the request")),
        };
        let value = match sensitive_value(value.trim().as_bytes()) {
            Some(value) if value.len() <= MAX_VALUE => value,
            _ => return Err(invalid("give it a value of one line, of 1 to 16384 bytes")),
        };
        Ok(Self { host, header, value, masked })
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
