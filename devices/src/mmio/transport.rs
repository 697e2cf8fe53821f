//! A device's lifecycle: negotiation, running, fault, reset, save and restore.

use std::sync::atomic::Ordering;

use event_manager::{EventOps, Events};
use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_DRIVER_OK as DRIVER_OK, VIRTIO_CONFIG_S_FEATURES_OK as FEATURES_OK,
    VIRTIO_CONFIG_S_NEEDS_RESET as NEEDS_RESET, VIRTIO_F_VERSION_1,
};
use virtio_bindings::virtio_mmio::*;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;

use super::Wiring;
use crate::device::{Fault, Model, Turn, feature};
use crate::state::{DeviceState, QueueLayout, Registers, StateError};
use crate::virtqueue::{QUEUE_SIZE, Virtqueue};

const MAX_SAVED_FAULT_LEN: usize = 1024;

enum Phase {
    Negotiating,
    Running { queues: Vec<Virtqueue>, model_started: bool },
    Faulted(String),
}

pub(super) struct Transport {
    model: Box<dyn Model>,
    registers: Registers,
    phase: Phase,
    /// A vCPU thread may not touch the back end, so it leaves `Model::stop` to the device thread.
    stop_pending: bool,
}

impl Transport {
    pub fn new(model: Box<dyn Model>, queues: usize) -> Self {
        Self { model, registers: blank_registers(queues), phase: Phase::Negotiating, stop_pending: false }
    }

    pub fn source(&self) -> Option<Events> {
        self.model.source()
    }

    pub fn fault(&self) -> Option<&str> {
        if let Phase::Faulted(reason) = &self.phase { Some(reason) } else { None }
    }

    pub fn read(&self, wiring: &Wiring, offset: u32) -> u32 {
        let registers = &self.registers;
        let queue = registers.queues.get(registers.queue_select as usize);
        match offset {
            VIRTIO_MMIO_DEVICE_FEATURES => half(wiring.identity.features, registers.device_features_select),
            VIRTIO_MMIO_QUEUE_NUM_MAX if queue.is_some() => QUEUE_SIZE.into(),
            VIRTIO_MMIO_QUEUE_READY => queue.is_some_and(|queue| queue.ready).into(),
            VIRTIO_MMIO_STATUS if self.fault().is_some() => registers.status | NEEDS_RESET,
            VIRTIO_MMIO_STATUS => registers.status,
            _ => 0,
        }
    }

    pub fn write(&mut self, wiring: &Wiring, offset: u32, value: u32) {
        let registers = &mut self.registers;
        match offset {
            VIRTIO_MMIO_DEVICE_FEATURES_SEL => registers.device_features_select = value,
            VIRTIO_MMIO_DRIVER_FEATURES_SEL => registers.driver_features_select = value,
            VIRTIO_MMIO_DRIVER_FEATURES if registers.status & FEATURES_OK == 0 => {
                set_half(&mut registers.driver_features, registers.driver_features_select, value);
            }
            VIRTIO_MMIO_QUEUE_SEL => registers.queue_select = value,
            VIRTIO_MMIO_STATUS if value == 0 => self.reset(wiring),
            VIRTIO_MMIO_STATUS => self.add_status(wiring, value),
            _ => self.write_queue(offset, value),
        }
    }

    fn write_queue(&mut self, offset: u32, value: u32) {
        let index = self.registers.queue_select as usize;
        let Some(layout) = self.registers.queues.get_mut(index) else { return };
        if let Phase::Running { queues, .. } = &mut self.phase {
            // A running queue can be withdrawn, but not changed.
            if offset == VIRTIO_MMIO_QUEUE_READY && value == 0 {
                layout.ready = false;
                queues[index] = Virtqueue::default();
            }
            return;
        }
        match offset {
            VIRTIO_MMIO_QUEUE_NUM => layout.size = value,
            VIRTIO_MMIO_QUEUE_READY => layout.ready = value == 1,
            VIRTIO_MMIO_QUEUE_DESC_LOW => set_half(&mut layout.descriptors, 0, value),
            VIRTIO_MMIO_QUEUE_DESC_HIGH => set_half(&mut layout.descriptors, 1, value),
            VIRTIO_MMIO_QUEUE_AVAIL_LOW => set_half(&mut layout.available, 0, value),
            VIRTIO_MMIO_QUEUE_AVAIL_HIGH => set_half(&mut layout.available, 1, value),
            VIRTIO_MMIO_QUEUE_USED_LOW => set_half(&mut layout.used, 0, value),
            VIRTIO_MMIO_QUEUE_USED_HIGH => set_half(&mut layout.used, 1, value),
            _ => {}
        }
    }

    fn add_status(&mut self, wiring: &Wiring, value: u32) {
        let mut added = value & 0xff & !NEEDS_RESET & !self.registers.status;
        if check_features(wiring, self.registers.driver_features).is_err() {
            added &= !FEATURES_OK;
        }
        self.registers.status |= added;
        if added & DRIVER_OK != 0 && matches!(self.phase, Phase::Negotiating) {
            match running(wiring, &self.registers, &[]) {
                Ok(phase) => self.phase = phase,
                Err(fault) => self.fail(wiring, &fault),
            }
            wiring.notifier.raise();
        }
    }

    fn reset(&mut self, wiring: &Wiring) {
        if let Phase::Running { .. } = self.phase {
            self.stop_pending = true;
            wiring.notifier.raise();
        }
        self.phase = Phase::Negotiating;
        self.registers = blank_registers(wiring.identity.queues);
        wiring.interrupt_status.store(0, Ordering::SeqCst);
    }

    fn fail(&mut self, wiring: &Wiring, fault: &Fault) {
        self.phase = Phase::Faulted(fault.to_string());
        wiring.raise_interrupt(VIRTIO_MMIO_INT_CONFIG);
    }

    pub fn take_turn(&mut self, wiring: &Wiring, events: &[Events], ops: &mut EventOps<'_>) -> Turn {
        for &event in events {
            self.model.on_event(event, ops);
        }
        if std::mem::take(&mut self.stop_pending) {
            self.model.stop(ops);
        }
        match self.serve(wiring, ops) {
            Ok(turn) => turn,
            Err(fault) => {
                self.model.stop(ops);
                self.fail(wiring, &fault);
                Turn::Idle
            }
        }
    }

    fn serve(&mut self, wiring: &Wiring, ops: &mut EventOps<'_>) -> Result<Turn, Fault> {
        let Phase::Running { queues, model_started } = &mut self.phase else { return Ok(Turn::Idle) };
        if !*model_started {
            *model_started = true;
            self.model.start(self.registers.driver_features)?;
        }
        // What was completed before a fault is still published.
        let turn = self.model.serve(queues, &wiring.ram, ops);
        let mut wants_interrupt = false;
        for queue in queues {
            wants_interrupt |= queue.publish(&wiring.ram)?;
        }
        if wants_interrupt {
            wiring.raise_interrupt(VIRTIO_MMIO_INT_VRING);
        }
        turn
    }

    pub fn save(&self, wiring: &Wiring) -> DeviceState {
        DeviceState {
            device_type: wiring.identity.device_type,
            registers: self.registers.clone(),
            positions: match &self.phase {
                Phase::Running { queues, .. } => queues.iter().map(Virtqueue::position).collect(),
                Phase::Negotiating | Phase::Faulted(_) => Vec::new(),
            },
            interrupt_status: wiring.interrupt_status.load(Ordering::SeqCst),
            fault: self.fault().map(str::to_owned),
            model: self.model.save(),
        }
    }

    pub fn restore(&mut self, wiring: &Wiring, state: &DeviceState) -> Result<(), StateError> {
        if self.registers.status != 0 || self.stop_pending {
            return Err(StateError::InUse);
        }
        let phase = saved_phase(wiring, state)?;
        self.model.restore(&state.model)?;
        self.phase = phase;
        self.registers = state.registers.clone();
        if state.interrupt_status != 0 {
            wiring.raise_interrupt(state.interrupt_status);
        }
        wiring.notifier.raise();
        Ok(())
    }
}

/// Validates saved state by the same rules as a driver's register writes.
fn saved_phase(wiring: &Wiring, state: &DeviceState) -> Result<Phase, StateError> {
    let identity = &wiring.identity;
    let registers = &state.registers;
    if state.device_type != identity.device_type {
        return Err(StateError::WrongDevice { saved: state.device_type, actual: identity.device_type });
    }
    if registers.queues.len() != identity.queues {
        return Err(StateError::Invalid("wrong number of queues"));
    }
    if registers.status & !(0xff & !NEEDS_RESET) != 0
        || state.interrupt_status & !(VIRTIO_MMIO_INT_VRING | VIRTIO_MMIO_INT_CONFIG) != 0
    {
        return Err(StateError::Invalid("unknown status bits"));
    }
    if registers.status & FEATURES_OK != 0 {
        check_features(wiring, registers.driver_features)?;
    }
    let started = registers.status & DRIVER_OK != 0;
    match (started, &state.fault, state.positions.len()) {
        (false, None, 0) => Ok(Phase::Negotiating),
        (true, Some(reason), 0) if reason.len() <= MAX_SAVED_FAULT_LEN => Ok(Phase::Faulted(reason.clone())),
        (true, None, queues) if queues == identity.queues => {
            running(wiring, registers, &state.positions).map_err(|fault| StateError::Queue(fault.to_string()))
        }
        _ => Err(StateError::Invalid("the status contradicts the queues or the fault")),
    }
}

/// Builds the running phase. Queues without an entry in `positions` start from the beginning.
fn running(wiring: &Wiring, registers: &Registers, positions: &[u16]) -> Result<Phase, Fault> {
    if registers.status & FEATURES_OK == 0 {
        return Err(Fault::Driver("the device was started before features were agreed"));
    }
    let event_idx = registers.driver_features & feature(VIRTIO_RING_F_EVENT_IDX) != 0;
    let positions = positions.iter().copied().chain(std::iter::repeat(0));
    let queues = registers
        .queues
        .iter()
        .zip(positions)
        .map(|(layout, position)| Virtqueue::new(layout, position, event_idx, &wiring.ram))
        .collect::<Result<_, _>>()?;
    Ok(Phase::Running { queues, model_started: false })
}

fn check_features(wiring: &Wiring, accepted: u64) -> Result<(), StateError> {
    let missing = accepted & !wiring.identity.features;
    if missing != 0 {
        return Err(StateError::MissingFeatures(missing));
    }
    if accepted & feature(VIRTIO_F_VERSION_1) == 0 {
        return Err(StateError::Invalid("a legacy driver"));
    }
    Ok(())
}

fn blank_registers(queues: usize) -> Registers {
    Registers { queues: vec![QueueLayout::default(); queues], ..Registers::default() }
}

/// The low (`select` 0) or high (`select` 1) 32 bits of `whole`.
#[expect(clippy::cast_possible_truncation, reason = "the other half is dropped on purpose")]
fn half(whole: u64, select: u32) -> u32 {
    if select < 2 { (whole >> (32 * select)) as u32 } else { 0 }
}

fn set_half(whole: &mut u64, select: u32, value: u32) {
    if select < 2 {
        let shift = 32 * select;
        *whole = *whole & !(0xffff_ffff << shift) | u64::from(value) << shift;
    }
}
