//! A VM with all its files open, so that a process with no file system can start it.

use std::borrow::Cow;
use std::fs::File;
use std::io;
use std::num::NonZeroU64;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use snapshot::{Contents, Snapshot};

use crate::config::Link;
use crate::disk::{self, Access};
use crate::error::Doing;
use crate::{Config, Disk, Error, Net, Restore, x86_64};

/// A VM that is ready to start. Only `sandboxd` handles one.
pub struct Plan {
    pub(crate) outline: Outline,
    pub(crate) initrd: Cow<'static, [u8]>,
    /// In the order that `assemble` takes them: the kernel's or snapshot's, the disks', the network's,
    /// `/dev/kvm`.
    pub(crate) files: Vec<File>,
}

/// The part of a plan that is plain data.
#[derive(Serialize, Deserialize)]
pub(crate) struct Outline {
    pub origin: Origin,
    pub net: Option<NetSpec>,
    pub listeners: Vec<u32>,
    pub jail: bool,
    pub disk_rate: Option<NonZeroU64>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct NetSpec {
    /// `None` if the back end is a frame socket, which is among the plan's files.
    pub tap_name: Option<String>,
    pub card: Card,
}

/// The network card's settings that the guest sees.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Card {
    pub mac: [u8; 6],
    pub mtu: Option<u16>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Origin {
    Boot(Boot),
    Restore { dir: PathBuf, disk_limit: u64, hot_pages: Vec<(u32, u16)> },
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Boot {
    pub kernel: x86_64::Kernel,
    pub cmdline: String,
    pub vcpus: u32,
    pub memory_size: u64,
    pub disks: Vec<Disk>,
    pub balloon: bool,
}

/// The devices that every VM has: vsock and entropy.
const CONSTANT_DEVICES: usize = 2;

impl Plan {
    /// Checks `config` and opens its files. Also returns the parent of the VM's first snapshot.
    pub fn boot(config: Config) -> Result<(Self, Contents), Error> {
        config.check()?;
        let (kernel, kernel_file) = x86_64::Kernel::open(&config.kernel)?;
        let devices = config.disks.len() + usize::from(config.net.is_some()) + usize::from(config.balloon);
        let cmdline = x86_64::cmdline(devices + CONSTANT_DEVICES, config.console, &config.cmdline)?;
        let memory_size = u64::from(config.memory_mib) << 20;
        let mut files = vec![kernel_file];
        let mut contents = Contents::blank(memory_size, Vec::new());
        for disk in &config.disks {
            let opened = disk.open()?;
            if disk.access != Access::Writable {
                let mut copies = opened.iter().map(File::try_clone);
                let next_copy = || copies.next().unwrap_or(Err(io::ErrorKind::NotFound.into()));
                contents.disks.push(disk.base(next_copy)?);
            }
            files.extend(opened);
        }
        let Config { vcpus, disks, balloon, net, listeners, jail, initrd, .. } = config;
        let origin = Origin::Boot(Boot { kernel, cmdline, vcpus, memory_size, disks, balloon });
        let mut plan = Self::new(origin, files, net, listeners, jail)?;
        plan.initrd = initrd;
        Ok((plan, contents))
    }

    /// Duplicates the snapshot's descriptors, and opens the other files that a restored VM needs.
    pub fn restore(snapshot: &Snapshot, restore: Restore) -> Result<Self, Error> {
        let files = snapshot.files().into_iter().map(File::try_clone).collect::<io::Result<Vec<_>>>();
        let mut files = files.doing("share the snapshot's files")?;
        for _ in &snapshot.contents().disks {
            files.push(disk::scratch_file(&restore.scratch_dir)?);
        }
        let origin = Origin::Restore {
            dir: snapshot.dir().to_owned(),
            disk_limit: restore.disk_limit,
            hot_pages: restore.hot_pages,
        };
        Self::new(origin, files, restore.net, restore.listeners, restore.jail)
    }

    fn new(
        origin: Origin,
        mut files: Vec<File>,
        net: Option<Net>,
        listeners: Vec<u32>,
        jail: bool,
    ) -> Result<Self, Error> {
        let net = net.map(|Net { link, card }| match link {
            Link::Tap(name) => NetSpec { tap_name: Some(name), card },
            Link::Frames(socket) => {
                files.push(socket.into());
                NetSpec { tap_name: None, card }
            }
        });
        files.push(open_kvm()?);
        Ok(Self {
            outline: Outline { origin, net, listeners, jail, disk_rate: None },
            initrd: Cow::Borrowed(&[]),
            files,
        })
    }

    /// Sets each disk's rate limit, in bytes a second.
    #[must_use]
    pub fn disk_rate(mut self, bytes_per_second: Option<NonZeroU64>) -> Self {
        self.outline.disk_rate = bytes_per_second;
        self
    }

    /// The file that takes the writes to the last disk. Call it only if that disk is copy-on-write.
    pub fn last_scratch_file(&self) -> Option<&File> {
        let has_frame_socket = self.outline.net.as_ref().is_some_and(|net| net.tap_name.is_none());
        // Only the frame socket and `/dev/kvm` come after the disks.
        self.files.iter().nth_back(usize::from(has_frame_socket) + 1)
    }

    /// Encodes the plan as bytes and files, to send to another process of the same program.
    pub fn into_message(self) -> io::Result<(Vec<u8>, Vec<File>)> {
        let outline = postcard::to_stdvec(&self.outline).map_err(io::Error::other)?;
        Ok(([&outline[..], &self.initrd].concat(), self.files))
    }

    /// Decodes the result of [`into_message`](Self::into_message).
    pub fn from_message(bytes: &[u8], files: Vec<File>) -> io::Result<Self> {
        let (outline, initrd) = postcard::take_from_bytes(bytes).map_err(io::Error::other)?;
        Ok(Self { outline, initrd: initrd.to_vec().into(), files })
    }
}

pub(crate) fn open_kvm() -> Result<File, Error> {
    let opened = File::options().read(true).write(true).open("/dev/kvm");
    opened.doing("open /dev/kvm (is KVM enabled, and is this user in the group kvm?)")
}
