//! The description of a VM to boot.

use std::borrow::Cow;
use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use crate::plan::Card;
use crate::{Disk, Error};

/// How many vCPUs a VM can have.
pub const VCPUS: RangeInclusive<u32> = 1..=32;
/// How much memory a VM can have, in MiB.
pub const MEMORY_MIB: RangeInclusive<u32> = 64..=256 * 1024;
/// Each disk takes an interrupt line, and the other devices leave this many.
pub(crate) const MAX_DISKS: usize = 7;
/// From the smallest MTU that virtio-net advises to the largest that its 16-bit field holds.
const MTU: RangeInclusive<u16> = 1280..=u16::MAX;

/// The description of a VM to boot. Nothing is opened or checked before [`Vm::boot`](crate::Vm::boot).
#[derive(Debug)]
#[must_use]
pub struct Config {
    pub(crate) kernel: PathBuf,
    pub(crate) initrd: Cow<'static, [u8]>,
    pub(crate) cmdline: String,
    pub(crate) vcpus: u32,
    pub(crate) memory_mib: u32,
    pub(crate) disks: Vec<Disk>,
    pub(crate) net: Option<Net>,
    pub(crate) listeners: Vec<u32>,
    pub(crate) console: bool,
    pub(crate) balloon: bool,
    pub(crate) jail: bool,
}

impl Config {
    /// A jailed VM with 1 vCPU, 128 MiB, vsock and an entropy device, that boots this uncompressed
    /// (`vmlinux`) kernel.
    pub fn new(kernel: impl Into<PathBuf>) -> Self {
        Self {
            kernel: kernel.into(),
            initrd: Cow::Borrowed(&[]),
            cmdline: String::new(),
            vcpus: 1,
            memory_mib: 128,
            disks: Vec::new(),
            net: None,
            listeners: Vec::new(),
            console: false,
            balloon: false,
            jail: true,
        }
    }

    /// Sets the contents of the initial RAM disk.
    pub fn initrd(mut self, bytes: impl Into<Cow<'static, [u8]>>) -> Self {
        self.initrd = bytes.into();
        self
    }

    /// Adds to the kernel's command line, after the VMM's own parameters. The total limit is 2047 bytes.
    pub fn cmdline(mut self, parameters: &str) -> Self {
        self.cmdline.push(' ');
        self.cmdline.push_str(parameters.trim());
        self
    }

    /// Sets the number of vCPUs, from 1 to 32.
    pub fn vcpus(mut self, count: u32) -> Self {
        self.vcpus = count;
        self
    }

    /// Sets the memory size, from 64 MiB to 256 GiB. The host allocates a page when the guest first uses it.
    pub fn memory_mib(mut self, mib: u32) -> Self {
        self.memory_mib = mib;
        self
    }

    /// Adds a disk. A VM can have up to 7, and the first is `/dev/vda`.
    pub fn disk(mut self, disk: Disk) -> Self {
        self.disks.push(disk);
        self
    }

    /// Gives the guest its network card.
    pub fn net(mut self, net: Net) -> Self {
        self.net = Some(net);
        self
    }

    /// Lets the guest connect to this vsock port of the host, for [`Vm::accept`](crate::Vm::accept).
    pub fn listen(mut self, port: u32) -> Self {
        if !self.listeners.contains(&port) {
            self.listeners.push(port);
        }
        self
    }

    /// Sends the whole boot log and `/dev/console` to the serial port, which slows the boot.
    /// When off, as by default, the port gets only the kernel's emergency messages.
    pub fn console(mut self, on: bool) -> Self {
        self.console = on;
        self
    }

    /// Adds a balloon, through which Linux gives memory back to the host a few seconds after freeing it.
    pub fn balloon(mut self, on: bool) -> Self {
        self.balloon = on;
        self
    }

    /// Turns the thread jail on or off. It is on by default; turn it off only for debugging.
    pub fn jail(mut self, on: bool) -> Self {
        self.jail = on;
        self
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        check_range("the number of vCPUs", self.vcpus, &VCPUS)?;
        check_range("the memory size in MiB", self.memory_mib, &MEMORY_MIB)?;
        if let Some(mtu) = self.net.as_ref().and_then(|net| net.card.mtu) {
            check_range("the MTU", mtu, &MTU)?;
        }
        check_range("the number of disks", self.disks.len(), &(0..=MAX_DISKS))
    }
}

fn check_range<T: PartialOrd + std::fmt::Display>(
    what: &str,
    value: T,
    range: &RangeInclusive<T>,
) -> Result<(), Error> {
    if !range.contains(&value) {
        let message = format!("{what} must be from {} to {}, not {value}", range.start(), range.end());
        return Err(Error::Config(message));
    }
    Ok(())
}

/// The guest's network card, and where its frames go.
#[derive(Debug)]
#[must_use]
pub struct Net {
    pub(crate) link: Link,
    pub(crate) card: Card,
}

#[derive(Debug)]
pub(crate) enum Link {
    Tap(String),
    Frames(OwnedFd),
}

impl Net {
    /// Uses the host's TAP interface of this name. Creating a missing interface needs `CAP_NET_ADMIN`.
    pub fn tap(name: impl Into<String>) -> Self {
        Self::new(Link::Tap(name.into()))
    }

    /// Uses a Unix `SOCK_SEQPACKET` or `SOCK_DGRAM` socket that carries one Ethernet frame per message.
    pub fn frames(socket: impl Into<OwnedFd>) -> Self {
        Self::new(Link::Frames(socket.into()))
    }

    fn new(link: Link) -> Self {
        Self { link, card: Card { mac: [0x02, 0x73, 0x62, 0x78, 0x00, 0x02], mtu: None } }
    }

    /// Sets the guest's MAC address. All guests share one default address, so set it on a shared bridge.
    pub fn mac(mut self, mac: [u8; 6]) -> Self {
        self.card.mac = mac;
        self
    }

    /// Sets the MTU, from 1280 to 65535. Larger frames do not reach the guest.
    /// Without an MTU, the guest assumes 1500.
    pub fn mtu(mut self, mtu: u16) -> Self {
        self.card.mtu = Some(mtu);
        self
    }
}
