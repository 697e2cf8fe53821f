//! Configures interfaces over rtnetlink, so that an image needs no tools for it.

use std::io;
use std::net::Ipv4Addr;

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

use crate::Doing;

const LOOPBACK_INDEX: u32 = 1;
/// The size of `struct nlmsghdr`.
const HEADER: usize = 16;
/// Request, acknowledge, replace and create: asking twice does no harm.
const FLAGS: u16 = 0x1 | 0x4 | 0x100 | 0x400;
const INET: u8 = 2;
/// Programs look for these in /proc, or run modprobe, and so would not make the kernel load them.
const EXPECTED_MODULES: [&str; 4] = ["ipv6", "ip_tables", "ip6_tables", "overlay"];

pub fn bring_up_loopback() -> io::Result<()> {
    bring_up(LOOPBACK_INDEX).doing("bring up the loopback interface")
}

pub fn configure(address: Ipv4Addr, prefix: u8, gateway: Ipv4Addr) -> io::Result<()> {
    let probe = rustix::net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    for module in EXPECTED_MODULES {
        // Asking for an interface with a module's name loads that module, and fails.
        let _ = rustix::net::netdevice::name_to_index(&probe, module);
    }
    let index = rustix::net::netdevice::name_to_index(probe, "eth0").doing("find eth0")?;
    bring_up(index).doing("bring up eth0")?;
    // `struct ifaddrmsg`: family, prefix length, flags, scope and interface.
    let header = [[INET, prefix, 0, 0], index.to_ne_bytes()].concat();
    request(libc::RTM_NEWADDR, &[header, attribute(libc::IFA_LOCAL, address)].concat())
        .doing("set eth0's address")?;
    // `struct rtmsg`: family, two prefix lengths, TOS, table, protocol, scope, type and flags.
    let header =
        vec![INET, 0, 0, 0, libc::RT_TABLE_MAIN, libc::RTPROT_BOOT, 0, libc::RTN_UNICAST, 0, 0, 0, 0];
    request(libc::RTM_NEWROUTE, &[header, attribute(libc::RTA_GATEWAY, gateway)].concat())
        .doing("set the default route")
}

fn bring_up(index: u32) -> io::Result<()> {
    let up = libc::IFF_UP.to_ne_bytes();
    // `struct ifinfomsg`: family and type, interface, flags, and the mask of the flags to change.
    request(libc::RTM_SETLINK, &[[0; 4], index.to_ne_bytes(), up, up].concat())
}

/// A `struct rtattr` of 8 bytes that holds an address.
fn attribute(kind: u16, address: Ipv4Addr) -> Vec<u8> {
    [&8u16.to_ne_bytes()[..], &kind.to_ne_bytes(), &address.octets()].concat()
}

fn request(kind: u16, body: &[u8]) -> io::Result<()> {
    let length = u32::try_from(HEADER + body.len()).map_err(io::Error::other)?;
    let message =
        [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &FLAGS.to_ne_bytes(), &[0; 8], body].concat();
    let socket =
        rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    rustix::net::send(&socket, &message, SendFlags::empty())?;
    // The acknowledgement is a header and then 0 or a negated errno.
    let mut answer = [0; HEADER + 4];
    rustix::net::recv(&socket, &mut answer, RecvFlags::empty())?;
    let [.., a, b, c, d] = answer;
    match i32::from_ne_bytes([a, b, c, d]) {
        0 => Ok(()),
        negative => Err(io::Error::from_raw_os_error(-negative)),
    }
}
