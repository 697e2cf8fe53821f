//! The options with which an administrator acts for other tenants.

use crate::schema::ALL_TENANTS;

#[derive(Clone, Default, clap::Args)]
pub(in crate::cli) struct Scope {
    /// Act as this tenant; needs an administrator's key
    #[arg(long, global = true, value_name = "TENANT", value_parser = parse_tenant)]
    tenant: Option<String>,
    /// List every tenant's sandboxes, events and stats, and act on any tenant's sandbox; needs an administrator's key
    #[arg(long, global = true, conflicts_with = "tenant")]
    pub all_tenants: bool,
}

fn parse_tenant(typed: &str) -> Result<String, crate::Error> {
    crate::text::check_name("a tenant", typed).map(String::from)
}

impl Scope {
    /// The value of the `Sandboxd-Tenant` header; `None` if neither option is given.
    pub(in crate::cli) fn header(&self) -> Option<&str> {
        if self.all_tenants { Some(ALL_TENANTS) } else { self.tenant.as_deref() }
    }
}
