//! Prepares a template's guest, so that sandboxes start quickly and share the pages of its programs.

use std::time::Duration;

use guest_kernel::Setup;
use snapshot::{BLOCK, Extent};

use crate::sandbox::PageRun;
use crate::worker::VmSize;
use crate::{Command, Error, Options, Sandbox, Snapshot};

/// What most programs import. With `-I`, no module of the image's working directory runs in its place.
const PYTHON_IMPORTS: &str = "import argparse, asyncio, dataclasses, datetime, hashlib, json, logging, pathlib, \
    random, re, shutil, ssl, subprocess, tempfile, typing, urllib.request";
const NODE_IMPORTS: &str =
    "['child_process', 'crypto', 'fs', 'https', 'path'].forEach(name => require(name))";

/// The files that these read are then in the page cache that all sandboxes of the snapshot share.
const SMALL_PROGRAMS: [&[&str]; 2] = [&["/bin/bash", "-lc", ":"], &["python3", "-I", "-c", ""]];
const LARGE_PROGRAMS: [&[&str]; 6] = [
    &["python3", "-I", "-c", PYTHON_IMPORTS],
    &["node", "-e", NODE_IMPORTS],
    &["git", "--version"],
    &["curl", "--version"],
    &["ruby", "-e", ""],
    &["php", "-r", ""],
];
/// A smaller guest would have to drop their pages again to run anything.
const LARGE_PROGRAMS_MIN_MIB: u32 = 256;
const TIMEOUT: Duration = Duration::from_secs(120);
/// A template whose servers are busy writes to more pages than this, and to different pages each time.
const MAX_HOT_PAGES: u16 = 1024;

pub(super) fn warm_up(sandbox: &Sandbox, size: VmSize) {
    let large_programs = if size.memory_mib >= LARGE_PROGRAMS_MIN_MIB { &LARGE_PROGRAMS[..] } else { &[] };
    for argv in SMALL_PROGRAMS.iter().chain(large_programs) {
        try_to_run(sandbox, argv);
    }
    // This saves each sandbox from writing out what the boot changed.
    try_to_run(sandbox, &["sync"]);
    // Packed together, the page cache fits on huge pages that no sandbox's first allocations split.
    // The report first gathers the free pages that each CPU keeps to itself.
    let compact = Setup::new()
        .write_file("/proc/sys/vm/report_free_pages", "1")
        .write_file("/proc/sys/vm/compact_memory", "1");
    let _ = sandbox.call(Some(TIMEOUT), |agent| compact.apply(&agent));
    try_to_run(sandbox, &["/bin/true"]);
}

/// An image may lack the program, or have a version that never ends.
fn try_to_run(sandbox: &Sandbox, argv: &[&str]) {
    let _ = sandbox.call(Some(TIMEOUT), |agent| Command::default().args(argv).output(agent));
}

/// The pages that a trial sandbox writes to as it is restored and runs its first command.
pub(super) fn find_hot_pages(booted: &Snapshot, options: &Options) -> Result<Vec<PageRun>, Error> {
    let trial = Sandbox::restore(booted, options)?;
    try_to_run(&trial, &["/bin/true"]);
    let after = trial.transient_snapshot()?;
    let old_layers = booted.contents().memory.layers().len();
    let new_layers = &after.contents().memory.layers()[old_layers..];
    let written =
        new_layers.iter().flat_map(|layer| layer.extents()).filter(|extent| extent.offset.is_some());
    let mut pages_left = MAX_HOT_PAGES;
    // The list ends at the first run that does not fit.
    let runs = written.map_while(|Extent { range, .. }| {
        let first = u32::try_from(range.start / BLOCK).ok()?;
        let count = u16::try_from((range.end - range.start) / BLOCK).ok()?;
        pages_left = pages_left.checked_sub(count)?;
        Some((first, count))
    });
    Ok(runs.collect())
}
