//! Changes to a sandbox that leave its state as it is.

use super::Managed;
use crate::daemon::database::Survive;
use crate::daemon::lifecycle::egress::Egress;
use crate::daemon::lifecycle::record::SandboxRecord;
use crate::daemon::lifecycle::state::Cause;
use crate::daemon::refusal::Result;

impl Managed {
    /// Changes settings of which the VM need not hear.
    pub(in crate::daemon) fn amend(
        &self,
        survive: Survive,
        change: impl FnOnce(&mut SandboxRecord),
    ) -> Result<()> {
        let mut next = self.record().after(Cause::Amend)?;
        change(&mut next);
        self.commit(Cause::Amend, next, survive)?;
        Ok(())
    }

    /// Connections that the new rules forbid end at once.
    pub(in crate::daemon::lifecycle) fn set_egress(&self, egress: Egress) -> Result<()> {
        let mut next = self.record().after(Cause::Amend)?;
        self.services().access.check(&next.tenant, &egress)?;
        next.egress = egress;
        self.services().deployment.check_storable(&next)?;
        // The rules are published before the secrets are read, so a change of a secret sees one or the other.
        self.commit(Cause::Amend, next, Survive::HostCrash)?;
        self.refresh_access()
    }

    /// Gives the VM the tenant's secrets as they are now.
    pub(in crate::daemon) fn refresh_access(&self) -> Result<()> {
        let Some(vm) = self.vm() else { return Ok(()) };
        let record = self.record();
        vm.set_access(self.services().access.resolve(&record.tenant, &record.egress)?)
    }
}
