//! Tests that run real guests. They are one program, so that the emulated host boots once for all.

mod cli;
mod daemon;
mod devices;
mod doctor;
mod egress;
mod embedding;
mod event_loops;
mod fixtures;
mod kernel;
mod library;
mod lifecycle;
mod machine;
mod memory;
mod mounts;
mod rogue_kernel;
mod sharing;
mod snapshots;
mod workers;
