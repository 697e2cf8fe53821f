//! Joins a sandbox to the egress gateway, and tells its guest what it needs to use that.

use std::os::fd::OwnedFd;
use std::sync::{LazyLock, OnceLock};

use egressd::{Access, Authority, GATEWAY_ADDRESS, GUEST_ADDRESS, Gateway, Link, PREFIX, Secret, Settings};
use guest_kernel::Setup;
use tokio::runtime::{Builder, Handle, Runtime};

use super::Note;
use crate::error::Doing;
use crate::{Cache, Error};

const BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";
/// Here it outlasts `update-ca-certificates`.
const OWN_CERTIFICATE: &str = "/usr/local/share/ca-certificates/sandboxd.crt";
/// For the programs that bring their own list of authorities.
const TRUST_VARIABLES: [(&str, &str); 4] = [
    ("NODE_EXTRA_CA_CERTS", OWN_CERTIFICATE),
    ("PIP_CERT", BUNDLE),
    ("REQUESTS_CA_BUNDLE", BUNDLE),
    ("SSL_CERT_FILE", BUNDLE),
];

/// For callers that have none.
static RUNTIME: LazyLock<std::io::Result<Runtime>> = LazyLock::new(|| {
    Builder::new_multi_thread().worker_threads(2).thread_name("egress").enable_all().build()
});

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

/// Returns the link, the VM's end of it, and `setup` with what the guest does not know yet.
pub(super) fn attach(
    gateway: &Gateway,
    access: &Access,
    note: &mut Note,
    mut setup: Setup,
) -> Result<(Link, OwnedFd, Setup), Error> {
    if note.authority.is_none() {
        let resolver = format!("nameserver {GATEWAY_ADDRESS}\n");
        setup =
            setup.network(GUEST_ADDRESS, PREFIX, GATEWAY_ADDRESS).write_file("/etc/resolv.conf", resolver);
        setup = TRUST_VARIABLES.into_iter().fold(setup, |setup, (name, value)| setup.env(name, value));
    }
    if note.authority.replace(authority_id(gateway)) != note.authority {
        let certificate = gateway.authority().certificate_pem();
        setup =
            setup.write_file(OWN_CERTIFICATE, certificate).append_to_file(BUNDLE, format!("\n{certificate}"));
    }
    let (access, setup) = keep_placeholders(access.clone(), note, setup)?;
    let runtime = Handle::try_current().or_else(|_| match &*RUNTIME {
        Ok(runtime) => Ok(runtime.handle().clone()),
        Err(error) => Err(std::io::Error::from(error.kind())),
    });
    let runtime = runtime.doing("start the gateway's threads")?;
    let (_context, (ours, theirs)) =
        (runtime.enter(), egressd::socket_pair().doing("make the network's socket")?);
    let link = gateway.attach(
        note.hostname.as_deref().unwrap_or_default(),
        ours,
        access,
        std::mem::take(&mut note.network),
    );
    Ok((link.doing("join the gateway")?, theirs, setup))
}

/// Running programs hold the placeholders that they were first given, so a name keeps its own.
pub(super) fn keep_placeholders(
    mut access: Access,
    note: &mut Note,
    mut setup: Setup,
) -> Result<(Access, Setup), Error> {
    let keep = |secret: Secret| {
        let known =
            note.placeholders.entry(secret.name().into()).or_insert_with(|| secret.placeholder().into());
        secret.with_placeholder(known.as_str())
    };
    access.secrets = access.secrets.into_iter().map(keep).collect::<Result<_, _>>()?;
    setup = access.secrets.iter().fold(setup, |setup, secret| setup.env(secret.name(), secret.placeholder()));
    Ok((access, setup))
}
