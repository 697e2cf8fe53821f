//! The record of decisions.

use std::net::IpAddr;
use std::time::SystemTime;

use serde::Serialize;

use crate::policy::{Query, Use};

pub(crate) const MAX_FIELD_BYTES: usize = 1024;

/// What a decision was about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum AuditKind {
    /// A name was looked up.
    Dns,
    /// A TCP connection.
    Connection,
    /// An HTTP request.
    Request,
    /// A packet that is neither TCP nor DNS.
    Packet,
}

/// One decision. It holds no header, query string or body.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct AuditRecord {
    /// Written as RFC 3339, in UTC.
    #[serde(serialize_with = "serialize_rfc3339")]
    pub time: SystemTime,
    /// The id that the link was attached with.
    pub sandbox: String,
    /// What was decided on.
    pub kind: AuditKind,
    /// Whether the gateway let it through.
    pub allowed: bool,
    /// The name or bare address.
    pub host: String,
    /// The port, except for a lookup.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    /// The address behind the host, once it is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<IpAddr>,
    /// A request's method.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub method: Option<String>,
    /// A request's normalised path.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub path: Option<String>,
    /// The rule that decided or is missing, or what else went wrong.
    pub reason: String,
    /// The names of the secrets that were put in.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<String>,
    /// How many records before this one were left out, as the sandbox made them too fast.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub omitted: Option<u64>,
}

fn serialize_rfc3339<S: serde::Serializer>(time: &SystemTime, out: S) -> Result<S::Ok, S::Error> {
    let time = time::OffsetDateTime::from(*time);
    let (hour, minute, second, milli) = time.to_hms_milli();
    out.collect_str(&format_args!("{}T{hour:02}:{minute:02}:{second:02}.{milli:03}Z", time.date()))
}

impl AuditRecord {
    pub(crate) fn new(sandbox: &str, query: &Query, allowed: bool, reason: &str) -> Self {
        let truncate = |text: &str| text[..text.floor_char_boundary(MAX_FIELD_BYTES)].to_owned();
        let kind = match query.usage {
            Use::Lookup => AuditKind::Dns,
            Use::SomeRequests | Use::Stream => AuditKind::Connection,
            Use::Request { .. } => AuditKind::Request,
        };
        let mut record = Self {
            time: SystemTime::now(),
            sandbox: sandbox.to_owned(),
            kind,
            allowed,
            host: query.host(),
            port: (query.port != 0).then_some(query.port),
            address: query.address,
            method: None,
            path: None,
            reason: truncate(reason),
            secrets: Vec::new(),
            omitted: None,
        };
        if let Use::Request { method, path, .. } = &query.usage {
            record.method = Some(truncate(method));
            record.path = Some(truncate(path.as_str()));
        }
        record
    }
}
