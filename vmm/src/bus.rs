//! Routes the guest's port and memory accesses to devices.

use std::sync::{Arc, Mutex};

use devices::{GuestRam, Mmio, Serial};
use kvm_ioctls::{IoEventAddress, NoDatamatch, VmFd};

use crate::control::lock;
use crate::error::Doing;
use crate::x86_64::{self, RESET_COMMAND, RESET_PORT, SERIAL_IRQ, SERIAL_PORTS};
use crate::{Error, Exit};

/// Without ACPI, Linux has no way to power off: it prints one of these and halts for good.
const HALT_MESSAGES: [&[u8]; 3] = [
    b"reboot: System halted\r\n",
    b"reboot: Power down\r\n",
    b"reboot: Power off not available: System halted instead\r\n",
];

pub(crate) struct Bus {
    pub(crate) virtio: Vec<Mmio>,
    pub(crate) serial: Arc<Mutex<Serial>>,
    pub(crate) ram: GuestRam,
}

impl Bus {
    /// Registers each device's ioeventfd and irqfd, so that notifications and interrupts need no vCPU exit.
    pub(crate) fn connect_eventfds(&self, vm: &VmFd) -> Result<(), Error> {
        for (device, slot) in self.virtio.iter().zip(x86_64::virtio_slots()) {
            let doorbell = IoEventAddress::Mmio(slot.address + devices::QUEUE_NOTIFY_OFFSET);
            vm.register_ioevent(device.notifier(), &doorbell, NoDatamatch)
                .doing("connect a device's doorbell")?;
            vm.register_irqfd(device.interrupt(), slot.irq).doing("connect a device's interrupt")?;
        }
        vm.register_irqfd(lock(&self.serial).interrupt(), SERIAL_IRQ).doing("connect the serial interrupt")
    }

    pub(crate) fn read_memory(&self, address: u64, data: &mut [u8]) {
        match self.device_at(address) {
            Some((device, offset)) => device.read(offset, data),
            None => data.fill(0xff),
        }
    }

    pub(crate) fn write_memory(&self, address: u64, data: &[u8]) {
        if let Some((device, offset)) = self.device_at(address) {
            device.write(offset, data);
        }
    }

    pub(crate) fn read_port(&self, port: u16, data: &mut [u8]) {
        data.fill(match serial_register(port) {
            Some(register) => lock(&self.serial).read(register),
            // The keyboard controller, which Linux resets the machine through, is never busy.
            None if port == RESET_PORT => 0,
            None => 0xff,
        });
    }

    /// Returns an exit if the write halts or resets the machine.
    pub(crate) fn write_port(&self, port: u16, data: &[u8]) -> Option<Exit> {
        let &[value] = data else { return None };
        if let Some(register) = serial_register(port) {
            let mut serial = lock(&self.serial);
            serial.write(register, value);
            let halted = value == b'\n' && HALT_MESSAGES.iter().any(|message| serial.tail_ends_with(message));
            return halted.then_some(Exit::Shutdown);
        }
        if port == RESET_PORT && value == RESET_COMMAND {
            return Some(x86_64::reset_reason(&self.ram));
        }
        None
    }

    /// The device whose MMIO window contains `address`, and the offset within that window.
    fn device_at(&self, address: u64) -> Option<(&Mmio, u64)> {
        for (device, slot) in self.virtio.iter().zip(x86_64::virtio_slots()) {
            if (slot.address..slot.address + devices::MMIO_SIZE).contains(&address) {
                return Some((device, address - slot.address));
            }
        }
        None
    }
}

fn serial_register(port: u16) -> Option<u8> {
    if !SERIAL_PORTS.contains(&port) {
        return None;
    }
    u8::try_from(port - SERIAL_PORTS.start).ok()
}
