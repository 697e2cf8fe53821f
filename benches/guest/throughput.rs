//! How fast bytes pass each device, with the guest's `dd`, `cat` or `bash` at its end.

use std::io::{self, Read, Write};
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
const GUEST: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);

/// Gives connections to a guest's agent, and keeps that guest running.
type Agent<'a> = Box<dyn Fn() -> UnixStream + 'a>;

fn ours(inputs: &Inputs) -> Agent<'_> {
    let vm = Vm::boot(inputs.config(128).0.net(Net::tap(taps::up()))).unwrap();
    vm.accept(READY_PORT, FOREVER).unwrap();
    Box::new(move || vm.connect(AGENT_PORT).unwrap())
}

fn firecrackers(inputs: &Inputs) -> Agent<'_> {
    let mut firecracker = Firecracker::on_tap(inputs, 128, taps::up());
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
    let (mut process, mut received) = (Command::new("cat").spawn(agent()).unwrap(), 0);
    let mut input = process.input().unwrap();
    std::thread::spawn(move || (0..BYTES >> 16).for_each(|_| input.write_all(&[7; 1 << 16]).unwrap()));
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
        let (mut stream, mut buffer) = (listener.accept()?.0, vec![0; 1 << 20]);
        (0..MIB).try_for_each(|_| stream.read_exact(&mut buffer))?;
        (0..MIB).try_for_each(|_| stream.write_all(&buffer))
    });
    let dd = format!("dd bs=1M count={MIB} iflag=fullblock");
    run(agent, &format!("exec 3<>/dev/tcp/{HOST}/{port}; {dd} if=/dev/zero >&3; {dd} of=/dev/null <&3"));
    io::Result::unwrap(peer.join().unwrap());
}

pub fn measure(suite: &mut Suite, inputs: &Inputs) {
    let devices = [("block", block as fn(&Agent<'_>), MIB), ("vsock", vsock, 2 * MIB), ("net", net, 2 * MIB)];
    let contenders = [("", ours as fn(&Inputs) -> Agent<'_>), ("_firecracker", firecrackers)];
    for (device, transfer, mib) in devices {
        for (suffix, start) in &contenders[..1 + usize::from(inputs.firecracker.is_some())] {
            suite.measure(&format!("{device}_throughput{suffix}"), || {
                let agent = start(inputs);
                Setup::new().network(GUEST, 30, HOST).apply(&agent()).unwrap();
                move || {
                    let sample = Sample::start();
                    transfer(&agent);
                    sample.stop().moved(mib)
                }
            });
        }
    }
}
