//! Runs benchmarks under criterion, and writes their medians to the JSON file in `SANDBOXD_BENCH_JSON`.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use criterion::{Criterion, SamplingMode};
use serde_json::{Value, json};

/// One run of a benchmark: its time, and the figures that come with it.
pub struct Sample {
    start: Instant,
    last: Instant,
    figures: Vec<(&'static str, f64, &'static str)>,
    moved_mib: Option<u32>,
}

impl Sample {
    /// Starts the clock.
    pub fn start() -> Self {
        let now = Instant::now();
        Self { start: now, last: now, figures: Vec::new(), moved_mib: None }
    }

    /// Ends a phase, which is reported as `BENCHMARK_NAME`. The benchmark's time ends with its last phase.
    pub fn phase(&mut self, name: &'static str) {
        let began = std::mem::replace(&mut self.last, Instant::now());
        self.note(name, milliseconds(self.last - began), "ms");
    }

    /// Stops the clock of a benchmark that has no phases.
    #[must_use]
    pub fn stop(mut self) -> Self {
        self.last = Instant::now();
        self
    }

    /// Has it reported as a rate.
    #[must_use]
    pub fn moved(self, mib: u32) -> Self {
        Self { moved_mib: Some(mib), ..self }
    }

    /// Adds KVM's counts of exits and of page faults for the VMs that are alive, if we may read those.
    pub fn count_exits(&mut self) {
        for (name, file) in [("exits", "exits"), ("page_faults", "pf_taken")] {
            let text = std::fs::read_to_string(format!("/sys/kernel/debug/kvm/{file}")).unwrap_or_default();
            text.trim().parse().into_iter().for_each(|count| self.note(name, count, "count"));
        }
    }

    /// Adds a figure, which is reported as `BENCHMARK_NAME`.
    pub fn note(&mut self, name: &'static str, value: f64, unit: &'static str) {
        self.figures.push((name, value, unit));
    }
}

/// A time in the unit of every reported one.
pub fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

/// The value below which this share of them lies, between the two nearest.
#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it is an index of a short list")]
pub fn quantile(values: &[f64], share: f64) -> f64 {
    let (mut sorted, place) = (values.to_vec(), (values.len() - 1) as f64 * share);
    sorted.sort_by(f64::total_cmp);
    let (below, above) = (sorted[place.floor() as usize], sorted[place.ceil() as usize]);
    below + (above - below) * place.fract()
}

/// The benchmarks of one program.
pub struct Suite {
    criterion: Criterion,
    clock: &'static str,
    samples: usize,
}

impl Suite {
    /// `own_clock` names the clock outside the emulated host.
    pub fn new(own_clock: &'static str) -> Self {
        let set = |name| std::env::var_os(name).is_some();
        let (clock, samples) = match (set("SANDBOXD_CLOCK"), set("SANDBOXD_EMULATED")) {
            (true, _) => ("counted", 10),
            (_, true) => ("emulated wall", 10),
            _ => (own_clock, 100),
        };
        // Each sample is one run, as a run is long beside any clock's resolution.
        let instant = Duration::from_nanos(1);
        let criterion = Criterion::default().warm_up_time(instant).measurement_time(instant).nresamples(1001);
        Self { criterion: criterion.configure_from_args(), clock, samples }
    }

    /// Measures the runs of what `prepare` returns. A benchmark that is filtered out is not prepared.
    pub fn measure<R: FnMut() -> Sample>(&mut self, name: &str, mut prepare: impl FnMut() -> R) {
        let (mut run, mut samples) = (None, Vec::new());
        let mut group = self.criterion.benchmark_group(self.clock);
        group.sampling_mode(SamplingMode::Flat).sample_size(self.samples).bench_function(name, |bencher| {
            let run = run.get_or_insert_with(&mut prepare);
            bencher.iter_custom(|count| {
                let first = samples.len();
                samples.extend((0..count).map(|_| run()));
                samples[first..].iter().map(|sample| sample.last - sample.start).sum()
            });
        });
        group.finish();
        let mut series: BTreeMap<_, Vec<f64>> = BTreeMap::new();
        // The first is criterion's warm-up.
        for sample in samples.iter().skip(1) {
            let time = sample.last - sample.start;
            let rate = sample.moved_mib.map(|mib| (f64::from(mib) / time.as_secs_f64(), "MiB/s"));
            let (value, unit) = rate.unwrap_or((milliseconds(time), "ms"));
            series.entry((name.to_owned(), unit)).or_default().push(value);
            if std::env::var_os("SANDBOXD_BENCH_SPANS").is_some() {
                println!("span {name} {:?} {:?}", sample.start, sample.last);
            }
            for &(part, value, unit) in &sample.figures {
                series.entry((format!("{name}_{part}"), unit)).or_default().push(value);
            }
        }
        for ((name, unit), values) in series {
            self.report(&name, quantile(&values, 0.5), unit);
        }
    }

    /// Whether the command line's filter, taken as plain text, lets a figure that is no time through.
    pub fn wants(&self, name: &str) -> bool {
        let arguments: Vec<_> = std::env::args().skip(1).collect();
        let mut filters = arguments.iter().filter(|argument| !argument.starts_with('-')).peekable();
        let unfiltered = filters.peek().is_none();
        unfiltered || filters.flat_map(|filter| filter.split('|')).any(|filter| name.contains(filter))
    }

    /// Prints a figure and adds it to the JSON file.
    pub fn report(&self, name: &str, value: f64, unit: &str) {
        println!("{name:48} {value:10.2} {unit} ({})", self.clock);
        if let Some(path) = std::env::var_os("SANDBOXD_BENCH_JSON") {
            let earlier = std::fs::read(&path).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
            let mut all: BTreeMap<String, Value> = earlier.unwrap_or_default();
            all.insert(
                name.into(),
                json!({ "value": (value * 1e3).round() / 1e3, "unit": unit, "clock": self.clock }),
            );
            std::fs::write(path, format!("{:#}\n", json!(all))).expect("the JSON file is writable");
        }
    }
}
