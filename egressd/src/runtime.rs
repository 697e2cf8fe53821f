//! Chooses the runtime that a link runs on.

use std::io;
use std::sync::Mutex;

use tokio::runtime::{Builder, Handle, Runtime, RuntimeFlavor};

use crate::lock;

pub(crate) fn current() -> io::Result<Handle> {
    Handle::try_current()
        .map_err(|_| io::Error::other("cannot attach a guest outside a tokio runtime; enter one first"))
}

/// The caller's runtime, unless one blocking call would stop all of that runtime.
pub(crate) fn for_links() -> io::Result<Handle> {
    static OWN: Mutex<Option<Runtime>> = Mutex::new(None);
    let callers = current()?;
    if callers.runtime_flavor() != RuntimeFlavor::CurrentThread {
        return Ok(callers);
    }
    let mut own = lock(&OWN);
    if let Some(runtime) = &*own {
        return Ok(runtime.handle().clone());
    }
    let runtime = Builder::new_multi_thread().worker_threads(1).thread_name("egress").enable_all().build()?;
    Ok(own.insert(runtime).handle().clone())
}
