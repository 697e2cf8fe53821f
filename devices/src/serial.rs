//! A 16550A serial port that remembers the end of its output.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use vm_superio::Trigger;
use vm_superio::serial::{NoEvents, SerialState as Registers};
use vmm_sys_util::eventfd::EventFd;

use crate::signal::Signal;
use crate::state::StateError;

const TAIL_LEN: usize = 64 << 10;

#[derive(Clone)]
struct Interrupt(Arc<Signal>);

impl Trigger for Interrupt {
    type E = Infallible;

    fn trigger(&self) -> Result<(), Infallible> {
        self.0.raise();
        Ok(())
    }
}

/// An output-only console.
pub struct Serial {
    uart: vm_superio::Serial<Interrupt, NoEvents, VecDeque<u8>>,
}

/// A serial port's registers. Its past output is not saved.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SerialState(#[serde(with = "SavedRegisters")] Registers);

#[derive(Serialize, Deserialize)]
#[serde(remote = "Registers")]
struct SavedRegisters {
    baud_divisor_low: u8,
    baud_divisor_high: u8,
    interrupt_enable: u8,
    interrupt_identification: u8,
    line_control: u8,
    line_status: u8,
    modem_control: u8,
    modem_status: u8,
    scratch: u8,
    in_buffer: Vec<u8>,
}

impl Serial {
    /// A port in its power-on state.
    pub fn new() -> io::Result<Self> {
        let interrupt = Interrupt(Arc::new(Signal::new()?));
        Ok(Self { uart: vm_superio::Serial::new(interrupt, VecDeque::new()) })
    }

    /// Serves a guest's read of one of the eight registers.
    pub fn read(&mut self, register: u8) -> u8 {
        self.uart.read(register)
    }

    /// Serves a guest's write to one of the eight registers.
    pub fn write(&mut self, register: u8, value: u8) {
        // Neither the interrupt nor a write to memory can fail.
        let _ = self.uart.write(register, value);
        if self.uart.writer().len() > TAIL_LEN {
            self.uart.writer_mut().pop_front();
        }
    }

    /// The eventfd that is written once for each interrupt. Register it as an edge-triggered irqfd.
    pub fn interrupt(&self) -> &EventFd {
        self.uart.interrupt_evt().0.eventfd()
    }

    /// The last 64 KiB that the guest wrote.
    pub fn tail(&self) -> Vec<u8> {
        self.uart.writer().clone().into()
    }

    /// Whether `suffix` is the last thing that the guest wrote. Cheap enough to ask after every byte.
    pub fn tail_ends_with(&self, suffix: &[u8]) -> bool {
        self.uart.writer().iter().rev().take(suffix.len()).eq(suffix.iter().rev())
    }

    /// Copies the registers.
    pub fn save(&self) -> SerialState {
        SerialState(self.uart.state())
    }

    /// Restores the registers, empties the tail, and repeats an interrupt that was pending.
    pub fn restore(&mut self, state: &SerialState) -> Result<(), StateError> {
        let interrupt = self.uart.interrupt_evt().clone();
        self.uart = vm_superio::Serial::from_state(&state.0, interrupt, NoEvents, VecDeque::new())
            .map_err(|_| StateError::Invalid("more serial input than the FIFO holds"))?;
        Ok(())
    }
}
