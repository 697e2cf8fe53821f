//! What the operator decides for all sandboxes.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::{fmt, io};

use crate::policy::{Query, is_public};
use crate::resolver::Resolver;
use crate::{AuditRecord, Cidr, Policy, Proxy};

/// What each sandbox may use.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// Open TCP connections: 512. The gateway opens at most twice as many to servers.
    pub connections: usize,
    /// New connections a second: 2,000, with a burst of two seconds' worth.
    pub connections_per_second: u64,
    /// TCP payload a second, in both directions together: 4 GiB.
    pub bytes_per_second: u64,
    /// Frames a second from the guest, whatever they hold: 100,000, with a burst of a second's worth.
    pub frames_per_second: u64,
    /// Names that are given an address over the sandbox's whole life: 16,384. At most 65,535.
    pub names: usize,
    /// Audit records a second, for grants and for denials separately: 200, with a burst of a minute's worth.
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

type Auditor = dyn Fn(&AuditRecord) + Send + Sync;

/// The operator's settings, which no sandbox's [`Access`](crate::Access) can widen.
#[derive(Clone, Default)]
pub struct Settings {
    pub(crate) ceiling: Option<Policy>,
    allowed_private: Vec<Cidr>,
    own_addresses: Vec<SocketAddr>,
    pub(crate) resolver: Resolver,
    pub(crate) proxy: Option<Proxy>,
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
        self.allowed_private.push(range);
        self
    }

    /// Gives `name` an address without asking a resolver. A private address needs [`Self::allow_private`].
    #[must_use]
    pub fn resolve(mut self, name: impl AsRef<str>, address: impl Into<IpAddr>) -> Self {
        let typed = name.as_ref().trim().trim_end_matches('.');
        // `Gateway::new` refuses what is no name.
        let name = crate::policy::typed_name(typed).unwrap_or_else(|| typed.to_ascii_lowercase());
        self.resolver.fixed.entry(name).or_default().push(address.into());
        self
    }

    /// Replaces the system's resolver. The function may block.
    #[must_use]
    pub fn resolver(
        mut self,
        resolver: impl Fn(&str) -> io::Result<Vec<IpAddr>> + Send + Sync + 'static,
    ) -> Self {
        self.resolver.custom = Some(Arc::new(resolver));
        self
    }

    /// Trusts these certificates for upstream servers, besides the system's.
    #[must_use]
    pub fn upstream_ca_pem(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.upstream_cas.push(pem.into());
        self
    }

    /// Sends the connections that the policy allows through this proxy.
    #[must_use]
    pub fn upstream_proxy(self, proxy: Proxy) -> Self {
        Self { proxy: Some(proxy), ..self }
    }

    /// Resolves, guards and connects as the exit's machine would.
    #[doc(hidden)]
    #[must_use]
    pub fn exit(mut self, exit: crate::exit::Exit) -> Self {
        self.resolver.exit = Some(exit);
        self
    }

    /// Names a socket that the daemon listens on, which is refused even within an allowed range.
    #[must_use]
    pub fn own_address(mut self, address: SocketAddr) -> Self {
        self.own_addresses.push(address);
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

    /// For a connection that the host makes on a tenant's behalf, to which no sandbox's policy applies.
    pub(crate) fn check_ceiling(&self, query: &Query) -> Result<(), String> {
        match self.ceiling.as_ref().map(|ceiling| ceiling.decide(query)) {
            Some(decision) if !decision.is_allowed() => Err(format!("the operator's ceiling: {decision}")),
            _ => Ok(()),
        }
    }

    /// The last check before a dial. `is_local` says whether an address belongs to this host.
    pub(crate) fn guard(&self, target: SocketAddr, is_local: impl Fn(IpAddr) -> bool) -> Result<(), String> {
        let ip = target.ip().to_canonical();
        let reaches = |listener: IpAddr| {
            listener.to_canonical() == ip
                || ip.is_unspecified()
                || (listener.is_unspecified() && (ip.is_loopback() || is_local(ip)))
        };
        if self.own_addresses.iter().any(|own| own.port() == target.port() && reaches(own.ip())) {
            return Err(format!("denied: {target} is the daemon's own address"));
        }
        if self.allowed_private.iter().any(|range| range.contains(ip)) {
            return Ok(());
        }
        if !is_public(ip) || is_local(ip) {
            return Err(format!(
                "denied: {ip} is private or this host's; the operator can pass --allow-private {ip}"
            ));
        }
        Ok(())
    }
}

impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Settings")
            .field("ceiling", &self.ceiling)
            .field("private", &self.allowed_private)
            .field("limits", &self.limits)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;
    use crate::route::is_local;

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
            assert!(!passes(&settings, ip, 3000), "{ip}");
            assert!(passes(&settings, ip, 3001), "{ip}");
        }
        assert!(passes(&settings, "10.0.0.1", 3000));
        assert!(is_local(Ipv4Addr::LOCALHOST.into()));
    }
}
