//! The connections that the host itself makes, to pull a tenant's image. They are no part of the API.

use std::net::{SocketAddr, TcpStream};
use std::{io, thread};

use tokio::runtime::Builder;

use crate::Gateway;
use crate::flow::dial::{Dialler, Failure};
use crate::policy::{Path, Query, Use, normal_name};

/// Each of these blocks, and any thread may call it.
#[doc(hidden)]
impl Gateway {
    /// Connects as for a sandbox that may reach all that the operator allows. A refusal is `PermissionDenied`.
    pub fn dial_for_pull(&self, host: &str, port: u16) -> io::Result<TcpStream> {
        self.with_dialler(host, port, true, open)
    }

    /// Connects to a server that the operator has chosen, to which neither the ceiling nor a guard applies.
    pub fn dial_unguarded(&self, host: &str, port: u16) -> io::Result<TcpStream> {
        self.with_dialler(host, port, false, open)
    }

    /// The addresses that [`Self::dial_for_pull`] would try. The first release exported this.
    pub fn vet(&self, host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
        self.with_dialler(host, port, true, async |dialler| Ok(dialler.allowed_targets().await?))
    }

    fn with_dialler<T: Send>(
        &self,
        host: &str,
        port: u16,
        is_guarded: bool,
        work: impl AsyncFnOnce(&Dialler<'_>) -> io::Result<T> + Send,
    ) -> io::Result<T> {
        let address = host.parse().ok();
        let query = Query {
            name: address.is_none().then(|| normal_name(host).unwrap_or_else(|| host.into())),
            claimed: None,
            address,
            port,
            // The first request that a registry gets.
            usage: Use::Request { tls: true, method: "GET".into(), path: Path::new("/v2/") },
        };
        let check = |query: &Query| self.settings().check_ceiling(query);
        let permits = self.settings().resolver.new_permits();
        let mut dialler = Dialler { gateway: self, permits: &permits, query: &query, check: None };
        if is_guarded {
            dialler.check = Some(&check);
            dialler.check_unresolved_name()?;
        }
        let run = || Builder::new_current_thread().enable_all().build()?.block_on(work(&dialler));
        // A thread that runs one runtime's tasks may not block on another runtime, so this gets its own.
        thread::scope(|scope| {
            let thread = thread::Builder::new().name("dial".into()).spawn_scoped(scope, run)?;
            thread.join().map_err(|_| io::Error::other(format!("dialling {host} panicked")))?
        })
    }
}

async fn open(dialler: &Dialler<'_>) -> io::Result<TcpStream> {
    let (stream, _) = dialler.open().await?;
    let stream = stream.into_std()?;
    stream.set_nonblocking(false)?;
    Ok(stream)
}

impl From<Failure> for io::Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Denied(reason) => Self::new(io::ErrorKind::PermissionDenied, reason),
            Failure::Unreachable(reason) => Self::other(reason),
        }
    }
}
