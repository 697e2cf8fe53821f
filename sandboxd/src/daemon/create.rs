//! New sandboxes: from a template, from a snapshot, or forked.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::record::{Ingress, Live};
use super::refusal::{Kind, Result};
use super::store::Survive;
use super::templates::Source;
use super::{Daemon, Egress, SandboxRecord, State, after, check_labels, now};
use crate::template::names::Name;
use crate::{Options, Sandbox, Snapshot, Template, lock, random};

const MAX_FORKS: u32 = 100;

/// What a caller asks for. A size that is left out is the operator's default, or the snapshot's.
pub(crate) struct NewSandbox {
    pub template: String,
    pub sizes: [Option<u32>; 3],
    pub cold: bool,
    pub timeout_seconds: u32,
    pub metadata: BTreeMap<String, String>,
    pub env: BTreeMap<String, String>,
    pub user: Option<String>,
    pub workdir: Option<String>,
    pub egress: Egress,
    pub public_ports: bool,
    pub ingress_host: Option<String>,
    pub auto_pause: bool,
    pub auto_resume: bool,
    pub retention_seconds: Option<u32>,
    pub checkpoint_seconds: Option<u32>,
    pub idempotency: Option<(String, String)>,
}

/// It begins with the id, as older SDKs send nothing else to find the sandbox by.
fn token_for(id: &str) -> String {
    format!("{id}{}", random::token())
}

impl Daemon {
    pub(crate) fn create(&self, tenant: &str, new: NewSandbox) -> Result<Arc<SandboxRecord>> {
        let Some((key, request)) = new.idempotency.clone() else { return self.create_anew(tenant, new) };
        // A repeat waits for the first, and then finds its sandbox.
        let _alone = lock(&self.repeats[usize::from(blake3::hash(key.as_bytes()).as_bytes()[0])]);
        let same_key =
            |record: &SandboxRecord| record.idempotency.as_ref().is_some_and(|(known, _)| *known == key);
        match self.sandboxes.filter(|record| record.tenant == tenant && same_key(record)).pop() {
            Some(record) if record.idempotency == Some((key, request)) => Ok(record),
            Some(_) => Err(Kind::Conflict.because("this Idempotency-Key was used for another request")),
            None => self.create_anew(tenant, new),
        }
    }

    fn create_anew(&self, tenant: &str, new: NewSandbox) -> Result<Arc<SandboxRecord>> {
        let is_draining = self.cluster().is_some_and(|cluster| cluster.draining.load(Ordering::SeqCst));
        Kind::Capacity.unless(!is_draining, || "this node is draining, and no other has room".into())?;
        check_labels("metadata", &new.metadata).and(check_labels("envVars", &new.env))?;
        if let Some((name, _)) = new
            .env
            .iter()
            .find(|(name, value)| name.is_empty() || name.contains(['=', '\0']) || value.contains('\0'))
        {
            return Err(
                Kind::Invalid.because(format!("{name:?} cannot be a variable, or its value holds a NUL"))
            );
        }
        self.check_egress(tenant, &new.egress)?;
        let source = self.source(tenant, &new.template)?;
        let (template, defaults) = match &source {
            Source::Template(template) => (Name::parse(&new.template)?.name, self.sizes_of(template)),
            Source::Snapshot(snapshot) => (snapshot.id.clone(), snapshot.sizes),
        };
        let sizes = std::array::from_fn(|index| new.sizes[index].unwrap_or(defaults[index]));
        let changed = || "a sandbox from a snapshot keeps that snapshot's sizes, and cannot boot cold".into();
        Kind::Invalid
            .unless(matches!(source, Source::Template(_)) || sizes == defaults && !new.cold, changed)?;
        let [cpus, memory_mib, disk_mib] = sizes;
        Options::new().cpus(cpus).memory_mib(memory_mib).disk_mib(disk_mib).check()?;
        let id = self.new_id();
        let record = SandboxRecord {
            access_token: token_for(&id),
            id,
            tenant: tenant.into(),
            template,
            cpus,
            memory_mib,
            disk_mib,
            metadata: new.metadata,
            user: new.user,
            workdir: new.workdir,
            egress: new.egress,
            ingress: Ingress { token: (!new.public_ports).then(random::token), host: new.ingress_host },
            auto_pause: new.auto_pause,
            auto_resume: new.auto_resume,
            retention_seconds: new.retention_seconds,
            checkpoint_seconds: new.checkpoint_seconds.filter(|&seconds| seconds > 0),
            idempotency: new.idempotency,
            state: State::Running,
            started: now(),
            ends: 0,
            suspended: 0,
            stored: None,
            resume_as: None,
            mishap: None,
            epoch: None,
        };
        self.launch(record, new.timeout_seconds, |options| {
            let options =
                new.env.into_iter().fold(options, |options, (name, value)| options.env(name, value));
            Ok(match source {
                Source::Template(template) => Sandbox::create(&template, &options.cold(new.cold)),
                Source::Snapshot(record) => Sandbox::restore(&self.open_snapshot(&record)?, &options),
            }?)
        })
    }

    /// Of a sandbox that asks for none.
    fn sizes_of(&self, template: &Template) -> [u32; 3] {
        self.or_default_sizes((template.spec().cpus, template.spec().memory_mib))
    }

    /// Likewise, without fetching a build that is only in the store.
    pub(crate) fn sizes_of_tag(&self, tenant: &str, name: &str, tag: &str) -> Result<[u32; 3]> {
        match self.shared_tag(tenant, name, tag) {
            Some(shared) => Ok(self.or_default_sizes(shared.sizes)),
            None => Ok(self.sizes_of(&self.origin_template(tenant, &format!("{name}:{tag}"))?)),
        }
    }

    fn or_default_sizes(&self, (own_cpus, own_memory_mib): (Option<u32>, Option<u32>)) -> [u32; 3] {
        let [cpus, memory_mib, disk_mib] = self.settings.default_sizes;
        [own_cpus.unwrap_or(cpus), own_memory_mib.unwrap_or(memory_mib), disk_mib]
    }

    /// Each child succeeds or fails by itself.
    pub(crate) fn fork(
        &self,
        tenant: &str,
        id: &str,
        count: u32,
        timeout_seconds: u32,
    ) -> Result<Vec<Result<Arc<SandboxRecord>>>> {
        Kind::Invalid
            .unless((1..=MAX_FORKS).contains(&count), || format!("count must be from 1 to {MAX_FORKS}"))?;
        let (parent, snapshot): (_, Snapshot) = self.operate(tenant, id, |record, live| {
            self.check_disk()?;
            let snapshot =
                live.vm().map_or_else(|| self.open_stored(&record), |vm| Ok(vm.transient_snapshot()?))?;
            Ok((record, snapshot))
        })?;
        let child = |_| {
            let id = self.new_id();
            let record = SandboxRecord {
                access_token: token_for(&id),
                id,
                epoch: None,
                ingress: Ingress {
                    token: parent.ingress.token.as_ref().map(|_| random::token()),
                    ..parent.ingress.clone()
                },
                idempotency: None,
                state: State::Running,
                started: now(),
                stored: None,
                resume_as: None,
                mishap: None,
                ..SandboxRecord::clone(&parent)
            };
            self.launch(record, timeout_seconds, |options| Ok(Sandbox::restore(&snapshot, &options)?))
        };
        Ok((0..count).map(child).collect())
    }

    fn launch(
        &self,
        mut record: SandboxRecord,
        timeout_seconds: u32,
        start: impl FnOnce(Options) -> Result<Sandbox>,
    ) -> Result<Arc<SandboxRecord>> {
        self.check_storable(&record)?;
        let (_ticket, id) = (self.admit(&record)?, record.id.clone());
        self.audit.open(&id);
        let started = self.options(&record).and_then(|options| {
            let live = Arc::new(Live::default());
            live.replace_vm(Some(start(options)?));
            live.last_checkpoint.store(now(), Ordering::Relaxed);
            record.ends = after(timeout_seconds);
            let record = self.sandboxes.put(record, Survive::DaemonCrash)?;
            self.supervise(&id, live);
            Ok(record)
        });
        match &started {
            Ok(record) => {
                self.creates.fetch_add(1, Ordering::Relaxed);
                tracing::info!(sandbox = id, tenant = record.tenant, template = record.template, "created");
            }
            Err(_) => self.audit.close(&id),
        }
        started
    }

    pub(super) fn options(&self, record: &SandboxRecord) -> Result<Options> {
        Ok((self
            .common_options
            .clone()
            .cpus(record.cpus)
            .memory_mib(record.memory_mib)
            .disk_mib(record.disk_mib))
        .hostname(&record.id)
        .access(self.access(&record.tenant, &record.egress)?)
        .env("E2B_SANDBOX", "true")
        .env("E2B_SANDBOX_ID", &record.id)
        .env("E2B_TEMPLATE_ID", &record.template))
    }
}
