//! A bare VM under an event loop: `poll`, and tokio.

use std::fs;
use std::io::BufReader;
use std::net::Ipv4Addr;
use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::time::Duration;

use egressd::{Access, Authority, GATEWAY_ADDRESS, GUEST_ADDRESS, Gateway, PREFIX, Policy, Saved, Settings};
use guest_kernel::{AGENT_PORT, READY_PORT, Setup};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use vmm::{Error, Exit, Net, Vm};

use crate::fixtures::*;

fn into_blocking(stream: tokio::net::UnixStream) -> UnixStream {
    let stream = stream.into_std().unwrap();
    stream.set_nonblocking(false).unwrap();
    stream
}

#[tokio::test]
async fn one_thread_waits_for_a_vms_connection_and_its_end_which_a_descriptor_shows_too() {
    const UNUSED_PORT: u32 = 9;
    let vm = Vm::boot(config().listen(UNUSED_PORT)).unwrap();
    let notifier = vm.exit_notifier().unwrap();
    let has_ended =
        || poll(&mut [PollFd::new(&notifier, PollFlags::IN)], Some(&Timespec::default())) == Ok(1);

    // Each wait that the timer cancels must lose no connection.
    let ready = loop {
        if let Ok(accepted) =
            tokio::time::timeout(Duration::from_millis(100), vm.accept_async(READY_PORT)).await
        {
            break accepted.unwrap();
        }
    };
    assert_eq!(stdout_of(shell("echo up").output(into_blocking(ready)).unwrap()), "up");
    assert!(matches!(vm.accept_async(UNUSED_PORT + 1).await, Err(Error::Config(_))));
    assert!(!has_ended());

    let power_off = async {
        let agent = into_blocking(vm.connect_async(AGENT_PORT).await.unwrap());
        // The guest may be gone before it has answered.
        let _ = shell("echo o >/proc/sysrq-trigger").spawn(agent);
    };
    let (exit, accepted, ()) = tokio::join!(vm.wait_async(), vm.accept_async(UNUSED_PORT), power_off);
    assert_eq!(exit.unwrap(), Exit::Shutdown);
    assert!(matches!(accepted, Err(Error::Stopped(Exit::Shutdown))), "{accepted:?}");
    assert!(has_ended());
}

#[tokio::test]
async fn the_gateway_answers_a_guest_while_blocking_calls_hold_the_only_thread() {
    let settings = Settings::new().resolve("a.test", Ipv4Addr::LOCALHOST);
    let gateway = Gateway::new(Authority::generate().unwrap(), settings).unwrap();
    let access = Access::new(Policy::default().allow("a.test".parse().unwrap()));
    let (gateway_end, vm_end) = egressd::socket_pair().unwrap();
    let _link = gateway.attach("one", gateway_end, access, Saved::default()).unwrap();
    // Nothing in this test yields.
    let vm = boot(config().net(Net::frames(vm_end).mtu(egressd::MTU)));
    let setup = Setup::new()
        .network(GUEST_ADDRESS, PREFIX, GATEWAY_ADDRESS)
        .write_file("/etc/resolv.conf", format!("nameserver {GATEWAY_ADDRESS}\n"));
    setup.apply(&vm.connect(AGENT_PORT).unwrap()).unwrap();
    let found = run(&vm, shell("getent ahostsv4 a.test"));
    assert!(found.starts_with("198.18.0.1 "), "{found}");
}

/// It waits for each guest with no timer, so it also shows that a connection wakes the runtime.
#[test]
fn the_smallest_service_joins_a_client_to_a_vm_of_its_own() {
    let dir = tempfile::tempdir().unwrap();
    let initrd = dir.path().join("initrd");
    fs::write(&initrd, guest_kernel::INITRD).unwrap();
    // The files that the emulated host shares are no place for a socket.
    let sockets = tempfile::tempdir_in("/dev/shm").unwrap();
    let socket = sockets.path().join("socket");
    let mut service = program("vm-per-client");
    service.arg(&socket).arg(BASE.kernel()).arg(&initrd).arg(BASE.disk().unwrap()).arg(guest_kernel::CMDLINE);
    let mut service = service.stderr(Stdio::inherit()).spawn().unwrap();
    let greeting = next_line(&mut BufReader::new(service.stdout.take().unwrap()));
    let output = UnixStream::connect(&socket).map(|client| shell("echo $((6 * 7))").output(client));
    service.kill().unwrap();
    service.wait().unwrap();
    assert_eq!(greeting, "listening");
    assert_eq!(stdout_of(output.unwrap().unwrap()), "42");
}
