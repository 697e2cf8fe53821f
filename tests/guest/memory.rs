//! Snapshots hold all of a guest's RAM, whoever wrote it, and cost only what has changed.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixDatagram;

use guest_kernel::{AGENT_PORT, Setup};
use rustix::mm::Advice;
use snapshot::{Sink, Space};
use vmm::{Net, Restore, Snapshot, Vm};

use crate::fixtures::*;

const PAGE: usize = 4096;
/// RAM is compared in parts of this many bytes.
const WINDOW: usize = 1 << 20;
/// So little lies above the 4 GiB line that the guest's programs use RAM on both sides of it.
const MEMORY_MIB: u32 = 3072 + 128;

// Bits of an entry in /proc/self/pagemap.
const SWAPPED: u64 = 1 << 62;
const FILE_BACKED: u64 = 1 << 61;

/// The checksum of each file that the guest keeps in its RAM.
type Files = BTreeMap<String, String>;

struct Guest {
    vm: Vm,
    /// The other end of the network card.
    wire: UnixDatagram,
    files: Files,
}

#[derive(Clone, Copy, Debug)]
enum Step {
    CpuWrites,
    /// So much that a fork is worth sharing it.
    Hold,
    FileWrites,
    DiskWrites,
    NetWrites,
    VsockWrites,
    EntropyWrites,
    Free,
    Swap,
    Snapshot,
    ForkAndKeepParent,
    ForkAndKeepChild,
    RollBack,
}

const CHANGES: [Step; 7] = [
    Step::CpuWrites,
    Step::DiskWrites,
    Step::NetWrites,
    Step::VsockWrites,
    Step::EntropyWrites,
    Step::Free,
    Step::Swap,
];
const BRANCHES: [Step; 3] = [Step::ForkAndKeepParent, Step::ForkAndKeepChild, Step::RollBack];

fn card() -> (UnixDatagram, Net) {
    let (wire, theirs) = UnixDatagram::pair().unwrap();
    (wire, Net::frames(theirs))
}

impl Guest {
    fn boot() -> Self {
        let (wire, net) = card();
        let vm = boot(config().vcpus(2).memory_mib(MEMORY_MIB).net(net).balloon(true));
        let network = Setup::new().network([192, 0, 2, 2].into(), 24, [192, 0, 2, 1].into());
        network.apply(&vm.connect(AGENT_PORT).unwrap()).unwrap();
        Self { vm, wire, files: Files::new() }
    }

    /// Starts a guest that must have `files`.
    fn start(files: &Files, restore: impl FnOnce(Restore) -> Vm) -> Self {
        let (wire, net) = card();
        let vm = restore(Restore::new(std::env::temp_dir()).net(net));
        for (path, checksum) in files {
            assert_eq!(&run(&vm, shell(&format!("cksum <{path}"))), checksum, "{path}");
        }
        Self { vm, wire, files: files.clone() }
    }

    /// A fork may map the parent's RAM anew, which must change none of it.
    fn fork(&self) -> Self {
        self.vm.pause().unwrap();
        let before = self.copy_private_pages();
        let private_mib = || (self.count_pages(is_private) * PAGE) >> 20;
        let child = Self::start(&self.files, |restore| self.vm.fork([restore]).unwrap().remove(0));
        assert!(private_mib() < 40, "the parent has kept {} MiB", private_mib());
        for (address, bytes) in before {
            assert!(read_own_memory(address, bytes.len()) == bytes, "the pages from {address:#x} on differ");
        }
        self.vm.resume().unwrap();
        child
    }

    /// The runs of pages that the guest has written, by their addresses.
    fn copy_private_pages(&self) -> Vec<(u64, Vec<u8>)> {
        let mut copies = Vec::new();
        for mapping in self.vm.ram_mappings() {
            let mut address = mapping.start;
            for run in pagemap_entries(&mapping).chunk_by(|a, b| is_private(*a) == is_private(*b)) {
                if is_private(run[0]) {
                    copies.push((address, read_own_memory(address, run.len() * PAGE)));
                }
                address += (run.len() * PAGE) as u64;
            }
        }
        copies
    }

    /// Writes the output of `source` over one of a few files, in place.
    fn keep(&mut self, rng: &mut Rng, source: &str) {
        let path = format!("/dev/shm/{}", rng.any() % 5);
        let cpu = rng.any() % 2;
        let script = format!("taskset -pc {cpu} $$ >/dev/null; {source} 1<>{path}; cksum <{path}");
        self.files.insert(path, run(&self.vm, shell(&script)));
    }

    fn write_file(&mut self, path: &str, source: &str, then: &str) {
        let checksum = run(&self.vm, shell(&format!("{source} >{path}; {then}; cksum <{path}")));
        self.files.insert(path.into(), checksum);
    }

    fn hold(&mut self, number: u32) {
        self.write_file("/dev/shm/held", &format!("yes {number} | head -c 40M"), ":");
    }

    fn receive_frames(&self, rng: &mut Rng) {
        let received = || run(&self.vm, shell("cat /sys/class/net/eth0/statistics/rx_packets"));
        let expected = received().parse::<u32>().unwrap() + 20;
        for _ in 0..20 {
            let payload = rng.any().to_le_bytes().repeat(250);
            self.wire.send(&[&[0xff; 12][..], &[0x88, 0xb5], &payload].concat()).unwrap();
        }
        eventually(|| received() == expected.to_string());
    }

    /// Makes the guest write to some pages, and waits until it has given most of them back.
    fn free(&self) {
        run(&self.vm, shell("yes | head -c 32M >/dev/shm/freed"));
        let before = self.count_pages(is_private);
        // A large guest's CPUs would keep that many free pages to themselves.
        run(&self.vm, shell("rm /dev/shm/freed; echo 1 >/proc/sys/vm/report_free_pages"));
        eventually(|| self.count_pages(is_private) < before - (8 << 20) / PAGE);
    }

    fn swap_out(&self) {
        // Older kernels first only age the pages that the guest has used.
        for mapping in std::iter::repeat_n(self.vm.ram_mappings(), 3).flatten() {
            let length = usize::try_from(mapping.end - mapping.start).unwrap();
            #[allow(unsafe_code)]
            // SAFETY: the VM keeps the range mapped, and this advice changes no content.
            unsafe { rustix::mm::madvise(mapping.start as *mut _, length, Advice::LinuxPageOut) }.unwrap();
        }
        let swapped_kib = process_status("/proc/self".as_ref(), "VmSwap");
        assert!(swapped_kib > 1024, "this test needs a host with swap space");
    }

    fn count_pages(&self, is_wanted: fn(u64) -> bool) -> usize {
        self.vm.ram_mappings().iter().flat_map(pagemap_entries).filter(|&entry| is_wanted(entry)).count()
    }

    /// Takes a snapshot, and compares it with the RAM that the guest has.
    fn checked_snapshot(&self, dir: std::path::PathBuf) -> Snapshot {
        self.vm.pause().unwrap();
        let snapshot = self.vm.snapshot(dir).unwrap();
        let mut offset = 0;
        for mapping in self.vm.ram_mappings() {
            for start in mapping.step_by(WINDOW) {
                compare_window(start..start + WINDOW as u64, &snapshot, offset);
                offset += WINDOW as u64;
            }
        }
        self.vm.resume().unwrap();
        snapshot
    }
}

fn is_private(entry: u64) -> bool {
    entry >= SWAPPED && entry & FILE_BACKED == 0
}

fn pagemap_entries(addresses: &Range<u64>) -> Vec<u64> {
    let count = usize::try_from(addresses.end - addresses.start).unwrap() / PAGE;
    let mut entries = vec![[0; 8]; count];
    let pagemap = File::open("/proc/self/pagemap").unwrap();
    pagemap.read_exact_at(entries.as_flattened_mut(), addresses.start / PAGE as u64 * 8).unwrap();
    entries.into_iter().map(u64::from_ne_bytes).collect()
}

fn read_own_memory(address: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    File::open("/proc/self/mem").unwrap().read_exact_at(&mut bytes, address).unwrap();
    bytes
}

fn compare_window(addresses: Range<u64>, snapshot: &Snapshot, offset: u64) {
    let memory = &snapshot.contents().memory;
    let has_data = memory.pieces(offset..offset + WINDOW as u64).any(|piece| piece.data.is_some());
    if !has_data && !pagemap_entries(&addresses).into_iter().any(is_private) {
        return;
    }
    let mut stored = vec![0; WINDOW];
    memory.read_at(offset, &mut stored).unwrap();
    let live = read_own_memory(addresses.start, WINDOW);
    let pages = stored.chunks(PAGE).zip(live.chunks(PAGE));
    for (index, ((stored, live), entry)) in pages.zip(pagemap_entries(&addresses)).enumerate() {
        // A page that the guest has freed shows the file that it was restored from, and is stored as zeros.
        let is_freed = || !is_private(entry) && stored == [0; PAGE];
        assert!(stored == live || is_freed(), "page {index} after offset {offset:#x} differs");
    }
}

#[test]
fn snapshots_equal_ram_after_any_mix_of_writes_frees_swapping_forks_and_rollbacks() {
    let dir = tempfile::tempdir().unwrap();
    let mut rng = Rng::new(1);
    // Each kind of step comes in each round. Steps between two snapshots can hide each other, so there are few.
    let mut steps = vec![Step::Snapshot];
    for _ in 0..scaled(1, 3) {
        let mut round = [&CHANGES[..], &BRANCHES].concat();
        round.sort_by_cached_key(|_| rng.any());
        for pair in round.chunks(2) {
            steps.extend(pair);
            steps.push(Step::Snapshot);
        }
        // With no snapshot between them, each fork builds on the last, and the first has the parent share its pages.
        steps.extend([
            Step::Hold,
            Step::ForkAndKeepParent,
            Step::FileWrites,
            Step::Free,
            Step::ForkAndKeepParent,
        ]);
        steps.extend([rng.pick(&CHANGES), rng.pick(&BRANCHES[..2]), Step::Snapshot]);
    }

    let mut guest = Guest::boot();
    assert_eq!(guest.vm.ram_mappings().len(), 2);
    guest.keep(&mut rng, "head -c 1M /dev/urandom");
    let mut snapshots = Vec::new();
    for step in steps {
        println!("{step:?}");
        let number = rng.any();
        match step {
            Step::CpuWrites => guest.keep(&mut rng, "head -c 2M /dev/urandom"),
            Step::Hold => guest.hold(number),
            Step::FileWrites => guest.write_file("/on-disk", "head -c 1M /dev/urandom", "sync"),
            Step::DiskWrites => {
                guest.keep(&mut rng, &format!("dd if=/dev/vda bs=1M count=2 skip={}", number % 200));
            }
            Step::NetWrites => guest.receive_frames(&mut rng),
            Step::VsockWrites => guest.keep(&mut rng, &format!("echo {}", number.to_string().repeat(9000))),
            Step::EntropyWrites => guest.keep(&mut rng, "head -c 8K /dev/hwrng"),
            Step::Free => guest.free(),
            Step::Swap => guest.swap_out(),
            Step::Snapshot => {
                let snapshot = guest.checked_snapshot(dir.path().join(snapshots.len().to_string()));
                // The comparison takes a shared page that is stored as zeros for a freed page. This does not.
                drop(Guest::start(&guest.files, |restore| Vm::restore(&snapshot, restore).unwrap()));
                snapshots.push((snapshot, guest.files.clone()));
            }
            Step::ForkAndKeepParent => drop(guest.fork()),
            Step::ForkAndKeepChild => guest = guest.fork(),
            Step::RollBack => {
                let (snapshot, files) = rng.pick(&snapshots);
                guest = Guest::start(&files, |restore| Vm::restore(&snapshot, restore).unwrap());
            }
        }
    }
}

/// Counts the bytes of RAM that a capture offers.
struct Counter(usize);

impl Sink for Counter {
    fn data(&mut self, space: Space, _: u64, bytes: &[u8]) -> io::Result<()> {
        if space == Space::Memory {
            self.0 += bytes.len();
        }
        Ok(())
    }

    fn zeros(&mut self, _: Space, _: Range<u64>) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn from_linux_6_7_on_a_capture_reads_only_what_has_changed() {
    let can_track = vmm::worker::can_track_writes();
    // Another host may forbid userfaultfd, or have the feature by a backport.
    if std::env::var_os("SANDBOXD_EMULATED").is_some() {
        let release = rustix::system::uname().release().to_string_lossy().into_owned();
        let version: Vec<u32> = release.split('.').take(2).map(|part| part.parse().unwrap()).collect();
        assert_eq!(can_track, version >= vec![6, 7], "on {release}");
    }

    let vm = boot(config());
    let pagemap = File::open("/proc/self/pagemap").unwrap();
    let offered_mib = |since| {
        let mut counter = Counter(0);
        vm.capture((since, since + 1), &pagemap, &mut counter).unwrap();
        counter.0 >> 20
    };
    run(&vm, shell("yes | head -c 24M >/dev/shm/held"));
    assert!(offered_mib(0) > 24);
    run(&vm, shell("yes | head -c 1M >/dev/shm/new"));
    let second = offered_mib(1);
    assert_eq!((1..12).contains(&second), can_track, "{second} MiB");
}
