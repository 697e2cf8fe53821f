//! Lists the ports that a sandbox listens on or has published, with their URLs.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, Uri};
use guest_kernel::files::FileOp;
use guest_kernel::wire::Request;

use super::extract::{Caller, Json, header};
use super::guest::{Channel, Frame, unexpected_reply};
use super::target::GUEST_API_PORT;
use super::{Api, ApiState};
use crate::daemon::{Kind, Result, SandboxRecord};
use crate::schema::console::OpenPort;

const SOCKET_TABLES: [&str; 2] = ["/proc/net/tcp", "/proc/net/tcp6"];
/// Linux lists the listening sockets first, and this holds more than a thousand.
const MAX_TABLE_BYTES: usize = 256 << 10;
const LISTENING: &str = "0A";
const TIMEOUT: Duration = Duration::from_secs(30);

/// What follows `PORT-ID.` in the URL of a sandbox's port, and the scheme.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct PortDomain {
    /// `None` for the scheme by which the caller has reached the daemon.
    is_https: Option<bool>,
    authority: String,
}

impl FromStr for PortDomain {
    type Err = &'static str;

    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        const ADVICE: &str =
            "give [https://]DOMAIN[:PORT], where every name below DOMAIN leads to the daemon";
        let uri: Uri = text.trim().to_ascii_lowercase().replacen("*.", "", 1).parse().map_err(|_| ADVICE)?;
        let is_https = match uri.scheme_str() {
            None => None,
            Some("http") => Some(false),
            Some("https") => Some(true),
            Some(_) => return Err(ADVICE),
        };
        let authority = uri.authority().filter(|authority| address_in(authority).is_none()).ok_or(ADVICE)?;
        if uri.path().len() > 1 || authority.as_str().contains('@') {
            return Err(ADVICE);
        }
        Ok(Self { is_https, authority: authority.to_string() })
    }
}

impl PortDomain {
    /// The name by which the caller has reached the daemon. An address has no names below it, but `localhost` has.
    fn of_request(headers: &HeaderMap) -> Option<Self> {
        let authority: Authority = header(headers, "host")?.parse().ok()?;
        let name = match address_in(&authority) {
            Some(address) if address.is_loopback() => "localhost",
            Some(_) => return None,
            None => authority.host(),
        };
        let port = authority.port_u16().map(|port| format!(":{port}")).unwrap_or_default();
        Some(Self { is_https: None, authority: format!("{name}{port}") })
    }

    fn url(&self, came_by_https: bool, id: &str, port: u16) -> String {
        let scheme = if self.is_https.unwrap_or(came_by_https) { "https" } else { "http" };
        format!("{scheme}://{port}-{id}.{}", self.authority)
    }
}

fn address_in(authority: &Authority) -> Option<IpAddr> {
    authority.host().trim_matches(['[', ']']).parse().ok()
}

pub(super) async fn list(
    State(api): ApiState,
    caller: Caller,
    Path(id): Path<String>,
    headers: HeaderMap,
) -> Result<Json<Vec<OpenPort>>> {
    let record = api.daemon.sandboxes.find(&caller.tenant, &id)?;
    let mut listeners = Vec::new();
    if record.state.is_running() {
        let Ok(found) = tokio::time::timeout(TIMEOUT, find_listeners(&api, &record)).await else {
            return Err(Kind::Deadline.because("the sandbox has not listed its ports in time"));
        };
        listeners = found?;
    }

    let domain = api.site.port_domain.clone().or_else(|| PortDomain::of_request(&headers));
    let came_by_https = api.uses_tls || header(&headers, "x-forwarded-proto") == Some("https");
    let unused = |port| {
        let domain = domain.as_ref().filter(|_| port != GUEST_API_PORT);
        let url = domain.map(|domain| domain.url(came_by_https, &record.id, port));
        OpenPort { port, listening: false, loopback_only: false, url, published: Vec::new() }
    };
    let mut ports = BTreeMap::new();
    for Listener { port, is_on_loopback } in listeners {
        let open = ports.entry(port).or_insert_with(|| OpenPort {
            listening: true,
            loopback_only: true,
            ..unused(port)
        });
        open.loopback_only &= is_on_loopback;
    }
    for published in &record.ports {
        ports
            .entry(published.port)
            .or_insert_with(|| unused(published.port))
            .published
            .push(published.address);
    }
    Ok(Json(ports.into_values().collect()))
}

#[derive(Debug, PartialEq)]
struct Listener {
    port: u16,
    is_on_loopback: bool,
}

async fn find_listeners(api: &Api, record: &Arc<SandboxRecord>) -> Result<Vec<Listener>> {
    let mut listeners = Vec::new();
    for path in SOCKET_TABLES {
        let table = match read_table(api, record, path).await {
            // A kernel without IPv6 has no table for it.
            Err(refusal) if refusal.kind == Kind::NotFound => continue,
            table => table?,
        };
        listeners.extend(String::from_utf8_lossy(&table).lines().filter_map(parse_listener));
    }
    Ok(listeners)
}

async fn read_table(api: &Api, record: &Arc<SandboxRecord>, path: &str) -> Result<Vec<u8>> {
    let mut channel = Channel::open(api, record).await?;
    // As root, since the guest may have removed its default user.
    channel
        .request(&Request::File { user: Some("0".into()), path: path.into(), op: FileOp::Read { offset: 0 } })
        .await?;
    let mut table = Vec::new();
    while table.len() < MAX_TABLE_BYTES {
        match channel.next_frame().await? {
            Frame::Stdout(chunk) if chunk.is_empty() => break,
            Frame::Stdout(chunk) => table.extend(chunk),
            _ => return Err(unexpected_reply()),
        }
    }
    table.truncate(MAX_TABLE_BYTES);
    Ok(table)
}

/// Reads a line such as `0: 0100007F:1F40 00000000:0000 0A ...`. Addresses are in little-endian words of 32 bits.
fn parse_listener(line: &str) -> Option<Listener> {
    let mut fields = line.split_whitespace();
    let (address, port) = fields.nth(1)?.split_once(':')?;
    if fields.nth(1)? != LISTENING {
        return None;
    }
    let number = u128::from_str_radix(address, 16).ok()?;
    let address: IpAddr = if address.len() == 8 {
        Ipv4Addr::from_bits(u32::try_from(number).ok()?.swap_bytes()).into()
    } else {
        let mut bytes = number.to_be_bytes();
        for word in bytes.chunks_mut(4) {
            word.reverse();
        }
        Ipv6Addr::from(bytes).to_canonical()
    };
    Some(Listener { port: u16::from_str_radix(port, 16).ok()?, is_on_loopback: address.is_loopback() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_listening_sockets_are_read_from_a_table() {
        let table = "  sl  local_address rem_address   st
            0: 0100007F:1F40 00000000:0000 0A 00000000:00000000
            1: 00000000:0050 00000000:0000 0A 00000000:00000000
            2: 00000000000000000000000001000000:0016 00000000000000000000000000000000:0000 0A 0
            3: 0100007F:1F40 0100007F:9C40 01 00000000:00000000
            4: <b>:10000 x 0A";
        let found =
            Vec::from_iter(table.lines().filter_map(parse_listener).map(|it| (it.port, it.is_on_loopback)));
        assert_eq!(found, [(8000, true), (80, false), (22, true)]);
    }

    #[test]
    fn a_ports_url_is_below_the_operators_domain_or_the_name_that_the_caller_used() {
        let given = |text: &str| Some(text.parse::<PortDomain>().ok()?.url(false, "id", 80));
        assert_eq!(given(" HTTPS://*.Boxes.test/ ").unwrap(), "https://80-id.boxes.test");
        assert_eq!(given("boxes.test:7070").unwrap(), "http://80-id.boxes.test:7070");
        for text in ["", "10.0.0.1", "ftp://boxes.test", "https://boxes.test/path", "user@boxes.test"] {
            assert_eq!(given(text), None, "{text}");
        }
        let by_host = |host: &str| {
            let headers = HeaderMap::from_iter([("host".parse().unwrap(), host.parse().unwrap())]);
            Some(PortDomain::of_request(&headers)?.url(true, "id", 80))
        };
        assert_eq!(by_host("[::1]:7070").unwrap(), "https://80-id.localhost:7070");
        assert_eq!(by_host("boxes.test").unwrap(), "https://80-id.boxes.test");
        assert_eq!(by_host("10.0.0.1:7070"), None);
    }
}
