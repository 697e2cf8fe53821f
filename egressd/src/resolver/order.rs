//! The order in which to dial a name's addresses: the main rules of RFC 6724, which `getaddrinfo` follows.

use std::net::IpAddr;

use crate::route::source_address;

/// Best first.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    Ipv6,
    Ipv4,
    /// For example a global address, on a host that has only a link-local or unique local one.
    Ipv6OfOtherScope,
    NoRoute,
}

/// Addresses of one rank keep the name server's order.
pub fn sort(addresses: &mut [IpAddr]) {
    if addresses.len() > 1 {
        addresses.sort_by_cached_key(|&address| rank(address, source_address(address).ok().flatten()));
    }
}

/// `source` is the address that this host would send from, if it has a route.
pub fn rank(destination: IpAddr, source: Option<IpAddr>) -> Rank {
    match (destination, source) {
        (_, None) => Rank::NoRoute,
        (IpAddr::V6(destination), Some(IpAddr::V6(source))) => {
            let same_scope = destination.is_unique_local() == source.is_unique_local()
                && destination.is_unicast_link_local() == source.is_unicast_link_local();
            if same_scope { Rank::Ipv6 } else { Rank::Ipv6OfOtherScope }
        }
        _ => Rank::Ipv4,
    }
}
