//! Asks the name servers of `resolv.conf`, in the order in which glibc asks them.
//!
//! Hickory sends the queries. The loops over servers and search domains are here because its own differ from
//! glibc's: it races the servers, which breaks a list of an internal server and a public fallback, and it
//! goes on to the search domains after a timeout, where a wildcard could answer for the wrong host.

use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::time::Duration;

use hickory_resolver::Resolver;
use hickory_resolver::config::{
    LookupIpStrategy, NameServerConfig, ResolveHosts, ResolverConfig, ResolverOpts,
};
use hickory_resolver::net::NetError;
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::proto::rr::Name;
use hickory_resolver::system_conf::parse_resolv_conf;

/// What glibc assumes when `resolv.conf` names no server.
const DEFAULT_SERVER: &str = "nameserver 127.0.0.1";
/// glibc ignores any further servers.
const MAX_SERVERS: usize = 3;

/// The contents of `resolv.conf`.
pub struct DnsConfig {
    servers: Vec<NameServerConfig>,
    search_domains: Vec<Name>,
    /// A name with fewer dots than this is tried in the search domains first.
    ndots: usize,
    /// How many times the list of servers is tried.
    attempts: usize,
    /// The options for one query to one server.
    query_options: ResolverOpts,
}

/// Takes each label as it is, since hickory's own parsers refuse names that exist, such as `-a.example.com`.
pub fn parse_name(text: &str) -> io::Result<Name> {
    let invalid = |_| io::Error::new(ErrorKind::InvalidInput, format!("{text:?} is not a valid host name"));
    let labels = text.strip_suffix('.').unwrap_or(text).split('.');
    let mut name = Name::from_labels(labels.map(str::as_bytes)).map_err(invalid)?;
    name.set_fqdn(text.ends_with('.'));
    Ok(name)
}

impl DnsConfig {
    /// Skips the lines that cannot be used. The servers are asked on `port`.
    pub fn parse(text: &str, port: u16) -> io::Result<Self> {
        // Hickory refuses a whole file for one bad search domain, or for the lack of a server.
        let is_usable = |line: &&str| parse_resolv_conf(format!("{DEFAULT_SERVER}\n{line}")).is_ok();
        let text = text.lines().filter(is_usable).collect::<Vec<_>>().join("\n");
        let (config, options) = parse_resolv_conf(&text)
            .or_else(|_| parse_resolv_conf(format!("{text}\n{DEFAULT_SERVER}")))
            .map_err(|error| io::Error::other(format!("cannot use /etc/resolv.conf: {error}")))?;

        let (host_domain, mut search_domains, mut servers) = config.into_parts();
        if search_domains.is_empty() {
            search_domains.extend(host_domain);
        }
        servers.truncate(MAX_SERVERS);
        for connection in servers.iter_mut().flat_map(|server| &mut server.connections) {
            connection.port = port;
        }

        let mut query_options = options.clone();
        query_options.timeout = options.timeout.max(Duration::from_secs(1));
        // To hickory, this is the number of retries.
        query_options.attempts = 0;
        query_options.cache_size = 0;
        query_options.ip_strategy = LookupIpStrategy::Ipv4AndIpv6;
        query_options.use_hosts_file = ResolveHosts::Never;
        query_options.os_port_selection = true;
        Ok(Self { servers, search_domains, ndots: options.ndots, attempts: options.attempts, query_options })
    }

    /// The addresses of the first candidate for `name` that has any.
    pub async fn look_up(&self, name: &Name) -> io::Result<Vec<IpAddr>> {
        let mut failure = io::Error::new(ErrorKind::NotFound, format!("DNS has no address for {name}"));
        for candidate in self.candidates(name) {
            let error = match self.ask_servers(&candidate).await {
                Ok(addresses) => return Ok(addresses),
                Err(error) if error.is_no_records_found() => continue,
                Err(error) => error,
            };
            let servers: Vec<_> = self.servers.iter().map(|server| server.ip.to_string()).collect();
            failure = io::Error::other(format!(
                "the DNS lookup of {name} at {} failed: {error}; check the host's /etc/resolv.conf",
                servers.join(", ")
            ));
            // A server that answers with an error code may still know the next candidate.
            if !matches!(error, NetError::Dns(_)) {
                break;
            }
        }
        Err(failure)
    }

    /// The fully qualified names that `name` may stand for, in the order in which to try them.
    fn candidates(&self, name: &Name) -> Vec<Name> {
        let mut absolute = name.clone();
        absolute.set_fqdn(true);
        // Hickory answers for `localhost` itself, with the loopback addresses.
        if name.is_fqdn() || name.is_localhost() {
            return vec![absolute];
        }
        let in_domain = |domain| name.clone().append_domain(domain).ok();
        let mut candidates: Vec<_> = self.search_domains.iter().filter_map(in_domain).collect();
        if usize::from(name.num_labels()) > self.ndots {
            candidates.insert(0, absolute);
        } else {
            candidates.push(absolute);
        }
        candidates
    }

    /// Asks one server after another, until one gives addresses or says that there are none.
    async fn ask_servers(&self, name: &Name) -> Result<Vec<IpAddr>, NetError> {
        let mut failure = NetError::NoConnections;
        for _ in 0..self.attempts.max(1) {
            for server in &self.servers {
                match self.ask(server, name).await {
                    Err(error) if !error.is_no_records_found() => failure = error,
                    answer => return answer,
                }
            }
        }
        Err(failure)
    }

    /// Each query has a resolver to itself, so sandboxes share no queue, connection or cached answer.
    async fn ask(&self, server: &NameServerConfig, name: &Name) -> Result<Vec<IpAddr>, NetError> {
        let config = ResolverConfig::from_name_servers(vec![server.clone()]);
        let resolver = Resolver::builder_with_config(config, TokioRuntimeProvider::new())
            .with_options(self.query_options.clone())
            .build()?;
        Ok(resolver.lookup_ip(name.clone()).await?.iter().collect())
    }
}
