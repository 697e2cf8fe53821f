//! The guest's side: frames, DNS and TCP.

mod connection;
mod dns;
mod driver;
mod names;
mod packet;
mod stack;
mod stream;
mod wire;

use std::net::Ipv4Addr;

pub use driver::drive;
pub use names::Names;
pub use stack::{Connections, Stack};
pub use stream::Stream;
pub use wire::{Traffic, socket_pair};

/// Every guest's address. Packets from any other are dropped.
pub const GUEST_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 2);
/// The guest's default route and DNS server.
pub const GATEWAY_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 19, 0, 1);
/// The length of the guest's subnet prefix.
pub const PREFIX: u8 = 30;
/// The MTU to give the guest. A smaller MTU works, but costs more CPU.
pub const MTU: u16 = 65520;
