//! Linux's 64-bit boot protocol: the kernel, its initrd, its command line and the zero page.

use std::fmt::Write;
use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use devices::GuestRam;
use linux_loader::bootparam::{boot_e820_entry, boot_params};
use linux_loader::configurator::linux::LinuxBootConfigurator;
use linux_loader::configurator::{BootConfigurator, BootParams};
use linux_loader::elf::{Elf64_Ehdr, Elf64_Phdr, PT_LOAD};
use linux_loader::loader::{Elf, KernelLoader};
use vm_memory::{ByteValued, Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryRegion};

use super::{CMDLINE, HIGH_MEMORY, MP_TABLE, ZERO_PAGE, cpu, mp_table};
use crate::error::Doing;
use crate::{Error, Exit};

const MAX_CMDLINE: usize = 2047;
const MAX_SEGMENTS: u16 = 64;
const E820_RAM: u32 = 1;
const EM_X86_64: u16 = 62;
const BZIMAGE_MAGIC_OFFSET: u64 = 0x202;

/// Before a reset, Linux writes a word here to tell the BIOS whether the reboot is warm.
const RESET_FLAG: GuestAddress = GuestAddress(0x472);
const WARM: u16 = 0x1234;

/// A panic reboots at once and is the only warm reboot, so no device is needed to detect a panic.
const BASE_CMDLINE: &str = "reboot=k,panic_warm panic=-1 swiotlb=noforce";
const CONSOLE_ON: &str = "console=ttyS0";
/// The early console needs no driver probe, and at this level carries only panics and halts.
const CONSOLE_OFF: &str = "loglevel=1 8250.nr_uarts=0 earlycon=uart,io,0x3f8 keep_bootcon";

/// Why the guest has just reset the machine.
pub(crate) fn reset_reason(ram: &GuestRam) -> Exit {
    if matches!(ram.read_obj(RESET_FLAG), Ok(WARM)) { Exit::GuestPanic } else { Exit::Reboot }
}

pub(crate) fn cmdline(virtio_devices: usize, console: bool, extra: &str) -> Result<String, Error> {
    let mut line = format!("{BASE_CMDLINE} {}", if console { CONSOLE_ON } else { CONSOLE_OFF });
    for slot in super::virtio_slots().take(virtio_devices) {
        let _ = write!(line, " virtio_mmio.device=4K@{:#x}:{}", slot.address, slot.irq);
    }
    line.push_str(extra);
    if line.contains('\0') {
        return Err(Error::Config("the kernel's command line contains a NUL byte".into()));
    }
    if line.len() > MAX_CMDLINE {
        let over = line.len() - MAX_CMDLINE;
        return Err(Error::Config(format!(
            "the kernel's command line is {over} bytes over its limit of {MAX_CMDLINE}"
        )));
    }
    Ok(line)
}

/// A kernel file whose ELF headers have been checked.
#[derive(serde::Serialize, serde::Deserialize)]
pub(crate) struct Kernel {
    path: PathBuf,
    /// The guest address just past its last segment.
    end: u64,
}

impl Kernel {
    pub(crate) fn open(path: &Path) -> Result<(Self, File), Error> {
        let refuse = |reason| Error::Kernel { path: path.to_owned(), reason };
        // Opening a FIFO would otherwise wait for a writer.
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
        let file = file.map_err(|error| refuse(error.to_string()))?;
        let end = inspect(&file).map_err(refuse)?;
        Ok((Self { path: path.to_owned(), end }, file))
    }
}

/// Finds where the kernel ends in RAM, and reports a bad file more clearly than `linux-loader` would.
fn inspect(file: &File) -> Result<u64, String> {
    let read = |bytes: &mut [u8], offset| {
        file.read_exact_at(bytes, offset).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => "the file is cut short, or is not an ELF vmlinux".to_owned(),
            _ => error.to_string(),
        })
    };
    let mut header = Elf64_Ehdr::default();
    read(header.as_mut_slice(), 0)?;
    if !header.e_ident.starts_with(b"\x7fELF") {
        let mut magic = [0; 4];
        if read(&mut magic, BZIMAGE_MAGIC_OFFSET).is_ok() && &magic == b"HdrS" {
            return Err("it is a compressed bzImage; use the uncompressed vmlinux".into());
        }
        return Err("it is not an ELF vmlinux".into());
    }
    if header.e_machine != EM_X86_64 || header.e_phnum > MAX_SEGMENTS {
        return Err("it is not a kernel for x86-64".into());
    }
    let mut end = 0;
    let mut has_entry = false;
    for index in 0..u64::from(header.e_phnum) {
        let mut segment = Elf64_Phdr::default();
        read(segment.as_mut_slice(), header.e_phoff.saturating_add(index * size_of::<Elf64_Phdr>() as u64))?;
        if segment.p_type != PT_LOAD || segment.p_filesz == 0 {
            continue;
        }
        let range = segment.p_paddr..segment.p_paddr.saturating_add(segment.p_memsz.max(segment.p_filesz));
        if range.start < HIGH_MEMORY || range.end > cpu::IDENTITY_MAPPED {
            return Err(
                "it does not load between 1 MiB and 1 GiB; is it a program rather than a kernel?".into()
            );
        }
        // Reading the segment's last byte finds a truncated file.
        read(&mut [0], segment.p_offset.saturating_add(segment.p_filesz - 1))?;
        has_entry |= range.contains(&header.e_entry);
        end = end.max(range.end);
    }
    if !has_entry {
        return Err("its entry point lies outside its segments".into());
    }
    Ok(end)
}

/// Fills RAM with all that Linux expects to find, and returns the kernel's entry point.
pub(crate) fn load(
    ram: &GuestRam,
    kernel: &Kernel,
    file: &mut File,
    initrd: &[u8],
    cmdline: &str,
    vcpus: u32,
) -> Result<u64, Error> {
    let low_end = ram.iter().next().map_or(0, GuestMemoryRegion::len);
    let initrd_size = (initrd.len() as u64).next_multiple_of(4096);
    if kernel.end + initrd_size > low_end {
        let needed = (kernel.end + initrd_size).div_ceil(1 << 20);
        return Err(Error::Config(format!(
            "the kernel and initrd need {needed} MiB, but the VM has {} MiB for them",
            low_end >> 20
        )));
    }
    let loaded = Elf::load(ram, None, file, Some(GuestAddress(HIGH_MEMORY)))
        .map_err(|error| Error::Kernel { path: kernel.path.clone(), reason: error.to_string() })?;
    write_tables(ram, initrd, low_end - initrd_size, cmdline, vcpus)
        .map_err(io::Error::other)
        .doing("write the boot tables")?;
    Ok(loaded.kernel_load.0)
}

fn write_tables(
    ram: &GuestRam,
    initrd: &[u8],
    initrd_address: u64,
    cmdline: &str,
    vcpus: u32,
) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    let mut params = boot_params::default();
    params.hdr.boot_flag = 0xaa55;
    params.hdr.header = u32::from_le_bytes(*b"HdrS");
    params.hdr.type_of_loader = 0xff;
    params.hdr.cmd_line_ptr = CMDLINE.try_into()?;
    // Fresh RAM supplies the closing NUL.
    ram.write_slice(cmdline.as_bytes(), GuestAddress(CMDLINE))?;
    if !initrd.is_empty() {
        params.hdr.ramdisk_image = initrd_address.try_into()?;
        params.hdr.ramdisk_size = initrd.len().try_into()?;
        ram.write_slice(initrd, GuestAddress(initrd_address))?;
    }
    let regions = ram.iter().map(|region| region.start_addr().0.max(HIGH_MEMORY)..region.last_addr().0 + 1);
    for range in std::iter::once(0..u64::from(MP_TABLE)).chain(regions) {
        let entry = boot_e820_entry { addr: range.start, size: range.end - range.start, r#type: E820_RAM };
        params.e820_table[usize::from(params.e820_entries)] = entry;
        params.e820_entries += 1;
    }
    LinuxBootConfigurator::write_bootparams(&BootParams::new(&params, GuestAddress(ZERO_PAGE)), ram)?;
    ram.write_slice(&mp_table::build(MP_TABLE, vcpus.try_into()?), GuestAddress(MP_TABLE.into()))?;
    cpu::write_tables(ram)?;
    Ok(())
}
