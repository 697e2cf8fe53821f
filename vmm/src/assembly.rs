//! Puts a VM together, from a kernel or from a snapshot, and starts its threads.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::sync::{Arc, Mutex};

use devices::{Balloon, Block, Device, EventLoop, FileDisk, Mmio, NetBackend, Rng, Serial, Vsock};
use kvm_ioctls::VcpuFd;
use snapshot::{Contents, Snapshot};

use crate::bus::Bus;
use crate::capture::Parts;
use crate::config::{MAX_DISKS, MEMORY_MIB};
use crate::control::{Control, lock};
use crate::disk::{Access, blame};
use crate::error::Doing;
use crate::lineage::Lineage;
use crate::overlay::{Overlay, SharedOverlay};
use crate::plan::{Boot, Card, NetSpec, Origin, Outline, Plan};
use crate::ram::Machine;
use crate::state::{DeviceSet, State, corrupt};
use crate::threads::{Kind, Threads, WorkSlot};
use crate::{Error, Exit, Vm, kick, ram, vcpu, x86_64};

/// A plan's files, taken in the order in which the plan opened them.
struct Files(std::vec::IntoIter<File>);

impl Files {
    fn next(&mut self) -> io::Result<File> {
        self.0.next().ok_or_else(|| io::Error::other("too few files were handed over"))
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
        self.backends.push(Box::new(SharedOverlay(Arc::clone(&overlay))));
        self.overlays.push(overlay);
    }
}

/// What a boot and a restore each provide to the rest of the assembly.
struct Inputs {
    start: Start,
    contents: Contents,
    disks: Disks,
}

fn from_kernel(boot: Boot, files: &mut Files) -> Result<Inputs, Error> {
    let kernel = files.take()?;
    let mut disks = Disks::default();
    let mut contents = Contents::blank(boot.memory_size, Vec::new());
    for disk in &boot.disks {
        if disk.access == Access::Writable {
            let backend = FileDisk::new(files.take()?, false).map_err(blame(&disk.image))?;
            disks.backends.push(Box::new(backend));
            continue;
        }
        let base = disk.base(|| files.next())?;
        let scratch = if disk.access == Access::ReadOnly { None } else { Some(files.take()?) };
        disks.add_overlay(Overlay::new(base.clone(), scratch, disk.limit));
        contents.disks.push(base);
    }
    Ok(Inputs { start: Start::Kernel(boot, kernel), contents, disks })
}

fn from_snapshot(snapshot: &Snapshot, disk_limit: u64, files: &mut Files) -> Result<Inputs, Error> {
    let state = State::decode(snapshot.state())?;
    let contents = snapshot.contents();
    if !is_valid_memory_size(contents.memory.size()) {
        return Err(corrupt(&"its memory has an impossible size"));
    }
    let read_only_disks = &state.device_set.read_only_disks;
    if read_only_disks.len() != contents.disks.len() || contents.disks.len() > MAX_DISKS {
        return Err(corrupt(&"it has the wrong number of disks"));
    }
    let mut disks = Disks::default();
    for (disk, &read_only) in contents.disks.iter().zip(read_only_disks) {
        // The plan has a scratch file for every disk, even a read-only disk.
        let file = files.take()?;
        let scratch = if read_only { None } else { Some(file) };
        disks.add_overlay(Overlay::new(disk.clone(), scratch, disk_limit));
    }
    Ok(Inputs { start: Start::Saved(Box::new(state)), contents: contents.clone(), disks })
}

fn is_valid_memory_size(bytes: u64) -> bool {
    bytes.is_multiple_of(1 << 20) && u32::try_from(bytes >> 20).is_ok_and(|mib| MEMORY_MIB.contains(&mib))
}

/// Creates the VM that `plan` describes, and lets its guest run.
pub(crate) fn assemble(plan: Plan) -> Result<Vm, Error> {
    let Outline { origin, net, listeners: ports, jail, disk_rate } = plan.outline;
    let mut files = Files(plan.files.into_iter());
    let mut hot_pages = Vec::new();
    let Inputs { mut start, contents, disks } = match origin {
        Origin::Boot(boot) => from_kernel(boot, &mut files)?,
        Origin::Restore { dir, disk_limit, hot_pages: runs } => {
            hot_pages = runs;
            let snapshot = Snapshot::load(&dir, &mut |_| files.next())?;
            from_snapshot(&snapshot, disk_limit, &mut files)?
        }
    };
    let vcpu_count = match &start {
        Start::Kernel(boot, _) => boot.vcpus,
        Start::Saved(state) => state.machine.vcpu_count()?,
    };
    // The threads start this early so that they enter their jails while the rest is created.
    let mut threads = IdleThreads::start(vcpu_count, jail)?;
    let device_set = match &start {
        Start::Kernel(boot, _) => DeviceSet {
            read_only_disks: disks.backends.iter().map(|disk| disk.is_read_only()).collect(),
            card: net.as_ref().map(|net| net.card),
            balloon: boot.balloon,
        },
        Start::Saved(state) => state.device_set.clone(),
    };

    // The order of the devices decides their addresses, so a restore must repeat the boot's order.
    let mut models: Vec<Device> = Vec::with_capacity(disks.backends.len());
    for (index, disk) in disks.backends.into_iter().enumerate() {
        let block = Block::new(disk, &format!("disk{index}")).limited_to(disk_rate);
        models.push(block.into());
    }
    if let Some(device) = net_device(net, device_set.card, &mut files)? {
        models.push(device.into());
    }
    let (vsock_device, vsock) = Vsock::new().doing("create the vsock device")?;
    models.extend([vsock_device.into(), Rng::new().into()]);
    let mut listeners = BTreeMap::new();
    for port in ports {
        let listener = vsock.listen(port).doing("listen on a vsock port")?;
        listeners.insert(port, Mutex::new(listener));
    }

    let kvm = ram::kvm_from(files.take()?);
    // Memory comes before the interrupt controller: the other order waits out an RCU grace period.
    let machine = Machine::new(&kvm, &contents.memory, &hot_pages)?;
    if device_set.balloon {
        models.push(Balloon::new(Box::new(machine.changes.clone())).into());
    }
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
    threads.events.add(&virtio).doing("watch the devices")?;
    let serial = Arc::new(Mutex::new(Serial::new().doing("create the serial port")?));
    let bus = Arc::new(Bus { virtio, serial: Arc::clone(&serial), ram: machine.ram.clone() });
    bus.connect_eventfds(&machine.fd)?;
    if let Start::Saved(state) = &start {
        restore_devices(&bus, state)?;
    }

    let vcpus: Vec<_> = vcpus.into_iter().map(|fd| Arc::new(Mutex::new(fd))).collect();
    Ok(Vm {
        threads: threads.run(&vcpus, &bus)?,
        bus: Arc::downgrade(&bus),
        serial,
        vsock,
        listeners,
        paused: Mutex::new(false),
        lineage: Mutex::new(Lineage::new(contents)),
        parts: Parts { device_set, overlays: disks.overlays, cpu, vcpus, kvm, machine },
    })
}

/// Connects the guest's network card, if it has one, to the back end that the plan names.
fn net_device(
    net: Option<NetSpec>,
    card: Option<Card>,
    files: &mut Files,
) -> Result<Option<devices::Net>, Error> {
    match (net, card) {
        (Some(net), Some(card)) => {
            let backend = match net.tap_name {
                Some(name) => NetBackend::tap(&name).doing(&format!("open the TAP interface {name:?}"))?,
                None => NetBackend::frames(files.take()?.into()).doing("use the frame socket")?,
            };
            Ok(Some(devices::Net::new(backend, card.mac, card.mtu)))
        }
        (None, None) => Ok(None),
        (None, Some(_)) => {
            Err(Error::Config("the snapshot has a network card, so it needs Restore::net".into()))
        }
        (Some(_), None) => Err(Error::Config("the snapshot has no network card for Restore::net".into())),
    }
}

fn restore_devices(bus: &Bus, state: &State) -> Result<(), Error> {
    if bus.virtio.len() != state.virtio.len() {
        return Err(corrupt(&"it has the wrong number of devices"));
    }
    let incompatible = |error: devices::StateError| Error::Incompatible(error.to_string());
    for (device, saved) in bus.virtio.iter().zip(&state.virtio) {
        device.restore(saved).map_err(incompatible)?;
    }
    lock(&bus.serial).restore(&state.serial).map_err(incompatible)
}

/// A VM's threads, started and parked, before they are given their work.
struct IdleThreads {
    threads: Threads,
    events: EventLoop,
    devices: WorkSlot,
    vcpus: Vec<WorkSlot>,
}

impl IdleThreads {
    fn start(vcpu_count: u32, jailed: bool) -> Result<Self, Error> {
        let jail = |kind: Kind| if jailed { kind.jail().map(Some) } else { Ok(None) };
        let events = EventLoop::new(&[]).doing("create the devices' event loop")?;
        let mut threads = Threads::new(Control::new(vcpu_count as usize + 1, events.waker()));
        let devices = threads.start(Kind::Devices, "vmm-devices".into(), jail(Kind::Devices)?)?;
        let vcpu_jail = jail(Kind::Vcpu)?;
        let mut vcpus = Vec::new();
        for index in 0..vcpu_count {
            vcpus.push(threads.start(Kind::Vcpu, format!("vmm-vcpu{index}"), vcpu_jail.clone())?);
        }
        Ok(Self { threads, events, devices, vcpus })
    }

    /// Gives each thread its work, and lets the guest run.
    fn run(self, vcpus: &[Arc<Mutex<VcpuFd>>], bus: &Arc<Bus>) -> Result<Threads, Error> {
        let mut events = self.events;
        self.devices.fill(move || match events.run() {
            Ok(()) => None,
            Err(error) => Some(Exit::VmmError(format!("the devices' event loop ended: {error}"))),
        });
        for (slot, fd) in self.vcpus.into_iter().zip(vcpus) {
            kick::arm(&lock(fd)).doing("set a vCPU's signal mask")?;
            let fd = Arc::clone(fd);
            let bus = Arc::clone(bus);
            slot.fill(move || vcpu::run(&mut lock(&fd), &bus));
        }
        // A pause waits for every thread to park, so no guest instruction runs before all are jailed.
        self.threads.control.pause()?;
        self.threads.control.resume();
        Ok(self.threads)
    }
}
