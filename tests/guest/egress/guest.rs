//! How a guest is started and attached to a gateway.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};

use egressd::{Access, GATEWAY_ADDRESS, GUEST_ADDRESS, Gateway, Link, MTU, Names, PREFIX};
use guest_kernel::{AGENT_PORT, Command, Output, Setup};
use rustix::fs::{SeekFrom, seek};
use vmm::{Net, Vm};

use super::mock::RUNTIME;
use crate::fixtures::{boot, config, said, shell};

const BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";

pub struct Guest {
    vm: Vm,
    _link: Link,
    env: Vec<(String, String)>,
}

impl Guest {
    pub fn start(gateway: &Gateway, access: Access) -> Self {
        let trust = ["NODE_EXTRA_CA_CERTS", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "PIP_CERT"]
            .map(|name| (name, BUNDLE));
        let placeholders = access.secrets.iter().map(|secret| (secret.name(), secret.placeholder()));
        let env = placeholders.chain(trust).map(|(name, value)| (name.into(), value.into())).collect();
        let (_context, (ours, theirs)) = (RUNTIME.enter(), egressd::socket_pair().unwrap());
        let _link = gateway.attach("test", ours, access, Names::default()).unwrap();
        let vm = boot(config().net(Net::frames(theirs).mtu(MTU)));
        Setup::new()
            .network(GUEST_ADDRESS, PREFIX, GATEWAY_ADDRESS)
            .apply(&vm.connect(AGENT_PORT).unwrap())
            .unwrap();
        let guest = Self { vm, _link, env };
        let script = format!("echo nameserver {GATEWAY_ADDRESS} >/etc/resolv.conf; echo \"$CA\" >>{BUNDLE}");
        said(guest.run(shell(&script).env("CA", gateway.authority().certificate_pem())));
        guest
    }

    pub fn run(&self, command: Command) -> Output {
        let command = self.env.iter().fold(command, |command, (name, value)| command.env(name, value));
        let start = std::time::Instant::now();
        let output = command.output(self.vm.connect(AGENT_PORT).unwrap()).unwrap();
        eprintln!("{:?} after {:.0?}", output.status, start.elapsed());
        output
    }

    /// Calls `look` with all of the guest's RAM, in pieces. It must be the only guest of this process.
    pub fn read_ram(&self, mut look: impl FnMut(&[u8])) {
        let (memory, mut range) = (File::open("/proc/self/mem").unwrap(), 0..0);
        for line in fs::read_to_string("/proc/self/smaps").unwrap().lines() {
            let address = |text| u64::from_str_radix(text, 16).ok();
            if let Some((Some(start), Some(end))) =
                line.split(' ').next().unwrap().split_once('-').map(|(a, b)| (address(a), address(b)))
            {
                range = start..end;
            // Nothing else is kept from both forks and dumps.
            } else if line.starts_with("VmFlags:")
                && line.contains(" dc")
                && line.contains(" dd")
                && !line.contains(" io")
            {
                read(&memory, range.start, range.end, &mut look);
            }
        }
    }

    /// Likewise with all that it has written to its disk, which is in a file that has no name.
    pub fn read_disk(&self, mut look: impl FnMut(&[u8])) {
        for path in fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path()) {
            if fs::metadata(&path).is_ok_and(|file| file.is_file() && file.nlink() == 0) {
                let (file, mut end) = (File::open(path).unwrap(), 0);
                while let Ok(start) = seek(&file, SeekFrom::Data(end)) {
                    end = seek(&file, SeekFrom::Hole(start)).unwrap();
                    read(&file, start, end, &mut look);
                }
            }
        }
    }
}

/// The pieces overlap by a page.
fn read(file: &File, start: u64, end: u64, look: &mut impl FnMut(&[u8])) {
    let mut buffer = vec![0; (1 << 20) + 4096];
    for at in (start..end).step_by(1 << 20) {
        let length = buffer.len().min((end - at).try_into().unwrap());
        file.read_exact_at(&mut buffer[..length], at).unwrap();
        look(&buffer[..length]);
    }
}
