//! Listens on the host's addresses that sandboxes have published, for as long as those sandboxes exist.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use emulator::Published;
use guest_kernel::wire::Request;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use super::Api;
use super::errors::refuse_unknown;
use super::guest::{Channel, find_for_traffic};
use crate::daemon::{Key, KeyedLock, Kind, NewSandbox, PublishedPort, Result, SandboxRecord, unsupported};
use crate::lock;
use crate::schema::sandboxes::Port;

const MAX_PORTS: usize = 128;
/// Further connections wait in the listener's backlog.
const MAX_CONNECTIONS_PER_PORT: usize = 512;

/// A port that is listened on, but whose connections nobody accepts yet.
struct Bound {
    published: Published,
    port: u16,
}

impl Bound {
    fn new(PublishedPort { address, port }: PublishedPort) -> Result<Self> {
        let published = Published::bind(address)
            .map_err(|error| Kind::Conflict.because(format!("cannot listen on {address}: {error}")))?;
        Ok(Self { published, port })
    }

    fn record(&self) -> PublishedPort {
        PublishedPort { address: self.published.address, port: self.port }
    }
}

/// Creates a sandbox that publishes ports. They are bound first, so that a busy one is refused before the sandbox exists.
pub(super) async fn create(
    api: &Arc<Api>,
    caller: &Key,
    mut new: NewSandbox,
    asked: Vec<Port>,
) -> Result<Arc<SandboxRecord>> {
    let creator = &api.daemon.creator;
    let mut _key = None;
    if let Some(idempotency) = &new.idempotency {
        _key = Some(api.ports.idempotency_keys.lock(&format!("{}/{}", caller.tenant, idempotency.key)).await);
        // A repeat gets the first create's sandbox, which has its ports.
        if creator.find_by_key(&caller.tenant, &idempotency.key).is_some() {
            return creator.create(&caller.tenant, new).await;
        }
    }
    let bound = bind(api, caller, asked).await?;
    new.ports = bound.iter().map(Bound::record).collect();
    let record = creator.create(&caller.tenant, new).await?;
    api.ports.serve(api, &record.id, bound);
    Ok(record)
}

async fn bind(api: &Api, caller: &Key, asked: Vec<Port>) -> Result<Vec<Bound>> {
    if api.cluster().is_some() {
        return Err(unsupported("published ports in a cluster, where sandboxes move; use their host names"));
    }
    if !caller.admin {
        return Err(Kind::Forbidden.because("publishing a port of the host needs an administrator's key"));
    }
    if asked.len() > MAX_PORTS {
        return Err(Kind::Invalid.because(format!("a sandbox publishes at most {MAX_PORTS} ports")));
    }
    // On another address too: `localhost` is both 127.0.0.1 and ::1, and a browser tells origins apart by name and port.
    if asked.iter().any(|asked| asked.host_port == api.site.port) {
        let why = format!(
            "the port {} is the daemon's own, where a guest could pose as the console",
            api.site.port
        );
        return Err(Kind::Conflict.because(why));
    }
    let bind = |asked: Port| {
        refuse_unknown(&asked.unknown)?;
        Bound::new(PublishedPort { address: asked.address(), port: asked.port })
    };
    api.daemon.blocking(&caller.tenant, move |_| asked.into_iter().map(bind).collect()).await
}

#[derive(Default)]
pub(super) struct Ports {
    /// The tasks that accept connections, by their sandbox's id. Dropping a set ends its tasks.
    listeners: Mutex<BTreeMap<String, JoinSet<()>>>,
    /// Locked from before a create binds its ports.
    idempotency_keys: KeyedLock,
}

impl Ports {
    fn serve(&self, api: &Arc<Api>, id: &str, ports: Vec<Bound>) {
        if ports.is_empty() {
            return;
        }
        let mut tasks = JoinSet::new();
        for bound in ports {
            tasks.spawn_on(accept(Arc::clone(api), id.into(), bound), &api.runtime);
        }
        let mut by_sandbox = lock(&self.listeners);
        // The sandbox may have been killed since it started.
        if find_for_traffic(api, id).is_ok() {
            by_sandbox.insert(id.into(), tasks);
        }
    }

    /// Listens again for a sandbox that an earlier daemon has left.
    pub(super) fn restore(&self, api: &Arc<Api>, record: &SandboxRecord) {
        let bind = |&port| {
            let warn = |error: &_| tracing::warn!(sandbox = record.id, %error, "a port is not published");
            Bound::new(port).inspect_err(warn).ok()
        };
        self.serve(api, &record.id, record.ports.iter().filter_map(bind).collect());
    }

    pub(super) fn close(&self, id: &str) {
        lock(&self.listeners).remove(id);
    }
}

async fn accept(api: Arc<Api>, id: String, Bound { published, port }: Bound) {
    let Published { listener, lease: _lease, .. } = published;
    let Ok(listener) = listener.set_nonblocking(true).and_then(|()| TcpListener::from_std(listener)) else {
        return;
    };
    let room = Arc::new(Semaphore::new(MAX_CONNECTIONS_PER_PORT));
    while let Ok(permit) = Arc::clone(&room).acquire_owned().await {
        let Ok((client, _)) = listener.accept().await else {
            // Out of descriptors, most likely, until another connection ends.
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        let api = Arc::clone(&api);
        let id = id.clone();
        tokio::spawn(async move {
            let _permit = permit;
            // After a failure, the client sees its connection close.
            let _ = relay(&api, &id, port, client).await;
        });
    }
}

async fn relay(api: &Api, id: &str, port: u16, client: TcpStream) -> Result<()> {
    let mut channel = Channel::open(api, &find_for_traffic(api, id)?).await?;
    channel.request(&Request::Dial { port }).await?;
    let _ = client.set_nodelay(true);
    cluster::splice(client, channel.into_stream()).await;
    Ok(())
}
