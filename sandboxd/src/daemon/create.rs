//! Turns a caller's request for a sandbox into a record, and launches the sandbox.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::admission::Admission;
use super::catalog::{Catalog, Source};
use super::clock::now;
use super::deployment::Deployment;
use super::keyed_lock::KeyedLock;
use super::labels::{Labels, check_labels};
use super::lifecycle::{
    AccessResolver, Checkpoint, Egress, GuestSetup, Idempotency, Ingress, Origin, PublishedPort, Reply,
    SandboxRecord, Sandboxes, State, Timeline, check_kept_count,
};
use super::mounts::{MountRecord, Mounts};
use super::refusal::{Kind, Result};
use super::sizes::Sizes;
use super::tasks::to_completion;
use super::tenants::{Lane, Threads};
use crate::template::names::Name;
use crate::text::check_name;
use crate::{Options, lock, random};

/// Linux starts no program with a longer `NAME=VALUE`: its `MAX_ARG_STRLEN`, less the NUL.
const MAX_VARIABLE_BYTES: usize = (128 << 10) - 1;

/// What a caller asks for. A size that is left out is the template's, the snapshot's or the operator's default.
#[derive(Clone, Default)]
pub(crate) struct NewSandbox {
    /// The name of a template or of a snapshot, or the id of a checkpoint.
    pub template: String,
    /// A container image, in place of the template.
    pub image: Option<String>,
    /// Whether to ask the registry for an image that has been pulled before.
    pub pull: bool,
    pub name: Option<String>,
    /// Whether an administrator's key asks.
    pub is_admin: bool,
    pub mounts: Vec<MountRecord>,
    pub ports: Vec<PublishedPort>,
    pub cpus: Option<u32>,
    pub memory_mib: Option<u32>,
    pub disk_mib: Option<u32>,
    /// Whether to boot the template, rather than restore its snapshot.
    pub cold: bool,
    pub timeout_seconds: u32,
    pub metadata: Labels,
    pub env: Labels,
    pub user: Option<String>,
    pub workdir: Option<String>,
    pub egress: Egress,
    /// Whether anyone who knows the sandbox's id may reach its ports.
    pub public_ports: bool,
    pub ingress_host: Option<String>,
    pub https_ports: Vec<u16>,
    pub hides_localhost: bool,
    pub auto_pause: bool,
    pub auto_pause_drops_memory: bool,
    pub auto_resume: bool,
    pub retention_seconds: Option<u32>,
    pub checkpoint_seconds: Option<u32>,
    pub keep_checkpoints: Option<u32>,
    pub idempotency: Option<Idempotency>,
}

pub(crate) struct Creator {
    pub(super) sandboxes: Sandboxes,
    pub(super) catalog: Arc<Catalog>,
    pub(super) admission: Arc<Admission>,
    pub(super) access: Arc<AccessResolver>,
    pub(super) deployment: Deployment,
    pub(super) threads: Arc<Threads>,
    pub(super) mounts: Arc<Mounts>,
    /// Held from the check of a name until the sandbox that has it can be found.
    pub(super) naming: Mutex<()>,
    /// Locked for the whole of a create, so that a repeat waits for the first create and then finds its sandbox.
    pub(super) idempotency_keys: KeyedLock,
}

impl Creator {
    pub(crate) async fn create(
        self: &Arc<Self>,
        tenant: &str,
        new: NewSandbox,
    ) -> Result<Arc<SandboxRecord>> {
        let creator = Arc::clone(self);
        let tenant = tenant.to_owned();
        let Some(idempotency) = new.idempotency.clone() else {
            return creator.create_new(tenant, new).await;
        };
        to_completion(async move {
            let _key = creator.idempotency_keys.lock(&format!("{tenant}/{}", idempotency.key)).await;
            match creator.find_by_key(&tenant, &idempotency.key) {
                Some(record) if record.idempotency.as_ref() == Some(&idempotency) => Ok(record),
                Some(_) => Err(Kind::Conflict.because("this Idempotency-Key was used for another request")),
                None => Arc::clone(&creator).create_new(tenant, new).await,
            }
        })
        .await
    }

    pub(crate) fn find_by_key(&self, tenant: &str, key: &str) -> Option<Arc<SandboxRecord>> {
        self.sandboxes.all().into_iter().find(|record| {
            record.tenant == tenant && record.idempotency.as_ref().is_some_and(|known| known.key == key)
        })
    }

    async fn create_new(self: Arc<Self>, tenant: String, new: NewSandbox) -> Result<Arc<SandboxRecord>> {
        let start = Instant::now();
        let checkpoint = self.sandboxes.open_checkpoint(&tenant, &new.template).await?;
        let creator = Arc::clone(&self);
        let own_tenant = tenant.clone();
        let launch = move || creator.launch(own_tenant, new, checkpoint);
        let record = self.threads.run(&tenant, Lane::Changes, launch).await?.wait().await?;
        self.sandboxes.metrics().create.observe(start.elapsed().as_secs_f64());
        Ok(record)
    }

    /// Blocks while it looks up the template. `checkpoint` is what the template's name means, if it means a checkpoint.
    fn launch(
        &self,
        tenant: String,
        new: NewSandbox,
        checkpoint: Option<Checkpoint>,
    ) -> Result<Reply<Arc<SandboxRecord>>> {
        if self.admission.is_draining() {
            return Err(Kind::Capacity.because("this node is draining, and no other has room"));
        }
        check_labels("metadata", &new.metadata)?;
        check_variables(&new.env)?;
        check_kept_count(new.keep_checkpoints.unwrap_or(0))?;
        self.access.check(&tenant, &new.egress)?;
        let name = new.name.as_deref().map(check_sandbox_name).transpose()?;
        let source = match &new.image {
            Some(image) => {
                let admit =
                    || self.admission.check_storage(&tenant).and_then(|()| self.admission.check_disk());
                Source::Template(self.catalog.templates.image(
                    &tenant,
                    new.is_admin,
                    image,
                    new.pull,
                    admit,
                )?)
            }
            None => match checkpoint {
                Some(checkpoint) => Source::Checkpoint(checkpoint),
                None => self.catalog.source(&tenant, &new.template)?,
            },
        };
        let template = match (&source, &new.image) {
            (_, Some(image)) => image.trim().into(),
            (Source::Template(_), None) => Name::parse(&new.template)?.name,
            (Source::Snapshot(snapshot), None) => snapshot.id.clone(),
            (Source::Checkpoint(checkpoint), None) => checkpoint.sandbox.template.clone(),
        };
        let Sizes { cpus, memory_mib, disk_mib } = self.choose_sizes(&source, &new)?;
        let (inherited, spec) = match &source {
            Source::Template(template) => (&[][..], Some(template.spec())),
            Source::Snapshot(snapshot) => (&snapshot.mounts[..], None),
            Source::Checkpoint(checkpoint) => (&checkpoint.sandbox.mounts[..], None),
        };
        let mounts = self.mounts.check(&tenant, new.is_admin, new.mounts, inherited)?;

        let setup = GuestSetup { env: new.env, user: new.user.clone(), workdir: new.workdir.clone() };
        let id = self.deployment.new_id();
        let record = SandboxRecord {
            access_token: SandboxRecord::new_access_token(&id),
            id,
            name,
            tenant,
            template,
            entrypoint: spec.map(|spec| spec.entrypoint.clone()).unwrap_or_default(),
            cmd: spec.map(|spec| spec.cmd.clone()).unwrap_or_default(),
            mounts,
            ports: new.ports,
            main_pid: None,
            cpus,
            memory_mib,
            disk_mib,
            metadata: new.metadata,
            user: new.user,
            workdir: new.workdir,
            egress: new.egress,
            ingress: Ingress {
                token: (!new.public_ports).then(random::token),
                host: new.ingress_host,
                https_ports: new.https_ports,
                hides_localhost: new.hides_localhost,
            },
            auto_pause_drops_memory: new.auto_pause_drops_memory,
            auto_pause: new.auto_pause,
            auto_resume: new.auto_resume,
            retention_seconds: new.retention_seconds,
            checkpoint_seconds: new.checkpoint_seconds.filter(|&seconds| seconds > 0),
            keep_checkpoints: new.keep_checkpoints,
            idempotency: new.idempotency,
            state: State::Gone,
            is_disk_only: false,
            started: now(),
            // The timeout runs from when the VM has started.
            ends: 0,
            failure: None,
            epoch: None,
            worker: None,
            timeline: timeline_from(&source),
        };
        let catalog = Arc::clone(&self.catalog);
        let origin = move || match source {
            Source::Template(template) => Ok(Origin::Template { template, cold: new.cold }),
            Source::Snapshot(snapshot) => Ok(Origin::Snapshot(catalog.snapshots.open(&snapshot)?)),
            Source::Checkpoint(checkpoint) => Ok(Origin::Snapshot(checkpoint.snapshot)),
        };
        let _naming = record.name.as_ref().map(|_| lock(&self.naming));
        self.check_name_is_free(&record)?;
        self.sandboxes.launch(record, origin, setup, new.timeout_seconds)
    }

    fn check_name_is_free(&self, new: &SandboxRecord) -> Result<()> {
        let Some(name) = &new.name else { return Ok(()) };
        for other in self.sandboxes.handles().iter().map(|handle| handle.record()) {
            if other.tenant == new.tenant && other.is_named(name) {
                return Err(
                    Kind::Conflict.because(format!("the name {name} is taken by the sandbox {}", other.id))
                );
            }
        }
        Ok(())
    }

    fn choose_sizes(&self, source: &Source, new: &NewSandbox) -> Result<Sizes> {
        let defaults = match source {
            Source::Template(template) => self.catalog.templates.sizes_of(template),
            Source::Snapshot(snapshot) => snapshot.sizes,
            Source::Checkpoint(checkpoint) => checkpoint.sandbox.sizes(),
        };
        let sizes = Sizes {
            cpus: new.cpus.unwrap_or(defaults.cpus),
            memory_mib: new.memory_mib.unwrap_or(defaults.memory_mib),
            disk_mib: new.disk_mib.unwrap_or(defaults.disk_mib),
        };
        if !matches!(source, Source::Template(_)) && (sizes != defaults || new.cold) {
            let why = "a sandbox from a snapshot keeps that snapshot's sizes, and cannot boot cold";
            return Err(Kind::Invalid.because(why));
        }
        if let Source::Template(template) = source {
            template.spec().limits.check(sizes.cpus, sizes.memory_mib)?;
        }
        sizes.apply_to(Options::new()).check()?;
        Ok(sizes)
    }
}

fn timeline_from(source: &Source) -> Timeline {
    match source {
        Source::Template(_) => Timeline::default(),
        Source::Snapshot(snapshot) => Timeline::descending_from(snapshot.as_ancestor(), &snapshot.ancestors),
        Source::Checkpoint(Checkpoint { sandbox, place, .. }) => {
            sandbox.timeline_of_child(place.clone(), false)
        }
    }
}

fn check_sandbox_name(typed: &str) -> Result<String> {
    let name = check_name("a sandbox", typed)?;
    if random::is_id(&name.to_ascii_lowercase()) {
        return Err(Kind::Invalid.because(format!("the name {name} has the form of an id; put a '-' in it")));
    }
    Ok(name.into())
}

fn check_variables(env: &Labels) -> Result<()> {
    check_labels("envVars", env)?;
    for (name, value) in env {
        if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
            let why = format!("{name:?} cannot be a variable, or its value holds a NUL");
            return Err(Kind::Invalid.because(why));
        }
        if name.len() + "=".len() + value.len() > MAX_VARIABLE_BYTES {
            let why = format!("the variable {name:.100} is too long: Linux takes less than 128 KiB for each");
            return Err(Kind::Invalid.because(why));
        }
    }
    Ok(())
}
