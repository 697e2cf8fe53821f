//! How the daemon reaches registries for its tenants.

use std::path::PathBuf;

use egressd::Gateway;
use oci_disk::{Access, Mirror};

/// What the operator adds to tenants' pulls.
#[derive(Clone, Default)]
pub(crate) struct RegistrySettings {
    pub mirror: Option<Mirror>,
    /// A config file of Docker's, whose logins are for the pulls that bring none.
    pub logins: Option<PathBuf>,
}

impl RegistrySettings {
    /// Pulls leave as the sandboxes' connections do, and under the same guards. Only the mirror is exempt, and only
    /// for Docker Hub's images.
    pub(super) fn for_tenants(&self, gateway: Gateway) -> Access {
        let mut access = Access::default().logins_from(self.logins.clone());
        if let Some(mirror) = self.mirror.clone() {
            let gateway = gateway.clone();
            access = access.mirror(mirror.clone()).dialling_for_mirror(move |host, port| {
                if mirror.is_at(host, port) {
                    gateway.dial_unguarded(host, port)
                } else {
                    gateway.dial_for_pull(host, port)
                }
            });
        }
        access.dialling(move |host, port| gateway.dial_for_pull(host, port))
    }
}
