//! Samples what each VM uses of the host, and adds that up for each tenant. All of it is in memory only.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use super::clock::now;
use super::history::push_within;
use super::lifecycle::{Cause, Event, Listener, SandboxRecord, Sandboxes, Vm};
use super::tasks::blocking;
use crate::lock;
use crate::sandbox::Consumption;

const SAMPLE_INTERVAL: Duration = Duration::from_secs(10);
/// For each sandbox.
const MAX_SAMPLES: usize = 180;
/// With many VMs the interval grows to this many times what a round of samples takes.
const REST_FACTOR: u32 = 100;
/// The kernel counts CPU time in hundredths of a second, so a rate over a shorter time would jump about.
const MIN_RATE_WINDOW: Duration = Duration::from_secs(1);

/// Averages over the time since an earlier reading.
#[derive(Clone, Copy, Default)]
pub(crate) struct Rates {
    /// 100 is one whole CPU.
    pub cpu_percent: Option<f64>,
    pub received_bytes_per_second: f64,
    pub sent_bytes_per_second: f64,
}

#[derive(Clone, Copy)]
pub(crate) struct Sample {
    pub time: i64,
    pub consumption: Consumption,
    pub rates: Rates,
}

/// The parts of a [`Consumption`] that only grow.
#[derive(Clone, Copy, Default)]
pub(super) struct Totals {
    pub cpu_time: Duration,
    pub received_bytes: u64,
    pub sent_bytes: u64,
}

impl Totals {
    /// A total that could not be read stays as it was.
    fn updated(self, reading: &Consumption) -> Self {
        Self {
            cpu_time: reading.cpu_time.unwrap_or(self.cpu_time),
            received_bytes: reading.received_bytes,
            sent_bytes: reading.sent_bytes,
        }
    }

    fn since(self, earlier: Self) -> Self {
        Self {
            cpu_time: self.cpu_time.saturating_sub(earlier.cpu_time),
            received_bytes: self.received_bytes.saturating_sub(earlier.received_bytes),
            sent_bytes: self.sent_bytes.saturating_sub(earlier.sent_bytes),
        }
    }

    fn add(&mut self, more: Self) {
        self.cpu_time += more.cpu_time;
        self.received_bytes += more.received_bytes;
        self.sent_bytes += more.sent_bytes;
    }
}

/// What is known of one sandbox.
struct Series {
    /// The VM that was last read. Another VM counts from zero.
    vm: Option<Weak<dyn Vm>>,
    /// Set until the first reading of a VM whose earlier CPU time another daemon has counted.
    is_newly_adopted: bool,
    /// What the tenant's totals include of this VM.
    counted: Totals,
    /// When the window of the next rates began, and the totals then.
    window_start: Instant,
    window_totals: Totals,
    /// `None` until the VM's first window has ended.
    rates: Option<Rates>,
    memory_bytes: u64,
    samples: VecDeque<Sample>,
}

impl Series {
    fn new() -> Self {
        Self {
            vm: None,
            is_newly_adopted: false,
            counted: Totals::default(),
            window_start: Instant::now(),
            window_totals: Totals::default(),
            rates: None,
            memory_bytes: 0,
            samples: VecDeque::new(),
        }
    }

    /// Starts the counts again, unless `vm` is the VM that was last read.
    fn follow(&mut self, vm: &Arc<dyn Vm>, reading: &Consumption) {
        let vm = Arc::downgrade(vm);
        if self.vm.as_ref().is_some_and(|known| known.ptr_eq(&vm)) {
            return;
        }
        self.vm = Some(vm);
        self.counted = Totals::default();
        if std::mem::take(&mut self.is_newly_adopted) {
            self.counted.cpu_time = reading.cpu_time.unwrap_or_default();
        }
        self.window_totals = self.counted;
        self.rates = None;
    }

    /// Begins a new window, unless the present window is too short.
    fn rates(&mut self, totals: Totals, cpus: u32) -> Rates {
        let elapsed = self.window_start.elapsed();
        let used = totals.since(self.window_totals);
        let seconds = elapsed.max(MIN_RATE_WINDOW).as_secs_f64();
        // The VM's start and its devices take CPU time beside the guest's.
        let busy_cpus = (used.cpu_time.as_secs_f64() / seconds).min(cpus.into());
        let rates = Rates {
            cpu_percent: Some(busy_cpus * 100.0),
            received_bytes_per_second: used.received_bytes as f64 / seconds,
            sent_bytes_per_second: used.sent_bytes as f64 / seconds,
        };
        if elapsed >= MIN_RATE_WINDOW {
            self.window_start = Instant::now();
            self.window_totals = totals;
            self.rates = Some(rates);
        }
        self.rates.unwrap_or(rates)
    }
}

pub(crate) struct Meter {
    sandboxes: Sandboxes,
    /// By the sandbox's id.
    series: Mutex<BTreeMap<String, Arc<Mutex<Series>>>>,
    /// What each tenant's VMs have used since the daemon started.
    totals: Mutex<BTreeMap<String, Totals>>,
}

impl Meter {
    /// Samples until it is dropped. Needs the context of a tokio runtime.
    pub(super) fn start(sandboxes: &Sandboxes) -> Arc<Self> {
        let meter = Arc::new(Self {
            sandboxes: sandboxes.clone(),
            series: Mutex::default(),
            totals: Mutex::default(),
        });
        sandboxes.subscribe(&meter);
        tokio::spawn(keep_sampling(Arc::downgrade(&meter)));
        meter
    }

    fn series_of(&self, id: &str) -> Option<Arc<Mutex<Series>>> {
        lock(&self.series).get(id).cloned()
    }

    /// Takes a reading now. `None` if the sandbox has no VM. It reads a few files of /proc.
    pub(crate) fn read(&self, record: &SandboxRecord) -> Option<Sample> {
        let series = self.series_of(&record.id)?;
        // Held throughout, so that readings are counted in their order.
        let mut series = lock(&series);
        let vm = self.sandboxes.handle(&record.id)?.vm()?;
        let consumption = vm.consumption();
        series.follow(&vm, &consumption);

        let totals = series.counted.updated(&consumption);
        lock(&self.totals).entry(record.tenant.clone()).or_default().add(totals.since(series.counted));
        series.counted = totals;
        series.memory_bytes = consumption.memory_bytes.unwrap_or(0);
        let mut rates = series.rates(totals, record.cpus);
        rates.cpu_percent = rates.cpu_percent.filter(|_| consumption.cpu_time.is_some());
        Some(Sample { time: now(), consumption, rates })
    }

    /// Adds a sample to the series of each sandbox that has a VM.
    pub(super) fn sample_all(&self) {
        for record in self.sandboxes.all() {
            let Some(sample) = self.read(&record) else { continue };
            let Some(series) = self.series_of(&record.id) else { continue };
            push_within(MAX_SAMPLES, &mut lock(&series).samples, sample);
        }
    }

    /// The oldest sample comes first.
    pub(crate) fn samples(&self, id: &str) -> Vec<Sample> {
        self.series_of(id).map(|series| lock(&series).samples.clone().into()).unwrap_or_default()
    }

    /// As of the last reading of the sandbox's VM.
    pub(super) fn memory_bytes(&self, id: &str) -> u64 {
        self.series_of(id).map_or(0, |series| lock(&series).memory_bytes)
    }

    pub(super) fn totals_of(&self, tenant: &str) -> Totals {
        lock(&self.totals).get(tenant).copied().unwrap_or_default()
    }
}

impl Listener for Meter {
    fn on_event(&self, Event { from, cause, record, .. }: &Event) {
        let gains_vm =
            record.state.has_vm() && (!from.has_vm() || matches!(cause, Cause::Adopt | Cause::RollBack));
        if gains_vm {
            let new_series = || Arc::new(Mutex::new(Series::new()));
            let series = Arc::clone(lock(&self.series).entry(record.id.clone()).or_insert_with(new_series));
            let mut series = lock(&series);
            series.window_start = Instant::now();
            series.is_newly_adopted = *cause == Cause::Adopt;
        }
        // The VM is stopped after this event. Without a last reading, a short life would count for nothing.
        if from.has_vm() && !record.state.has_vm() {
            self.read(record);
        }
        if !record.state.is_listed() {
            lock(&self.series).remove(&record.id);
        }
    }
}

async fn keep_sampling(meter: Weak<Meter>) {
    let mut interval = SAMPLE_INTERVAL;
    loop {
        tokio::time::sleep(interval).await;
        let Some(meter) = meter.upgrade() else { return };
        let round = blocking(move || {
            let start = Instant::now();
            meter.sample_all();
            Ok(start.elapsed())
        });
        interval = SAMPLE_INTERVAL.max(round.await.unwrap_or_default() * REST_FACTOR);
    }
}
