//! How fast bytes pass each device, with the guest's `dd`, `cat` or `bash` at its end.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::net::UnixStream;

use benchmarks::{Sample, Suite};
use guest_kernel::{AGENT_PORT, Command, Event, READY_PORT, Setup};
use vmm::{Net, Vm};

use crate::firecracker::Firecracker;
use crate::inputs::{FOREVER, Inputs};
use crate::taps::{self, HOST};

const MIB: u32 = 32;
const BYTES: usize = (MIB as usize) << 20;
const CHUNK: usize = 64 << 10;
const GUEST: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);

/// Gives connections to a guest's agent, and keeps that guest running.
type Agent<'a> = Box<dyn Fn() -> UnixStream + 'a>;

/// A way to move bytes through one device.
struct Transfer {
    device: &'static str,
    run: fn(&Agent<'_>),
    moved_mib: u32,
}

const TRANSFERS: [Transfer; 3] = [
    Transfer { device: "block", run: block, moved_mib: MIB },
    Transfer { device: "vsock", run: vsock, moved_mib: 2 * MIB },
    Transfer { device: "net", run: net, moved_mib: 2 * MIB },
];

fn boot_sandboxd(inputs: &Inputs) -> Agent<'_> {
    let (config, _frames) = inputs.config(128);
    let vm = Vm::boot(config.net(Net::tap(taps::up()))).unwrap();
    vm.accept(READY_PORT, FOREVER).unwrap();
    Box::new(move || vm.connect(AGENT_PORT).unwrap())
}

fn boot_firecracker(inputs: &Inputs) -> Agent<'_> {
    let mut firecracker = Firecracker::on_tap(inputs, 128, Some(taps::up()));
    firecracker.boot(&["--no-api"]);
    Box::new(move || firecracker.agent())
}

fn run(agent: &Agent<'_>, script: &str) {
    let output = Command::new("bash").args(["-ec", script]).user("root").output(agent()).unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

/// Reads, past the guest's cache. Firecracker's disk takes no writes here.
fn block(agent: &Agent<'_>) {
    run(agent, &format!("dd if=/dev/vda of=/dev/null iflag=direct bs=1M skip=600 count={MIB}"));
}

/// In and out again, through the agent.
fn vsock(agent: &Agent<'_>) {
    let mut process = Command::new("cat").spawn(agent()).unwrap();
    let mut input = process.input().unwrap();
    std::thread::spawn(move || {
        for _ in 0..BYTES / CHUNK {
            input.write_all(&[7; CHUNK]).unwrap();
        }
    });
    let mut received = 0;
    while let Event::Stdout(bytes) = process.next_event().unwrap() {
        received += bytes.len();
    }
    assert_eq!(received, BYTES);
}

/// Out and then in, over TCP.
fn net(agent: &Agent<'_>) {
    let listener = TcpListener::bind((HOST, 0)).unwrap();
    let port = listener.local_addr().unwrap().port();
    let peer = std::thread::spawn(move || {
        let (mut stream, _address) = listener.accept().unwrap();
        let mut buffer = vec![0; 1 << 20];
        for _ in 0..MIB {
            stream.read_exact(&mut buffer).unwrap();
        }
        for _ in 0..MIB {
            stream.write_all(&buffer).unwrap();
        }
    });
    let dd = format!("dd bs=1M count={MIB} iflag=fullblock");
    run(agent, &format!("exec 3<>/dev/tcp/{HOST}/{port}; {dd} if=/dev/zero >&3; {dd} of=/dev/null <&3"));
    peer.join().unwrap();
}

fn measure_transfer<'a>(suite: &mut Suite, name: &str, transfer: &Transfer, boot: impl Fn() -> Agent<'a>) {
    suite.measure(name, || {
        let agent = boot();
        Setup::new().network(GUEST, 30, HOST).apply(&agent()).unwrap();
        move || {
            let sample = Sample::start();
            (transfer.run)(&agent);
            sample.stop().moved(transfer.moved_mib)
        }
    });
}

pub fn measure(suite: &mut Suite, inputs: &Inputs) {
    for transfer in &TRANSFERS {
        let name = format!("{}_throughput", transfer.device);
        measure_transfer(suite, &name, transfer, || boot_sandboxd(inputs));
        if inputs.firecracker.is_some() {
            measure_transfer(suite, &format!("{name}_firecracker"), transfer, || boot_firecracker(inputs));
        }
    }
}
