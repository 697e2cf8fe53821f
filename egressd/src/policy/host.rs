//! Names, patterns of names and ranges of addresses.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::num::NonZeroU16;
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::Error;

/// The one spelling of a host name: lower case, with no final dot. An address is not a name.
pub fn normal_name(text: &str) -> Option<String> {
    let name = text.strip_suffix('.').unwrap_or(text);
    let is_valid_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    let numeric = name.rsplit('.').next()?.bytes().all(|byte| byte.is_ascii_digit());
    (name.len() <= 253 && name.split('.').all(is_valid_label) && !numeric).then(|| name.to_ascii_lowercase())
}

/// Like [`normal_name`], for a name that a person has typed. An international name becomes its ASCII form.
pub fn typed_name(text: &str) -> Option<String> {
    if text.is_ascii() {
        return normal_name(text);
    }
    normal_name(&idna::domain_to_ascii(text).ok()?)
}

/// Splits `scheme://rest`. A `://` inside the path does not count.
pub(super) fn split_scheme(url: &str) -> Option<(&str, &str)> {
    url.split_once("://").filter(|(scheme, _)| !scheme.contains('/'))
}

/// Splits `host[:port]`, and takes the brackets off an IPv6 address.
pub fn split_port(text: &str) -> Option<(&str, Option<u16>)> {
    let (host, port) = match text.strip_prefix('[') {
        Some(rest) => rest.split_once(']')?,
        None => text.split_at(text.find(':').unwrap_or(text.len())),
    };
    if port.is_empty() {
        return Some((host, None));
    }
    let digits = port.strip_prefix(':').filter(|port| port.bytes().all(|byte| byte.is_ascii_digit()))?;
    let port: NonZeroU16 = digits.parse().ok()?;
    Some((host, Some(port.get())))
}

/// `example.com`; `*.example.com` for names below it, at any depth; or `*` for every name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct HostPattern(String);

impl HostPattern {
    pub(crate) fn matches(&self, name: &str) -> bool {
        match self.0.strip_prefix('*') {
            Some(suffix) => name.ends_with(suffix),
            None => self.0 == name,
        }
    }

    pub(crate) fn is_everything(&self) -> bool {
        self.0 == "*"
    }

    pub(crate) fn specificity(&self) -> Specificity {
        if self.0.starts_with('*') {
            Specificity::Wildcard { length: self.0.len() }
        } else {
            Specificity::Exact
        }
    }
}

/// Of two patterns that match one name, the narrower is the greater.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Specificity {
    Wildcard { length: usize },
    Exact,
}

impl FromStr for HostPattern {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let pattern = match text.trim() {
            "*" => Some("*".to_owned()),
            text => match text.strip_prefix("*.") {
                Some(parent) => typed_name(parent).map(|parent| format!("*.{parent}")),
                None => typed_name(text),
            },
        };
        let advice = "write a name such as example.com or *.example.com, with no port or path";
        pattern.map(Self).ok_or_else(|| Error::invalid("host", text, advice))
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A range of addresses such as `10.0.0.0/8`, or one address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Cidr(IpNet);

impl Cidr {
    pub(crate) fn contains(self, address: IpAddr) -> bool {
        self.0.contains(&address) || self.0.contains(&unwrap_ipv4(address))
    }

    /// Whoever denies `0.0.0.0/0` means IPv6 too, and names that are not resolved yet.
    pub(crate) fn is_everything(self) -> bool {
        self.0.prefix_len() == 0 && !self.is_v6()
    }

    pub(crate) fn is_v6(self) -> bool {
        self.0.addr().is_ipv6()
    }
}

impl FromStr for Cidr {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let range = text.trim().parse().or_else(|_| text.trim().parse::<IpAddr>().map(IpNet::from));
        let advice = "write an address, or a range such as 10.0.0.0/8";
        range.map(|range| Self(range.trunc())).map_err(|_| Error::invalid("address range", text, advice))
    }
}

impl fmt::Display for Cidr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.prefix_len() == self.0.max_prefix_len() { self.0.addr().fmt(f) } else { self.0.fmt(f) }
    }
}

/// The IPv4 address that a mapped or NAT64 address leads to.
fn unwrap_ipv4(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V6(v6) if v6.segments()[..6] == [0x64, 0xff9b, 0, 0, 0, 0] => {
            let [.., a, b, c, d] = v6.octets();
            Ipv4Addr::new(a, b, c, d).into()
        }
        _ => address.to_canonical(),
    }
}

/// Whether an address belongs to the public internet.
pub fn is_public(address: IpAddr) -> bool {
    match unwrap_ipv4(address) {
        IpAddr::V4(v4) => !matches!(
            v4.octets(),
            [0 | 10 | 127 | 224..=255, ..]
                | [100, 64..=127, ..]
                | [169, 254, ..]
                | [172, 16..=31, ..]
                | [192, 0, 0 | 2, _]
                | [192, 88, 99, _]
                | [192, 168, ..]
                | [198, 18 | 19, ..]
                | [198, 51, 100, _]
                | [203, 0, 113, _]
                // One cloud keeps its host services on this public-looking address.
                | [168, 63, 129, 16]
        ),
        IpAddr::V6(v6) => match v6.segments() {
            [0x2001, 0..0x200 | 0xdb8, ..] | [0x2002 | 0x3fff, ..] => false,
            [first, ..] => (0x2000..0x4000).contains(&first),
        },
    }
}
