//! Questions to the host's routing table. Connecting a UDP socket picks a route, and sends nothing.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};

const DISCARD_PORT: u16 = 9;

/// The address from which this host would send to `destination`, or `None` if it has no route there.
pub fn source_address(destination: IpAddr) -> io::Result<Option<IpAddr>> {
    let any: IpAddr = match destination {
        IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let socket = UdpSocket::bind((any, 0))?;
    if socket.connect((destination, DISCARD_PORT)).is_err() {
        return Ok(None);
    }
    Ok(socket.local_addr().ok().map(|source| source.ip()))
}

/// Whether `address` belongs to this host. If that cannot be found out the answer is yes, which refuses it.
pub fn is_local(address: IpAddr) -> bool {
    match source_address(address) {
        Ok(source) => source == Some(address),
        Err(_) => true,
    }
}
