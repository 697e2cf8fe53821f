//! Finds the real addresses of a name: from the operator's settings, else `/etc/hosts`, else DNS.

mod dns;
mod files;
mod order;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

use self::files::SystemFiles;
use crate::exit::Exit;

/// How many DNS lookups one sandbox may have under way. Each holds a few sockets.
const MAX_DNS_LOOKUPS: usize = 64;
/// How many calls of a custom resolver one sandbox may have under way. Each holds a shared thread.
const MAX_CUSTOM_LOOKUPS: usize = 16;

type CustomResolver = dyn Fn(&str) -> io::Result<Vec<IpAddr>> + Send + Sync;

/// Reads no file and opens no socket before the first lookup.
#[derive(Clone, Default)]
pub struct Resolver {
    /// The operator's `--resolve` entries, which come before every other source.
    pub fixed: HashMap<String, Vec<IpAddr>>,
    /// An embedder's replacement for `/etc/hosts` and DNS. It may block.
    pub custom: Option<Arc<CustomResolver>>,
    /// The machine whose `/etc/hosts`, DNS and network are used, in place of this one's.
    pub exit: Option<Exit>,
    files: Arc<SystemFiles>,
}

impl Resolver {
    /// The permits for one sandbox's lookups, to pass to [`Self::look_up`].
    pub fn new_permits(&self) -> Arc<Semaphore> {
        let count = if self.custom.is_some() { MAX_CUSTOM_LOOKUPS } else { MAX_DNS_LOOKUPS };
        Arc::new(Semaphore::new(count))
    }

    /// The addresses of `name`, best first. Dropping the future cancels its DNS queries.
    pub async fn look_up(&self, name: &str, permits: &Arc<Semaphore>) -> io::Result<Vec<IpAddr>> {
        if let Some(addresses) = self.fixed.get(name) {
            return Ok(addresses.clone());
        }
        let Some(custom) = self.custom.clone() else {
            return self.look_up_in_system(name, permits).await;
        };
        let name = name.to_owned();
        let permit = permits.clone().acquire_owned().await;
        spawn_blocking(move || {
            // The permit stays with the thread, which runs on if the guest gives up.
            let _permit = permit;
            custom(&name)
        })
        .await?
    }

    async fn look_up_in_system(&self, name: &str, permits: &Semaphore) -> io::Result<Vec<IpAddr>> {
        if let Ok(address) = name.parse() {
            return Ok(vec![address]);
        }
        if let Some(exit) = &self.exit {
            let _permit = permits.acquire().await;
            return exit.resolve(name).await;
        }
        let name = dns::parse_name(name)?;
        let mut addresses = self.files.look_up_in_hosts(&name)?;
        if addresses.is_empty() {
            let _permit = permits.acquire().await;
            addresses = self.files.dns_config()?.look_up(&name).await?;
        }
        order::sort(&mut addresses);
        Ok(addresses)
    }
}
