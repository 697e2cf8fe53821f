//! How a sandbox comes to run: by a boot, or from a snapshot.

use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use egressd::Link;
use guest_kernel::{READY_PORT, Setup};
use snapshot::Contents;
use vmm::worker::{Lineage, Plan};
use vmm::{Config, Net, Restore};

use super::{Lifecycle, Note, Sandbox, network};
use crate::worker::Worker;
use crate::{Error, Options, Snapshot, Template, random};

/// Enough for the largest guest on a busy emulated host.
const BOOT_TIMEOUT: Duration = Duration::from_secs(500);
const WAKE_TIMEOUT: Duration = Duration::from_secs(120);
/// Set to 0, as each would wake an idle guest: twice a second, and to ask for a router that is not there.
const QUIETED: [&str; 2] = ["vm/compaction_proactiveness", "net/ipv6/conf/eth0/router_solicitations"];

impl Sandbox {
    /// Returns once the sandbox can run commands. The first of each size boots the template to make its
    /// snapshot, and the others restore that.
    pub fn create(template: &Template, options: &Options) -> Result<Self, Error> {
        let (cpus, memory_mib) =
            (options.chosen.0.then_some(options.cpus), options.chosen.1.then_some(options.memory_mib));
        let options = &template.spec().sized(options.clone(), cpus, memory_mib);
        options.check()?;
        if !options.cold {
            return template.with_snapshot(options, |snapshot| Self::restore(snapshot, options));
        }
        let (note, setup) = settle(template.outset(options), options);
        let sandbox = Self::boot(template, note, setup, options)?;
        template.start_servers(&sandbox).map(|()| sandbox)
    }

    /// Makes a sandbox that goes on from `snapshot`, with its processes. Its clock is set and its kernel
    /// reseeded before any of them runs; generators inside them are as they were.
    pub fn restore(snapshot: &Snapshot, options: &Options) -> Result<Self, Error> {
        options.check()?;
        let (mut note, setup) = settle((Note::of(snapshot)?, Setup::new()), options);
        let (link, socket, setup) =
            network::attach(&options.chosen_gateway()?, &options.access, &mut note, setup)?;
        let restore = Restore::new(&options.scratch_dir)
            .disk_limit_mib(note.disk_limit_mib())
            .net(Net::frames(socket))
            .hot_pages(note.hot_pages.clone());
        let sandbox = Self::start(
            (Plan::restore(snapshot, restore)?, snapshot.contents().clone()),
            link,
            note,
            options,
        )?;
        sandbox.wake(sandbox.agent()?, setup, options).map(|()| sandbox)
    }

    pub(crate) fn boot(
        template: &Template,
        mut note: Note,
        setup: Setup,
        options: &Options,
    ) -> Result<Self, Error> {
        let setup =
            QUIETED.iter().fold(setup, |setup, name| setup.write_file(format!("/proc/sys/{name}"), "0"));
        let (link, socket, setup) =
            network::attach(&options.chosen_gateway()?, &options.access, &mut note, setup)?;
        let config = Config::new(template.kernel())
            .initrd(guest_kernel::INITRD)
            .cmdline(guest_kernel::CMDLINE)
            .vcpus(note.cpus)
            .memory_mib(note.memory_mib)
            .disk(template.vm_disk(&options.scratch_dir).limit_mib(note.disk_limit_mib()))
            .net(Net::frames(socket).mtu(egressd::MTU))
            .balloon(true)
            .listen(READY_PORT);
        let sandbox = Self::start(Plan::boot(config)?, link, note, options)?;
        let agent =
            sandbox.worker.accept(READY_PORT, BOOT_TIMEOUT).map_err(|error| sandbox.explain(error))?;
        sandbox.wake(agent, setup, options).map(|()| sandbox)
    }

    fn start(
        (plan, contents): (Plan, Contents),
        link: Link,
        note: Note,
        options: &Options,
    ) -> Result<Self, Error> {
        let worker =
            Worker::start(&options.isolation, plan.disk_rate(options.disk_rate), note.cpus, note.memory_mib)?;
        let (hostname, lineage) = (note.hostname.clone().unwrap_or_default(), Lineage::new(contents));
        let lifecycle =
            Lifecycle { lineage, note, options: options.clone(), paused: None, standstill: Duration::ZERO };
        Ok(Self { worker, link, hostname, spare: Mutex::default(), lifecycle: Mutex::new(lifecycle) })
    }

    /// The time goes last and apart, so that it does not age while the guest's first pages come in.
    fn wake(&self, agent: UnixStream, setup: Setup, options: &Options) -> Result<(), Error> {
        let setup = options.env.iter().fold(setup, |setup, (name, value)| setup.env(name, value));
        let woken = (agent.set_read_timeout(Some(WAKE_TIMEOUT)).map_err(guest_kernel::Error::from))
            .and_then(|()| setup.entropy(random::bytes()).apply(&agent))
            .and_then(|()| Setup::new().clock(SystemTime::now()).thaw().apply(&agent))
            .and_then(|()| Ok(agent.set_read_timeout(None)?));
        *crate::lock(&self.spare) = Some(agent);
        woken.map_err(|error| self.explain(error.into()))
    }
}

/// Fills in what the note leaves open, and returns what the guest must be told of that.
fn settle((mut note, mut setup): (Note, Setup), options: &Options) -> (Note, Setup) {
    if let Some(name) = options.hostname.clone().or_else(|| note.hostname.is_none().then(random::id)) {
        if note.lists_hostname && note.hostname.as_ref() != Some(&name) {
            setup = setup.append_to_file("/etc/hosts", format!("127.0.1.1 {name}\n"));
        }
        setup = setup.hostname(note.hostname.insert(name).as_str());
    }
    if note.disk_mib.is_none() {
        setup = setup.disk_quota_mib(*note.disk_mib.insert(options.disk_mib));
    }
    (note, setup)
}
