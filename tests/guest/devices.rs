//! Data through each device, with Linux's own drivers.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;
use std::{fs, thread};

use guest_kernel::{AGENT_PORT, Setup};
use vmm::{Disk, Net};

use crate::fixtures::*;

const SIZE: usize = 4 << 20;
/// The EtherType for local experiments.
const EXPERIMENTAL: [u8; 2] = [0x88, 0xb5];
const HOST: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const GUEST: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);

/// Reads `s` to its end, sends it all back, and prints its checksum.
const ECHO: &str = "data = s.makefile('rb').read(); s.sendall(data); s.close()
import subprocess; subprocess.run('cksum', input=data)";

#[test]
fn a_file_keeps_its_checksum_through_block_devices() {
    let dir = tempfile::tempdir().unwrap();
    let data = random_bytes(SIZE);
    let create = |name: &str, bytes: &[u8]| {
        let path = dir.path().join(name);
        fs::write(&path, bytes).unwrap();
        path
    };
    let source = create("source", &data);
    let copy = create("copy", &vec![0; SIZE]);
    let discarded = create("discarded", &data);
    let vm = boot(
        config().disk(Disk::read_only(&source)).disk(Disk::writable(&copy)).disk(Disk::writable(&discarded)),
    );
    let script = "cksum </dev/vdb; dd if=/dev/vdb of=/dev/vdc bs=1M conv=fsync; blkdiscard -f /dev/vdd
                  dd if=/dev/zero of=/dev/vdb count=1 conv=fsync || echo refused";
    assert_eq!(run(&vm, shell(script)), format!("{}\nrefused", cksum(&data)));
    assert!(fs::read(&copy).unwrap() == data);
    assert!(fs::read(&source).unwrap() == data);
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

/// Reads the stream to its end, while `send` runs on another thread.
fn read_while_sending(mut stream: impl Read, send: impl FnOnce() + Send) -> Vec<u8> {
    let mut back = Vec::new();
    thread::scope(|scope| {
        scope.spawn(send);
        stream.read_to_end(&mut back).unwrap();
    });
    back
}

#[test]
fn a_file_keeps_its_checksum_through_a_half_closed_vsock() {
    let vm = boot(config().listen(7));
    let data = random_bytes(SIZE);
    let program = format!("import socket; s = socket.socket(socket.AF_VSOCK); s.connect((2, 7))\n{ECHO}");
    thread::scope(|scope| {
        let guest = scope.spawn(|| run(&vm, python(&program)));
        let stream = vm.accept(7, TIMEOUT).unwrap();
        let back = read_while_sending(&stream, || {
            (&stream).write_all(&data).unwrap();
            stream.shutdown(Shutdown::Write).unwrap();
        });
        assert!(back == data);
        assert_eq!(guest.join().unwrap(), cksum(&data));
    });
    assert_eq!(vm.connect(8).unwrap().read(&mut [0]).unwrap(), 0, "nothing listens there");
}

#[test]
fn a_file_keeps_its_checksum_through_a_tap() {
    // A network namespace of its own has no way out, and needs no root.
    in_own_process(&["unshare", "--map-root-user", "--net"], || {
        let vm = boot(config().net(Net::tap("tap0")));
        let data = random_bytes(SIZE);
        sh_on_host(&format!("PATH=$PATH:/sbin; ip address add {HOST}/24 dev tap0; ip link set tap0 up"));
        Setup::new().network(GUEST, 24, HOST).apply(&vm.connect(AGENT_PORT).unwrap()).unwrap();
        let listener = TcpListener::bind((HOST, 7)).unwrap();
        let program = format!("import socket; s = socket.create_connection(('{HOST}', 7))\n{ECHO}");
        let expected = data.clone();
        let host = thread::spawn(move || {
            let (stream, _) = listener.accept().unwrap();
            read_while_sending(&stream, || {
                (&stream).write_all(&data).unwrap();
                stream.shutdown(Shutdown::Write).unwrap();
            })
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
            if frame[12..14] == EXPERIMENTAL {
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
