//! Drives Firecracker on our kernel, disk and agent. It runs without its jailer, and its disk is read-only.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::SystemTime;

use guest_kernel::Setup;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::inputs::{Inputs, run_true};
use crate::taps;

/// Firecracker's own default, which is tuned for boot time.
const CMDLINE: &str =
    "reboot=k panic=1 nomodule 8250.nr_uarts=0 i8042.noaux i8042.nomux i8042.dumbkbd swiotlb=noforce";

pub struct Firecracker<'a> {
    inputs: &'a Inputs,
    dir: TempDir,
    ready: UnixListener,
    process: Option<Child>,
    api: Option<BufReader<UnixStream>>,
}

impl<'a> Firecracker<'a> {
    /// Does all that can be done before the clock starts.
    pub fn new(inputs: &'a Inputs, memory_mib: u32) -> Self {
        Self::on_tap(inputs, memory_mib, Some(taps::down()))
    }

    /// Guests that run side by side cannot share a TAP, and so have no network card.
    pub fn on_tap(inputs: &'a Inputs, memory_mib: u32, tap: Option<&str>) -> Self {
        Self::configure(inputs, memory_mib, tap, false)
    }

    /// Boots a guest with no network card, whose writes are tracked. Its first diff snapshot is a whole snapshot.
    pub fn boot_tracked(inputs: &'a Inputs, memory_mib: u32) -> Self {
        let mut guest = Self::configure(inputs, memory_mib, None, true);
        run_true(guest.boot_with_api());
        guest
    }

    /// A snapshot of a guest that has run these programs.
    pub fn template(inputs: &'a Inputs, memory_mib: u32, programs: &[&[&str]]) -> TempDir {
        let dir = tempfile::tempdir().unwrap();
        let mut guest = Self::boot_tracked(inputs, memory_mib);
        for argv in programs {
            guest.run(argv);
        }
        guest.snapshot("Diff", dir.path());
        dir
    }

    /// Restores the snapshot in `dir`, and gives the guest its entropy and its clock.
    pub fn wake(inputs: &'a Inputs, dir: &Path) -> Self {
        let mut guest = Self::unconfigured(inputs);
        guest.restore(dir, false);
        Setup::new().entropy([7; 32]).clock(SystemTime::now()).apply(&guest.agent()).unwrap();
        guest
    }

    pub fn run(&self, argv: &[&str]) {
        let output = guest_kernel::Command::default().args(argv).output(self.agent()).unwrap();
        assert!(output.status.success(), "{argv:?}: {}", String::from_utf8_lossy(&output.stderr));
    }

    /// Kills the process, and leaves the wait for its end to the drop.
    pub fn kill(&mut self) {
        self.process.as_mut().unwrap().kill().unwrap();
    }

    fn configure(inputs: &'a Inputs, memory_mib: u32, tap: Option<&str>, track_dirty_pages: bool) -> Self {
        let guest = Self::unconfigured(inputs);
        let cards = Vec::from_iter(tap.map(|tap| json!({ "iface_id": "eth0", "host_dev_name": tap })));
        let mut config = json!({
            "boot-source": {
                "kernel_image_path": inputs.dir.path().join("vmlinux"),
                "initrd_path": inputs.dir.path().join("initrd"),
                "boot_args": format!("{CMDLINE} {}", guest_kernel::CMDLINE),
            },
            "machine-config": { "vcpu_count": 1, "mem_size_mib": memory_mib, "track_dirty_pages": track_dirty_pages },
            "drives": [{
                "drive_id": "root",
                "path_on_host": inputs.disk(),
                "is_root_device": false,
                "is_read_only": true,
            }],
            "network-interfaces": cards,
            "vsock": { "guest_cid": 3, "uds_path": "vsock" },
        });
        // The guests whose memory is measured give their free pages back, as sandboxes do.
        if track_dirty_pages {
            config["balloon"] =
                json!({ "amount_mib": 0, "deflate_on_oom": false, "free_page_reporting": true });
        }
        std::fs::write(guest.dir.path().join("config"), config.to_string()).unwrap();
        guest
    }

    fn unconfigured(inputs: &'a Inputs) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let ready_path = dir.path().join(format!("vsock_{}", guest_kernel::READY_PORT));
        let ready = UnixListener::bind(ready_path).unwrap();
        Self { inputs, dir, ready, process: None, api: None }
    }

    fn start(&mut self, arguments: &[&str]) {
        let words = self.inputs.firecracker.as_ref().unwrap();
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]);
        command.args(["--level", "Error"]).args(arguments).current_dir(self.dir.path()).stdin(Stdio::null());
        // With TZ set, Firecracker opens no time zone file, which would make the counted clock leap.
        self.process = Some(command.env_clear().env("TZ", "UTC0").spawn().unwrap());
    }

    /// Returns the agent's first connection.
    pub fn boot(&mut self, arguments: &[&str]) -> UnixStream {
        self.start(&[arguments, &["--config-file", "config"]].concat());
        let (agent, _address) = self.ready.accept().unwrap();
        agent
    }

    /// Boots with the API on, for a snapshot.
    pub fn boot_with_api(&mut self) -> UnixStream {
        self.boot(&["--api-sock", "api"])
    }

    /// Starts a process that goes on from the snapshot in `dir`.
    pub fn restore(&mut self, dir: &Path, track_dirty_pages: bool) {
        self.start(&["--api-sock", "api"]);
        let memory = json!({ "backend_type": "File", "backend_path": dir.join("memory") });
        let body = json!({
            "snapshot_path": dir.join("state"),
            "mem_backend": memory,
            "track_dirty_pages": track_dirty_pages,
            "resume_vm": true,
        });
        self.call("PUT /snapshot/load", &body);
    }

    /// Pauses, stores a snapshot of the kind `Full` or `Diff` in `dir`, and resumes.
    pub fn snapshot(&mut self, kind: &str, dir: &Path) {
        self.call("PATCH /vm", &json!({ "state": "Paused" }));
        let state = dir.join("state");
        let memory = dir.join("memory");
        let body = json!({ "snapshot_type": kind, "snapshot_path": state, "mem_file_path": memory });
        self.call("PUT /snapshot/create", &body);
        self.call("PATCH /vm", &json!({ "state": "Resumed" }));
    }

    /// A new connection to the agent.
    pub fn agent(&self) -> UnixStream {
        let mut stream = UnixStream::connect(self.dir.path().join("vsock")).unwrap();
        stream.write_all(format!("CONNECT {}\n", guest_kernel::AGENT_PORT).as_bytes()).unwrap();
        // Firecracker answers with one line, before any of the agent's bytes.
        assert!(stream.read(&mut [0; 32]).unwrap() > 0);
        stream
    }

    fn call(&mut self, route: &str, body: &Value) {
        let api = self.api.get_or_insert_with(|| {
            loop {
                match UnixStream::connect(self.dir.path().join("api")) {
                    Ok(stream) => break BufReader::new(stream),
                    Err(_) => std::thread::sleep(std::time::Duration::from_micros(200)),
                }
            }
        });
        let body = body.to_string();
        let request = format!("{route} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        api.get_mut().write_all(request.as_bytes()).unwrap();
        let head: Vec<_> = api.lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
        assert!(head[0].contains(" 204"), "{route}: {head:?} {}", String::from_utf8_lossy(api.buffer()));
    }
}

impl Drop for Firecracker<'_> {
    fn drop(&mut self) {
        if let Some(process) = &mut self.process {
            process.kill().unwrap();
            process.wait().unwrap();
        }
    }
}
