//! Joins a sandbox to the egress gateway, and tells its guest what it needs to use that.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Mutex, OnceLock};

use egressd::{Access, Authority, GATEWAY_ADDRESS, GUEST_ADDRESS, Gateway, Link, PREFIX, Settings};
use guest_kernel::Setup;
use tokio::runtime::{Builder, Handle, Runtime};

use super::Metadata;
use super::trust::{self, BUNDLE, OWN_CERTIFICATE};
use crate::error::Doing;
use crate::{Cache, Error, lock};

const THREAD_NAME: &str = "egress";
const MIN_THREADS: usize = 2;

/// The runtime that carries every sandbox's traffic, started when the first sandbox is attached.
///
/// It is never the caller's runtime, so that guests' traffic and the caller's tasks cannot starve each other.
/// It gets as many threads as the caller's, since that shows how much of the host the program means to use.
fn gateway_runtime() -> io::Result<Handle> {
    static RUNTIME: Mutex<Option<Runtime>> = Mutex::new(None);
    let mut slot = lock(&RUNTIME);
    if let Some(runtime) = &*slot {
        return Ok(runtime.handle().clone());
    }
    let callers_threads = Handle::try_current().map_or(0, |caller| caller.metrics().num_workers());
    let runtime = Builder::new_multi_thread()
        .worker_threads(callers_threads.max(MIN_THREADS))
        .thread_name(THREAD_NAME)
        .enable_all()
        .build()?;
    Ok(slot.insert(runtime).handle().clone())
}

impl Cache {
    /// A gateway whose certificate authority is kept in this cache.
    pub fn gateway(&self, settings: Settings) -> Result<Gateway, Error> {
        Ok(Gateway::new(Authority::open(self.dir().join("authority"))?, settings)?)
    }
}

pub(super) fn default_gateway() -> Result<Gateway, Error> {
    static DEFAULT: OnceLock<Gateway> = OnceLock::new();
    if let Some(gateway) = DEFAULT.get() {
        return Ok(gateway.clone());
    }
    let gateway = Cache::default().gateway(Settings::new())?;
    Ok(DEFAULT.get_or_init(|| gateway).clone())
}

/// Tells one gateway's authority from another's.
pub(crate) fn authority_id(gateway: &Gateway) -> String {
    crate::text::hash(gateway.authority().certificate_pem())
}

/// `setup`, with what each boot forgets: the guest's address, and the variables that make programs trust the gateway.
pub(crate) fn configure(mut setup: Setup) -> Setup {
    setup = setup.network(GUEST_ADDRESS, PREFIX, GATEWAY_ADDRESS);
    for (name, value) in trust::VARIABLES {
        setup = setup.env(name, value);
    }
    setup
}

/// Returns the link, the VM's end of it, and `setup` with what the guest does not know yet.
pub(super) fn attach(
    gateway: &Gateway,
    access: &Access,
    metadata: &mut Metadata,
    mut setup: Setup,
) -> Result<(Link, OwnedFd, Setup), Error> {
    if metadata.authority.is_none() {
        setup = configure(setup).write_file("/etc/resolv.conf", format!("nameserver {GATEWAY_ADDRESS}\n"));
    }
    let authority = Some(authority_id(gateway));
    // A guest that boots is looked at, and gets more than this. See `trust`.
    if metadata.authority.is_some() && metadata.authority != authority {
        let certificate = gateway.authority().certificate_pem();
        if !metadata.is_mounted(OWN_CERTIFICATE) {
            setup = setup.write_file(OWN_CERTIFICATE, certificate);
        }
        if !metadata.is_mounted(BUNDLE) {
            setup = setup.append_to_file(BUNDLE, format!("\n{certificate}"));
        }
    }
    metadata.authority = authority;
    let (access, setup) = keep_placeholders(access.clone(), metadata, setup)?;

    let (gateway_end, vm_end) = egressd::socket_pair().doing("make the network's socket")?;
    Ok((join(gateway, access, metadata, gateway_end)?, vm_end, setup))
}

/// Serves the guest at the other end of `socket`, and takes the network's saved state out of `metadata`.
pub(super) fn join(
    gateway: &Gateway,
    access: Access,
    metadata: &mut Metadata,
    socket: OwnedFd,
) -> Result<Link, Error> {
    let runtime = gateway_runtime().doing("start the gateway's threads")?;
    let _context = runtime.enter();
    let id = metadata.hostname.as_deref().unwrap_or_default();
    let saved = std::mem::take(&mut metadata.network);
    gateway.attach(id, socket, access, saved).doing("join the gateway")
}

/// Running programs hold the placeholders that they were first given, so each secret keeps its placeholder.
pub(super) fn keep_placeholders(
    mut access: Access,
    metadata: &mut Metadata,
    mut setup: Setup,
) -> Result<(Access, Setup), Error> {
    for secret in std::mem::take(&mut access.secrets) {
        let known =
            metadata.placeholders.entry(secret.name().into()).or_insert_with(|| secret.placeholder().into());
        let secret = secret.with_placeholder(known.as_str())?;
        setup = setup.env(secret.name(), secret.placeholder());
        access.secrets.push(secret);
    }
    Ok((access, setup))
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixDatagram;
    use std::sync::mpsc;
    use std::thread;
    use std::time::Duration;

    use egressd::Policy;

    use super::*;

    /// The frame in which a guest asks for the address of `a.test`. The gateway needs no checksums.
    fn dns_query() -> Vec<u8> {
        let ethernet = [[2; 12].as_slice(), &[8, 0]].concat();
        let ip = [0x45, 0, 0, 52, 0, 0, 0, 0, 64, 17, 0, 0];
        let udp = [4, 0, 0, 53, 0, 32, 0, 0];
        let dns = b"\0\x07\x01\0\0\x01\0\0\0\0\0\0\x01a\x04test\0\0\x01\0\x01";
        [&ethernet[..], &ip, &GUEST_ADDRESS.octets(), &GATEWAY_ADDRESS.octets(), &udp, dns].concat()
    }

    #[test]
    fn the_gateway_serves_on_its_own_threads_while_the_callers_runtime_is_blocked() {
        let (sender, serving_threads) = mpsc::channel();
        let settings = Settings::new()
            .on_audit(move |_| sender.send(thread::current().name().map(String::from)).unwrap());
        let gateway = Gateway::new(Authority::generate().unwrap(), settings).unwrap();
        let access = Access::new(Policy::default().allow("a.test".parse().unwrap()));

        let callers_runtime = Builder::new_current_thread().enable_all().build().unwrap();
        // Nothing in this block yields, so the caller's only thread runs no other task.
        callers_runtime.block_on(async {
            let (_link, vm_end, _) =
                attach(&gateway, &access, &mut Metadata::default(), Setup::new()).unwrap();
            let guest = UnixDatagram::from(vm_end);
            guest.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
            guest.send(&dns_query()).unwrap();
            let mut reply = [0; 512];
            let length = guest.recv(&mut reply).unwrap();
            assert_eq!(reply[..length].last_chunk(), Some(&[198, 18, 0, 1]));
        });
        assert_eq!(serving_threads.try_recv().unwrap().as_deref(), Some(THREAD_NAME));
    }
}
