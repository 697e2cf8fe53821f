//! How a sandbox starts: by a boot, or from a snapshot.

use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use egressd::Link;
use guest_kernel::{READY_PORT, Setup};
use snapshot::Contents;
use vmm::worker::{Lineage, Plan};
use vmm::{Config, Disk, Net, Restore};

use super::{Lifecycle, Metadata, OpenMounts, Sandbox, network};
use crate::worker::Worker;
use crate::{Error, Options, Snapshot, lock, random, text};

/// Enough for the largest guest on a busy emulated host.
const BOOT_TIMEOUT: Duration = Duration::from_secs(500);
pub(super) const SETUP_TIMEOUT: Duration = Duration::from_secs(120);
const SYSCTLS: [(&str, &str); 4] = [
    // Each of these would wake an idle guest: twice a second, and to ask for a router that is not there.
    ("vm/compaction_proactiveness", "0"),
    ("net/ipv6/conf/eth0/router_solicitations", "0"),
    // As in Docker's containers, anyone may ping, and listen on any port.
    ("net/ipv4/ping_group_range", "0 2147483647"),
    ("net/ipv4/ip_unprivileged_port_start", "0"),
];
const MACHINE_ID: &str = "/etc/machine-id";

/// What a guest boots from.
pub(crate) struct Boot<'a> {
    pub kernel: &'a Path,
    pub disk: Disk,
    pub metadata: Metadata,
    /// What the agent is told once it is ready.
    pub setup: Setup,
}

impl Sandbox {
    /// Makes a sandbox that continues from `snapshot`, with the snapshot's processes. The guest's clock is set
    /// and its kernel reseeded before any process runs. Random generators inside processes are not reseeded.
    pub fn restore(snapshot: &Snapshot, options: &Options) -> Result<Self, Error> {
        Self::restore_with(snapshot, options, Setup::new())
    }

    /// `first` is applied before any of the snapshot's processes runs.
    pub(crate) fn restore_with(snapshot: &Snapshot, options: &Options, first: Setup) -> Result<Self, Error> {
        options.check()?;
        if let Some(checked) = &options.checked_layers {
            checked.check(snapshot.contents())?;
        }
        let mut metadata = Metadata::of(snapshot)?;
        if snapshot.contents().memory.size() == 0 {
            return Err(Error::Incompatible("it holds a disk alone, so reboot it".into()));
        }
        let mut mounts = OpenMounts::of(options, &metadata)?;
        let setup = assign_hostname_and_quota(&mut metadata, first, options);
        let gateway = options.chosen_gateway()?;
        let (link, socket, setup) = network::attach(&gateway, &options.access, &mut metadata, setup)?;
        let restore = Restore::new(&options.scratch_dir)
            .disk_limit_mib(metadata.disk_limit_mib())
            .net(Net::frames(socket))
            .hot_pages(metadata.hot_pages.clone());
        let plan = Plan::restore(snapshot, restore)?;
        let sandbox = Self::start_vm(plan, snapshot.contents().clone(), link, metadata, options)?;
        sandbox.reconnect_mounts(&mut mounts)?;
        sandbox.set_up_guest(sandbox.agent()?, setup, options)?;
        sandbox.add_mounts(mounts)?;
        Ok(sandbox)
    }

    /// Boots a guest with a hostname and a disk quota of its own.
    pub(crate) fn boot(mut boot: Boot<'_>, options: &Options) -> Result<Self, Error> {
        boot.setup = assign_hostname_and_quota(&mut boot.metadata, boot.setup, options);
        Self::boot_unassigned(boot, options)
    }

    /// Boots a guest with no hostname and no disk quota. Each sandbox that is restored from the guest's snapshot
    /// sets its own.
    pub(crate) fn boot_unassigned(boot: Boot<'_>, options: &Options) -> Result<Self, Error> {
        let Boot { kernel, disk, mut metadata, setup } = boot;
        // A sandbox that reboots has the files already, and its user may have changed them.
        let is_first_boot = metadata.authority.is_none();
        let gateway = options.chosen_gateway()?;
        let (link, socket, mut setup) = network::attach(&gateway, &options.access, &mut metadata, setup)?;
        // After the network's set-up, which loads IPv6.
        for (name, value) in SYSCTLS {
            setup = setup.write_file(format!("/proc/sys/{name}"), value);
        }
        let config = Config::new(kernel)
            .initrd(guest_kernel::INITRD)
            .cmdline(guest_kernel::CMDLINE)
            .vcpus(metadata.cpus)
            .memory_mib(metadata.memory_mib)
            .disk(disk.limit_mib(metadata.disk_limit_mib()))
            .net(Net::frames(socket).mtu(egressd::MTU))
            .balloon(true)
            .listen(READY_PORT);
        let (plan, contents) = Plan::boot(config)?;
        if let Some(checked) = &options.checked_layers {
            checked.check(&contents)?;
        }
        let sandbox = Self::start_vm(plan, contents, link, metadata, options)?;
        let agent =
            sandbox.worker.accept(READY_PORT, BOOT_TIMEOUT).map_err(|error| sandbox.explain(error))?;
        sandbox.set_up_guest(agent, setup, options)?;
        if is_first_boot {
            sandbox.complete_image(gateway.authority().certificate_pem())?;
        }
        Ok(sandbox)
    }

    /// Adds the files that depend on what the image has. An image that is no distribution gets only the bundle.
    fn complete_image(&self, certificate: &str) -> Result<(), Error> {
        self.add_to_bundles(certificate)?;
        if !self.has_file("/etc/os-release")? {
            return Ok(());
        }
        if self.read_text(MACHINE_ID)?.is_none_or(|id| id.trim().is_empty()) {
            let id = text::hash(random::bytes::<16>());
            self.apply_setup(Setup::new().write_file(MACHINE_ID, format!("{id:.32}\n")))?;
        }
        self.add_to_other_stores(certificate)
    }

    /// `contents` are the memory and disks that the VM starts from, on which its snapshots will build.
    fn start_vm(
        plan: Plan,
        contents: Contents,
        link: Link,
        mut metadata: Metadata,
        options: &Options,
    ) -> Result<Self, Error> {
        metadata.env.extend(options.env.iter().cloned());
        #[cfg(feature = "cli")]
        let scratch_file = plan.last_scratch_file().and_then(|file| file.try_clone().ok());
        let worker = Worker::start(&options.isolation, plan.disk_rate(options.disk_rate), metadata.size())?;
        let sandbox = Self::new(worker, link, Lineage::new(contents), metadata, options);
        #[cfg(feature = "cli")]
        sandbox.watch_scratch_file(scratch_file);
        Ok(sandbox)
    }

    pub(super) fn new(
        worker: Worker,
        link: Link,
        lineage: Lineage,
        metadata: Metadata,
        options: &Options,
    ) -> Self {
        if let Some(bytes) = options.disk_reserve {
            // A failure stops the worker, which the next call reports.
            let _ = worker.reserve_disk(bytes);
        }
        let hostname = metadata.hostname.clone().unwrap_or_default();
        let lifecycle = Lifecycle {
            lineage,
            #[cfg(feature = "cli")]
            custody: None,
            metadata,
            options: options.clone(),
            paused: None,
            last_standstill: Duration::ZERO,
        };
        Self {
            worker,
            link,
            hostname,
            spare_connection: Mutex::default(),
            lifecycle: Mutex::new(lifecycle),
            isolation: options.isolation.clone(),
            mounts: Mutex::default(),
            #[cfg(feature = "cli")]
            scratch_file: Mutex::default(),
        }
    }

    fn set_up_guest(&self, agent: UnixStream, mut setup: Setup, options: &Options) -> Result<(), Error> {
        for (name, value) in &options.env {
            setup = setup.env(name, value);
        }
        let outcome = apply_and_thaw(&agent, setup);
        *lock(&self.spare_connection) = Some(agent);
        outcome.map_err(|error| self.explain(error.into()))
    }
}

fn apply_and_thaw(agent: &UnixStream, setup: Setup) -> Result<(), guest_kernel::Error> {
    agent.set_read_timeout(Some(SETUP_TIMEOUT))?;
    setup.entropy(random::bytes()).apply(agent)?;
    // The time goes in a second request, so that it does not age while the guest's first pages are faulted in.
    Setup::new().clock(SystemTime::now()).thaw().apply(agent)?;
    agent.set_read_timeout(None)?;
    Ok(())
}

/// Records the sandbox's hostname and disk quota in `metadata`, and adds to `setup` what the guest must be told.
///
/// A snapshot's hostname stays unless `options` has another. A snapshot's quota always stays.
fn assign_hostname_and_quota(metadata: &mut Metadata, mut setup: Setup, options: &Options) -> Setup {
    const HOSTS: &str = "/etc/hosts";
    let new_hostname = match &options.hostname {
        Some(name) => Some(name.clone()),
        None if metadata.hostname.is_none() => Some(random::id()),
        None => None,
    };
    if let Some(name) = new_hostname {
        if metadata.lists_hostname && metadata.hostname.as_ref() != Some(&name) && !metadata.is_mounted(HOSTS)
        {
            setup = setup.append_to_file(HOSTS, format!("127.0.1.1 {name}\n"));
        }
        setup = setup.hostname(name.as_str());
        metadata.hostname = Some(name);
    }
    if metadata.disk_mib.is_none() {
        metadata.disk_mib = Some(options.disk_mib);
        setup = setup.disk_quota_mib(options.disk_mib);
    }
    setup
}
