//! Puts a VM together, from a kernel or from a snapshot, and starts its threads.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::sync::{Arc, Mutex};

use devices::{Balloon, Block, Device, EventLoop, FileDisk, Mmio, NetBackend, Rng, Serial, Vsock};
use snapshot::{Contents, Snapshot};

use crate::bus::Bus;
use crate::capture::Lineage;
use crate::config::{MAX_DISKS, MEMORY_MIB};
use crate::control::{Control, lock};
use crate::disk::{Access, blame};
use crate::error::Doing;
use crate::overlay::{Overlay, Shared};
use crate::plan::{Boot, Origin, Outline, Plan};
use crate::ram::{Freed, Machine};
use crate::state::{Fittings, State, corrupt};
use crate::threads::{Kind, Slot, Threads};
use crate::{Error, Exit, Vm, kick, ram, vcpu, x86_64};

/// A plan's files, taken in order.
struct Files(std::vec::IntoIter<File>);

impl Files {
    fn next(&mut self) -> io::Result<File> {
        self.0.next().ok_or_else(|| io::Error::other("too few were handed over"))
    }

    fn take(&mut self) -> Result<File, Error> {
        self.next().doing("take the VM's files")
    }
}

/// Where the guest's first instruction comes from.
enum Start {
    Kernel(Boot, File),
    Saved(Box<State>),
}

#[derive(Default)]
struct Disks {
    backends: Vec<Box<dyn devices::Disk>>,
    overlays: Vec<Arc<Mutex<Overlay>>>,
}

impl Disks {
    fn add_overlay(&mut self, overlay: Overlay) {
        let overlay = Arc::new(Mutex::new(overlay));
        self.backends.push(Box::new(Shared(Arc::clone(&overlay))));
        self.overlays.push(overlay);
    }
}

fn from_kernel(boot: Boot, files: &mut Files) -> Result<(Start, Contents, Disks), Error> {
    let (kernel, mut disks) = (files.take()?, Disks::default());
    let mut contents = Contents::blank(boot.memory_size, Vec::new());
    for disk in &boot.disks {
        if disk.access == Access::Writable {
            disks.backends.push(Box::new(FileDisk::new(files.take()?, false).map_err(blame(&disk.image))?));
            continue;
        }
        let below = disk.below(|| files.next())?;
        let scratch = (disk.access != Access::ReadOnly).then(|| files.take()).transpose()?;
        disks.add_overlay(Overlay::new(below.clone(), scratch, disk.limit));
        contents.disks.push(below);
    }
    Ok((Start::Kernel(boot, kernel), contents, disks))
}

fn from_snapshot(
    snapshot: &Snapshot,
    limit: u64,
    files: &mut Files,
) -> Result<(Start, Contents, Disks), Error> {
    let (state, contents, mut disks) =
        (State::decode(snapshot.state())?, snapshot.contents(), Disks::default());
    let size = contents.memory.size();
    if !size.is_multiple_of(1 << 20) || !u32::try_from(size >> 20).is_ok_and(|mib| MEMORY_MIB.contains(&mib))
    {
        return Err(corrupt(&"its memory has an impossible size"));
    }
    if state.fittings.read_only_disks.len() != contents.disks.len() || contents.disks.len() > MAX_DISKS {
        return Err(corrupt(&"it has the wrong number of disks"));
    }
    for (disk, &read_only) in contents.disks.iter().zip(&state.fittings.read_only_disks) {
        disks.add_overlay(Overlay::new(disk.clone(), Some(files.take()?).filter(|_| !read_only), limit));
    }
    Ok((Start::Saved(state.into()), contents.clone(), disks))
}

pub(crate) fn assemble(plan: Plan) -> Result<Vm, Error> {
    let Outline { origin, net, listeners: ports, jail, disk_rate } = plan.outline;
    let mut files = Files(plan.files.into_iter());
    let mut hot = Vec::new();
    let (mut start, contents, disks) = match origin {
        Origin::Boot(boot) => from_kernel(boot, &mut files)?,
        Origin::Restore { dir, disk_limit, hot_pages } => {
            hot = hot_pages;
            from_snapshot(&Snapshot::load(&dir, &mut |_| files.next())?, disk_limit, &mut files)?
        }
    };
    let count = match &start {
        Start::Kernel(boot, _) => boot.vcpus,
        Start::Saved(state) => state.machine.vcpu_count()?,
    };
    let mut crew = Crew::start(count, jail)?;
    let fittings = match &start {
        Start::Kernel(boot, _) => Fittings {
            read_only_disks: disks.backends.iter().map(|disk| disk.is_read_only()).collect(),
            card: net.as_ref().map(|&(_, card)| card),
            balloon: boot.balloon,
        },
        Start::Saved(state) => state.fittings.clone(),
    };

    let blocks = (0..)
        .zip(disks.backends)
        .map(|(index, disk)| Block::new(disk, &format!("disk{index}")).limited_to(disk_rate).into());
    let mut models: Vec<Device> = blocks.collect();
    match (net, fittings.card) {
        (Some((tap, _)), Some(card)) => {
            let backend = match tap {
                Some(name) => NetBackend::tap(&name).doing(&format!("open the TAP interface {name:?}"))?,
                None => NetBackend::frames(files.take()?.into()).doing("use the frame socket")?,
            };
            models.push(devices::Net::new(backend, card.mac, card.mtu).into());
        }
        (None, None) => {}
        (None, Some(_)) => {
            return Err(Error::Config("the snapshot has a network card, so it needs Restore::net".into()));
        }
        (Some(_), None) => {
            return Err(Error::Config("the snapshot has no network card for Restore::net".into()));
        }
    }
    let (vsock_device, vsock) = Vsock::new().doing("create the vsock device")?;
    models.extend([vsock_device.into(), Rng::new().into()]);
    let mut listeners = BTreeMap::new();
    for port in ports {
        listeners.insert(port, Mutex::new(vsock.listen(port).doing("listen on a vsock port")?));
    }

    let kvm = ram::kvm_from(files.take()?);
    // Memory comes before the interrupt controller: the other order waits out an RCU grace period.
    let machine = Machine::new(&kvm, &contents.memory, &hot)?;
    let freed = Freed::new(machine.ram.clone());
    models.extend(fittings.balloon.then(|| Balloon::new(Box::new(freed.clone())).into()));
    let (cpu, vcpus) = match &mut start {
        Start::Kernel(boot, file) => {
            let entry =
                x86_64::load(&machine.ram, &boot.kernel, file, &plan.initrd, &boot.cmdline, boot.vcpus)?;
            x86_64::create_vcpus(&kvm, &machine.fd, boot.vcpus, entry)?
        }
        Start::Saved(state) => state.machine.restore(&kvm, &machine.fd)?,
    };

    let virtio = models.into_iter().map(|model| Mmio::new(model, machine.ram.clone()));
    let virtio = virtio.collect::<Result<Vec<_>, _>>().doing("create a virtio device")?;
    crew.events.add(&virtio).doing("watch the devices")?;
    let serial = Arc::new(Mutex::new(Serial::new().doing("create the serial port")?));
    let bus = Arc::new(Bus { virtio, serial: Arc::clone(&serial), ram: machine.ram.clone() });
    bus.wire(&machine.fd)?;
    if let Start::Saved(state) = &start {
        restore_devices(&bus, state)?;
    }

    let vcpus: Vec<_> = vcpus.into_iter().map(|fd| Arc::new(Mutex::new(fd))).collect();
    Ok(Vm {
        threads: crew.run(&vcpus, &bus)?,
        bus: Arc::downgrade(&bus),
        serial,
        vsock,
        listeners,
        paused: Mutex::new(false),
        lineage: Mutex::new(Lineage::new(contents)),
        parts: crate::capture::Parts { fittings, overlays: disks.overlays, freed, cpu, vcpus, kvm, machine },
    })
}

fn restore_devices(bus: &Bus, state: &State) -> Result<(), Error> {
    if bus.virtio.len() != state.virtio.len() {
        return Err(corrupt(&"it has the wrong number of devices"));
    }
    let restored = bus.virtio.iter().zip(&state.virtio).try_for_each(|(device, saved)| device.restore(saved));
    restored
        .and_then(|()| lock(&bus.serial).restore(&state.serial))
        .map_err(|error| Error::Incompatible(error.to_string()))
}

/// A VM's threads, before they have their work.
struct Crew {
    threads: Threads,
    events: EventLoop,
    devices: Slot,
    vcpus: Vec<Slot>,
}

impl Crew {
    fn start(vcpus: u32, jailed: bool) -> Result<Self, Error> {
        let jail = |kind: Kind| jailed.then(|| kind.jail()).transpose();
        let events = EventLoop::new(&[]).doing("create the devices' event loop")?;
        let mut threads = Threads::new(Control::new(vcpus as usize + 1, events.waker()));
        let (devices, vcpu_jail) =
            (threads.start(Kind::Devices, "vmm-devices".into(), jail(Kind::Devices)?)?, jail(Kind::Vcpu)?);
        let vcpus =
            (0..vcpus).map(|index| threads.start(Kind::Vcpu, format!("vmm-vcpu{index}"), vcpu_jail.clone()));
        Ok(Self { vcpus: vcpus.collect::<Result<_, _>>()?, threads, events, devices })
    }

    /// No guest instruction runs before every thread is in its jail.
    fn run(self, vcpus: &[Arc<Mutex<kvm_ioctls::VcpuFd>>], bus: &Arc<Bus>) -> Result<Threads, Error> {
        let mut events = self.events;
        self.devices.fill(move || {
            events.run().err().map(|error| Exit::VmmError(format!("the devices' event loop ended: {error}")))
        });
        for (slot, fd) in self.vcpus.into_iter().zip(vcpus) {
            kick::arm(&lock(fd)).doing("set a vCPU's signal mask")?;
            let (fd, bus) = (Arc::clone(fd), Arc::clone(bus));
            slot.fill(move || vcpu::run(&mut lock(&fd), &bus));
        }
        self.threads.control.pause()?;
        self.threads.control.resume();
        Ok(self.threads)
    }
}
