//! What the operator decides for all sandboxes.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::sync::Arc;
use std::{fmt, io};

use crate::policy::is_public;
use crate::{AuditRecord, Cidr, Policy};

/// What each sandbox may use.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// Open TCP connections: 512. The gateway opens at most twice as many for them.
    pub connections: usize,
    /// New connections a second: 2,000, with a burst of two seconds' worth.
    pub connections_per_second: u64,
    /// TCP payload a second, in both directions together: 4 GiB.
    pub bytes_per_second: u64,
    /// Frames a second from the guest, whatever they hold: 100,000, with a burst of a second's worth.
    pub frames_per_second: u64,
    /// Names that are given an address, ever: 16,384. At most 65,535.
    pub names: usize,
    /// Audit records a second, for grants and denials apart: 200, with a burst of a minute's worth.
    pub audit_records_per_second: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            connections: 512,
            connections_per_second: 2000,
            bytes_per_second: 4 << 30,
            frames_per_second: 100_000,
            names: 16384,
            audit_records_per_second: 200,
        }
    }
}

type Resolver = dyn Fn(&str) -> io::Result<Vec<IpAddr>> + Send + Sync;
type Auditor = dyn Fn(&AuditRecord) + Send + Sync;

/// The operator's settings, which no sandbox's [`Access`](crate::Access) can widen.
#[derive(Clone, Default)]
pub struct Settings {
    pub(crate) ceiling: Option<Policy>,
    private: Vec<Cidr>,
    own: Vec<SocketAddr>,
    pub(crate) fixed: HashMap<String, Vec<IpAddr>>,
    resolver: Option<Arc<Resolver>>,
    pub(crate) upstream_cas: Vec<Vec<u8>>,
    pub(crate) limits: Limits,
    pub(crate) auditor: Option<Arc<Auditor>>,
}

impl Settings {
    /// No ceiling, no private address and no audit.
    pub fn new() -> Self {
        Self::default()
    }

    /// Refuses whatever `ceiling` does not allow too.
    #[must_use]
    pub fn ceiling(self, ceiling: Policy) -> Self {
        Self { ceiling: Some(ceiling), ..self }
    }

    /// Treats a private, loopback or link-local range as public. A sandbox still needs a rule.
    #[must_use]
    pub fn allow_private(mut self, range: Cidr) -> Self {
        self.private.push(range);
        self
    }

    /// Gives `name` an address without asking a resolver. A private one needs [`Self::allow_private`].
    #[must_use]
    pub fn resolve(mut self, name: impl AsRef<str>, address: impl Into<IpAddr>) -> Self {
        let name = name.as_ref().trim().trim_end_matches('.').to_ascii_lowercase();
        self.fixed.entry(name).or_default().push(address.into());
        self
    }

    /// Replaces the system's resolver. The function may block.
    #[must_use]
    pub fn resolver(
        self,
        resolver: impl Fn(&str) -> io::Result<Vec<IpAddr>> + Send + Sync + 'static,
    ) -> Self {
        Self { resolver: Some(Arc::new(resolver)), ..self }
    }

    /// Trusts these certificates for upstream servers, besides the system's.
    #[must_use]
    pub fn upstream_ca_pem(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.upstream_cas.push(pem.into());
        self
    }

    /// Names a socket that the daemon listens on, which is refused even within an allowed range.
    #[must_use]
    pub fn own_address(mut self, address: SocketAddr) -> Self {
        self.own.push(address);
        self
    }

    /// Replaces the default limits.
    #[must_use]
    pub fn limits(self, limits: Limits) -> Self {
        Self { limits, ..self }
    }

    /// Calls `auditor` with each decision, on the runtime's threads. It should return quickly.
    #[must_use]
    pub fn on_audit(self, auditor: impl Fn(&AuditRecord) + Send + Sync + 'static) -> Self {
        Self { auditor: Some(Arc::new(auditor)), ..self }
    }

    /// It blocks.
    pub(crate) fn look_up(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        match (self.fixed.get(name), &self.resolver) {
            (Some(addresses), _) => Ok(addresses.clone()),
            (None, Some(resolver)) => resolver(name),
            (None, None) => Ok((name, 0).to_socket_addrs()?.map(|found| found.ip()).collect()),
        }
    }

    /// The last check before a dial.
    pub(crate) fn guard(&self, target: SocketAddr, is_local: impl Fn(IpAddr) -> bool) -> Result<(), String> {
        let ip = target.ip().to_canonical();
        let is_own = |own: &SocketAddr| {
            own.port() == target.port()
                && (own.ip().to_canonical() == ip
                    || ip.is_unspecified()
                    || (own.ip().is_unspecified() && (ip.is_loopback() || is_local(ip))))
        };
        if self.own.iter().any(is_own) {
            Err(format!("denied: {target} is the daemon's own address"))
        } else if self.private.iter().any(|range| range.contains(ip)) || (is_public(ip) && !is_local(ip)) {
            Ok(())
        } else {
            Err(format!("denied: {ip} is private or this host's; the operator can pass --allow-private {ip}"))
        }
    }
}

/// Whether this host has `address`. Connecting a UDP socket picks a route, and sends nothing.
pub fn is_local(address: IpAddr) -> bool {
    let any =
        if address.is_ipv4() { IpAddr::from(Ipv4Addr::UNSPECIFIED) } else { Ipv6Addr::UNSPECIFIED.into() };
    let Ok(socket) = UdpSocket::bind((any, 0)) else { return true };
    socket.connect((address, 9)).and_then(|()| socket.local_addr()).is_ok_and(|source| source.ip() == address)
}

impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Settings");
        fields.field("ceiling", &self.ceiling).field("private", &self.private).field("limits", &self.limits);
        fields.finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passes(settings: &Settings, ip: &str, port: u16) -> bool {
        let local = |ip: IpAddr| ip == IpAddr::from([11, 0, 0, 7]);
        settings.guard(SocketAddr::new(ip.parse().unwrap(), port), local).is_ok()
    }

    #[test]
    fn only_public_addresses_of_other_hosts_pass_by_default() {
        let refused = "0.0.0.0 10.1.2.3 100.64.0.1 127.9.9.9 169.254.169.254 172.31.0.1 192.168.0.1 198.18.0.1 \
                       224.0.0.1 255.255.255.255 11.0.0.7 :: ::1 ::ffff:127.0.0.1 ::ffff:11.0.0.7 ::10.0.0.1 \
                       64:ff9b::10.0.0.1 2002:7f00:1:: 2001::1 fd00::1 fe80::1 ff02::1";
        for ip in refused.split_whitespace() {
            assert!(!passes(&Settings::new(), ip, 443), "{ip}");
        }
        for ip in ["11.0.0.8", "172.32.0.1", "100.128.0.1", "2a00::1", "64:ff9b::11.0.0.8"] {
            assert!(passes(&Settings::new(), ip, 443), "{ip}");
        }
    }

    #[test]
    fn the_daemons_socket_is_refused_within_an_allowed_range() {
        let settings = Settings::new().allow_private("0.0.0.0/0".parse().unwrap());
        let settings = settings.own_address("0.0.0.0:3000".parse().unwrap());
        for ip in ["127.0.0.2", "0.0.0.0", "11.0.0.7", "::ffff:127.0.0.1"] {
            assert!(!passes(&settings, ip, 3000) && passes(&settings, ip, 3001), "{ip}");
        }
        assert!(passes(&settings, "10.0.0.1", 3000));
        assert!(is_local(Ipv4Addr::LOCALHOST.into()));
    }
}
