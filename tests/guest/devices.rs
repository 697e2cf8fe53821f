//! Data through each device, with Linux's own drivers.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;
use std::{fs, process, thread};

use guest_kernel::{AGENT_PORT, Setup};
use vmm::{Disk, Net};

use crate::fixtures::*;

const SIZE: usize = 4 << 20;
const HOST: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const GUEST: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);

/// Reads `s` to its end, sends it all back, and prints its checksum.
const ECHO: &str = "data = s.makefile('rb').read(); s.sendall(data); s.close()
import subprocess; subprocess.run('cksum', input=data)";

#[test]
fn a_file_keeps_its_checksum_through_block_devices() {
    let (dir, data) = (tempfile::tempdir().unwrap(), noise(SIZE));
    let [source, copy, discarded] = ["source", "copy", "discarded"].map(|name| dir.path().join(name));
    for (path, bytes) in [(&source, &data), (&copy, &vec![0; SIZE]), (&discarded, &data)] {
        fs::write(path, bytes).unwrap();
    }
    let vm = boot(
        config().disk(Disk::read_only(&source)).disk(Disk::writable(&copy)).disk(Disk::writable(&discarded)),
    );
    let script = "cksum </dev/vdb; dd if=/dev/vdb of=/dev/vdc bs=1M conv=fsync; blkdiscard -f /dev/vdd
                  dd if=/dev/zero of=/dev/vdb count=1 conv=fsync || echo refused";
    assert_eq!(run(&vm, shell(script)), format!("{}\nrefused", cksum(&data)));
    assert!(fs::read(&copy).unwrap() == data && fs::read(&source).unwrap() == data);
    assert!(fs::metadata(&discarded).unwrap().blocks() < 16);
}

#[test]
fn writes_to_the_root_disk_are_kept_but_never_reach_the_template() {
    let modified = || fs::metadata(BASE.disk().unwrap()).unwrap().modified().unwrap();
    let before = modified();
    let script = "test ! -e /mark; echo kept >/mark; sync; echo 3 >/proc/sys/vm/drop_caches; cat /mark";
    for _ in 0..2 {
        assert_eq!(run(&boot(config()), shell(script)), "kept");
    }
    assert_eq!(modified(), before);
}

fn echoed(mut stream: impl Read, sending: impl FnOnce() + Send) -> Vec<u8> {
    let mut back = Vec::new();
    thread::scope(|scope| {
        scope.spawn(sending);
        stream.read_to_end(&mut back).unwrap();
    });
    back
}

#[test]
fn a_file_keeps_its_checksum_through_a_half_closed_vsock() {
    let (vm, data) = (boot(config().listen(7)), noise(SIZE));
    thread::scope(|scope| {
        let program = format!("import socket; s = socket.socket(socket.AF_VSOCK); s.connect((2, 7))\n{ECHO}");
        let guest = scope.spawn(|| run(&vm, python(&{ program })));
        let stream = vm.accept(7, PATIENCE).unwrap();
        let back =
            echoed(&stream, || (&stream).write_all(&data).and(stream.shutdown(Shutdown::Write)).unwrap());
        assert!(back == data);
        assert_eq!(guest.join().unwrap(), cksum(&data));
    });
    assert_eq!(vm.connect(8).unwrap().read(&mut [0]).unwrap(), 0, "nothing listens there");
}

#[test]
fn a_file_keeps_its_checksum_through_a_tap() {
    // A network namespace of its own has no way out, and needs no root.
    alone(&["unshare", "--map-root-user", "--net"], || {
        let (vm, data) = (boot(config().net(Net::tap("tap0"))), noise(SIZE));
        let script = format!("PATH=$PATH:/sbin; ip address add {HOST}/24 dev tap0; ip link set tap0 up");
        assert!(process::Command::new("sh").args(["-ec", &script]).status().unwrap().success());
        Setup::new().network(GUEST, 24, HOST).apply(&vm.connect(AGENT_PORT).unwrap()).unwrap();
        let listener = TcpListener::bind((HOST, 7)).unwrap();
        let program = format!("import socket; s = socket.create_connection(('{HOST}', 7))\n{ECHO}");
        let expected = data.clone();
        let host = thread::spawn(move || {
            let (stream, _) = listener.accept().unwrap();
            echoed(&stream, || (&stream).write_all(&data).and(stream.shutdown(Shutdown::Write)).unwrap())
        });
        assert_eq!(run(&vm, python(&program)), cksum(&expected));
        assert!(host.join().unwrap() == expected);
    });
}

#[test]
fn frames_cross_a_frame_socket_whole() {
    let (ours, theirs) = UnixDatagram::pair().unwrap();
    let vm = boot(config().net(Net::frames(theirs).mac([2, 0, 0, 0, 0, 9]).mtu(9000)));
    Setup::new().network(GUEST, 24, HOST).apply(&vm.connect(AGENT_PORT).unwrap()).unwrap();
    thread::spawn(move || {
        let mut frame = [0; 9014];
        while let Ok(length) = ours.recv(&mut frame) {
            if frame[12..14] == [0x88, 0xb5] {
                frame[14..length].reverse();
                ours.send(&frame[..length]).unwrap();
            }
        }
    });
    let program = "import os, socket
s = socket.socket(socket.AF_PACKET, socket.SOCK_RAW); s.bind(('eth0', 0x88b5))
mac, body = s.getsockname()[4], os.urandom(9000)
s.send(mac + mac + b'\\x88\\xb5' + body)
print(mac.hex(), s.recv(9014)[14:] == body[::-1])";
    assert_eq!(run(&vm, python(program)), "020000000009 True");
}

#[test]
fn the_entropy_device_gives_fresh_bytes() {
    let script =
        "cat /sys/class/misc/hw_random/rng_current; head -c 6400 /dev/hwrng | od -vAn -w64 | sort -u | wc -l";
    assert_eq!(run(&boot(config()), shell(script)), "virtio_rng.0\n100");
}
